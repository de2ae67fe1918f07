"""What the three estimators share: scikit-learn's conventions, and the way pairs are reported."""

import operator
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from ..core.checks import InputError
from ..flows.rules import Flow
from ..problems.moments import as_columns, column_names
from ..problems.problem import Problem, Solution, solve

_FLOW_STARTS = 8


class Variates(NamedTuple):
    """Both views' variates. As an array it is X's, so that a Pipeline can pass it on."""

    x: Any
    y: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.x, dtype=dtype, copy=copy)


def fitted(path: str, doc: str) -> Any:
    """A fitted attribute, read from the estimator's `_model`."""

    def get(estimator: Any) -> Any:
        check_is_fitted(estimator)
        return operator.attrgetter(path)(estimator._model)

    return property(get, doc=doc)


class TwoViews(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A subclass keeps its fit in `_model`, which has `project(side, rows)`."""

    _model: Any

    correlations_ = fitted("pairs.correlations", "The correlation of each pair of variates.")
    x_weights_ = fitted("pairs.x", "A column for each pair, giving variates of variance 1.")
    y_weights_ = fitted("pairs.y", "The same for Y.")

    def transform(self, X: Any, y: Any = None) -> Any:
        """The variates of X, or those of X and of Y."""
        check_is_fitted(self)
        X, y = self._checked(X, y, reset=False)
        u = self._model.project(0, as_columns(X, "X"))
        return u if y is None else (u, self._model.project(1, as_columns(y, "Y")))

    def fit_transform(self, X: Any, y: Any = None) -> Variates:
        return Variates(*self.fit(X, y).transform(X, y))

    def score(self, X: Any, y: Any) -> float:
        """The mean correlation of the pairs of variates, on these rows."""
        u, v = (
            np.asarray(part) - np.mean(np.asarray(part), axis=0) for part in self.transform(X, y)
        )
        return float(column_correlations(u, v).mean())

    def _checked(self, X: Any, y: Any, *, reset: bool) -> tuple[Any, Any]:
        """Check shapes and names. The views keep their own types, which tell their precision."""
        if y is None and reset:
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        X = _as_view(X, ensure_2d=True)
        validate_data(self, X, reset=reset, skip_check_array=True)
        if y is None:
            return X, None
        y = _as_view(y, ensure_2d=False)
        if len(X) != len(y):
            raise InputError(f"X has {len(X)} rows and Y has {len(y)}; they must be paired")
        names, named = column_names(y, "Y"), hasattr(y, "columns")
        if reset:
            self.x_names_, self.y_names_, self._y_named = column_names(X, "X"), names, named
        elif len(names) != len(self.y_names_) or (
            named and self._y_named and names != self.y_names_
        ):
            raise InputError(f"Y has columns {names}, but the fit had {self.y_names_}")
        return X, y

    def _forget(self) -> None:
        if self.__sklearn_is_fitted__():
            del self._model

    @property
    def _n_features_out(self) -> int:
        return len(self.correlations_)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags


def _as_view(view: Any, *, ensure_2d: bool) -> Any:
    plain = type(view) is np.ndarray and view.dtype.kind == "f" and view.ndim == 2 and view.size
    if plain or np.ma.is_masked(view) or (hasattr(view, "iloc") and view.ndim >= 1 + ensure_2d):
        return view  # scikit-learn's check costs more than a streaming step
    return check_array(
        view, dtype=[np.float64, np.float32], ensure_2d=ensure_2d, ensure_all_finite=False
    )


def column_correlations(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Of centred columns; zero where one of them is constant."""
    lengths = np.linalg.norm(u, axis=0) * np.linalg.norm(v, axis=0)
    return np.clip((u * v).sum(axis=0) / np.where(lengths > 0, lengths, 1), -1, 1)


def best_within(problem: Problem, x: np.ndarray, y: np.ndarray) -> Solution:
    """The canonical pairs inside the spans of x and y (the Rayleigh-Ritz step)."""
    inner = solve(Problem(x.T @ problem.A @ y, x.T @ problem.B @ x, y.T @ problem.C @ y))
    return Solution(inner.correlations, x @ inner.x, y @ inner.y)


def solve_by_flow(problem: Problem, p: int, solver: str | Flow, seed: int) -> Solution:
    """Integrate a flow to the leading subspace. A flow given by name is Riemannian."""
    from ..analysis.survey import survey
    from ..flows.catalogue import flow as named_flow
    from ..flows.starts import sample

    flow = solver if isinstance(solver, Flow) else named_flow(solver, "riemannian")
    runs = survey(flow, problem, *sample(problem, p, _FLOW_STARTS, seed=seed), tol=1e-10)
    if not runs.optimal.any():
        found = ", ".join(sorted(set(runs.outcome)))
        raise InputError(
            f"solver {flow.name!r} did not find the leading pairs ({found}); use 'exact'"
        )
    best = runs.optimal.argmax()
    return best_within(problem, runs.x[best], runs.y[best])


def seed_from(random_state: Any) -> int:
    from sklearn.utils import check_random_state

    return int(check_random_state(random_state).randint(2**31 - 1))
