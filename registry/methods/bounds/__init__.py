"""The lower and upper bounds."""
