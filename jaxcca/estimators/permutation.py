"""Sequential permutation tests of canonical pairs.

Pair k is tested on what the earlier pairs leave of each view. That remainder lies in a space
of rows with k − 1 fewer dimensions, so each shuffled remainder is projected back into it.
Otherwise the shuffles would correlate less than the data do, and noise would look real.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg.lapack import dpotrf

_BATCH_BYTES = 2**20
# Keeps Λ positive where a correlation is 1.
_JITTER = 1e-11


def wilks_p_values(
    x: np.ndarray, y: np.ndarray, pairs: int, permutations: int, seed: int
) -> np.ndarray:
    """By Wilks' Λ of pair k and all later ones. x and y are orthonormal bases of the views."""
    u, rho, v = _variates(x, y)
    width = v.shape[1]

    def from_here_on(terms: np.ndarray) -> np.ndarray:
        return np.cumsum(terms[..., ::-1], axis=-1)[..., ::-1][..., :pairs]

    def log_wilks(cross: np.ndarray) -> np.ndarray:
        # Reversed, one Cholesky factor holds the determinants of all the trailing blocks.
        factor = np.linalg.cholesky(_unexplained(cross)[:, ::-1, ::-1])
        whole = from_here_on(2 * np.log(np.diagonal(factor, axis1=1, axis2=2))[:, ::-1])
        for k in range(1, pairs):
            earlier = cross[:, :k, k:]
            whole[:, k] -= np.linalg.slogdet(
                _unexplained(earlier.mT if 2 * k < width else earlier)
            )[1]
        return whole

    # Discrete data tie, and a tie must count however it was rounded.
    tie = 1e-13 * from_here_on(1 / (1 - np.minimum(rho, 1) ** 2 + _JITTER))
    observed, as_extreme = log_wilks((u.T @ v)[None]) + tie, np.ones(pairs)
    for cross in _shuffled_products(u, v, permutations, seed):
        as_extreme += (log_wilks(cross) <= observed).sum(axis=0)
    # Winkler and others (NeuroImage, 2020) show that a p-value must be at least the earlier ones.
    return np.maximum.accumulate(as_extreme / (permutations + 1))


def objective_p_values(
    x: np.ndarray, y: np.ndarray, pairs: int, permutations: int, seed: int
) -> np.ndarray:
    """By pair k's objective, against the largest of the shuffled remainder.

    x and y, of norm 1, are the views whitened with their ridges: the singular values of xᵀy are
    proportional to the objectives. Λ would not do: its many terms of noise drown a true pair.
    """
    u, objectives, v = _variates(x, y)
    # Orthonormal bases of the first k columns of v, and of those from k on, for every k.
    earlier = np.linalg.qr(v[:, : pairs - 1])[0]
    later, shape = (part[..., ::-1] for part in np.linalg.qr(v[:, ::-1]))
    shape, n, as_extreme = shape[::-1].copy(), u.shape[1], np.ones(pairs)
    for cross in _shuffled_products(np.hstack([u, earlier]), later, permutations, seed):
        for k in range(pairs):
            square = objectives[k] ** 2 - 1e-13 * objectives[0] ** 2
            reached = _reaches(cross[:, k:n, k:], cross[:, n : n + k, k:], shape[k:, k:], square)
            # A shuffle that counts against a pair counts against all later ones.
            as_extreme[k:] += reached.sum()
            cross = cross[~reached] if reached.any() else cross
            if not len(cross):
                break
    return as_extreme / (permutations + 1)


def _variates(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All the variates of the wider view, the objectives, and all those of the narrower view."""
    if x.shape[1] < y.shape[1]:
        x, y = y, x
    left, objectives, right = np.linalg.svd(x.T @ y)
    return x @ left, objectives, y @ right.T


def _shuffled_products(
    u: np.ndarray, v: np.ndarray, permutations: int, seed: int
) -> Iterator[np.ndarray]:
    """Batches of uᵀv, each with the rows of v in a random order."""
    random, v = np.random.default_rng(seed), np.ascontiguousarray(v)
    batch = max(1, _BATCH_BYTES // v.nbytes)
    for first in range(0, permutations, batch):
        orders = np.tile(np.arange(len(v)), (min(batch, permutations - first), 1))
        yield u.T @ np.take(v, random.permuted(orders, axis=1), axis=0)


def _unexplained(cross: np.ndarray) -> np.ndarray:
    return (1 + _JITTER) * np.eye(cross.shape[-1]) - cross.mT @ cross


def _reaches(cross: np.ndarray, lost: np.ndarray, shape: np.ndarray, square: float) -> np.ndarray:
    """Which shuffles have a largest objective of at least √square. `shape` has norm ≤ 1."""
    # Sums of squares rule most shuffles out when a pair is strong.
    cross_size, lost_size = (np.einsum("bij,bij->b", part, part) for part in (cross, lost))
    reached = cross_size >= square * (1 - lost_size)
    chosen = slice(None) if reached.all() else reached
    rest = _projected(cross[chosen], lost[chosen]) @ shape
    # A Cholesky factor that fails decides the rest, far faster than eigenvalues would.
    gaps = square * np.eye(len(shape)) - rest.mT @ rest
    reached[chosen] = [dpotrf(gap.T, clean=False, overwrite_a=True)[1] > 0 for gap in gaps]
    return reached


def _projected(cross: np.ndarray, lost: np.ndarray) -> np.ndarray:
    """cross·(I − lostᵀlost)^(−½): an orthonormal basis regains the length that it `lost`."""
    if not lost.shape[1]:
        return cross
    squares, axes = np.linalg.eigh(lost @ lost.mT)
    kept, along = np.sqrt(np.maximum(1 - squares, _JITTER)), axes.mT @ lost
    return cross + (cross @ along.mT) @ (along / (kept * (1 + kept))[..., None])
