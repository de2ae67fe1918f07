"""One step of the streaming learner: standardise, precondition, update and average.

The step of a Euclidean flow is limited by the top eigenvalue of B, which in real data is
often far above the rest. So the learner tracks the few leading principal axes of each
view and shortens the step along those alone: a low-rank stand-in for the Riemannian metric.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..engine.algebra import select
from ..flows.rules import Flow, State
from .learn import Optimizer, update
from .minibatch import estimate_rule

_AXES = 6
# The step falls as 1/√(1 + steps/100), from this share of the stability limit.
_STEP, _DECAY_STEPS = 1.5, 100
# No step moves a variate by more than this, in standard deviations, whatever the outliers.
_TRUST = 0.3
# Averages weight step t by t³, so they forget the start and still cover much of the stream.
_AVERAGING = 3
# Variates settle at a variance of about 1.
_DIVERGED_VARIANCE = 100


class Columns(NamedTuple):
    """Running statistics of one view."""

    shift: Any  # its first row: a constant column then stays exactly constant
    offset: Any
    scatter: Any
    axes: Any  # the leading principal axes, with their variances in ascending order
    variances: Any
    sketch: Any  # the running mean of the covariance times those axes

    def scale(self, rows: Any) -> Any:
        return (self.scatter / (rows - 1 + (rows == 1))) ** 0.5


class Learner(NamedTuple):
    rows: Any
    steps: Any
    views: tuple[Columns, Columns]
    state: State
    memory: Any  # the optimiser's
    average: State
    moments: Any  # of the averaged variates, each batch measured before it is learnt from
    diverged: Any


def momentum(learning_rate: Any) -> optax.GradientTransformation:
    return optax.sgd(learning_rate / 2, momentum=0.5)


def begin(
    first_rows: tuple[np.ndarray, ...], width: int, optimizer: Optimizer, seed: int
) -> Learner:
    random = np.random.default_rng(seed)

    def directions(row: np.ndarray, count: int) -> Any:
        return random.standard_normal((len(row), min(count, len(row)))) / np.sqrt(len(row))

    x, y = (0.1 * directions(row, width) for row in first_rows)
    axes = [np.linalg.qr(directions(row, _AXES))[0] for row in first_rows]
    X, Y = (
        Columns(row.copy(), 0 * row, 0 * row, own, np.ones(own.shape[1]), own)
        for row, own in zip(first_rows, axes, strict=True)
    )
    zero, moments = np.zeros(()), np.zeros((2 * width, 2 * width))
    return Learner(
        zero, zero, (X, Y), (x, y), optimizer(1.0).init((x, y)), (x, y), moments, zero > 0
    )


@functools.partial(jax.jit, static_argnums=1)
def learn_batch(
    flow: Flow,
    optimizer: Optimizer,
    rate: Array,
    old: Learner,
    batch: tuple[Array, Array],
    rows: Array,
) -> Learner:
    """Learn from the first `rows` rows of the batch. A learner that diverges stays as it was."""
    total, steps = old.rows + rows, old.steps + 1
    views, (X, Y) = zip(
        *(
            _standardize(view, block, rows, total)
            for view, block in zip(old.views, batch, strict=True)
        ),
        strict=True,
    )
    weight = jnp.minimum((_AVERAGING + 1) * rows / (total + _AVERAGING * rows), 1)
    variates = jnp.hstack([X @ old.average[0], Y @ old.average[1]])
    moments = old.moments + weight * (variates.T @ variates / rows - old.moments)

    def track(views: tuple[Columns, ...]) -> tuple[Columns, ...]:
        weight = jnp.maximum(2 * rows / (total + rows), 0.05 * rows / len(X))
        return tuple(_track_axes(*own, rows, weight) for own in zip(views, (X, Y), strict=True))

    # The axes settle quickly, and then need only an occasional update.
    views = jax.lax.cond((steps <= 8) | (steps % 4 == 0), track, lambda views: views, views)
    step = _STEP / jnp.sqrt(1 + steps / _DECAY_STEPS) * rows / len(X)
    G = estimate_rule(flow, X, Y, *old.state, rows=rows)
    direction = (
        _precondition(views[0], X, G[0], rows, step),
        _precondition(views[1], Y, G[1], rows, step),
    )
    state, memory = update(optimizer(rate), direction, old.state, old.memory)
    average = optax.incremental_update(state, old.average, weight)

    # Half of the rows must agree, so that an outlier cannot raise the alarm.
    sizes = jnp.mean((X @ state[0]) ** 2 + (Y @ state[1]) ** 2, axis=1)
    sound = (jnp.sum(~(sizes < _DIVERGED_VARIANCE)) <= rows / 2) & jnp.isfinite(moments).all()
    diverged = old.diverged | ~sound
    new = Learner(total, steps, views, state, memory, average, moments, diverged)
    return select(diverged, old, new)._replace(diverged=diverged)


def _standardize(view: Columns, block: Array, rows: Array, total: Array) -> tuple[Columns, Array]:
    real = (jnp.arange(len(block)) < rows).astype(block.dtype)
    before = block - view.shift - view.offset
    move = real @ before / total
    # Welford's update, for a whole batch.
    scatter = view.scatter + real @ before**2 - total * move**2
    view = view._replace(offset=view.offset + move, scatter=jnp.maximum(scatter, 0))
    scale = view.scale(total)
    return view, (before - move) * real[:, None] * jnp.where(scale > 0, 1 / scale, 0)


def _track_axes(view: Columns, block: Array, rows: Array, weight: Array) -> Columns:
    """A step of subspace iteration, averaged over batches."""
    sketch = view.sketch + weight * (block.T @ (block @ view.axes) / rows - view.sketch)
    squares, turn = jnp.linalg.eigh(sketch.T @ sketch)
    variances = jnp.sqrt(jnp.maximum(squares, 1e-12))
    return view._replace(
        sketch=sketch @ turn, axes=sketch @ (turn / variances), variances=variances
    )


def _precondition(view: Columns, block: Array, G: Array, rows: Array, step: Array) -> Array:
    # What limits the step on the other axes: their variance, and a small batch's noise.
    rest = jnp.maximum(view.variances[0], 1) + 2 * len(G) / len(block)
    damping = 1 - rest / jnp.maximum(view.variances, rest)
    direction = (G - view.axes @ (damping[:, None] * (view.axes.T @ G))) * step / rest
    reach = jnp.sqrt(jnp.sum((block @ direction) ** 2, axis=0) / rows)
    return direction / jnp.maximum(1, reach / _TRUST)
