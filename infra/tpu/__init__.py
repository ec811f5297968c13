"""Renting Cloud TPU VMs."""
