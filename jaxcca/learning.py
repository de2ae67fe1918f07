"""Flows in discrete time: update rules under any optax optimiser."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from . import checks, precision
from .algebra import norm_of, select
from .checks import InputError
from .flows import Flow, Logarithmic, State, check_flow, checked_states, velocity
from .integration.clock import ESCAPE
from .measures import span_correlations
from .minibatch import estimate_rule
from .moments import paired_rows
from .problems import Problem
from .vectorize import vmap

Optimizer = Callable[[Any], optax.GradientTransformation]
# The weight of the newest batch in the running estimate of S that a logarithmic flow inverts.
_S_WEIGHT = 0.1
_RECORDS = 20


@dataclasses.dataclass(frozen=True)
class Learning:
    """The result of `learn`. The leading axes of x, y and diverged are (learning rate, start)."""

    learning_rates: np.ndarray
    x: np.ndarray  # the last state, or the last good one of a run that diverged
    y: np.ndarray
    diverged: np.ndarray
    steps: np.ndarray  # the steps after which `correlations` was recorded
    correlations: np.ndarray  # between the spans of x and y: (rate, start, record, p)


def update(
    optimizer: optax.GradientTransformation, direction: State, state: State, memory: Any
) -> Any:
    """One step along `direction`. Optimisers descend, so they are handed its negative."""
    change, memory = optimizer.update(jax.tree.map(jnp.negative, direction), memory, state)
    return optax.apply_updates(state, change), memory


def learn(
    flow: Flow,
    source: Problem | tuple[Any, Any],
    x0: Any,
    y0: Any,
    *,
    steps: int,
    learning_rates: Any,
    optimizer: Optimizer = optax.sgd,
    batch_size: int | None = None,
    seed: int = 0,
) -> Learning:
    """Iterate the flow from every start at every learning rate, in one `vmap`.

    `source` is a Problem, for exact updates, or rows `(X, Y)`, which are standardised as
    `Problem.from_data` does. With rows, each step draws `batch_size` of them at random,
    independently for each start. `optimizer` makes an optax optimiser from a learning
    rate; with `optax.sgd`, a step is Euler's method.
    """
    check_flow(flow)
    rates = np.atleast_1d(checks.real_array(learning_rates, "learning_rates"))
    if rates.ndim != 1 or not len(rates) or rates.min() <= 0:
        raise InputError(
            f"learning_rates must be one or more positive numbers; got {learning_rates}"
        )
    if isinstance(optimizer, tuple) or not callable(optimizer):
        raise InputError("optimizer must be a function of the learning rate, such as optax.adam")
    if isinstance(source, Problem) != (batch_size is None):
        raise InputError("give either a Problem, or rows (X, Y) together with a batch_size")
    if isinstance(source, Problem):
        x0, y0 = checked_states(source, x0, y0)
    else:
        source, batch_size = _standardized(*source), checks.whole_number(batch_size, "batch_size")
        x0, y0 = checks.real_array(x0, "x0"), checks.real_array(y0, "y0")
        checks.state_shapes(x0.shape, y0.shape, source[0].shape[1], source[1].shape[1])
    starts = x0.reshape(-1, *x0.shape[-2:]), y0.reshape(-1, *y0.shape[-2:])
    checks.fits_in_memory(12 * len(rates) * (x0.nbytes + y0.nbytes), "that many runs", "use fewer")
    marks = np.linspace(0, checks.whole_number(steps, "steps"), _RECORDS + 1).round().astype(int)
    with precision.float64():
        keys = jax.random.split(
            jax.random.key(checks.whole_number(seed, "seed", 0)), len(starts[0])
        )
        found = _learn(flow, optimizer, batch_size, source, starts, rates, marks, keys)
        (x, y), diverged, correlations = jax.tree.map(np.array, found)
    marks, first = np.unique(marks[1:], return_index=True)
    return Learning(rates, x, y, diverged, marks, correlations[:, :, first])


def _standardized(X: Any, Y: Any) -> tuple[np.ndarray, np.ndarray]:
    X, Y = (
        (view - view.mean(axis=0))
        / np.where(np.ptp(view, axis=0) > 0, view.std(axis=0, ddof=1), np.inf)
        for view in paired_rows(X, Y)
    )
    return X, Y


@eqx.filter_jit
def _learn(
    flow: Flow,
    make_optimizer: Optimizer,
    batch_size: int | None,
    source: Any,
    starts: State,
    rates: Any,
    marks: Any,
    keys: Array,
) -> Any:
    def moments(state: State) -> tuple[Array, Array, Array]:
        x, y = state
        if batch_size is None:
            return x.T @ source.A @ y, x.T @ source.B @ x, y.T @ source.C @ y
        u, v = (view @ w / jnp.sqrt(len(view)) for view, w in zip(source, state, strict=True))
        return u.T @ v, u.T @ u, v.T @ v

    def run(rate: Array, start: State, key: Array) -> Any:
        optimizer, bound = make_optimizer(rate), ESCAPE * jnp.maximum(norm_of(start), 1)

        def step(number: Array, carry: Any) -> Any:
            (state, memory, S), diverged = carry
            if batch_size is None:
                direction = velocity(flow, source, *state)
            else:
                rows = jax.random.randint(
                    jax.random.fold_in(key, number), [batch_size], 0, len(source[0])
                )
                X, Y = source[0][rows], source[1][rows]
                direction = estimate_rule(flow, X, Y, *state, S)
                if isinstance(flow, Logarithmic):
                    S += _S_WEIGHT * ((X @ state[0]).T @ (Y @ state[1]) / batch_size - S)
            state, memory = update(optimizer, direction, state, memory)
            diverged |= ~(norm_of(state) < bound)
            return select(diverged, carry[0], (state, memory, S)), diverged

        def stretch(carry: Any, ends: tuple[Array, Array]) -> Any:
            carry = jax.lax.fori_loop(*ends, step, carry)
            return carry, jnp.where(carry[1], jnp.nan, jnp.stack(moments(carry[0][0])))

        first = (start, optimizer.init(start), moments(start)[0]), jnp.array(False)
        ((state, _, _), diverged), history = jax.lax.scan(stretch, first, (marks[:-1], marks[1:]))
        return state, diverged, history

    def one(number: Array) -> Any:
        k = number % len(keys)
        return run(rates[number // len(keys)], (starts[0][k], starts[1][k]), keys[k])

    state, diverged, history = vmap(one)(jnp.arange(len(rates) * len(keys)))
    records = jnp.moveaxis(history.reshape(-1, *history.shape[2:]), 1, 0)
    correlations = vmap(span_correlations)(*records).reshape(*history.shape[:2], -1)
    return jax.tree.map(
        lambda a: a.reshape(len(rates), -1, *a.shape[1:]), (state, diverged, correlations)
    )
