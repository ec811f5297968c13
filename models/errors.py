"""The error that the model layer raises for a user's mistake."""


class ModelError(ValueError):
    """A request or a file that a model cannot take. The message names the cause."""
