"""One add-on per file."""
