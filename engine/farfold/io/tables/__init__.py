"""Read table files, and parse their columns."""
