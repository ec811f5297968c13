"""A job as it runs on the accelerator's host, which needs no Prefect, Ray or MLflow."""
