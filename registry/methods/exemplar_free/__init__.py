"""Exemplar-free methods that train their backbone."""
