"""How much captions say about images, judged without training a network."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

_MAX_WORDS = 256
_MIN_USES = 10
"""A rarer word, such as the number in a file's name, would seem to help only because its counts
are noisy for every image but the few that have it."""
_MAX_PROBES = 1024


def word_gains(codes: np.ndarray, captions: Sequence[str]) -> np.ndarray:
    """The caption gains, in nats an image, of counting how often each code occurs with each word.

    They show how much the captions say about the images, whatever a trained model makes of them.
    Each image is left out of its own counts, and its wrong caption is that of the image before it.
    """
    # Codes that never occur are left out, since there may be millions of them.
    used, codes = np.unique(codes.reshape(len(codes), -1), return_inverse=True)
    codes = codes.reshape(len(captions), -1)
    num_codes = len(used)
    words = [set(re.findall(r"\w+", each.lower())) for each in captions]
    commonest = Counter(word for each in words for word in sorted(each)).most_common(_MAX_WORDS)
    # A rare word says little, so each word's counts start from the overall frequencies.
    prior = num_codes * np.bincount(codes.ravel()) / codes.size
    counts = {}
    for word, num_uses in commonest:
        if num_uses < _MIN_USES:
            break
        with_word = codes[[word in each for each in words]]
        counts[word] = prior + np.bincount(with_word.ravel(), minlength=num_codes)
    totals = {word: each.sum() for word, each in counts.items()}

    def loss(row: int, caption: set[str]) -> float:
        cells = codes[row]
        own = np.bincount(cells)[cells]
        chances = [
            (counts[word][cells] - own) / (totals[word] - len(cells))
            if word in words[row]
            else counts[word][cells] / totals[word]
            for word in sorted(caption & counts.keys())
        ]
        return -np.log(np.mean(chances or [prior[cells] / num_codes], axis=0)).sum()

    rows = range(min(len(codes), _MAX_PROBES))
    return np.array([loss(row, words[row - 1]) - loss(row, words[row]) for row in rows])
