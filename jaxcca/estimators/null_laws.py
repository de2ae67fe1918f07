"""Upper tails of the classical statistics, for independent Gaussian views.

The views have `small` ≤ `large` columns, and `error` is the residual degrees of freedom:
rows − 1 − large. The usual F approximations reject up to six times too often on few rows.
"""

import itertools

import numpy as np
import scipy.optimize
from scipy.special import digamma, loggamma, polygamma

_DRAWS = 50_000
_GRID = 2001


def wilks_tail(statistic: float, small: int, large: int, error: int) -> float:
    """P(−log Λ ≥ statistic). Λ is a product of beta variables, so invert its Mellin transform."""
    if statistic == np.inf:
        return 0.0
    if statistic * error < 1e-6:  # the lower tail is then too small to matter
        return 1.0
    shapes = (error - np.arange(small)) / 2
    # Integrate for the smaller tail: the upper one right of the pole at 0, the lower one left.
    upper = statistic > (digamma(shapes + large / 2) - digamma(shapes)).sum()
    side, farthest = (1, shapes[-1]) if upper else (-1, (small * large + 2) / statistic)

    def log_moment(z: complex | np.ndarray) -> np.ndarray:
        rest = shapes - np.asarray(z)[..., None]
        return (loggamma(rest) - loggamma(rest + large / 2)).sum(axis=-1)

    def log_integrand(z: complex | np.ndarray) -> np.ndarray:
        return log_moment(z) - z * statistic - np.log(side * z)

    bounds = sorted([0, side * farthest])
    saddle = scipy.optimize.minimize_scalar(log_integrand, bounds=bounds).x
    curvature = polygamma(1, shapes - saddle) - polygamma(1, shapes - saddle + large / 2)
    width = (curvature.sum() + saddle**-2) ** -0.5
    # The trapezoid rule, on a parabola through the saddle point along which the terms die fast.
    total, at_zero = 0.0, log_moment(0.0)
    for t in np.arange(0.125, 40, 0.25).reshape(5, -1):
        path = saddle + width * (1j * t + t**2 / 50)
        terms = np.exp(log_integrand(path) - at_zero) * (1j + t / 25)
        total += terms.imag.sum()
        if abs(terms[-1]) <= 1e-10 * total:
            break
    tail = float(np.clip(total * width / (4 * np.pi), 0, 1))
    return tail if upper else 1 - tail


def hotelling_tail(statistic: float, small: int, large: int, error: int) -> float:
    """P(Σρ²/(1 − ρ²) ≥ statistic), from seeded draws, and beyond their reach by a bound.

    The 1 − ρ² have the law of the squared singular values of a bidiagonal matrix of beta
    variables (Edelman and Sutton's model). The sum needs only the column norms of its inverse.
    """
    random, p, q = np.random.default_rng(0), error - small, large - small
    column, above, share, total = np.zeros((4, _DRAWS))
    for k in range(small, 0, -1):
        cosine = random.beta((p + k) / 2, (q + k) / 2, _DRAWS)  # squared, as they all are
        column = (1 + above * column) / (cosine * (1 - share))
        total = total + column - 1
        if k > 1:
            share = random.beta((k - 1) / 2, (p + q + k) / 2, _DRAWS)
            above = (1 - cosine) * share
    simulated = (1 + np.count_nonzero(total >= statistic)) / (1 + _DRAWS)
    return min(simulated, wilks_tail(np.log1p(statistic), small, large, error))  # 1 + Σ ≤ 1/Λ


def roy_tail(correlation: float, small: int, large: int, error: int) -> float:
    """P(ρ₁ ≥ correlation). By de Bruijn's identity, the distribution function is a Pfaffian.

    With φ a basis of the polynomials of degree < small times the law's weight, and Φ their
    integrals, it is that of the matrix ∫(φᵢΦⱼ − φⱼΦᵢ). Only the part that the tail takes from
    this matrix is formed, so that a small p keeps its relative accuracy.
    """
    if correlation >= 1:
        return 0.0
    # In the angle arcsin ρ the weight is smooth, and it vanishes within `reach` of the bulk.
    freedom, cut = error + large, np.arcsin(correlation)
    reach = 10 / np.sqrt(freedom)
    bulk = np.arcsin(np.sqrt(np.array([small, large]) / freedom)).sum()
    knots = np.unique(np.minimum([0, cut, cut + reach, bulk + reach], np.pi / 2))
    pieces = [np.linspace(*ends, _GRID + 8 * small) for ends in itertools.pairwise(knots)]
    angles = np.concatenate([(piece[1:] + piece[:-1]) / 2 for piece in pieces])
    steps = np.concatenate([np.diff(piece) for piece in pieces])
    log_weight = (large - small) * np.log(np.sin(angles)) + (error - small) * np.log(np.cos(angles))
    masses = (
        _orthonormal(np.sin(angles) ** 2, log_weight, steps * np.sin(2 * angles), small) * steps
    )
    beyond = np.cumsum(masses[:, ::-1], axis=1)[:, ::-1]

    def skew(half: np.ndarray, border: np.ndarray) -> np.ndarray:
        if small % 2:  # a Pfaffian needs an even order
            half = np.pad(np.column_stack([half, border]), [(0, 1), (0, 0)])
        return half - half.T

    tail = angles > cut
    whole, outside = beyond[:, 0], masses[:, tail].sum(axis=1)
    taken = masses[:, tail] @ beyond[:, tail].T + np.outer(whole - outside, outside)
    ratio = np.linalg.solve(skew(masses @ beyond.T, whole), skew(taken, outside))
    if np.abs(ratio).sum() < 1e-7:
        return float(max(np.trace(ratio) / 2, 0))
    return float(np.clip(-np.expm1(np.linalg.slogdet(np.eye(len(ratio)) - ratio)[1] / 2), 0, 1))


def _orthonormal(
    points: np.ndarray, log_weight: np.ndarray, measure: np.ndarray, count: int
) -> np.ndarray:
    """weight × polynomial, for each degree below `count`, by the three-term recurrence.

    Each point's scale is kept as a logarithm: the weight underflows where high degrees matter.
    """
    log_scale, functions = log_weight - log_weight.max(), np.empty((count, len(points)))
    previous, current = np.zeros(len(points)), np.ones(len(points))
    for degree in range(count):
        values = current * np.exp(log_scale)
        length = np.sqrt(measure @ values**2)
        functions[degree], current = values / length, current / length
        middle = measure @ (points * functions[degree] ** 2)
        previous, current = current, (points - middle) * current - length * previous
        size = np.hypot(previous, current)
        previous, current, log_scale = previous / size, current / size, log_scale + np.log(size)
    return functions
