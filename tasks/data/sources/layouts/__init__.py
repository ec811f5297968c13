"""One module for each way in which images and captions may be laid out.

Each has the functions `matches` and `scan`, which `registry.Layout` describes.
"""
