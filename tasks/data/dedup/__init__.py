"""Keeping an image's copies on one side of the held-out split, and out of comparisons.

A copy here is the same image recompressed, resized or saved in another format. This search runs on
every dataset, so it works on tiny thumbnails of the stored pixels. It errs towards calling two
images copies, since it drops neither. Curation's search, in `duplicates`, is far dearer
and errs the other way.
"""
