"""A model in the forms that leave Tessera: an MLflow model, an exported folder and a card."""
