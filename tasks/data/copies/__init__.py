"""Keeping an image's copies on one side of the held-out split, and out of comparisons.

A copy here is the same image recompressed, resized or saved in another format. This search runs on
every dataset, so it works on tiny thumbnails of the stored pixels and aligns nothing. Curation's
search, in `tasks.data.duplicates`, also finds cropped copies and is about a hundred times dearer.
"""
