"""Measuring how well a tuned model draws its subject, and choosing among its checkpoints."""
