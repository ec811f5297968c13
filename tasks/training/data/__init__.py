"""Reading stored samples in the order of training."""
