"""A flow's equilibria, and the symmetries that join them into families."""

import itertools
from collections.abc import Sequence

import numpy as np
import scipy.linalg

from ..core import checks
from ..core.checks import InputError
from ..flows.coordinates import chart_of
from ..flows.jacobians import newton, rule_derivatives
from ..flows.rules import Flow, Logarithmic, check_flow
from ..problems.moments import stacked_root
from ..problems.problem import Problem


def equilibrium(
    flow: Flow, problem: Problem, modes: Sequence[int], signs: Sequence[int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The equilibrium whose columns are the canonical pairs `modes`, counted from zero.

    `signs` gives the sign of each column of y against x's. For a rule of your own, the
    equilibrium is found by Newton's method, starting from those pairs.
    """
    check_flow(flow)
    pairs = min(problem.A.shape)
    chosen = [checks.whole_number(mode, "each mode", 0) for mode in np.atleast_1d(modes).tolist()]
    if not chosen or max(chosen) >= pairs or len(set(chosen)) < len(chosen):
        raise InputError(f"modes must be distinct numbers from 0 to {pairs - 1}; got {modes}")
    sign = np.ones(len(chosen)) if signs is None else checks.real_array(signs, "signs", ndim=1)
    if len(sign) != len(chosen) or (np.abs(sign) != 1).any():
        raise InputError(f"signs must be one +1 or −1 for each mode; got {signs}")
    basis = problem.basis
    if isinstance(flow, Logarithmic) and not basis.levels[chosen].all():
        raise InputError(f"{flow.name} is singular on a mode whose correlation is zero")
    x, y = basis.x.from_canonical[:, chosen], basis.y.from_canonical[:, chosen] * sign
    if flow.theory:
        return np.sqrt(flow.theory.alpha) * x, np.sqrt(flow.theory.alpha) * y

    chart = chart_of(flow, problem)
    pure = np.vstack(chart.inward(x, y))
    for scale in (np.sqrt(flow.limit_scale(len(chosen)) or 1), 10, 0.1, 1e3, 1e-3):
        W = newton(flow, chart.frame, scale * pure, problem.n, basis.rounding)
        if W is not None:
            lengths = np.linalg.norm(W, axis=0)
            aligned = (W * pure).sum(axis=0) > 0.9 * np.sqrt(2) * lengths
            if aligned.all() and lengths.min() > 1e-6 * scale:
                return chart.outward(W[: problem.n], W[problem.n :])
    raise InputError(f"no equilibrium of {flow.name!r} was found near modes {tuple(chosen)}")


def symmetry_generators(flow: Flow, problem: Problem, p: int) -> np.ndarray:
    """Pairs (Ωx, Ωy), of shape (count, 2, p, p), whose moves (xΩx, yΩy) preserve equilibria."""
    if flow.theory is None:
        return _detect_symmetry(flow, problem, p)
    views = {"none": [], "joint": [(1, 1)], "separate": [(1, 0), (0, 1)]}[flow.theory.rotations]
    planes = list(itertools.combinations(range(p), 2))
    generators = np.zeros((len(views) * len(planes), 2, p, p))
    for generator, (on, (i, j)) in zip(generators, itertools.product(views, planes), strict=True):
        generator[:, i, j], generator[:, j, i] = on, np.negative(on)
    return generators


def moves(generators: np.ndarray, W: np.ndarray, n: int) -> np.ndarray:
    return np.concatenate([W[:n] @ generators[:, 0], W[n:] @ generators[:, 1]], axis=1)


def _detect_symmetry(flow: Flow, problem: Problem, p: int) -> np.ndarray:
    """Find the moves that only mix the columns of G, in the same way at all states.

    Such a move keeps G = 0. It is sought at random states, where a tie between
    correlations, which also gives zero eigenvalues, cannot pass for a symmetry.
    """
    frame, n = chart_of(flow, problem).frame, problem.n
    candidates = np.eye(2 * p * p).reshape(-1, 2, p, p)
    random, triangle = np.random.default_rng(0), np.empty((0, 4 * p * p))
    for scale in (0.5, 0.7, 1.0, 1.4, 2.0, 3.0):
        W = random.standard_normal((n + problem.m, p)) * scale / np.sqrt(n + problem.m)
        G, changes = rule_derivatives(flow, frame, W, n, moves(candidates, W, n))
        equations = np.concatenate([changes, moves(candidates, G, n)]).reshape(4 * p * p, -1).T
        if not np.isfinite(equations).all() or not equations.any():
            return candidates[:0]
        triangle = stacked_root(triangle, equations / np.abs(equations).max())
    null = scipy.linalg.null_space(triangle, rcond=max(1e-11, 100 * problem.basis.rounding))
    return null[: 2 * p * p].T.reshape(-1, 2, p, p)
