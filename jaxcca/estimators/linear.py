"""Linear CCA."""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from ..core import checks
from ..core.checks import InputError
from ..flows.flow import Flow
from ..problems.basis import leading_signs
from ..problems.moments import Moments
from ..problems.problem import Problem, solve
from ..problems.views import paired_rows
from .base import RandomState, TwoViews, column_correlations, fitted, seed_from, solve_by_flow
from .inference import overall_tests, sequential_tests
from .permutation import objective_p_values, wilks_p_values


class _Pairs(NamedTuple):
    correlations: np.ndarray
    objective: np.ndarray
    x: np.ndarray
    y: np.ndarray
    x_loadings: np.ndarray
    y_loadings: np.ndarray
    x_redundancy: np.ndarray
    y_redundancy: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Model:
    """All that follows from the moments, computed when first needed."""

    moments: Moments
    n_components: int | None
    ridge: float | tuple[float, float]
    solver: str | Flow
    seed: int

    @functools.cached_property
    def problem(self) -> Problem:
        return Problem.from_moments(self.moments, self.ridge)

    @functools.cached_property
    def ranks(self) -> tuple[int, int]:
        """Without a ridge, the problem has already lost its dependent columns."""
        problem, (x_ridge, y_ridge) = self.problem, checks.per_view(self.ridge, "ridge")
        return (
            self.moments.rank(0) if x_ridge else problem.n,
            self.moments.rank(1) if y_ridge else problem.m,
        )

    @functools.cached_property
    def pairs(self) -> _Pairs:
        problem, moments = self.problem, self.moments
        p = min(self.ranks) if self.n_components is None else self.n_components
        p = checks.pair_count(p, *self.ranks, "n_components")
        exact = self.solver == "exact"
        found = solve(problem, p) if exact else solve_by_flow(problem, p, self.solver, self.seed)
        # The root stands in for the centred rows: it has the same cross-products.
        roots = [
            moments.root[:, moments.columns(side)] / np.sqrt(moments.rows - 1) for side in (0, 1)
        ]
        weights = [self.in_data_units(0, found.x), self.in_data_units(1, found.y)]
        variates = [root @ w for root, w in zip(roots, weights, strict=True)]
        objective = correlations = np.minimum(found.correlations, 1)
        if np.any(self.ridge):
            correlations = column_correlations(*variates)
            spreads = [np.where(s > 0, s, 1) for s in np.linalg.norm(variates, axis=1)]
            weights, variates = (
                [a / s for a, s in zip(k, spreads, strict=True)] for k in (weights, variates)
            )
        loadings, redundancy = [], []
        for side in (0, 1):
            scale = moments.scale(side)
            loadings.append(
                np.clip(
                    (roots[side] / np.where(scale > 0, scale, np.inf)).T @ variates[side], -1, 1
                )
            )
            redundancy.append(
                (loadings[side] ** 2).sum(axis=0) / np.count_nonzero(scale) * correlations**2
            )
        signs = leading_signs(loadings[0])
        x, y, x_loadings, y_loadings = (a * signs for a in weights + loadings)
        return _Pairs(correlations, objective, x, y, x_loadings, y_loadings, *redundancy)

    @functools.cached_property
    def tests(self) -> pd.DataFrame:
        if np.any(self.ridge):
            raise AttributeError(
                "the classical tests do not hold with a ridge; use permutation_test"
            )
        return sequential_tests(
            self.problem.basis.correlations, self.moments.rows, *self.problem.A.shape
        )

    @property
    def statistics(self) -> pd.DataFrame:
        return overall_tests(self.tests, self.moments.rows, *self.problem.A.shape)

    @property
    def x_mean(self) -> np.ndarray:
        return self.moments.mean[self.moments.columns(0)]

    @property
    def y_mean(self) -> np.ndarray:
        return self.moments.mean[self.moments.columns(1)]

    def in_data_units(self, side: int, weights: np.ndarray) -> np.ndarray:
        """Columns that were left out get the weight zero."""
        assert self.problem.views is not None
        view = self.problem.views[side]
        full = np.zeros((len(view.names), weights.shape[1]))
        full[view.kept] = weights / view.scale[:, None]
        return full

    def project(self, side: int, rows: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        weights = (self.pairs.x, self.pairs.y)[side] if weights is None else weights
        columns = self.moments.columns(side)
        shift, offset = self.moments.shift[columns], self.moments.offset[columns]
        return (rows - shift) @ weights - offset @ weights

    def whitened(self, side: int, rows: np.ndarray) -> np.ndarray:
        """A view's principal components, of length 1 or as much shorter as the ridge makes them."""
        assert self.problem.views is not None
        view, rank = self.problem.views[side], self.ranks[side]
        root = self.moments.root[:, self.moments.columns(side)][:, view.kept] / view.scale
        _, lengths, axes = np.linalg.svd(root, full_matrices=False)
        basis = self.project(side, rows, self.in_data_units(side, axes[:rank].T / lengths[:rank]))
        # Nearly dependent columns leave the basis a little short of orthonormal.
        basis = basis @ np.linalg.inv(np.linalg.cholesky(basis.T @ basis)).T
        variances = lengths[:rank] ** 2 / (len(rows) - 1)
        shrinkage = variances / (variances + checks.per_view(self.ridge, "ridge")[side])
        return basis * np.sqrt(shrinkage / shrinkage[0])


class CCA(TwoViews):
    """Canonical correlation analysis of two views, X and Y.

    `n_components` defaults to all the pairs that there are. `ridge`, one number or one for
    each view, is added to the diagonal of each correlation matrix. `solver` is "exact", a
    flow, or a flow's name.

    Signs follow one rule: each X variate correlates positively with the column of X that
    it correlates with most, and its Y variate correlates positively with it.
    """

    objective_ = fitted(
        "pairs.objective", "What was maximised. With a ridge, below the correlation."
    )
    x_loadings_ = fitted("pairs.x_loadings", "Correlations of X's columns with X's variates.")
    y_loadings_ = fitted("pairs.y_loadings", "The same for Y.")
    x_redundancy_ = fitted(
        "pairs.x_redundancy", "X's standardised variance that each Y variate explains."
    )
    y_redundancy_ = fitted("pairs.y_redundancy", "The same for Y.")
    x_mean_ = fitted("x_mean", "The mean of each column of X.")
    y_mean_ = fitted("y_mean", "The same for Y.")
    n_samples_seen_ = fitted("moments.rows", "The number of rows so far.")
    problem_ = fitted("problem", "The standardised problem, for `survey` and the rest.")
    tests_ = fitted("tests", "Sequential tests, a row for each pair. Not with a ridge.")
    statistics_ = fitted(
        "statistics", "The Wilks, Pillai, Hotelling and Roy tests. Not with a ridge."
    )

    def __init__(
        self,
        n_components: int | None = None,
        *,
        ridge: float | tuple[float, float] = 0.0,
        solver: str | Flow = "exact",
        random_state: RandomState = 0,
    ) -> None:
        self.n_components = n_components
        self.ridge = ridge
        self.solver = solver
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        self._forget()
        model = self._model_of(Moments.of(*self._checked(X, y, reset=True)))
        model.pairs  # noqa: B018  (a fit that cannot be made fails here)
        self._model = model
        return self

    def partial_fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Add rows. The result equals that of one `fit` of all rows, and is solved when read."""
        first = not self.__sklearn_is_fitted__()
        moments = Moments.of(*self._checked(X, y, reset=first))
        self._model = self._model_of(moments if first else self._model.moments.merge(moments))
        return self

    def permutation_test(self, X: ArrayLike, y: ArrayLike, n_permutations: int = 999) -> np.ndarray:
        """For each fitted pair, the p-value that it and all later correlations are zero.

        X and y are the rows of the fit. The rows must be independent, but need not be normal.
        The statistic is Wilks' Λ, or with a ridge the pair's objective.
        """
        check_is_fitted(self)
        count = checks.whole_number(n_permutations, "n_permutations")
        pairs = len(self.correlations_)
        X, y = self._checked(X, y, reset=False)
        views = paired_rows(X, y)
        model = dataclasses.replace(self._model, moments=Moments.of(X, y))
        if pairs > min(model.ranks):
            raise InputError("these rows have fewer canonical pairs than the fit")
        test = objective_p_values if np.any(model.ridge) else wilks_p_values
        x_basis, y_basis = map(model.whitened, (0, 1), views)
        return test(x_basis, y_basis, pairs, count, seed_from(self.random_state))

    def _model_of(self, moments: Moments) -> _Model:
        return _Model(
            moments, self.n_components, self.ridge, self.solver, seed_from(self.random_state)
        )
