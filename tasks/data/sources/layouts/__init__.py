"""One module for each way in which images and captions may be laid out."""
