"""Flows in discrete time: update rules under any optax optimiser."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
from jaxtyping import Array, PyTree
from numpy.typing import ArrayLike

from ..core import checks, precision
from ..core.checks import InputError
from ..core.types import Numbers, State
from ..engine.algebra import materialize, norm_of, select
from ..engine.batching import lane_by_lane
from ..engine.blocks import Layout
from ..engine.dispatch import in_chunks, layout_for, worker_count
from ..engine.operators import Dense, multiply_each
from ..flows.field import Field
from ..flows.flow import Flow, check_flow, checked_states
from ..flows.measures import span_correlations
from ..flows.program import Program, program_of
from ..integration.record import escape_bound
from ..problems.moments import Moments
from ..problems.problem import Problem
from ..problems.views import paired_rows
from .minibatch import Estimator, covariances

Optimizer = Callable[[Numbers], optax.GradientTransformation]
# The weight of the newest batch in the running estimate of S that a rule inverts.
# It is less for a batch of under so many rows, or that estimate could come close to singular.
_S_WEIGHT, _S_ROWS = 0.1, 32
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
    state: PyTree  # a system's own last state, and otherwise (x, y)


class _Source(NamedTuple):
    """What all runs learn from: matrices, or standardised rows."""

    numbers: Sequence[Numbers]
    matrices: Sequence[Numbers] | None = None
    inverses: Sequence[Numbers] | None = None  # of B and C, for the Riemannian metric
    rows: Sequence[Numbers] | None = None
    root: Sequence[Numbers] | None = None  # fewer rows with the same cross-products


def update(
    optimizer: optax.GradientTransformation,
    direction: PyTree,
    state: PyTree,
    memory: optax.OptState,
) -> tuple[PyTree, optax.OptState]:
    """One step along `direction`. Optimisers descend, so they are handed its negative."""
    change, memory = optimizer.update(jax.tree.map(jnp.negative, direction), memory, state)
    return optax.apply_updates(state, change), memory


def learn(
    flow: Flow,
    source: Problem | tuple[ArrayLike, ArrayLike],
    x0: ArrayLike,
    y0: ArrayLike,
    *,
    steps: int,
    learning_rates: ArrayLike,
    optimizer: Optimizer = optax.sgd,
    batch_size: int | None = None,
    seed: int = 0,
) -> Learning:
    """Iterate the flow from every start at every learning rate, on all cores or all GPUs.

    `source` is a Problem, for exact updates, or rows `(X, Y)`, which are standardised as
    `Problem.from_data` does. With rows, each step draws `batch_size` of them at random,
    independently for each start. `optimizer` makes an optax optimiser from a learning
    rate; with `optax.sgd`, a step is Euler's method. A map's direction is its own step, so
    that learning rate 1 iterates it.
    """
    check_flow(flow)
    rates = np.atleast_1d(checks.real_array(learning_rates, "learning_rates"))
    if rates.ndim != 1 or not len(rates) or rates.min() <= 0:
        raise InputError(
            f"learning_rates must be one or more positive numbers; got {learning_rates!r}"
        )
    if isinstance(optimizer, tuple) or not callable(optimizer):
        raise InputError("optimizer must be a function of the learning rate, such as optax.adam")
    if isinstance(source, Problem) != (batch_size is None):
        raise InputError("give either a Problem, or rows (X, Y) together with a batch_size")
    if isinstance(source, Problem):
        x, y = checked_states(source, x0, y0)
    else:
        batch_size, views = checks.whole_number(batch_size, "batch_size"), paired_rows(*source)
        x, y = checks.real_array(x0, "x0"), checks.real_array(y0, "y0")
        checks.state_shapes(x.shape, y.shape, views[0].shape[1], views[1].shape[1])
    (n, p), m = x.shape[-2:], y.shape[-2]
    x, y = x.reshape(-1, n, p), y.reshape(-1, m, p)
    if not (runs := len(rates) * len(x)):
        raise InputError("x0 and y0 must hold at least one start")
    program = program_of(flow, n, m, p)
    size = sum(rows * columns for rows, columns in program.shapes)
    checks.fits_in_memory(16 * runs * (2 * size + _RECORDS * p), "that many runs", "use fewer")
    marks = np.linspace(0, checks.whole_number(steps, "steps"), _RECORDS + 1).round().astype(int)
    if isinstance(source, Problem):
        estimator, data = None, _exact(flow, source)
    else:
        estimator, data = Estimator.of(flow, program), _sampled(flow, *views, _RECORDS * runs * p)
    with precision.float64():
        key = jax.random.key(checks.whole_number(seed, "seed", 0), impl=_GENERATOR)
        keys = np.asarray(jax.random.key_data(jax.random.split(key, len(x))))
        shared = jax.device_put((data, marks))
    layout, static = _layout(size, runs), (program, estimator, optimizer, batch_size)

    def work(numbers: np.ndarray) -> PyTree:
        rate, start = np.divmod(numbers, len(x))
        block = rates[rate], (x[start], y[start]), keys[start]
        return flow.compiled.kernels.run_blocks(_iterate, static, layout, shared, block)

    pair, own, diverged, correlations = jax.tree.map(
        lambda a: a.reshape(len(rates), -1, *a.shape[1:]),
        in_chunks(work, [np.arange(runs)], layout),
    )
    marks, first = np.unique(marks[1:], return_index=True)
    state = program.tree(own or pair)
    return Learning(rates, pair[0], pair[1], diverged, marks, correlations[:, :, first], state)


def _exact(flow: Flow, problem: Problem) -> _Source:
    inverses = None
    if flow.metric == "riemannian":
        inverses = [scipy.linalg.cho_solve((R, False), np.eye(len(R))) for R in problem.roots]
    return _Source(flow.numbers, (problem.A, problem.B, problem.C), inverses)


def _sampled(flow: Flow, X: np.ndarray, Y: np.ndarray, products: int) -> _Source:
    """Rows whose mean product is the correlation matrix, so that a draw of them is unbiased.

    A root of the rows is made too, if that many `products` with them repay it.
    """
    X, Y = (
        (view - view.mean(axis=0)) / np.where(np.ptp(view, axis=0) > 0, view.std(axis=0), np.inf)
        for view in (X, Y)
    )
    few = X.shape[1] + Y.shape[1] < min(len(X), products)
    root = np.hsplit(Moments.of(X, Y).root, [X.shape[1]]) if few else None
    return _Source(flow.numbers, rows=(X, Y), root=root)


def _layout(size: int, runs: int) -> Layout:
    """All runs take the same steps, so even large ones gain from sharing their products."""
    widest = max(layout_for(size).lanes, 16)
    return Layout(min(widest, -(-runs // worker_count())), 1)


def _iterate(
    program: Program,
    estimator: Estimator | None,
    make_optimizer: Optimizer,
    batch_size: int,
    shared: tuple[_Source, Array],
    block: tuple[Array, State, Array],
) -> PyTree:
    """For one block of runs: (x, y), a system's state, whether each diverged, and its records."""
    (source, marks), (rate, pair, key) = shared, block
    rows = source.rows or ()
    if source.matrices:
        field = Field(program, tuple(map(Dense, source.matrices)), source.numbers).hoisted()
    else:
        X, Y = (view[None] for view in source.root or rows)
        field = Field(program, covariances(X, Y, len(rows[0])), source.numbers)

    def each(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        return lane_by_lane(function, *arguments) if rate.ndim else function(*arguments)

    def moments(state: State) -> tuple[Array, Array, Array]:
        (A, B, C), (x, y) = field.operators, field.readout(state)
        if source.matrices:
            return x.T @ (A @ y), x.T @ (B @ x), y.T @ (C @ y)
        u, v = (scores / jnp.sqrt(len(rows[0])) for scores in (X[0] @ x, Y[0] @ y))
        return u.T @ v, u.T @ u, v.T @ v

    def sampled(number: Array, key: Array, state: State, S: Array) -> tuple[State, Array]:
        assert estimator is not None
        key = jax.random.wrap_key_data(key, impl=_GENERATOR)
        # A batch too small for the folds is joined by the batches just before it.
        keys = [
            jax.random.fold_in(key, number - k) for k in range(-(-estimator.folds // batch_size))
        ]
        drawn = jnp.concatenate(
            [jax.random.randint(k, [batch_size], 0, len(rows[0])) for k in keys]
        )
        X, Y = rows[0][drawn], rows[1][drawn]
        found = estimator(source.numbers, X, Y, state, S)
        if estimator.S is not None:
            weight = _S_WEIGHT * min(1, len(X) / _S_ROWS)
            S += weight * ((X @ state[0]).T @ (Y @ state[1]) / len(X) - S)
        return jax.tree.map(jnp.subtract, found, state) if program.discrete else found, S

    def optimize(rate: Array, direction: State, state: State, memory: PyTree) -> PyTree:
        # The optimiser sees the rule's own tree, so that it can treat the leaves differently.
        tree, memory = update(
            make_optimizer(rate), program.tree(direction), program.tree(state), memory
        )
        return tuple(map(jnp.reshape, jax.tree.leaves(tree), program.shapes)), memory

    def step(number: Array, carry: PyTree) -> PyTree:
        (state, memory, S), diverged = carry
        if estimator is None:
            direction = multiply_each(source.inverses, materialize(field.rule(state)))
        else:
            direction, S = each(functools.partial(sampled, number), key, state, S)
        state, memory = materialize(each(optimize, rate, direction, state, memory))
        diverged = jax.lax.optimization_barrier(diverged | ~(norm_of(state) < bound))
        return select(diverged, carry[0], (state, memory, S)), diverged

    def stretch(carry: PyTree, ends: tuple[Array, Array]) -> PyTree:
        carry = jax.lax.fori_loop(*ends, step, carry)
        found = each(lambda state: span_correlations(*moments(state)), carry[0][0])
        return carry, jnp.where(carry[1], jnp.nan, found)

    def begin(rate: Array, pair: State) -> PyTree:
        state = field.init(pair)
        return state, make_optimizer(rate).init(program.tree(state)), moments(state)[0]

    first = each(begin, rate, pair)
    bound = escape_bound(norm_of(first[0]))
    ((state, _, _), diverged), correlations = jax.lax.scan(
        stretch, (first, jnp.zeros(rate.shape, bool)), (marks[:-1], marks[1:])
    )
    return each(field.readout, state), state if program.init else (), diverged, correlations
