"""CCA problems, from matrices, from data or planted, and their exact solution."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.linalg

from ..core import checks
from ..core.checks import InputError
from ..core.precision import EPS, checked, is_traced
from .basis import Basis
from .moments import Moments, View, condition_of, warn_left_out


class TooFewRowsError(InputError):
    """The data's shape alone would force correlations of 1."""


@jax.tree_util.register_pytree_node_class
class Problem:
    """A cross-covariance A (n×m) with positive definite covariances B (n×n) and C (m×m).

    A problem is an immutable pytree of those three arrays, so it passes through `jit`
    and `grad`. `views` records how data became the problem, and is otherwise None.
    """

    A: Any
    B: Any
    C: Any
    views: tuple[View, View] | None = None

    def __init__(self, A: Any, B: Any, C: Any) -> None:
        A, B, C = checked(A, "A"), checked(B, "B"), checked(C, "C")
        if A.ndim != 2 or A.size == 0 or (B.shape, C.shape) != tuple((k, k) for k in A.shape):
            raise InputError(
                "A, B and C must have shapes (n, m), (n, n) and (m, m); "
                f"got {A.shape}, {B.shape} and {C.shape}"
            )
        if is_traced(A, B, C):
            vars(self).update(A=A, B=B, C=C)
        else:
            self._store(A.copy(), _symmetric(B, "B"), _symmetric(C, "C"))
            self.roots  # noqa: B018  (refuses a B or C that is not positive definite)

    @classmethod
    def from_data(cls, X: Any, Y: Any, ridge: float | Sequence[float] = 0.0) -> "Problem":
        """The problem of paired rows X and Y, each column centred and scaled to variance 1.

        B and C are thus correlation matrices, plus `ridge` times the identity. Constant
        columns are left out, and so, without a ridge, are those that earlier columns
        determine. A warning names them, and `views[0].kept` lists the columns of X that remain.
        """
        return cls.from_moments(Moments.of(X, Y), ridge)

    @classmethod
    def from_moments(cls, moments: Moments, ridge: float | Sequence[float]) -> "Problem":
        ridges = [
            checks.positive(r, "ridge", or_zero=True) for r in checks.per_view(ridge, "ridge")
        ]
        if moments.rows < 2:
            raise TooFewRowsError("CCA needs at least 2 rows; got 1 sample")
        views, roots, notes = zip(
            *(moments.standardized(side, drop_dependent=ridges[side] == 0) for side in (0, 1)),
            strict=True,
        )
        shape = f"{moments.rows} rows and {len(moments.names[0])} + {len(moments.names[1])} columns"
        refuse_forced_correlations(moments.rows - 1, [len(v.kept) for v in views], ridges, shape)
        warn_left_out(notes[0] + notes[1])
        (x_span, x_root), (y_span, y_root) = map(_ridged_qr, roots, ridges)
        basis = Basis.of(x_span.T @ y_span, x_root, y_root)
        np.minimum(basis.correlations, 1.0, out=basis.correlations)
        problem = object.__new__(cls)
        problem._store(roots[0].T @ roots[1], x_root.T @ x_root, y_root.T @ y_root)
        vars(problem).update(basis=basis, views=views, roots=(x_root, y_root))
        return problem

    @property
    def n(self) -> int:
        return self.A.shape[0]

    @property
    def m(self) -> int:
        return self.A.shape[1]

    @functools.cached_property
    def basis(self) -> Basis:
        return Basis.of(self.coherence(), *self.roots)

    def coherence(self) -> np.ndarray:
        """A, whitened by the Cholesky factors `roots` of B and C."""
        half = scipy.linalg.solve_triangular(self.roots[0], self.A, trans="T")
        return scipy.linalg.solve_triangular(self.roots[1], half.T, trans="T").T

    @functools.cached_property
    def memo(self) -> dict[Any, Any]:
        """Results that depend on this problem, kept for as long as it lives."""
        return {}

    @functools.cached_property
    def roots(self) -> tuple[np.ndarray, np.ndarray]:
        return _cholesky(self.B, "B"), _cholesky(self.C, "C")

    def _store(self, A: np.ndarray, B: np.ndarray, C: np.ndarray) -> None:
        for matrix in (A, B, C):
            matrix.flags.writeable = False  # an edit would leave the basis stale
        vars(self).update(A=A, B=B, C=C)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a Problem cannot be changed; make a new one")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "memo"}

    def __repr__(self) -> str:
        return f"Problem(n={self.n}, m={self.m})"

    def tree_flatten(self) -> tuple[tuple[Any, Any, Any], None]:
        return (self.A, self.B, self.C), None

    @classmethod
    def tree_unflatten(cls, _: None, matrices: Sequence[Any]) -> "Problem":
        problem = object.__new__(cls)
        vars(problem).update(zip("ABC", matrices, strict=True))
        return problem


