"""The one training loop and what it trains. Imports no Prefect, Ray, MLflow or pydantic."""
