"""The command line. Heavy imports happen inside a command, so that `--help` is instant."""
