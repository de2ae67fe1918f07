"""Intervals for the shares that experiments measure."""

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from .checks import InputError


def wilson(
    count: ArrayLike, total: ArrayLike, confidence: float = 0.95
) -> tuple[np.ndarray, np.ndarray]:
    """The ends of Wilson's score interval for the share count/total."""
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1; got {confidence}")
    z = scipy.special.ndtri((1 + confidence) / 2)
    count, total = np.asarray(count, dtype=float), np.asarray(total, dtype=float)
    half = z * np.sqrt(count * (total - count) / np.maximum(total, 1) + z**2 / 4)
    low, high = ((count + z**2 / 2 + sign * half) / (total + z**2) for sign in (-1, 1))
    return np.where(count == 0, 0.0, low)[()], np.where(count == total, 1.0, high)[()]


def clustered_wilson(counts: np.ndarray, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For a share of trials that come in groups, of which only the groups are independent.

    The sample size is the effective one, as in Korn and Graubard (1998). One group is taken to
    be the only one of interest, so that its trials are independent.
    """
    counts, totals = counts[totals > 0], totals[totals > 0]
    groups, size = len(totals), totals.sum()
    share = counts.sum() / size
    if groups > 1:
        variance = ((counts - share * totals) ** 2).sum() / size**2 * groups / (groups - 1)
        size = np.clip(share * (1 - share) / variance, groups, size) if variance else groups
    return wilson(share * size, size)


def failure_bound(trials: int, confidence: float = 0.95) -> float:
    """The exact upper bound on a failure rate, after independent trials that all passed."""
    return float(1 - (1 - confidence) ** (1 / trials))
