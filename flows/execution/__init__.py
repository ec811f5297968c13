"""What surrounds a running flow: its name in Prefect, its MLflow run and its target."""
