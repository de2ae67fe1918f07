"""Intervals for the shares that experiments measure."""

from typing import Any

import numpy as np
import scipy.special

from .checks import InputError


def wilson(count: Any, total: Any, confidence: float = 0.95) -> tuple[Any, Any]:
    """The ends of Wilson's score interval for the share count/total."""
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1; got {confidence}")
    z = scipy.special.ndtri((1 + confidence) / 2)
    count, total = np.asarray(count, dtype=float), np.asarray(total, dtype=float)
    half = z * np.sqrt(count * (total - count) / np.maximum(total, 1) + z**2 / 4)
    low, high = ((count + z**2 / 2 + sign * half) / (total + z**2) for sign in (-1, 1))
    return np.where(count == 0, 0.0, low)[()], np.where(count == total, 1.0, high)[()]


def failure_bound(trials: int, confidence: float = 0.95) -> float:
    """The exact one-sided upper bound on a failure rate, after trials that all passed."""
    return float(1 - (1 - confidence) ** (1 / trials))
