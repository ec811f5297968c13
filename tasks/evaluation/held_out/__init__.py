"""Choosing the images on which models can be compared: those that none of them has seen."""
