"""Whitened coordinates, in which flows are cheap to evaluate and errors have no units.

Riemannian flows use canonical coordinates, where A is diagonal. Euclidean flows use the
whitened principal axes of B and C, where the metric is a factor on each row.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine.algebra import T, mul, mul_shared, spread, store, unit_columns
from ..problems.problem import Problem
from .rules import Custom, Flow, Logarithmic, State


class Identity(NamedTuple):
    def __matmul__(self, a: Array) -> Array:
        return a


class Dense(NamedTuple):
    matrix: Any
    transposed: Any = None  # a copy: XLA's quick products take no transposed operand

    @property
    def T(self) -> "Dense":
        return Dense(self.matrix.T if self.transposed is None else self.transposed, self.matrix)

    def __matmul__(self, a: Array) -> Array:
        return mul_shared(self.matrix, a)


class Diagonal(NamedTuple):
    """A rectangular diagonal matrix, as its diagonal padded with zeros to each side's length."""

    rows: Any
    columns: Any

    @property
    def T(self) -> "Diagonal":
        return Diagonal(self.columns, self.rows)

    def __matmul__(self, a: Array) -> Array:
        shared = min(len(self.rows), len(a))
        scaled = spread(self.rows[:shared, None], a) * a[:shared]
        return jnp.pad(scaled, [(0, len(self.rows) - shared)] + [(0, 0)] * (a.ndim - 1))


class Whitened(NamedTuple):
    A: Dense | Diagonal
    B: Identity = Identity()
    C: Identity = Identity()


def apply(matrices: tuple[Any, Any] | None, state: State) -> State:
    """Multiply x and y each by a matrix of its own; None stands for the identity."""
    if matrices is None:
        return state
    return Dense(matrices[0]) @ state[0], Dense(matrices[1]) @ state[1]


class Frame(NamedTuple):
    """What a kernel needs in order to evaluate a flow in whitened coordinates."""

    problem: Any  # Whitened; or the user's own Problem, for a rule that may need it
    to_user: tuple[Any, Any] | None  # only with the user's own Problem
    speeds: tuple[Any, Any] | None  # the Euclidean metric's factor on each row

    def rule(self, flow: Flow, state: State) -> State:
        """G in whitened coordinates, where its norm is the residual."""
        if self.to_user is None:
            return flow.rule(self.problem, *state)
        G = flow.rule(self.problem, *apply(self.to_user, state))
        return apply((self.to_user[0].T, self.to_user[1].T), G)

    def velocity(self, flow: Flow, state: State) -> State:
        return self._scaled(self.rule(flow, state), 1)

    def rule_from(self, velocity: State) -> State:
        return self._scaled(velocity, -1)

    def orientation(self, flow: Logarithmic, state: State) -> Array:
        return jnp.sign(flow.orientation(self._S(*state)))

    def singularity(self, flow: Logarithmic, state: State) -> Array:
        """The size of the flow's inverse, whatever the lengths of the columns."""
        x, y = map(unit_columns, state)
        size = jnp.abs(self.problem.A @ y).max(axis=(0, 1))
        return size * jnp.abs(jnp.concatenate(flow.multipliers(self._S(x, y)))).max(axis=(0, 1))

    def _S(self, x: Array, y: Array) -> Array:
        return store(mul(T(x), self.problem.A @ y))

    def _scaled(self, state: State, power: int) -> State:
        if self.speeds is None:
            return state
        x, y = (spread(s[:, None] ** power, a) * a for s, a in zip(self.speeds, state, strict=True))
        return x, y


class Chart(NamedTuple):
    """A frame, with the matrices that lead into it and out of it."""

    frame: Frame
    from_user: tuple[Any, Any]
    to_user: tuple[Any, Any]
    to_canonical: tuple[Any, Any] | None
    levels: Diagonal  # A in canonical coordinates

    def inward(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.from_user[0] @ x, self.from_user[1] @ y

    def outward(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.to_user[0] @ x, self.to_user[1] @ y


def chart_of(flow: Flow, problem: Problem) -> Chart:
    key = "chart", flow.metric, isinstance(flow, Custom)
    if key not in problem.memo:
        problem.memo[key] = _build_chart(flow, problem)
    return problem.memo[key]


def _build_chart(flow: Flow, problem: Problem) -> Chart:
    basis = problem.basis
    rho = basis.levels
    levels = Diagonal(*(np.append(rho, np.zeros(k - len(rho))) for k in problem.A.shape))
    from_user = basis.x.to_canonical, basis.y.to_canonical
    to_user = basis.x.from_canonical, basis.y.from_canonical
    A: Dense | Diagonal = levels
    speeds = axes = None
    if flow.metric == "euclidean":
        (x_speeds, P), (y_speeds, Q) = basis.x.principal, basis.y.principal
        speeds, axes = (x_speeds, y_speeds), (P, Q)
        from_user, to_user = (
            (P.T @ from_user[0], Q.T @ from_user[1]),
            (to_user[0] @ P, to_user[1] @ Q),
        )
        coupling = P[: len(rho)].T * rho @ Q[: len(rho)]
        A = Dense(coupling, coupling.T.copy())
    if isinstance(flow, Custom):
        # A bare copy, so that the problem's memo does not hold the problem itself.
        frame = Frame(jax.tree.map(np.asarray, problem), to_user, speeds)
    else:
        frame = Frame(Whitened(A), None, speeds)
    return Chart(frame, from_user, to_user, axes, levels)
