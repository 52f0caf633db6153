"""Methods that fit a classifier to a frozen backbone."""
