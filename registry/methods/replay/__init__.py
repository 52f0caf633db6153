"""Methods that keep exemplars."""
