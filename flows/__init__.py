"""Prefect flows, the run configuration, recipes and the command line."""
