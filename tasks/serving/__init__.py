"""The MLflow model that wraps a bundle."""
