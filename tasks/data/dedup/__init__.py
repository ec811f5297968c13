"""Finding images that are copies of one another. There are two searches, which err opposite ways.

`search` keeps an image's copies on one side of the held-out split, and out of comparisons. It runs
on every dataset, so it works on 16-pixel `thumbnails` of the stored pixels, which are `stored`
beside each tar and paired by `neighbours`. It drops nothing, and so leans to calling images copies.

`duplicates` is for curation. It aligns the 64-pixel `fingerprints` of whole images, which is far
dearer. What it finds is dropped, so it leans to calling images different.

`tessera check` reports what the second finds in a small dataset, and the first in a large one.
"""

import numpy as np


def chain_ends(pointers: np.ndarray) -> np.ndarray:
    """Follow each image's pointer to an earlier copy, until an image points at itself."""
    while not np.array_equal(pointers, pointers[pointers]):
        pointers = pointers[pointers]
    return pointers
