"""What a check raises for something that only some runs will mind."""


class LimitationError(Exception):
    """The message says which runs, and the remedy. It is shown as a warning."""
