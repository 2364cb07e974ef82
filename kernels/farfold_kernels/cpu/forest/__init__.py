"""The random forest on the CPU, with one module for each stage. docs/forest.md defines the algorithm."""
