"""The on-disk cache: its paths, locks, keys and pruning."""
