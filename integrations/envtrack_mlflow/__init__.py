"""envtrack's MLflow backend."""
