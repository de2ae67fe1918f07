"""What the three estimators share: scikit-learn's conventions, and the way pairs are reported."""

import operator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from ..core.checks import InputError
from ..core.tolerances import EPS
from ..flows.flow import Flow
from ..problems.problem import Problem, Solution, solve
from ..problems.views import as_columns, column_names, is_frame, paired_rows, rounding_of

RandomState = int | np.random.RandomState | None

_FLOW_STARTS = 8


class Variates(NDArrayOperatorsMixin, tuple):  # type: ignore[misc]
    """A pair that unpacks to both views' variates, and otherwise acts as the array of X's.

    The next step of a Pipeline thus gets X's variates, and may index them or compute with them.
    """

    x, y = property(operator.itemgetter(0)), property(operator.itemgetter(1))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.x, dtype=dtype, copy=copy)

    def __getitem__(self, key: Any) -> np.ndarray:  # type: ignore[override]
        return super().__getitem__(key) if isinstance(key, int) else self.x[key]

    def __len__(self) -> int:
        return len(self.x)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.x, name)


def fitted(path: str, doc: str) -> Any:
    """A fitted attribute, read from the estimator's `_model`."""

    def get(estimator: "TwoViews") -> object:
        check_is_fitted(estimator)
        return operator.attrgetter(path)(estimator._model)

    return property(get, doc=doc)


class _FitTransform:
    """Kept apart from TransformerMixin, which would wrap this method and undo its `Variates`."""

    def fit_transform(self: Any, X: ArrayLike, y: ArrayLike | None = None) -> ArrayLike:
        """Both views' `Variates`, or after `set_output` a frame of X's, which keeps its names."""
        u, v = self.fit(X, y).transform(X, y)
        return u if is_frame(u) else Variates((u, v))  # type: ignore[abstract]


class TwoViews(_FitTransform, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A subclass keeps its fit in `_model`, which has `project(side, rows)`."""

    _model: Any

    correlations_ = fitted("pairs.correlations", "The correlation of each pair of variates.")
    x_weights_ = fitted("pairs.x", "A column for each pair, giving variates of variance 1.")
    y_weights_ = fitted("pairs.y", "The same for Y.")

    def transform(
        self, X: ArrayLike, y: ArrayLike | None = None
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The variates of X, or those of X and of Y."""
        if y is not None:
            return self._both_variates(X, y)
        check_is_fitted(self)
        return self._model.project(0, as_columns(self._checked_x(X, reset=False), "X"))

    def score(self, X: ArrayLike, y: ArrayLike) -> float:
        """The mean correlation of the pairs of variates, on these rows."""
        u, v = self._both_variates(X, y)
        if not (varying(u) & varying(v)).all():
            raise InputError(
                f"a variate is constant on these {len(u)} row(s), so it has no correlation. "
                "Score more rows at once, as with cv=5 in place of leave-one-out"
            )
        return float(column_correlations(u - u.mean(axis=0), v - v.mean(axis=0)).mean())

    def _both_variates(self, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self)
        x_rows, y_rows = paired_rows(*self._checked(X, y, reset=False))
        return self._model.project(0, x_rows), self._model.project(1, y_rows)

    def _checked(
        self, X: ArrayLike, y: ArrayLike | None, *, reset: bool
    ) -> tuple[ArrayLike, ArrayLike]:
        """Check the columns. The views keep their own types, which tell precision and labels."""
        if y is None:
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        X, y = self._checked_x(X, reset=reset), _as_view(y, ensure_2d=False)
        names = column_names(y, "Y")
        if reset:
            self.y_names_, self._y_named = names, is_frame(y)
        elif len(names) != len(self.y_names_) or (
            is_frame(y) and self._y_named and names != self.y_names_
        ):
            raise InputError(_other_columns("Y", names, self.y_names_))
        return X, y

    def _checked_x(self, X: ArrayLike, *, reset: bool) -> ArrayLike:
        X = _as_view(X, ensure_2d=True)
        if is_frame(X) and not reset:
            # scikit-learn does not name reordered columns, and overlooks numbered ones.
            names = column_names(X, "X")
            if names != self.x_names_ and sorted(names) == sorted(self.x_names_):
                raise InputError(
                    "The feature names should match those that were passed during fit.\n"
                    "Feature names must be in the same order as they were in fit.\n"
                    + _other_columns("X", names, self.x_names_)
                )
        validate_data(self, X, reset=reset, skip_check_array=True)
        if reset:
            self.x_names_: tuple[str, ...] = column_names(X, "X")
        return X

    def _forget(self) -> None:
        if self.__sklearn_is_fitted__():
            del self._model

    @property
    def _n_features_out(self) -> int:
        return len(self.correlations_)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags


def _other_columns(label: str, names: tuple[str, ...], expected: tuple[str, ...]) -> str:
    return f"{label} has columns {names}, but the fit had {expected}; select those, in that order"


def _as_view(view: ArrayLike, *, ensure_2d: bool) -> ArrayLike:
    if type(view) is np.ndarray and view.dtype.kind == "f" and view.ndim == 2 and view.size:
        return view  # scikit-learn's check costs more than a streaming step
    shape = getattr(view, "shape", ())
    labelled = is_frame(view) or hasattr(view, "name")
    own_type = labelled or (isinstance(view, np.ndarray) and view.dtype.kind in "mM")
    if np.ma.is_masked(view) or (
        1 + ensure_2d <= len(shape) <= 2 and all(shape) and (own_type or rounding_of(view)[0] > EPS)
    ):
        return view
    return check_array(
        view, dtype=[np.float64, np.float32], ensure_2d=ensure_2d, ensure_all_finite=False
    )


def varying(variates: np.ndarray) -> np.ndarray:
    """Which variates, of variance 1 in training, differ between rows by more than rounding."""
    return np.ptp(variates, axis=0) > 1e-12 * np.maximum(1, np.abs(variates[0]))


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


def seed_from(random_state: RandomState) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))
