"""Kernels as explicit features, so that kernel CCA is linear CCA on those features."""

import dataclasses
from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.spatial
from numpy.typing import ArrayLike

from ..core import checks
from ..core.checks import InputError
from ..core.tolerances import EPS
from ..problems.moments import numerical_rank

KERNELS = ("linear", "rbf", "poly", "homogeneous", "precomputed")
KernelKind = str | Callable[[np.ndarray, np.ndarray], ArrayLike]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """xᵀz, exp(−γ‖x − z‖²), (γ·xᵀz + coef0)^degree, the same with coef0 = 0, or the user's.

    It sees each row as (row − origin) / scale.
    """

    kind: KernelKind
    gamma: float
    degree: int
    coef0: float
    origin: np.ndarray | float = 0.0
    scale: np.ndarray | float = 1.0

    @classmethod
    def for_rows(
        cls,
        rows: np.ndarray,
        rounding: np.ndarray,
        kind: KernelKind,
        gamma: float | None,
        degree: int,
        coef0: float,
        standardize: bool | str,
        *,
        center: bool,
    ) -> "Kernel":
        """By default γ is 1 over the median squared distance (rbf) or the mean squared norm."""
        kind = kind if callable(kind) else checks.one_of(kind, "kernel", KERNELS)
        standardize = _standardizes(standardize, kind, gamma)
        # For these kernels a new origin changes nothing but the rounding.
        movable = kind == "rbf" or (center and (standardize or kind == "linear"))
        origin = rows.mean(axis=0) if movable else 0.0
        scale = _deviations(rows, rounding) if standardize else 1.0
        if gamma is None:
            gamma = _default_gamma(kind, (rows - origin) / scale if standardize else rows)
        return cls(
            kind,
            checks.positive(gamma, "gamma"),
            checks.whole_number(degree, "degree"),
            0.0 if kind == "homogeneous" else checks.positive(coef0, "coef0", or_zero=True),
            origin,
            scale,
        )

    def seen(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.origin) / self.scale

    def __call__(self, rows: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
        """The Gram matrix. For a precomputed kernel, landmarks are column numbers."""
        if self.kind == "precomputed":
            return rows[:, landmarks]
        a, b = self.seen(rows), self.seen(landmarks)
        if callable(self.kind):
            gram = checks.real_array(self.kind(a, b), "the kernel's result")
            if gram.shape != (len(rows), len(landmarks)):
                raise InputError(f"kernel(A, B) must have shape (len(A), len(B)); got {gram.shape}")
            return gram
        if self.kind == "rbf":
            gram = (2 * self.gamma * a) @ b.T
            gram -= self.gamma * (a * a).sum(axis=1)[:, None]
            gram -= self.gamma * (b * b).sum(axis=1)
            return np.exp(gram, out=gram)
        return (
            a @ b.T if self.kind == "linear" else (self.gamma * a @ b.T + self.coef0) ** self.degree
        )


@dataclasses.dataclass(frozen=True)
class Features:
    """φ(x) = L⁻¹k(landmarks, x), where LLᵀ is the landmarks' Gram matrix (Nyström's map)."""

    kernel: Kernel
    indices: np.ndarray  # of the landmarks among the training rows
    landmarks: np.ndarray
    factor: np.ndarray

    @classmethod
    def spanning(
        cls, kernel: Kernel, rows: np.ndarray, rounding: np.ndarray, rank: int, seed: int
    ) -> "Features":
        """Of `rank` random rows, pivoted Cholesky keeps those that add more than rounding."""
        precomputed = kernel.kind == "precomputed"
        if precomputed and rows.shape[0] != rows.shape[1]:
            raise InputError(
                f"a precomputed Gram matrix must be square; got shape {rows.shape}. "
                "Cross-validation splits the columns of X's matrix only, so there give Y as "
                'rows, with kernel=("precomputed", kernel of Y)'
            )
        candidates = np.arange(len(rows))
        if rank < len(rows):
            drawn = np.random.default_rng(seed).choice(len(rows), rank, replace=False)
            points = np.c_[np.diag(rows), rows.mean(axis=1)] if precomputed else kernel.seen(rows)
            candidates = np.sort(_from_the_middle_out(points)[drawn])
        landmarks = candidates if precomputed else rows[candidates]
        gram = checks.real_array(kernel(rows[candidates], landmarks), "the Gram matrix")
        top = np.diag(gram).max()
        if top <= 0:
            raise InputError(
                "the Gram matrix has no positive entry on its diagonal; is every column constant?"
            )
        # A Gram matrix that came through float32 is only that accurate.
        single = (precomputed or callable(kernel.kind)) and (gram == gram.astype(np.float32)).all()
        noise = top * max(1e-5 if single else 1e-13, 8 * rounding.max() * precomputed)
        factor, order, rank, _ = scipy.linalg.lapack.dpstrf(gram, tol=noise, lower=True)
        factor, order = np.tril(factor[:, :rank]), order - 1
        if precomputed or callable(kernel.kind):
            error = np.abs(factor @ factor.T - gram[np.ix_(order, order)]).max()
            if error > max(1e-3 * top, 4 * noise):
                raise InputError("the Gram matrix is not symmetric positive semi-definite")
        if kernel.kind == "linear" and rounding.max() > EPS:
            rank = min(rank, _linear_rank(rows, kernel.origin, rounding))
        kept = order[:rank]
        return cls(
            kernel, candidates[kept], landmarks[kept], np.asfortranarray(factor[:rank, :rank])
        )

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        gram = self.kernel(rows, self.landmarks)
        return scipy.linalg.solve_triangular(self.factor, gram.T, lower=True, check_finite=False).T

    def dual(self, weights: np.ndarray) -> np.ndarray:
        """The coefficients on k(landmarks, ·) of the functions φ(·)ᵀ·weights."""
        return scipy.linalg.solve_triangular(self.factor, weights, lower=True, trans="T")


def _linear_rank(rows: np.ndarray, origin: np.ndarray | float, rounding: np.ndarray) -> int:
    """The number of a linear kernel's features, without those that rounding has added."""
    sizes = np.linalg.norm(rows, axis=0)
    used = sizes > 0
    relative = (rows - origin)[:, used] / sizes[used]
    return numerical_rank(relative, (rounding * np.ones(len(sizes)))[used], len(rows))


def _standardizes(setting: bool | str, kind: KernelKind, gamma: float | None) -> bool:
    if setting not in ("auto", True, False):
        raise InputError(f"standardize must be 'auto', True or False; got {setting!r}")
    if setting == "auto":
        return gamma is None and kind != "precomputed" and not callable(kind)
    if setting and kind == "precomputed":
        raise InputError("a precomputed kernel has no columns to standardise; use 'auto'")
    return bool(setting)


def _deviations(rows: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """Infinite for a column that is constant to within rounding, which so has no effect."""
    steps = rows - rows[0]
    spreads = np.hypot.reduce(steps - steps.mean(axis=0), axis=0) / np.sqrt(len(rows) - 1)
    return np.where(spreads > rounding * np.abs(rows.mean(axis=0)) / 2, spreads, np.inf)


def _default_gamma(kind: KernelKind, rows: np.ndarray) -> float:
    if kind != "rbf":
        return float(1 / (np.vdot(rows, rows) / len(rows) or 1))
    stride = -(-len(rows) // 500)
    sample = rows[_from_the_middle_out(rows)[stride // 2 :: stride]]
    distances = scipy.spatial.distance.pdist(sample, "sqeuclidean")
    return float(1 / np.median(distances[distances > 0])) if distances.any() else 1.0


def _from_the_middle_out(rows: np.ndarray) -> np.ndarray:
    """An order to sample rows from, which does not depend on the order that they came in."""
    return np.argsort(np.square(rows - rows.mean(axis=0)).sum(axis=1), kind="stable")
