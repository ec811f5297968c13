"""One module for each kind of job. Its `make` does the work and returns the output's manifest."""
