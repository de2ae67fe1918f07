"""A flow's rule, estimated from a few rows without forming any covariance matrix.

A product of two estimates from the same rows is biased. So the rows are dealt into folds,
each application of A, B or C in the rule gets a fold of its own, and the result is
averaged over the rotations of the folds.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core import precision
from ..core.checks import InputError, state_shapes
from ..flows.rules import Elliptic, Flow, Logarithmic, State, check_flow


@dataclasses.dataclass(frozen=True)
class Covariance:
    """An operator that supports `@` and `.T`, and takes the next fold at each use."""

    left: Array  # (fold, row, column)
    right: Array
    rows: Any  # in each fold
    next_fold: Callable[[], Any]

    @property
    def T(self) -> "Covariance":
        return dataclasses.replace(self, left=self.right, right=self.left)

    def __matmul__(self, a: Array) -> Array:
        # Estimating on every fold costs nothing more: all rotations share this product.
        estimates = self.left.mT @ (self.right @ a.reshape(len(a), -1) / self.rows)
        return estimates[self.next_fold() % len(estimates)].reshape(-1, *a.shape[1:])

    def __rmatmul__(self, a: Array) -> Array:
        return (self.T @ a.T).T


class Sampled(NamedTuple):
    A: Covariance
    B: Covariance
    C: Covariance


def _sampled(
    X: Array, Y: Array, rows: Any, cross: Callable[[], Any], own: Callable[[], Any]
) -> Sampled:
    return Sampled(
        Covariance(X, Y, rows, cross), Covariance(X, X, rows, own), Covariance(Y, Y, rows, own)
    )


def _fold_count(flow: Flow, x: Array, y: Array) -> int:
    """The number of independent estimates that the rule may multiply together."""
    if flow.metric != "euclidean":
        raise InputError("minibatches need metric='euclidean': the Riemannian one inverts B and C")
    if isinstance(flow, Logarithmic | Elliptic):
        return 1 if isinstance(flow, Logarithmic) else 2
    uses = itertools.count()

    def trial(x: Array, y: Array) -> State:
        X, Y = jnp.zeros((1, 1, len(x))), jnp.zeros((1, 1, len(y)))
        return flow.rule(_sampled(X, Y, 1, uses.__next__, uses.__next__), x, y)

    try:
        jax.eval_shape(trial, x, y)
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"on minibatches, rule {flow.name!r} may use A, B and C only with @ and .T ({error})"
        ) from error
    return max(1, next(uses))


def minibatch_rule(flow: Flow, X: Any, Y: Any, x: Any, y: Any, S: Any = None) -> tuple[Any, Any]:
    """An estimate of (Gx, Gy) from centred rows X and Y. It is unbiased for a polynomial rule.

    A logarithmic flow needs `S`, an estimate of xᵀAy from other rows: the inverse of a
    small batch's own S is biased, and can be huge.
    """
    check_flow(flow)
    X, Y, x, y = map(precision.checked, (X, Y, x, y), "XYxy")
    if X.ndim != 2 or Y.ndim != 2 or len(X) != len(Y) or x.ndim != 2:
        raise InputError("X and Y must be matrices of paired rows, and (x, y) one state")
    state_shapes(x.shape, y.shape, X.shape[1], Y.shape[1])
    return precision.call(functools.partial(estimate_rule, flow), X, Y, x, y, S)


@jax.jit
def estimate_rule(
    flow: Flow, X: Array, Y: Array, x: Array, y: Array, S: Array | None = None, rows: Any = None
) -> State:
    """If X and Y are padded with zero rows, `rows` is the number of real ones."""
    folds, rows = _fold_count(flow, x, y), len(X) if rows is None else rows
    if len(X) < folds:
        raise InputError(f"rule {flow.name!r} needs minibatches of at least {folds} rows")
    if isinstance(flow, Logarithmic) and S is None:
        raise InputError(f"{flow.name} needs S, an estimate of xᵀAy from other rows")
    # Zero rows even out the folds, so that every real row is used.
    padded = (jnp.pad(view, [(0, -len(view) % folds), (0, 0)]) for view in (X, Y))
    X, Y = (view.reshape(-1, folds, view.shape[1]).swapaxes(0, 1) for view in padded)
    sizes = ((rows - 1 - jnp.arange(folds)) // folds + 1).clip(1).reshape(-1, 1, 1)

    def estimate(first: Array) -> State:
        uses = itertools.count()
        if not isinstance(flow, Elliptic | Logarithmic):
            return flow.rule(_sampled(X, Y, sizes, *[lambda: first + next(uses)] * 2), x, y)
        # The paper's flows multiply A only by B or C.
        problem = _sampled(X, Y, sizes, lambda: first, lambda: first + 1)
        return (
            flow.rule(problem, x, y, S)
            if isinstance(flow, Logarithmic)
            else flow.rule(problem, x, y)
        )

    gx, gy = jax.vmap(estimate)(jnp.arange(folds))
    return gx.mean(axis=0), gy.mean(axis=0)
