"""Choosing a model's precision, mesh and microbatch, so that it fits its devices."""
