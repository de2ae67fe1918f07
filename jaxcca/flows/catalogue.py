"""The named flows: Hasan and Hasan's thirteen, by equation number, and two rival rules."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..core import checks
from ..core.names import METRICS
from ..engine.algebra import (
    LT,
    UT,
    T,
    dd,
    determinant_sign,
    diagonal,
    identity,
    inv,
    inv_upper,
    mul,
    store,
    total,
)
from .rules import Elliptic, Flow, Logarithmic, Rival, State, Theory


def _elliptic(name: str, equation: str, K: Callable[[Array], State], theory: Theory) -> Flow:
    return Elliptic(K, name=name, equation=equation, theory=theory)


def _logarithmic(
    name: str,
    equation: str,
    M: Callable[[Array], State],
    theory: Theory,
    orientation: Callable[[Array], Array] = lambda S: determinant_sign(S)[None],
) -> Flow:
    return Logarithmic(M, orientation, name=name, equation=equation, theory=theory)


def _both(matrix: Array) -> State:
    return matrix, matrix


def _and_transposed(matrix: Array, part: Callable[[Array], Array] = lambda a: a) -> State:
    return part(matrix), part(T(matrix))


def _variance(problem: Any, x: Array, y: Array) -> Array:
    # The rivals apply B and C again, so that minibatches can draw the factors independently.
    return store(mul(T(x), problem.B @ x) + mul(T(y), problem.C @ y))


def _ey(problem: Any, x: Array, y: Array) -> State:
    """CCA-EY, of Chapman, Wells and Lawry Aguila (2024)."""
    K = _variance(problem, x, y)
    return problem.A @ y - mul(problem.B @ x, K), problem.A.T @ x - mul(problem.C @ y, K)


def _eigengame(problem: Any, x: Array, y: Array) -> State:
    """γ-EigenGame, of Gemp, Chen and McWilliams (2023), for all columns at once."""
    S = store(mul(T(x), problem.A @ y))
    a, b = S + T(S), _variance(problem, x, y)
    lengths = store(diagonal(b)[None])
    parents = store((UT(a) - dd(a)) / T(jnp.where(lengths > 0, lengths, 1)))
    K = store(parents * lengths + dd(a) - identity(a) * total(parents * b))
    return (
        problem.A @ y * lengths - mul(problem.B @ x, K),
        problem.A.T @ x * lengths - mul(problem.C @ y, K),
    )


_SUBSPACE = Theory(1.0, rotations="joint")

PAPER_FLOWS: dict[str, Flow] = {
    entry.name: entry
    for entry in (
        _elliptic("eq3", "Kx = Sᵀ, Ky = S", lambda S: (T(S), S), _SUBSPACE),
        _elliptic("eq4a", "Kx = Ky = S", _both, _SUBSPACE),
        _elliptic("eq4b", "Kx = Ky = Sᵀ", lambda S: _both(T(S)), _SUBSPACE),
        _elliptic("eq10", "Kx = Ky = (S + Sᵀ)/2", lambda S: _both((S + T(S)) / 2), _SUBSPACE),
        _elliptic("eq11", "Kx = Ky = S + Sᵀ", lambda S: _both(S + T(S)), Theory(0.5, "joint")),
        _elliptic(
            "eq14-printed",
            "Kx = Ky = UT(S) + LT(S) − dd(S)",
            lambda S: _both(UT(S) + LT(S) - dd(S)),
            _SUBSPACE,
        ),
        _elliptic(
            "eq14",
            "Kx = Ky = UT(S) + LT(S)ᵀ − dd(S)",
            lambda S: _both(UT(S) + T(LT(S)) - dd(S)),
            Theory(1.0),
        ),
        _elliptic("eq16", "Kx = Ky = UT(S + Sᵀ)", lambda S: _both(UT(S + T(S))), Theory(0.5)),
        _logarithmic(
            "eq19",
            "Mx = S⁻¹, My = S⁻ᵀ",
            lambda S: _and_transposed(inv(S)),
            Theory(1.0, rotations="separate", flips="any"),
        ),
        _logarithmic(
            "eq20", "Mx = My = UT(S⁻¹)", lambda S: _both(UT(inv(S))), Theory(1.0, flips="all")
        ),
        _logarithmic(
            "eq21",
            "Mx = My = UT(S)⁻¹",
            lambda S: _both(inv_upper(S)),
            Theory(1.0, flips="all"),
            diagonal,
        ),
        _logarithmic(
            "eq24",
            "Mx = UT(S⁻¹), My = UT(S⁻ᵀ)",
            lambda S: _and_transposed(inv(S), UT),
            Theory(1.0, flips="any"),
        ),
        _logarithmic(
            "eq25",
            "Mx = UT(S)⁻¹, My = UT(Sᵀ)⁻¹",
            lambda S: _and_transposed(S, inv_upper),
            Theory(1.0, flips="any"),
            diagonal,
        ),
    )
}

FLOWS: dict[str, Flow] = {
    **PAPER_FLOWS,
    "ey": Rival(_ey, name="ey", equation="G = 𝐀W − 𝐁W(Wᵀ𝐁W)"),
    "eigengame": Rival(
        _eigengame,
        name="eigengame",
        equation="gᵢ = (wᵢᵀ𝐁wᵢ)𝐀wᵢ − (wᵢᵀ𝐀wᵢ)𝐁wᵢ − a term for each j < i",
    ),
}


def flow(name: str, metric: str = "euclidean") -> Flow:
    """A named flow. The default metric gives the equations as the paper prints them."""
    return _built(checks.one_of(name, "flow", FLOWS), checks.one_of(metric, "metric", METRICS))


@functools.cache
def _built(name: str, metric: str) -> Flow:
    return FLOWS[name].with_metric(metric)
