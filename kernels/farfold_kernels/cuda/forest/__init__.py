"""The random forest on a GPU, with one header for each stage. Its results equal those of `cpu.forest` bit for bit."""
