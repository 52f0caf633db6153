"""One family of data sets per file."""
