"""Three diffrax solvers for autonomous equations, from non-stiff to very stiff.

They work in `diffeqsolve`. The explicit two also take one step size for each lane, which
is how the ensemble kernel drives them. Each keeps the velocity at the end of its last step.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from ..core.types import Numbers
from ..engine.algebra import materialize, materialize_jointly, total
from ..flows.jacobians import jacobian
from . import tableau

Velocity = Callable[[PyTree], PyTree]
# The new state and velocity, the error estimate, and the evaluations used.
Attempt = tuple[PyTree, PyTree, PyTree, Array | float]


class Memory(NamedTuple):
    velocity: PyTree
    # A running estimate of the Jacobian's dominant eigenvector and spectral radius.
    dominant: PyTree
    radius: Array


def _combine(weights: Sequence[Array | float], trees: Sequence[PyTree]) -> PyTree:
    def weighted(*leaves: Array) -> Array:
        terms = zip(weights, leaves, strict=True)
        return functools.reduce(operator.add, (w * a for w, a in terms if not _is_zero(w)))

    return jax.tree.map(weighted, *trees)


def _is_zero(weight: Array | float) -> bool:
    return isinstance(weight, float) and weight == 0


def _arbitrary(h: Array, leaf: Array) -> Array:
    shape = leaf.shape[: leaf.ndim - h.ndim]
    entries = np.sin(np.arange(1.0, math.prod(shape) + 1) ** 2).astype(leaf.dtype)
    return jnp.broadcast_to(entries.reshape(shape + (1,) * h.ndim), leaf.shape)


class Solver(diffrax.AbstractAdaptiveSolver):
    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = diffrax.ThirdOrderHermitePolynomialInterpolation
    error_power: eqx.AbstractClassVar[int]  # the error estimate scales as h to this power
    cadence: ClassVar[int] = 1  # steps that one estimate of the radius serves
    stiff: ClassVar[bool] = True  # whether its steps may be far longer than the fastest time scale
    warm_up: ClassVar[int] = 0  # power iterations before the first step

    def attempt(self, field: Velocity, h: Array, y0: PyTree, memory: Memory) -> Attempt:
        """One step."""
        raise NotImplementedError

    def prepare(self, field: Velocity, h: Array, y0: PyTree) -> Memory:
        guess = jax.tree.map(functools.partial(_arbitrary, h), y0)
        memory = Memory(materialize(field(y0)), guess, jnp.zeros_like(h))
        return jax.lax.fori_loop(0, self.warm_up, lambda _, m: self.observe(field, y0, m), memory)

    def observe(self, field: Velocity, y0: PyTree, memory: Memory) -> Memory:
        """One power iteration, by a difference of the field."""
        limits = jnp.finfo(memory.radius.dtype)

        def norm(tree: PyTree) -> Array:
            leaves = jax.tree.leaves(tree)
            squares = [a * a for a in leaves]
            for _ in range(leaves[0].ndim - memory.radius.ndim):
                squares = [total(a) for a in squares]
            return jnp.sqrt(sum(squares) + limits.tiny)

        reach = 8 * jnp.sqrt(limits.eps) * norm(y0)
        reach, scale = materialize_jointly(reach, reach / norm(memory.dominant))
        nudged = materialize(_combine([1, scale], [y0, memory.dominant]))
        change = materialize(_combine([1, -1], [field(nudged), memory.velocity]))
        return memory._replace(dominant=change, radius=norm(change) / reach)

    def longest_step(self, radius: Array) -> Array | float:
        return jnp.inf

    def order(self, terms: diffrax.AbstractTerm) -> int:
        return self.error_power

    def func(self, terms: diffrax.AbstractTerm, t0: Numbers, y0: PyTree, args: PyTree) -> PyTree:
        return terms.vf(t0, y0, args)

    def init(
        self, terms: diffrax.AbstractTerm, t0: Numbers, t1: Numbers, y0: PyTree, args: PyTree
    ) -> Memory:
        return self.prepare(lambda y: terms.vf(t0, y, args), jnp.asarray(t1 - t0), y0)

    def step(
        self,
        terms: diffrax.AbstractTerm,
        t0: Numbers,
        t1: Numbers,
        y0: PyTree,
        args: PyTree,
        solver_state: Memory,
        made_jump: Numbers,
    ) -> tuple[PyTree, PyTree, PyTree, Memory, PyTree]:
        h, field = terms.contr(t0, t1), functools.partial(terms.vf, t0, args=args)
        memory = self.observe(field, y0, solver_state)
        y1, velocity, error, _ = self.attempt(field, h, y0, memory)
        k0, k1 = (_combine([h], [end]) for end in (memory.velocity, velocity))
        dense = {"y0": y0, "y1": y1, "k0": k0, "k1": k1}
        return y1, error, dense, memory._replace(velocity=velocity), diffrax.RESULTS.successful


class LongStep5(Solver):
    """The explicit pair in `tableau`, with its stages written out to spare a buffer and a loop."""

    error_power: ClassVar[int] = 5
    stiff: ClassVar[bool] = False
    cadence: ClassVar[int] = 4
    warm_up: ClassVar[int] = 2

    def longest_step(self, radius: Array) -> Array:
        """Inside the stability limit, stiff modes die out and no step is wasted on them."""
        return jnp.where(radius > 0, 8.3 / radius, jnp.inf)

    def attempt(self, field: Velocity, h: Array, y0: PyTree, memory: Memory) -> Attempt:
        slopes = [memory.velocity]
        for row in tableau.ROWS:
            y1 = materialize(_combine([1, h], [y0, _combine(row, slopes)]))
            slopes.append(materialize(field(y1)))
        error = jax.tree.map(
            lambda a, b: h * jnp.maximum(jnp.abs(a), jnp.abs(b)),
            *(_combine(weights, slopes) for weights in (tableau.ERROR, tableau.BACKUP_ERROR)),
        )
        return y1, slopes[-1], error, len(tableau.ROWS) + 1 / self.cadence


class Chebyshev(Solver):
    """A stabilised explicit method of order 4, whose cost grows as the root of the stiffness.

    It extrapolates 1, 2, 3 and 4 sub-steps of the damped first-order Chebyshev method,
    and needs no Jacobian.
    """

    error_power: ClassVar[int] = 4
    warm_up: ClassVar[int] = 11
    max_stages: int = eqx.field(static=True, default=500)

    # This much damping keeps the extrapolated stability function below 0.25 on stiff modes.
    _DAMPING: ClassVar[float] = 3.0
    # s stages are stable for h·λ up to 0.8·s²; the rest allows for a low estimate of λ.
    _REACH: ClassVar[float] = 0.65

    def longest_step(self, radius: Array) -> Array:
        return jnp.where(radius > 0, self._REACH * self.max_stages**2 / radius, jnp.inf)

    def attempt(self, field: Velocity, h: Array, y0: PyTree, memory: Memory) -> Attempt:
        needed = jnp.ceil(jnp.sqrt(jnp.abs(h) * memory.radius / self._REACH))
        stages = jnp.clip(jnp.nan_to_num(needed), 2, self.max_stages)
        zero = jax.tree.map(jnp.zeros_like, y0)
        # Weights of the order-4 result, and of its difference from the order-3 result.
        weights = jnp.array([[-1 / 6, 4, -27 / 2, 32 / 3], [-1 / 6, 2, -9 / 2, 8 / 3]], h.dtype)

        def sequence(index: Array, sums: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            def substep(_: Array, moved: PyTree) -> PyTree:
                return self._first_order(field, h / (index + 1), stages, y0, moved)

            moved = jax.lax.fori_loop(0, index + 1, substep, zero)
            change, error = (_combine([1, weights[k, index]], [sums[k], moved]) for k in (0, 1))
            return change, error

        change, error = jax.lax.fori_loop(0, 4, sequence, (zero, zero))
        y1 = materialize(_combine([1, 1], [y0, change]))
        return y1, materialize(field(y1)), error, 10 * stages + 2

    def _first_order(
        self, field: Velocity, h: Array, stages: Array, y0: PyTree, moved: PyTree
    ) -> PyTree:
        """One step from y0 + moved. Working with increments keeps rounding errors small."""
        w0 = 1 + self._DAMPING / stages**2
        angle = jnp.arccosh(w0)
        w1 = jnp.sinh(angle) / (stages * jnp.tanh(stages * angle))

        def stage(j: Array, carry: tuple[PyTree, PyTree, Array]) -> tuple[PyTree, PyTree, Array]:
            moved, last, ratio = carry  # ratio is T(j−1)/T(j), for Chebyshev's T at w0
            following = 1 / jnp.where(j == 0, w0, 2 * w0 - ratio)
            push = jnp.where(j == 0, 1, 2) * w1 * following * h
            factors = materialize_jointly(
                *(jnp.where(j < stages, a, 0) for a in (ratio * following, push))
            )
            slope = field(materialize(_combine([1, 1], [y0, moved])))
            last = materialize(_combine(factors, [last, slope]))
            return _combine([1, 1], [moved, last]), last, following

        carry = moved, jax.tree.map(jnp.zeros_like, moved), jnp.zeros_like(h)
        return jax.lax.fori_loop(0, stages.max().astype(int), stage, carry)[0]


class Rodas4(Solver):
    """Hairer and Wanner's L-stable Rosenbrock method of order 4, with a dense Jacobian."""

    error_power: ClassVar[int] = 4
    smooth: bool = eqx.field(static=True, default=True)  # if not, the Jacobian is by differences

    _GAMMA: ClassVar[float] = 0.25
    _LAST: ClassVar = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895)
    _STATES: ClassVar = (
        (1.544,),
        (0.9466785280815826, 0.2557011698983284),
        (3.314825187068521, 2.896124015972201, 0.9986419139977817),
        _LAST,
        (*_LAST, 1.0),
    )
    _COUPLINGS: ClassVar = (
        (-5.6688,),
        (-2.430093356833875, -0.2063599157091915),
        (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
        (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616),
        (
            8.083246795921522,
            -7.981132988064893,
            -31.52159432874371,
            16.31930543123136,
            -6.058818238834054,
        ),
    )

    def observe(self, field: Velocity, y0: PyTree, memory: Memory) -> Memory:
        return memory

    def attempt(self, field: Velocity, h: Array, y0: PyTree, memory: Memory) -> Attempt:
        start, unravel = ravel_pytree(y0)

        def flat_field(y: Array) -> Array:
            return ravel_pytree(field(unravel(y)))[0]

        matrix = jnp.eye(len(start)) / (self._GAMMA * h) - jacobian(flat_field, start, self.smooth)
        factors, _, order = jax.lax.linalg.lu(matrix)

        def solve(b: Array) -> Array:
            triangular = functools.partial(jax.scipy.linalg.solve_triangular, factors)
            return triangular(triangular(b[order], lower=True, unit_diagonal=True))

        moves = [solve(ravel_pytree(memory.velocity)[0])]
        for states, couplings in zip(self._STATES, self._COUPLINGS, strict=True):
            y = start + _combine(states, moves)
            moves.append(solve(flat_field(y) + _combine(couplings, moves) / h))
        y1 = unravel(y + moves[-1])
        return y1, field(y1), unravel(moves[-1]), 6 + len(start)
