"""Records, stored runs and metrics. Imports neither torch nor MLflow."""
