"""The demo's data, which needs no download, and a checker for what a model makes of it."""
