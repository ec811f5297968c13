"""How far one set of images is from another, by their [images, width] features."""

import numpy as np

from tasks.evaluation.metrics.paired import pseudo_values

_MAX_BLOCKS = 16
_NEIGHBOURS = 3
_ROWS_AT_ONCE = 1024


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Compare Gaussians fitted to each set (Heusel et al., 2017). Fewer images give more."""
    x, y = (each.astype(np.float64) for each in (first, second))
    gap = x.mean(0) - y.mean(0)
    # Roots of the covariances, which need no matrix square root and exist for few images too.
    a, b = (np.linalg.qr((z - z.mean(0)) / np.sqrt(len(z) - 1)).R for z in (x, y))
    shared = np.linalg.norm(a @ b.T, "nuc")
    return float(gap @ gap + np.square(a).sum() + np.square(b).sum() - 2 * shared)


def frechet_error(first: np.ndarray, second: np.ndarray) -> float:
    """Estimate the standard error of the Fréchet distance between two sets of the same size.

    It is a jackknife, which leaves out one block of both sets at a time.
    """
    num_blocks = min(_MAX_BLOCKS, len(first))
    if num_blocks < 3:  # A covariance needs two images that remain.
        return 0.0
    blocks = np.arange(len(first)) % num_blocks
    distances = [
        frechet_distance(first[blocks != block], second[blocks != block])
        for block in range(num_blocks)
    ]
    return float(np.sqrt((num_blocks - 1) * np.var(distances)))


def kernel_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the unbiased squared MMD under a cubic kernel (Binkowski et al., 2018)."""
    x, y = (each.astype(np.float64) for each in (first, second))
    among = (_among(each).sum() / (len(each) * (len(each) - 1)) for each in (x, y))
    return float(sum(among) - 2 * _kernel(x, y).mean())


def kernel_distance_by_image(samples: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """Return a value for each sample. Their mean is the distance, and their spread its noise.

    They are the jackknife's pseudo-values, from leaving out each sample with its original.
    """
    x, y = (each.astype(np.float64) for each in (samples, originals))
    num_left = len(x) - 1
    among = _among(x) + _among(y)
    across = _kernel(x, y)
    among_left = among.sum() - 2 * among.sum(1)
    across_left = across.sum() - across.sum(0) - across.sum(1) + across.diagonal()
    without = among_left / max(1, num_left * (num_left - 1)) - 2 * across_left / num_left**2
    return pseudo_values(kernel_distance(x, y), without)


def _kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a @ b.T / a.shape[1] + 1) ** 3


def _among(points: np.ndarray) -> np.ndarray:
    """Return the kernel between each two points, and zero for a point with itself."""
    pairs = _kernel(points, points)
    np.fill_diagonal(pairs, 0)
    return pairs


def precision_and_recall(samples: np.ndarray, real: np.ndarray) -> tuple[float, float]:
    """The share of samples that lie among the real images, and the reverse (Kynkäänniemi et al.,
    2019). A set covers the balls that reach from each of its points to its third nearest other."""

    def squared(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T

    def blocks(points: np.ndarray) -> list[np.ndarray]:
        return np.array_split(points, -(-len(points) // _ROWS_AT_ONCE))

    def covered(points: np.ndarray, by: np.ndarray) -> float:
        k = min(_NEIGHBOURS, len(by) - 1)
        radii = np.concatenate([np.partition(squared(b, by), k)[:, k] for b in blocks(by)])
        inside = [(squared(block, by) <= radii).any(1) for block in blocks(points)]
        return float(np.concatenate(inside).mean())

    x, y = (each.astype(np.float64) for each in (samples, real))
    return covered(x, y), covered(y, x)


def caption_gains(samples: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """How much nearer each sample is to the image whose caption it was drawn for than to another.

    Distances between sets cannot see whether a model follows its prompts, and this can. Nearness
    is the cosine of the features.
    """
    samples = samples / np.linalg.norm(samples, axis=1, keepdims=True)
    originals = originals / np.linalg.norm(originals, axis=1, keepdims=True)
    others = np.roll(originals, 1, axis=0)
    return (samples * (originals - others)).sum(1)
