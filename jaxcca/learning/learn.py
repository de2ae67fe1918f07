"""Flows in discrete time: update rules under any optax optimiser."""

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
from jax import Array

from ..core import checks, precision
from ..core.checks import InputError
from ..engine.algebra import norm_of, select, store
from ..engine.batching import lane_by_lane
from ..engine.blocks import Layout
from ..engine.dispatch import in_chunks, layout_for, run_blocks, worker_count
from ..flows.coordinates import Dense, apply
from ..flows.measures import span_correlations
from ..flows.rules import Custom, Flow, Logarithmic, State, check_flow, checked_states
from ..integration.clock import ESCAPE
from ..problems.moments import Moments, paired_rows
from ..problems.problem import Problem
from .minibatch import estimate_rule

Optimizer = Callable[[Any], optax.GradientTransformation]
# The weight of the newest batch in the running estimate of S that a logarithmic flow inverts.
_S_WEIGHT = 0.1
_RECORDS = 20
_GENERATOR = "threefry2x32"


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
    """Iterate the flow from every start at every learning rate, on all cores or all GPUs.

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
    x0, y0 = x0.reshape(-1, *x0.shape[-2:]), y0.reshape(-1, *y0.shape[-2:])
    if not (runs := len(rates) * len(x0)):
        raise InputError("x0 and y0 must hold at least one start")
    per_run = x0[0].nbytes + y0[0].nbytes + 8 * _RECORDS * x0.shape[2]
    checks.fits_in_memory(2 * runs * per_run, "that many runs", "use fewer")
    marks = np.linspace(0, checks.whole_number(steps, "steps"), _RECORDS + 1).round().astype(int)
    few_rows = _few_rows(source, _RECORDS * runs * x0.shape[2])
    with precision.float64():
        key = jax.random.key(checks.whole_number(seed, "seed", 0), impl=_GENERATOR)
        keys = np.asarray(jax.random.key_data(jax.random.split(key, len(x0))))
        shared = jax.device_put((source, few_rows, _inverses(flow, source), marks))
    layout = _layout(x0[0].size + y0[0].size, runs)

    def work(numbers: np.ndarray) -> list[np.ndarray]:
        rate, start = np.divmod(numbers, len(x0))
        block = rates[rate], (x0[start], y0[start]), keys[start]
        return run_blocks(_iterate, (flow, optimizer, batch_size), layout, shared, block)

    found = in_chunks(work, [np.arange(runs)], layout)
    x, y, diverged, correlations = (a.reshape(len(rates), -1, *a.shape[1:]) for a in found)
    marks, first = np.unique(marks[1:], return_index=True)
    return Learning(rates, x, y, diverged, marks, correlations[:, :, first])


def _standardized(X: Any, Y: Any) -> tuple[np.ndarray, np.ndarray]:
    X, Y = (
        (view - view.mean(axis=0))
        / np.where(np.ptp(view, axis=0) > 0, view.std(axis=0, ddof=1), np.inf)
        for view in paired_rows(X, Y)
    )
    return X, Y


def _few_rows(source: Any, products: int) -> list[np.ndarray] | None:
    """Fewer rows with the views' own covariances, if that many `products` with them repay it."""
    if isinstance(source, Problem):
        return None
    X, Y = source
    if X.shape[1] + Y.shape[1] >= min(len(X), products):
        return None
    return np.hsplit(Moments.of(X, Y).root, [X.shape[1]])


def _inverses(flow: Flow, source: Any) -> list[np.ndarray] | None:
    if flow.metric == "euclidean" or not isinstance(source, Problem):
        return None
    return [scipy.linalg.cho_solve((root, False), np.eye(len(root))) for root in source.roots]


def _layout(size: int, runs: int) -> Layout:
    """All runs take the same steps, so even large ones gain from sharing their products."""
    widest = max(layout_for(size).lanes, 16)
    return Layout(min(widest, -(-runs // worker_count())), 1)


def _iterate(
    flow: Flow, make_optimizer: Optimizer, batch_size: Any, shared: Any, block: Any
) -> list[Array]:
    """For one block of runs: x, y, whether each diverged, and its recorded correlations."""
    (source, few_rows, inverses, marks), (rate, start, key) = shared, block

    def each(function: Callable[..., Any], *arguments: Any) -> Any:
        return lane_by_lane(function, *arguments) if rate.ndim else function(*arguments)

    def moments(state: State) -> tuple[Array, Array, Array]:
        x, y = state
        if batch_size is None:
            return x.T @ source.A @ y, x.T @ source.B @ x, y.T @ source.C @ y
        X, Y = few_rows or source
        u, v = (scores / jnp.sqrt(len(source[0])) for scores in (X @ x, Y @ y))
        return u.T @ v, u.T @ u, v.T @ v

    def exact(state: State) -> State:
        dense = SimpleNamespace(A=Dense(source.A), B=Dense(source.B), C=Dense(source.C))
        G = flow.rule(source if isinstance(flow, Custom) else dense, *state)
        return apply(inverses, store(G))

    def sampled(number: Array, key: Array, state: State, S: Array) -> tuple[State, Array]:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl=_GENERATOR), number)
        rows = jax.random.randint(key, [batch_size], 0, len(source[0]))
        X, Y = source[0][rows], source[1][rows]
        direction = estimate_rule(flow, X, Y, *state, S)
        if isinstance(flow, Logarithmic):
            S += _S_WEIGHT * ((X @ state[0]).T @ (Y @ state[1]) / batch_size - S)
        return direction, S

    def optimize(rate: Array, direction: State, state: State, memory: Any) -> Any:
        return update(make_optimizer(rate), direction, state, memory)

    def step(number: Array, carry: Any) -> Any:
        (state, memory, S), diverged = carry
        if batch_size is None:
            direction = exact(state)
        else:
            direction, S = each(functools.partial(sampled, number), key, state, S)
        state, memory = store(each(optimize, rate, direction, state, memory))
        diverged = jax.lax.optimization_barrier(diverged | ~(norm_of(state) < bound))
        return select(diverged, carry[0], (state, memory, S)), diverged

    def stretch(carry: Any, ends: tuple[Array, Array]) -> Any:
        carry = jax.lax.fori_loop(*ends, step, carry)
        found = each(lambda state: span_correlations(*moments(state)), carry[0][0])
        return carry, jnp.where(carry[1], jnp.nan, found)

    bound = ESCAPE * jnp.maximum(norm_of(start), 1)
    first = each(lambda rate, w: (w, make_optimizer(rate).init(w), moments(w)[0]), rate, start)
    ((state, _, _), diverged), correlations = jax.lax.scan(
        stretch, (first, jnp.zeros(rate.shape, bool)), (marks[:-1], marks[1:])
    )
    return [*state, diverged, correlations]
