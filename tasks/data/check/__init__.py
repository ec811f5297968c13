"""Reading a dataset once, to report on it or to convert it."""
