"""The flow-matching family."""
