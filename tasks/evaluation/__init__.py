"""Measuring a model on held-out data, pairing two such measurements, and deciding on promotion."""
