"""CCA of a stream, learnt by a flow, in memory that grows only linearly with the columns."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from ..core import checks
from ..core.checks import InputError
from ..core.precision import float64
from ..flows.catalogue import flow as named_flow
from ..flows.rules import Flow, Logarithmic
from ..learning import online
from ..learning.learn import Optimizer
from ..problems.basis import leading_signs
from ..problems.moments import paired_rows
from ..problems.problem import Problem, TooFewRowsError, solve
from .base import TwoViews, best_within, fitted, seed_from

# Spare columns widen the gap that sets the rate of learning.
_SPARE_COLUMNS = 3
_QUEUED_BYTES = 2**25


class DivergenceError(ArithmeticError):
    """A learner's weights ran away. It keeps its last good state."""


class _Pairs(NamedTuple):
    correlations: np.ndarray
    x: np.ndarray
    y: np.ndarray
    x_mean: np.ndarray
    y_mean: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Model:
    p: int
    flow: str | Flow
    optimizer: Optimizer
    rate: float
    batch_size: int
    learner: online.Learner
    waiting: tuple[np.ndarray, ...]  # rows that do not yet fill a batch

    @property
    def rows(self) -> int:
        return int(self.learner.rows) + len(self.waiting[0])

    def fed(self, X: np.ndarray, Y: np.ndarray) -> "_Model":
        """Batches are cut from the stream, so the result does not depend on the calls' sizes."""
        size, held = self.batch_size, len(self.waiting[0])
        head = min(-held % size, len(X))
        joined = tuple(np.vstack([a, b[:head]]) for a, b in zip(self.waiting, (X, Y), strict=True))
        batches: list[Any] = [(X[k : k + size], Y[k : k + size]) for k in range(head, len(X), size)]
        batches = [joined] * bool(held) + batches
        waiting = batches.pop() if len(batches[-1][0]) < size else (X[:0], Y[:0])
        learner = self._learnt(batches, size)
        return dataclasses.replace(self, learner=learner, waiting=tuple(map(np.array, waiting)))

    @float64()
    def _learnt(self, batches: list[Any], rows: int) -> online.Learner:
        flow, learner = _flow_of(self.flow), self.learner
        queue = max(
            1, _QUEUED_BYTES // (8 * self.batch_size * sum(a.shape[1] for a in self.waiting))
        )
        for number, batch in enumerate(batches, 1):
            learner = online.learn_batch(flow, self.optimizer, self.rate, learner, batch, rows)
            if number % queue == 0 and learner.diverged:  # waiting here bounds the memory
                break
        return jax.tree.map(np.asarray, learner)

    @functools.cached_property
    def pairs(self) -> _Pairs:
        """Order the learnt columns by a small CCA of their running moments."""
        if self.rows < 2:
            raise TooFewRowsError("CCA needs at least 2 rows; got 1 sample")
        learner, held = self.learner, len(self.waiting[0])
        if held:
            padded = tuple(np.pad(a, [(0, self.batch_size - held), (0, 0)]) for a in self.waiting)
            learner = self._learnt([padded], held)
        width = len(learner.moments) // 2
        x_gram, y_gram = learner.moments[:width, :width], learner.moments[width:, width:]
        if min(np.trace(x_gram), np.trace(y_gram)) == 0:
            raise InputError("every column of X, or of Y, has been constant so far")

        def problem(ridge: float) -> Problem:
            grams = (
                gram + ridge * np.trace(gram) / width * np.eye(width) for gram in (x_gram, y_gram)
            )
            return Problem(learner.moments[:width, width:], *grams)

        # The ridge keeps spare columns that have shrunk to noise out of the choice.
        chosen = solve(problem(0.04), self.p)
        found = best_within(problem(1e-10), chosen.x, chosen.y)
        x, y = np.dot(learner.average[0], found.x), np.dot(learner.average[1], found.y)
        signs = leading_signs(x)
        scales = [view.scale(learner.rows) for view in learner.views]
        x, y = (
            w * signs / np.where(s > 0, s, np.inf)[:, None]
            for w, s in zip((x, y), scales, strict=True)
        )
        x_mean, y_mean = (view.shift + view.offset for view in learner.views)
        return _Pairs(np.minimum(found.correlations, 1), x, y, x_mean, y_mean)

    def project(self, side: int, rows: np.ndarray) -> np.ndarray:
        pairs = self.pairs
        return (rows - pairs.y_mean) @ pairs.y if side else (rows - pairs.x_mean) @ pairs.x


