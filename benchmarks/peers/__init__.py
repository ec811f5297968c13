"""Scripts that run in the environments which `install` makes."""
