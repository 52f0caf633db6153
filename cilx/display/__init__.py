"""Terminal output that the CLI and the Python API share."""