class StreamingCCA(TwoViews):
    """Ordered canonical pairs from one pass over shuffled rows, with no covariance matrix.

    `flow` is a name or a Euclidean flow, other than a logarithmic one. `learning_rate`
    multiplies a step that is set from the data. `optimizer` makes an optax optimiser from
    a learning rate; the default is SGD with momentum.

    `correlations_` are running estimates, each batch measured before it is learnt from,
    so they lag behind the weights. Each pair's largest standardised X weight is positive.
    """

    x_mean_ = fitted("pairs.x_mean", "The running mean of each column of X.")
    y_mean_ = fitted("pairs.y_mean", "The same for Y.")
    n_samples_seen_ = fitted("rows", "The number of rows so far.")

    def __init__(
        self,
        n_components: int = 2,
        *,
        flow: str | Flow = "ey",
        batch_size: int = 100,
        learning_rate: float = 1.0,
        optimizer: Optimizer | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.flow = flow
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.optimizer = optimizer
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Start afresh, and make one pass over the rows in a random order."""
        self._forget()
        X, Y = paired_rows(*self._checked(X, y, reset=True))
        order = np.random.default_rng(seed_from(self.random_state)).permutation(len(X))
        height = max(1, _QUEUED_BYTES // (4 * (X[0].nbytes + Y[0].nbytes)))
        for rows in np.split(order, range(height, len(X), height)):
            self._feed(X[rows], Y[rows])
        self._model.pairs  # noqa: B018  (a fit that cannot be made fails here)
        return self

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Learn from the next rows of the stream, in the order given."""
        self._feed(*paired_rows(*self._checked(X, y, reset=not self.__sklearn_is_fitted__())))
        return self

    def _feed(self, X: np.ndarray, Y: np.ndarray) -> None:
        rate = checks.positive(self.learning_rate, "learning_rate")
        model = self._model if self.__sklearn_is_fitted__() else self._begun(X, Y)
        model = dataclasses.replace(model, rate=rate).fed(X, Y)
        if not model.learner.diverged:
            self._model = model
            return
        learner = model.learner._replace(diverged=np.array(False))
        self._model = dataclasses.replace(
            model, learner=learner, waiting=(X[:0].copy(), Y[:0].copy())
        )
        raise DivergenceError(
            f"the learner diverged after row {self._model.rows:,}, and keeps its state from there. "
            "Lower learning_rate (and fit again), or use the default flow"
        )

    @float64()
    def _begun(self, X: np.ndarray, Y: np.ndarray) -> _Model:
        flow, optimizer = _flow_of(self.flow), self.optimizer or online.momentum
        if isinstance(flow, Logarithmic):
            raise InputError(f"StreamingCCA cannot start {flow.name}, which inverts S; `learn` can")
        p = checks.pair_count(self.n_components, X.shape[1], Y.shape[1], "n_components")
        # The paper's flows diverge on a column that has no correlation to hold it.
        width = min(p + _SPARE_COLUMNS * (flow.limit_scale(p) is None), X.shape[1], Y.shape[1])
        learner = online.begin((X[0], Y[0]), width, optimizer, seed_from(self.random_state))
        size = checks.whole_number(self.batch_size, "batch_size", 2)
        return _Model(p, self.flow, optimizer, 1.0, size, learner, (X[:0], Y[:0]))


@functools.cache
def _flow_of(flow: str | Flow) -> Flow:
    return flow if isinstance(flow, Flow) else named_flow(flow)