@dataclasses.dataclass(frozen=True)
class Solution:
    """The leading pairs: xᵀBx = yᵀCy = I and xᵀAy = diag(correlations), descending."""

    correlations: np.ndarray
    x: np.ndarray
    y: np.ndarray


def solve(problem: Problem, p: int | None = None) -> Solution:
    """The leading `p` canonical pairs (all by default), by whitening and one SVD."""
    p = checks.pair_count(min(problem.A.shape) if p is None else p, problem.n, problem.m)
    basis = problem.basis
    parts = basis.correlations, basis.x.from_canonical, basis.y.from_canonical
    return Solution(*(part[..., :p].copy() for part in parts))


def planted(
    correlations: Any,
    n: int | None = None,
    condition: float = 1.0,
    seed: int | Sequence[int] = 0,
    *,
    m: int | None = None,
) -> Problem:
    """A random problem with the given canonical correlations.

    `n` and `m` default to the number of correlations; any further correlations are zero.
    B and C have uniformly random axes, and eigenvalues spaced geometrically from 1 down
    to 1/`condition`.
    """
    rho = np.sort(checks.real_array(correlations, "correlations", ndim=1))[::-1]
    if not len(rho) or rho[-1] < 0 or rho[0] > 1:
        raise InputError(f"correlations must be one or more numbers in [0, 1]; got {correlations}")
    n = checks.whole_number(len(rho) if n is None else n, "n", least=len(rho))
    m = checks.whole_number(len(rho) if m is None else m, "m", least=len(rho))
    if not 1 <= checks.positive(condition, "condition") <= 1e12:
        raise InputError(f"condition must be between 1 and 1e12; got {condition}")
    check_problem_size(n, m)
    random = np.random.default_rng(seed)
    P, Q = (
        _orthogonal(random, k) * np.geomspace(1, condition**-0.5, k) @ _orthogonal(random, k)
        for k in (n, m)
    )
    return Problem(P[:, : len(rho)] * rho @ Q[:, : len(rho)].T, P @ P.T, Q @ Q.T)


def check_problem_size(n: int, m: int) -> None:
    checks.fits_in_memory(
        100 * (n**2 + m**2), f"a problem with n = {n:,} and m = {m:,}", "choose a smaller one"
    )


def _orthogonal(random: np.random.Generator, size: int) -> np.ndarray:
    return _ridged_qr(random.standard_normal((size, size)), 0.0)[0]


def _ridged_qr(root: np.ndarray, ridge: float) -> tuple[np.ndarray, np.ndarray]:
    """root = QR, where RᵀR = rootᵀroot + ridge·I and R has a positive diagonal."""
    stacked = np.vstack([root, np.sqrt(ridge) * np.eye(root.shape[1])]) if ridge else root
    span, factor = np.linalg.qr(stacked)
    signs = np.sign(np.diag(factor))
    return span[: len(root)] * signs, factor * signs[:, None]


def refuse_forced_correlations(
    freedom: int, ranks: list[int], ridges: list[float], shape: str
) -> None:
    """`freedom` is the dimension of the space of variates: the rows, less one if centred."""
    unridged = [rank for rank, ridge in zip(ranks, ridges, strict=True) if ridge == 0]
    if unridged and sum(unridged) + (len(unridged) == 1) > freedom:
        raise TooFewRowsError(
            f"too few rows: with {shape}, the shape alone "
            "forces correlations of 1. Set a ridge for both views (such as ridge=0.1), "
            "use fewer columns, or add rows"
        )


def _symmetric(matrix: np.ndarray, name: str) -> np.ndarray:
    scale = np.sqrt(np.abs(np.diag(matrix)))
    if (np.abs(matrix - matrix.T) > 1e-6 * np.outer(scale, scale)).any():
        raise InputError(f"{name} must be symmetric positive definite, and is not symmetric")
    return (matrix + matrix.T) / 2


def _cholesky(matrix: np.ndarray, name: str) -> np.ndarray:
    root, failed = scipy.linalg.lapack.dpotrf(np.asarray(matrix, dtype=np.float64))
    if failed or condition_of(root) * EPS > 0.1:
        eigenvalues = np.linalg.eigvalsh(matrix)
        raise InputError(
            f"{name} is not positive definite: its eigenvalues run from {eigenvalues[0]:.3g} to "
            f"{eigenvalues[-1]:.3g}. Remove dependent columns or add a ridge"
        )
    return root
