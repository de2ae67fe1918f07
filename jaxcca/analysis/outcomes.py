"""What a run's end state is: the outcome labels, and the kernel that assigns them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from ..core import tolerances as tol
from ..core.names import OUTCOMES
from ..core.types import Matrix, Numbers, State, States
from ..engine.algebra import (
    T,
    column_squares,
    diagonal,
    inv,
    materialize,
    mul,
    off_diagonal,
    squares,
    total,
    with_lane_axis,
)
from ..engine.dispatch import layout_for
from ..engine.kernels import COMMON
from ..engine.operators import Diagonal, multiply_each
from ..flows.dynamics import Dynamics

(
    CANONICAL,
    FLIPPED,
    REORDERED,
    SUBSPACE,
    SADDLE,
    SPURIOUS,
    COLLAPSED,
    DIVERGED,
    SINGULAR,
    UNSETTLED,
) = range(len(OUTCOMES))
PerRun = Float[np.ndarray, " runs"]


class Labels(NamedTuple):
    """What each state would be called if its run were to stay there.

    Any point of full rank that is not a leading solution is called a saddle here.
    """

    code: PyTree
    placed: PyTree  # whether its columns are the pairs that were asked about, in that order
    sizes: PyTree  # ‖x‖², ‖y‖² and xᵀy of each column, in canonical coordinates


class _Masks(NamedTuple):
    """Of one view's modes."""

    held: Numbers  # those that the leading subspace must hold
    avoided: Numbers
    ordered: Numbers  # for each column, those in which it may lie if the pairs are in order
    placed: Numbers  # the same for the order that was asked about


def label(
    dynamics: Dynamics,
    states: States,
    start_size: PerRun,
    relative_residual: PerRun,
    order: Sequence[int] | None = None,
    rotates: bool = False,
) -> Labels:
    """Label states by their directions alone, whatever scale the rule settles at.

    If the rule `rotates`, turning its columns is a symmetry, and the residual says nothing of
    the angle.
    """
    p, levels, masks = dynamics.p, dynamics.problem.canonical_chart.A, []
    for rho in levels:
        tied = tied_modes(rho, p)
        held, avoided = (side & ~tied[:, -1] for side in (rho > rho[p - 1], rho < rho[p - 1]))
        masks.append(_Masks(held, avoided, tied, tied if order is None else tied[:, order]))
    slack = tol.SLACK + tol.SLACK_PER_RESIDUAL * relative_residual
    limits = np.stack([start_size, slack, np.where(rotates, tol.SLACK, slack)], axis=1)
    shared = dynamics.chart.to_canonical, levels, masks
    layout = layout_for(sum(dynamics.problem.A.shape) * p)
    return COMMON.run_blocks(_label, (), layout, shared, (dynamics.whitened(states), limits))


def tied_modes(rho: np.ndarray, p: int) -> Bool[np.ndarray, "modes p"]:
    """For each of the first p correlations, the modes that have it."""
    return np.abs(rho[:, None] - rho[:p]) <= tol.TIE * rho[:p]


def _label(
    shared: tuple[Sequence[Array] | None, Diagonal, list[_Masks]], block: tuple[State, Array]
) -> Labels:
    """The slacks are the errors allowed, over ρ₁, in the CCA equations and off S's diagonal."""
    (to_canonical, A, masks), (state, (start_size, slack, diagonal_slack)) = shared, block
    views = multiply_each(to_canonical, state)
    lengths = materialize([jnp.sqrt(column_squares(view))[None] for view in views])
    x, y = materialize([view / length for view, length in zip(views, lengths, strict=True)])
    S, rho = materialize(mul(T(x), A @ y)), A.rows

    both = jnp.concatenate(lengths, axis=1)[0]
    longest = jnp.maximum(both.max(axis=0), jnp.minimum(start_size, 1))
    deficient = both.min(axis=0) <= tol.SHORT_COLUMN * longest
    deficient |= ~(_norm(inv(S)) * jnp.min(rho, where=rho > 0, initial=1) < tol.DEFICIENT_S)
    leading = ordered = placed = jnp.ones_like(deficient)
    unmixed = _norm(off_diagonal(S)) <= rho[0] * diagonal_slack
    for view, image, gram, own in zip((x, y), (A @ y, A.T @ x), (S, T(S)), masks, strict=True):
        overlaps = materialize(mul(T(view), view))
        inverse = inv(overlaps)
        deficient |= ~(_norm(inverse) < tol.DEPENDENT_COLUMNS)
        dual = materialize(mul(view, inverse))
        share = total(T(dual * view))[:, None]  # of each mode, in the span of the columns
        held, avoided = (with_lane_axis(mask[:, None], view) for mask in own[:2])
        leading &= total(held * (1 - share) + avoided * share)[0] < tol.NEAR
        leading &= squares(image - mul(dual, gram)) <= (rho[0] * slack) ** 2
        unmixed &= _norm(off_diagonal(overlaps)) <= tol.SLACK_PER_RESIDUAL * slack
        ordered &= _lies_in(own.ordered, view)
        placed &= _lies_in(own.placed, view)

    code = jnp.where((diagonal(S) > 0).all(axis=0), CANONICAL, FLIPPED)
    code = jnp.where(unmixed, jnp.where(ordered, code, REORDERED), SUBSPACE)
    code = jnp.where(deficient, COLLAPSED, jnp.where(leading, code, SADDLE))
    pairs = min(len(x), len(y))
    overlap = total(views[0][:pairs] * views[1][:pairs])[None]
    sizes = jnp.concatenate([lengths[0] ** 2, lengths[1] ** 2, overlap])
    return Labels(code.astype(jnp.int8), placed & unmixed, sizes)


def _lies_in(mask: Array, unit_columns: Matrix) -> Array:
    inside = column_squares(with_lane_axis(mask, unit_columns) * unit_columns)
    return inside.min(axis=0) > 1 - tol.NEAR


def _norm(a: Matrix) -> Array:
    # A sum, because a maximum may lose a NaN.
    return jnp.sqrt(squares(a))
