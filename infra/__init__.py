"""The outside world: storage, image files, devices, Ray, MLflow and local services."""
