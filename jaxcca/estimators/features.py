"""Kernels as explicit features, so that kernel CCA is linear CCA on those features."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
import scipy.spatial

from ..core import checks
from ..core.checks import InputError

KERNELS = ("linear", "rbf", "poly", "homogeneous", "precomputed")


@dataclasses.dataclass(frozen=True)
class Kernel:
    """xᵀz, exp(−γ‖x − z‖²), (γ·xᵀz + coef0)^degree, the same with coef0 = 0, or the user's."""

    kind: str | Callable[[np.ndarray, np.ndarray], Any]
    gamma: float
    degree: int
    coef0: float
    origin: Any  # subtracted first, where that changes nothing but the rounding

    @classmethod
    def for_rows(
        cls, rows: np.ndarray, kind: Any, gamma: Any, degree: Any, coef0: Any, *, center: bool
    ) -> "Kernel":
        """By default γ is 1 over the median squared distance (rbf) or the mean squared norm."""
        kind = kind if callable(kind) else checks.one_of(kind, "kernel", KERNELS)
        if gamma is None and kind == "rbf":
            distances = scipy.spatial.distance.pdist(rows[:: -(-len(rows) // 500)], "sqeuclidean")
            gamma = 1 / np.median(distances[distances > 0]) if distances.any() else 1.0
        elif gamma is None:
            gamma = 1 / (np.vdot(rows, rows) / len(rows) or 1)
        movable = kind == "rbf" or (kind == "linear" and center)
        return cls(
            kind,
            checks.positive(gamma, "gamma"),
            checks.whole_number(degree, "degree"),
            0.0 if kind == "homogeneous" else checks.positive(coef0, "coef0", or_zero=True),
            rows.mean(axis=0) if movable else 0.0,
        )

    def __call__(self, rows: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
        """The Gram matrix. For a precomputed kernel, landmarks are column numbers."""
        if self.kind == "precomputed":
            return rows[:, landmarks]
        if callable(self.kind):
            gram = checks.real_array(self.kind(rows, landmarks), "the kernel's result")
            if gram.shape != (len(rows), len(landmarks)):
                raise InputError(f"kernel(A, B) must have shape (len(A), len(B)); got {gram.shape}")
            return gram
        a, b = rows - self.origin, landmarks - self.origin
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
    def spanning(cls, kernel: Kernel, rows: np.ndarray, candidates: np.ndarray) -> "Features":
        """Pivoted Cholesky keeps the candidate rows that add to the span beyond rounding."""
        precomputed = kernel.kind == "precomputed"
        if precomputed and rows.shape[0] != rows.shape[1]:
            raise InputError(f"a precomputed Gram matrix must be square; got shape {rows.shape}")
        landmarks = candidates if precomputed else rows[candidates]
        gram = checks.real_array(kernel(rows[candidates], landmarks), "the Gram matrix")
        top = np.diag(gram).max()
        if top <= 0:
            raise InputError("the Gram matrix has no positive entry on its diagonal")
        # A Gram matrix that came through float32 is only that accurate.
        single = (precomputed or callable(kernel.kind)) and (gram == gram.astype(np.float32)).all()
        noise = top * (1e-5 if single else 1e-13)
        factor, order, rank, _ = scipy.linalg.lapack.dpstrf(gram, tol=noise, lower=True)
        factor, order = np.tril(factor[:, :rank]), order - 1
        if precomputed or callable(kernel.kind):
            error = np.abs(factor @ factor.T - gram[np.ix_(order, order)]).max()
            if error > 1e-3 * top:
                raise InputError("the Gram matrix is not symmetric positive semi-definite")
        kept = order[:rank]
        return cls(kernel, candidates[kept], landmarks[kept], np.asfortranarray(factor[:rank]))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        gram = self.kernel(rows, self.landmarks)
        return scipy.linalg.solve_triangular(self.factor, gram.T, lower=True, check_finite=False).T

    def dual(self, weights: np.ndarray) -> np.ndarray:
        """The coefficients on k(landmarks, ·) of the functions φ(·)ᵀ·weights."""
        return scipy.linalg.solve_triangular(self.factor, weights, lower=True, trans="T")
