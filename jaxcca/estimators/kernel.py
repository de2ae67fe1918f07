"""Kernel CCA."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
import scipy.linalg
import scipy.optimize
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from ..core import checks
from ..core.checks import InputError
from ..flows.flow import Flow
from ..problems.basis import leading_signs
from ..problems.problem import Problem, Solution, TooFewRowsError, refuse_forced_correlations, solve
from ..problems.views import paired_rows, rounding_of
from .base import (
    RandomState,
    TwoViews,
    best_within,
    column_correlations,
    fitted,
    seed_from,
    solve_by_flow,
    varying,
)
from .features import Features, Kernel, KernelKind

Setting = TypeVar("Setting")
PerView: TypeAlias = Setting | tuple[Setting, Setting]

_DEFAULT_PAIRS = 2
_EXACT_ROWS, _DEFAULT_RANK = 3000, 500
_CHUNK_ROWS = 4096


class _Pairs(NamedTuple):
    correlations: np.ndarray
    objective: np.ndarray
    x: np.ndarray
    y: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Model:
    pairs: _Pairs
    features: tuple[Features, ...]
    offsets: tuple[np.ndarray, ...]  # the training means of the variates
    x_variates: np.ndarray
    y_variates: np.ndarray
    problem: Problem
    ridge: tuple[float, ...]

    @property
    def gamma(self) -> tuple[float, ...]:
        return tuple(features.kernel.gamma for features in self.features)

    def project(self, side: int, rows: np.ndarray) -> np.ndarray:
        features, dual = self.features[side], (self.pairs.x, self.pairs.y)[side]
        return _evaluate(features, dual[features.indices], rows) - self.offsets[side]


class KernelCCA(TwoViews):
    """CCA in the feature spaces of two kernels.

    `kernel` is "linear", "rbf", "poly", "homogeneous", "precomputed", or a function
    `k(A, B)` that returns a Gram matrix. It, `gamma`, `degree`, `coef0`, `ridge` and
    `standardize` are each one value, or a pair for X and Y. `n_components` defaults to two
    pairs, or one where there is only one.

    With `standardize="auto"` the kernel sees standardised columns, unless it is stated in the
    data's own units: by a `gamma`, a function or "precomputed".

    `ridge` is added to the features' covariance. By default it leaves each view √rows
    effective degrees of freedom. `rank` is the number of random rows that span the
    features: by default all of them up to 3,000 rows, and 500 beyond that.
    The weights are dual coefficients, one for each training row.
    """

    objective_ = fitted("pairs.objective", "The regularised correlation that was maximised.")
    x_variates_ = fitted("x_variates", "The variates of the training rows of X.")
    y_variates_ = fitted("y_variates", "The same for Y.")
    gamma_ = fitted("gamma", "The γ of each view.")
    ridge_ = fitted("ridge", "The ridge of each view.")
    problem_ = fitted("problem", "The problem in feature coordinates, for `survey` and the rest.")

    def __init__(
        self,
        n_components: int | None = None,
        *,
        kernel: PerView[KernelKind] = "rbf",
        gamma: PerView[float | None] = None,
        degree: PerView[int] = 3,
        coef0: PerView[float] = 1.0,
        ridge: PerView[float | None] = None,
        standardize: PerView[bool | str] = "auto",
        center: bool = True,
        rank: int | None = None,
        solver: str | Flow = "exact",
        random_state: RandomState = 0,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.ridge = ridge
        self.standardize = standardize
        self.center = center
        self.rank = rank
        self.solver = solver
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        self._forget()
        given, seed = self._checked(X, y, reset=True), seed_from(self.random_state)
        views, roundings = paired_rows(*given), tuple(map(rounding_of, given))
        rows = len(views[0])
        if rows < 2:
            raise TooFewRowsError("CCA needs at least 2 rows; got 1 sample")
        features = self._features(views, roundings, seed)
        problem, ridges = self._problem(features, views)
        p = (
            min(_DEFAULT_PAIRS, *problem.A.shape)
            if self.n_components is None
            else self.n_components
        )
        p = checks.pair_count(p, problem.n, problem.m, "n_components")
        exact = self.solver == "exact"
        found = _leading(problem, p) if exact else solve_by_flow(problem, p, self.solver, seed)

        coefficients = features[0].dual(found.x), features[1].dual(found.y)
        values = np.array(list(map(_evaluate, features, coefficients, views)))
        offsets = values.mean(axis=1, keepdims=True) * self.center
        spreads = np.linalg.norm(values - offsets, axis=1, keepdims=True) / np.sqrt(rows - 1)
        # Centring can leave one feature with no variance, and so one pair fewer.
        real = (spreads >= 1e-9).all(axis=(0, 1))
        if real.sum() < (self.n_components or 1):
            raise InputError(
                f"n_components = {p} is too large: the kernels give {real.sum()} pair(s)"
            )
        values, offsets, spreads = (part[..., real] for part in (values, offsets, spreads))
        factors = leading_signs(values[0] - offsets[0]) / spreads
        variates, duals = (values - offsets) * factors, np.zeros(values.shape)
        for side in (0, 1):
            duals[side, features[side].indices] = coefficients[side][:, real] * factors[side]
        centred = ((part - part.mean(axis=0)) * varying(part) for part in variates)
        pairs = _Pairs(
            column_correlations(*centred), np.minimum(found.correlations[real], 1), *duals
        )
        means = tuple((offsets * factors)[:, 0])
        self._model = _Model(pairs, features, means, variates[0], variates[1], problem, ridges)
        return self

    def _features(
        self, views: tuple[np.ndarray, ...], roundings: tuple[np.ndarray, ...], seed: int
    ) -> tuple[Features, ...]:
        rows = len(views[0])
        default = rows if rows <= _EXACT_ROWS else _DEFAULT_RANK
        rank = min(rows, default if self.rank is None else checks.whole_number(self.rank, "rank"))
        checks.fits_in_memory(160 * rank**2, f"kernel CCA of rank {rank:,}", "lower rank")
        names = "kernel", "gamma", "degree", "coef0", "standardize"
        settings = [checks.per_view(getattr(self, name), name) for name in names]
        features = []
        for view, rounding, *own in zip(views, roundings, *settings, strict=True):
            kernel = Kernel.for_rows(view, rounding, *own, center=self.center)
            features.append(Features.spanning(kernel, view, rounding, rank, seed))
        return tuple(features)

    def _problem(
        self, features: tuple[Features, ...], views: tuple[np.ndarray, ...]
    ) -> tuple[Problem, tuple[float, ...]]:
        rows, n = len(views[0]), len(features[0].indices)
        shift, total, scatter = None, 0.0, 0.0
        for part in _chunks(rows):
            chunk = np.hstack([features[0](views[0][part]), features[1](views[1][part])])
            shift = chunk.mean(axis=0) * self.center if shift is None else shift
            chunk -= shift
            total, scatter = total + chunk.sum(axis=0), scatter + chunk.T @ chunk
        joint = np.asarray(scatter)
        if self.center and rows > _CHUNK_ROWS:
            joint -= np.outer(total, total / rows)
        joint /= rows - 1
        covariances, ridges = (joint[:n, :n], joint[n:, n:]), []
        for name, feature, covariance, ridge in zip(
            "XY", features, covariances, checks.per_view(self.ridge, "ridge"), strict=True
        ):
            if np.trace(covariance) <= 1e-24 * feature.factor[0, 0] ** 2:
                raise InputError(f"the kernel of {name} is constant over the rows")
            chosen = _default_ridge(covariance, rows) if ridge is None else ridge
            ridges.append(checks.positive(chosen, "ridge", or_zero=True))
            # Centring can leave a direction with no variance at all.
            covariance[np.diag_indices_from(covariance)] += max(
                chosen, 1e-13 * np.trace(covariance)
            )
        ranks = [len(covariance) for covariance in covariances]
        shape = f"{rows} rows and kernels of rank {ranks[0]} + {ranks[1]}"
        refuse_forced_correlations(rows - bool(self.center), ranks, ridges, shape)
        return Problem(joint[:n, n:], *covariances), tuple(ridges)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        of_x = self.kernel[0] if isinstance(self.kernel, tuple | list) else self.kernel
        tags.input_tags.pairwise = isinstance(of_x, str) and of_x == "precomputed"
        return tags


def _chunks(rows: int) -> Iterator[slice]:
    return (slice(first, first + _CHUNK_ROWS) for first in range(0, rows, _CHUNK_ROWS))


def _evaluate(features: Features, dual: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.vstack(
        [features.kernel(rows[part], features.landmarks) @ dual for part in _chunks(len(rows))]
    )


def _default_ridge(covariance: np.ndarray, rows: int) -> float:
    """Unrelated views then show correlations that fall, as rows^(−1/4), towards zero."""
    variances = np.maximum(np.linalg.eigvalsh(covariance), 0)
    low, high = np.log(variances.sum() * np.array([1e-6, 1]))

    def excess(log_ridge: float) -> float:
        return (variances / (variances + np.exp(log_ridge))).sum() - np.sqrt(rows)

    return float(np.exp(low if excess(low) <= 0 else scipy.optimize.brentq(excess, low, high)))


def _leading(problem: Problem, p: int) -> Solution:
    """`solve`, without the full SVD where few of many pairs are wanted."""
    if min(problem.A.shape) < max(300, 5 * p):
        return solve(problem, p)
    coherence = problem.coherence()
    values, right = scipy.linalg.eigh(
        coherence.T @ coherence, subset_by_index=(problem.m - p, problem.m - 1)
    )
    if values[0] < 1e-6 * values[-1]:  # squaring has cost the small pairs their accuracy
        return solve(problem, p)
    x, y = map(scipy.linalg.solve_triangular, problem.roots, (coherence @ right, right))
    return best_within(problem, x, y)
