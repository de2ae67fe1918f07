"""What a run's end state is: the outcome labels, and the kernels that assign them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.names import OUTCOMES
from ..engine.algebra import (
    T,
    column_squares,
    dd,
    diagonal,
    inv,
    mul,
    spread,
    squares,
    store,
    total,
)
from ..flows.coordinates import Chart, Diagonal, Frame, apply
from ..flows.rules import Flow, State

CANONICAL, FLIPPED, SUBSPACE, SADDLE, COLLAPSED, DIVERGED, SINGULAR, UNSETTLED = range(
    len(OUTCOMES)
)

# Equilibria lie a right angle apart, so a squared sine this small tells them apart.
_NEAR = 0.01
# Correlations this close count as tied: no run would live long enough to sort them.
_TIE = 1e-7


class Reading(NamedTuple):
    """What a state would be called if the run were to stay there."""

    code: Any
    lengths: Any  # of the columns of x and then y
    apart: Any  # ‖x − y‖² and ‖x + y‖², in canonical coordinates
    x: Any  # in the user's coordinates
    y: Any


class Scene(NamedTuple):
    to_user: Any
    to_canonical: Any
    levels: Diagonal
    # For x and for y: the modes that the leading subspace must hold, those that it must
    # avoid, and the modes in which each column of the canonical solution may lie.
    masks: Any


def scene_of(chart: Chart, p: int) -> Scene:
    masks = []
    for rho in chart.levels:
        tied = np.abs(rho[:, None] - rho[:p]) <= _TIE * rho[:p]
        masks.append(((rho > rho[p - 1]) & ~tied[:, -1], (rho < rho[p - 1]) & ~tied[:, -1], tied))
    return Scene(chart.to_user, chart.to_canonical, chart.levels, masks)


def read(scene: Scene, block: tuple[State, Array]) -> Reading:
    """Label states by their directions alone, whatever scale the flow settles at.

    The slacks are the errors allowed, over ρ₁, in the CCA equations and off S's diagonal.
    """
    state, (start_size, slack, diagonal_slack) = block
    views = apply(scene.to_canonical, state)
    lengths = store([jnp.sqrt(column_squares(view))[None] for view in views])
    x, y = store([view / length for view, length in zip(views, lengths, strict=True)])
    A, rho = scene.levels, scene.levels.rows
    S = store(mul(T(x), A @ y))

    both = jnp.concatenate(lengths, axis=1)[0]
    deficient = both.min(axis=0) <= 1e-8 * jnp.maximum(both.max(axis=0), jnp.minimum(start_size, 1))
    deficient |= ~(_largest(inv(S)) * jnp.min(rho, where=rho > 0, initial=1) < 1e6)
    leading = ordered = jnp.ones_like(deficient)
    for view, image, gram, (held, avoided, own) in zip(
        (x, y), (A @ y, A.T @ x), (S, T(S)), scene.masks, strict=True
    ):
        inverse = inv(store(mul(T(view), view)))
        deficient |= ~(_largest(inverse) < 1e8)
        dual = store(mul(view, inverse))
        share = total(T(dual * view))[:, None]  # of each mode, in the span of the columns
        misplaced = (
            spread(held[:, None], view) * (1 - share) + spread(avoided[:, None], view) * share
        )
        leading &= total(misplaced)[0] < _NEAR
        leading &= squares(image - mul(dual, gram)) <= (rho[0] * slack) ** 2
        ordered &= column_squares(spread(own, view) * view).min(axis=0) > 1 - _NEAR
    ordered &= _largest(S - dd(S)) <= rho[0] * diagonal_slack

    code = jnp.where((diagonal(S) > 0).all(axis=0), CANONICAL, FLIPPED)
    code = jnp.where(leading, jnp.where(ordered, code, SUBSPACE), SADDLE)
    shared = min(len(x), len(y))
    apart = jnp.stack([squares(x[:shared] + sign * y[:shared]) for sign in (-1, 1)])
    code = jnp.where(deficient, COLLAPSED, code).astype(jnp.int8)
    return Reading(code, both, apart, *apply(scene.to_user, state))


def at_optimum(flow: Flow, reading: Reading) -> np.ndarray:
    """Whether each state is near the optimum, or an image of it under the flow's symmetry."""
    theory = flow.theory
    if theory is None:
        return np.zeros(len(reading.code), dtype=bool)
    placed = reading.code <= (FLIPPED if theory.rotations == "none" else SUBSPACE)
    scaled = np.abs(reading.lengths**2 / theory.alpha - 1).max(axis=1) < _NEAR
    aligned, opposed = (reading.apart < 0.1).T
    return (
        placed & scaled & (aligned | (opposed & (theory.flips == "all")) | (theory.flips == "any"))
    )


def stirring(flow: Flow, frame: Frame, state: State) -> Array:
    """For each column: its residual, and the residual's response to a relative change of state.

    The second, times the rounding error, is the least residual that arithmetic can show.
    """
    nudge = 1e-6
    lengths = jnp.sqrt(column_squares(state[0]) + column_squares(state[1]))
    random = np.random.default_rng(0)
    directions = [random.standard_normal(a.shape[:2]) / np.sqrt(2 * len(a)) for a in state]
    x, y = (a + nudge * lengths * spread(d, a) for a, d in zip(state, directions, strict=True))
    here, there = store((frame.rule(flow, state), frame.rule(flow, store((x, y)))))
    change = [(b - a) / nudge for a, b in zip(here, there, strict=True)]
    return jnp.stack([jnp.sqrt(column_squares(a) + column_squares(b)) for a, b in (here, change)])


def _largest(a: Array) -> Array:
    # A sum, because a maximum may lose a NaN.
    return jnp.sqrt(squares(a))
