"""Networks, heads, losses and classifiers that several methods share."""
