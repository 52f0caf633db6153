"""From a request to a tracked, finished run."""
