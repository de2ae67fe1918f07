"""The flows again, in NumPy and SciPy, from the equations. It shares no code with jaxcca."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy import diag, tril, triu
from numpy.linalg import inv, norm
from scipy.integrate import solve_ivp
from scipy.linalg import eigh, sqrtm, subspace_angles

ELLIPTIC = {
    "eq3": lambda S: (S.T, S),
    "eq4a": lambda S: (S, S),
    "eq4b": lambda S: (S.T, S.T),
    "eq10": lambda S: [(S + S.T) / 2] * 2,
    "eq11": lambda S: [S + S.T] * 2,
    "eq14-printed": lambda S: (S, S),
    "eq14": lambda S: [diag(diag(S)) + triu(S, 1) + tril(S, -1).T] * 2,
    "eq16": lambda S: [triu(S + S.T)] * 2,
}
LOGARITHMIC = {
    "eq19": lambda S: (inv(S), inv(S.T)),
    "eq20": lambda S: [triu(inv(S))] * 2,
    "eq21": lambda S: [inv(triu(S))] * 2,
    "eq24": lambda S: (triu(inv(S)), triu(inv(S.T))),
    "eq25": lambda S: (inv(triu(S)), inv(triu(S.T))),
}
NAMES = [*ELLIPTIC, *LOGARITHMIC]
METRICS = ["euclidean", "riemannian"]
# Each compiles for seconds, so the quick tests take only a few.
QUICK = [
    ("eq16", "euclidean"),
    ("eq16", "riemannian"),
    ("eq3", "riemannian"),
    ("eq24", "riemannian"),
    ("eq19", "riemannian"),
    ("eq25", "riemannian"),
]
EVERY_FLOW = [
    pytest.param(name, metric, marks=[pytest.mark.slow] * ((name, metric) not in QUICK))
    for name in NAMES
    for metric in METRICS
]


def rule(name, problem, x, y):
    A, B, C = problem.A, problem.B, problem.C
    if callable(name):
        return [np.asarray(g) for g in name(problem, x, y)]
    if name in ELLIPTIC:
        Kx, Ky = ELLIPTIC[name](x.T @ A @ y)
        return A @ y - B @ x @ Kx, A.T @ x - C @ y @ Ky
    Mx, My = LOGARITHMIC[name](x.T @ A @ y)
    return A @ y @ Mx - B @ x, A.T @ x @ My - C @ y


def velocity(name, metric, problem, x, y):
    gx, gy = rule(name, problem, x, y)
    if metric == "riemannian":
        return np.linalg.solve(problem.B, gx), np.linalg.solve(problem.C, gy)
    return gx, gy


def residual(name, problem, x, y):
    gx, gy = rule(name, problem, x, y)
    return np.sqrt(np.trace(gx.T @ inv(problem.B) @ gx) + np.trace(gy.T @ inv(problem.C) @ gy))


def pairs(problem):
    """Correlations and weights, from the symmetric generalised eigenproblem."""
    n, m = problem.A.shape
    left = np.block([[np.zeros((n, n)), problem.A], [problem.A.T, np.zeros((m, m))]])
    right = np.block([[problem.B, np.zeros((n, m))], [np.zeros((m, n)), problem.C]])
    values, vectors = eigh(left, right)
    vectors = np.sqrt(2) * vectors[:, ::-1][:, : min(n, m)]
    return values[::-1][: min(n, m)], vectors[:n], vectors[n:]


def whitened(problem, x, y):
    return np.concatenate([sqrtm(problem.B) @ x, sqrtm(problem.C) @ y], axis=-2)


def distance(problem, x, y, x_true, y_true):
    """Relative, in whitened coordinates."""
    true = whitened(problem, x_true, y_true)
    return norm(whitened(problem, x, y) - true, axis=(-2, -1)) / norm(true, axis=(-2, -1))


def label(problem, x, y):
    """For a settled state, on a problem with distinct correlations."""
    p = x.shape[1]
    rho, best, _ = pairs(problem)
    root = sqrtm(problem.B)
    if np.linalg.matrix_rank(root @ x, tol=1e-3) < p:
        return "collapsed"
    if subspace_angles(root @ x, root @ best[:, :p]).max() > 1e-2:
        return "saddle"
    S = (
        x.T
        @ problem.A
        @ y
        / np.sqrt(np.outer(diag(x.T @ problem.B @ x), diag(y.T @ problem.C @ y)))
    )
    if not np.allclose(abs(S), diag(rho[:p]), atol=1e-4):
        pure = np.allclose(S, diag(diag(S)), atol=1e-4)
        return (
            "reordered"
            if pure and np.allclose(sorted(abs(diag(S))), sorted(rho[:p]))
            else "subspace"
        )
    return "canonical" if (diag(S) > 0).all() else "flipped"


class Run(NamedTuple):
    outcome: str
    x: np.ndarray
    y: np.ndarray
    time: float


def run(name, metric, problem, x0, y0, tol=1e-6, t_max=1e4, method="DOP853", rtol=1e-10):
    """Integrate until the residual falls to tol."""
    n, p = x0.shape

    def split(u):
        return u.reshape(-1, p)[:n], u.reshape(-1, p)[n:]

    def settled(t, u):
        return residual(name, problem, *split(u)) - tol

    def escaped(t, u):
        return norm(u) - 1e6

    def singular(t, u):
        return residual(name, problem, *split(u)) - 1e6 if name in LOGARITHMIC else 1

    settled.terminal = escaped.terminal = singular.terminal = True
    settled.direction, singular.direction = -1, 1
    solution = solve_ivp(
        lambda t, u: np.vstack(velocity(name, metric, problem, *split(u))).ravel(),
        (0, t_max),
        np.vstack([x0, y0]).ravel(),
        method=method,
        rtol=rtol,
        atol=rtol * 1e-2 * min(1, norm(x0)),
        events=[settled, escaped, singular],
    )
    x, y = split(solution.y[:, -1])
    if len(solution.t_events[0]):
        outcome = label(problem, x, y)
    elif solution.status == 0:
        outcome = "unsettled"
    else:
        outcome = "singular" if name in LOGARITHMIC else "diverged"
    return Run(outcome, x, y, solution.t[-1])


def stream(problem, rows, seed=0):
    joint = np.block([[problem.B, problem.A], [problem.A.T, problem.C]])
    draws = (
        np.random.default_rng(seed).standard_normal((rows, len(joint)))
        @ np.linalg.cholesky(joint).T
    )
    return np.split(draws, [problem.n], axis=1)
