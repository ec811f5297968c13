"""One module per pipeline stage, over the work in `data`, `training` and `metrics`."""
