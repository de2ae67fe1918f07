"""Lyapunov's linearisation test (the paper's Theorem 4) at an equilibrium."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse.linalg

from ..core.checks import InputError
from ..core.precision import EPS
from ..flows.coordinates import Diagonal, Frame, Whitened, chart_of
from ..flows.jacobians import (
    newton,
    root_speeds,
    rule_derivatives,
    rule_jacobian,
    velocity_jacobian,
)
from ..flows.rules import Elliptic, Flow, Logarithmic, check_flow, checked_states
from ..problems.problem import Problem
from .equilibria import moves, symmetry_generators

# Above this order, a Jacobian without block structure is not formed unless asked for.
_DENSE_ORDER = 1500


class _Spectrum(NamedTuple):
    symmetric: np.ndarray  # eigenvalues along the symmetry directions
    transverse: np.ndarray  # the others
    errors: np.ndarray  # how far rounding may have moved each of the others


@dataclasses.dataclass(frozen=True, repr=False)
class Linearization:
    """`verdict` is "stable", "stable up to symmetry", "unstable" or "inconclusive".

    `rate` is the slowest decay rate outside the `symmetries` neutral directions that the
    flow's symmetry accounts for. At an unstable equilibrium it is minus the growth rate.
    """

    verdict: str
    rate: float
    symmetries: int
    reason: str
    _whole: Callable[[], _Spectrum]

    @functools.cached_property
    def _spectrum(self) -> _Spectrum:
        return self._whole()

    @property
    def eigenvalues(self) -> np.ndarray:
        """All (n + m)p of them, by descending real part."""
        values = np.concatenate(self._spectrum[:2]).astype(complex)
        return values[np.lexsort((-values.imag, -values.real))]

    @property
    def directions(self) -> dict[str, int]:
        """The counts of unstable, neutral, symmetry and stable directions."""
        symmetric, values, errors = self._spectrum
        return {
            "unstable": int((values.real > errors).sum()),
            "neutral": int((np.abs(values.real) <= errors).sum()),
            "symmetry": len(symmetric),
            "stable": int((values.real < -errors).sum()),
        }

    @property
    def max_step(self) -> float:
        """The largest step at which Euler's method keeps this equilibrium stable; else NaN."""
        values = self._spectrum.transverse
        stable = self.verdict.startswith("stable")
        return float((-2 * values.real / np.abs(values) ** 2).min()) if stable else np.nan

    def __repr__(self) -> str:
        return f"Linearization({self.verdict}, rate={self.rate:.6g}: {self.reason})"


def linearize(flow: Flow, problem: Problem, x: Any, y: Any) -> Linearization:
    """Linearise the flow, with `jax.jacfwd`, at the equilibrium (x, y).

    A state that is only close to an equilibrium, such as the end of a run, is first
    refined by Newton's method.
    """
    check_flow(flow)
    x, y = checked_states(problem, x, y, ndim=2)
    n, p = x.shape
    canonical = chart_of(flow.with_metric("riemannian"), problem)
    W = np.vstack(canonical.inward(x, y))
    generators = symmetry_generators(flow, problem, p)
    modes = _occupied_modes(W, n) if isinstance(flow, Elliptic | Logarithmic) else None
    if modes is None:
        W = _refined(flow, problem, canonical.frame, W, n)
    else:
        reduced = _Reduced(flow, problem, W, modes)
        W = reduced.whole_state()
        if flow.metric == "riemannian":
            spectrum = reduced.spectrum(generators)
            return _judge(spectrum, lambda: spectrum)

    chart = chart_of(flow, problem)
    if chart.to_canonical is not None:
        W = np.vstack([chart.to_canonical[0].T @ W[:n], chart.to_canonical[1].T @ W[n:]])
    neutral = _span(moves(generators, W, n), 1 / root_speeds(chart.frame, W))

    def whole() -> _Spectrum:
        return _split(velocity_jacobian(flow, chart.frame, W, n), neutral)

    if W.size > _DENSE_ORDER:
        return _judge(_rightmost(flow, chart.frame, W, n, neutral), whole)
    spectrum = whole()
    return _judge(spectrum, lambda: spectrum)


def _judge(spectrum: _Spectrum, whole: Callable[[], _Spectrum]) -> Linearization:
    symmetric, values, errors = spectrum
    if not len(values):
        verdict, reason = "inconclusive", "no eigenvalue was resolved; the problem is too stiff"
    elif (values.real > errors).any():
        verdict, reason = "unstable", "an eigenvalue has a positive real part"
    elif (values.real >= -errors).any():
        verdict = "inconclusive"
        reason = "a real part that no symmetry explains is zero to within rounding, as at a tie"
    elif len(symmetric):
        verdict = "stable up to symmetry"
        reason = f"all but {len(symmetric)} symmetry direction(s) decay"
    else:
        verdict, reason = "stable", "every direction decays"
    rate = -float(values.real.max()) if len(values) else np.nan
    return Linearization(verdict, rate, len(symmetric), reason, whole)


def _occupied_modes(W: np.ndarray, n: int) -> np.ndarray | None:
    """The canonical pairs that hold the state (at least p), or None if they do not hold it."""
    pairs = min(n, len(W) - n)
    weight = np.linalg.norm(W, axis=1) / max(np.linalg.norm(W), 1)
    if np.append(weight[pairs:n], weight[n + pairs :]).max(initial=0) > 1e-3:
        return None
    paired = np.hypot(weight[:pairs], weight[n : n + pairs])
    return np.sort(np.argsort(-paired, kind="stable")[: max(W.shape[1], (paired > 1e-3).sum())])


class _Reduced:
    """The equilibrium of a rule that depends on S alone, on the modes that it occupies.

    There the Jacobian splits: one block for those modes, and a 2p×2p block for each other
    mode, linear in its correlation. One spare, empty mode with correlation 1 yields them all.
    """

    def __init__(self, flow: Flow, problem: Problem, W: np.ndarray, modes: np.ndarray) -> None:
        self.flow, self.problem, self.modes = flow, problem, modes
        self.rows = np.concatenate([modes, problem.n + modes])
        self.size, p = len(modes) + 1, W.shape[1]
        rho = np.append(problem.basis.levels[modes], 1.0)
        self.frame = Frame(Whitened(Diagonal(rho, rho)), None, None)
        self.is_core = np.arange(2 * self.size) % self.size < len(modes)
        self.core = np.flatnonzero(np.repeat(self.is_core, p))
        small = np.zeros((2 * self.size, p))
        small[self.is_core] = W[self.rows]
        self.W = _refined(flow, problem, self.frame, small, self.size, self.core)

    def whole_state(self) -> np.ndarray:
        W = np.zeros((self.problem.n + self.problem.m, self.W.shape[1]))
        W[self.rows] = self.W[self.is_core]
        return W

    def spectrum(self, generators: np.ndarray) -> _Spectrum:
        (n, m), p = self.problem.A.shape, self.W.shape[1]
        _, J = rule_jacobian(self.flow, self.frame, self.W, self.size)
        neutral = _span(moves(generators, self.W, self.size)[:, self.is_core], 1.0)
        core = _split(J[np.ix_(self.core, self.core)], neutral)
        spare = np.flatnonzero(np.repeat(~self.is_core, p))
        block = J[np.ix_(spare, spare)]
        coupling = np.kron(1 - np.eye(2), np.ones((p, p)))
        others = np.delete(self.problem.basis.levels, self.modes)[:, None, None]
        unpaired = block[:p, :p] if n > m else block[p:, p:]
        parts = [
            core[1:],
            _eigenvalues(block * np.where(coupling, others, 1)),
            [np.tile(part, abs(n - m)) for part in _eigenvalues(unpaired[None])],
        ]
        return _Spectrum(core.symmetric, *(np.concatenate(k) for k in zip(*parts, strict=True)))


def _refined(
    flow: Flow, problem: Problem, frame: Frame, W: np.ndarray, n: int, free: Any = None
) -> np.ndarray:
    G, (response,) = rule_derivatives(flow, frame, W, n, W[None])
    residual, size = np.linalg.norm(G), max(float(np.linalg.norm(W)), 1)
    if not np.isfinite(residual):
        raise InputError(f"{flow.name} is not defined at this state: it is singular there")
    if residual <= 16 * EPS * np.linalg.norm(response):
        return W
    if residual <= 1e-2 * flow.speed(problem) * size:
        found = newton(flow, frame, W, n, problem.basis.rounding, free)
        if found is not None and np.linalg.norm(found - W) <= 0.1 * size:
            return found
    raise InputError(
        f"(x, y) is not at or beside an equilibrium of {flow.name}: its residual is "
        f"{residual:.2g}. Use equilibrium(), or the end state of a run that settled"
    )


def _span(directions: np.ndarray, scale: Any) -> np.ndarray:
    """An orthonormal basis for a stack of directions, after each entry is scaled."""
    columns = directions.reshape(len(directions), np.prod(directions.shape[1:])).T
    if not np.abs(columns).max(initial=0) > 1e-12:
        return columns[:, :0]
    return np.linalg.qr(np.reshape(scale, (-1, 1)) * scipy.linalg.orth(columns, rcond=1e-8))[0]


def _split(J: np.ndarray, neutral: np.ndarray) -> _Spectrum:
    """J maps the symmetry directions to zero, so it is block triangular in their basis."""
    count = neutral.shape[1]
    if count:
        basis = np.linalg.qr(neutral, mode="complete")[0]
        J = basis.T @ J @ basis
    return _Spectrum(np.linalg.eigvals(J[:count, :count]), *_eigenvalues(J[None, count:, count:]))


def _eigenvalues(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of a stack of matrices, each with a bound on its rounding error."""
    values = np.linalg.eigvals(matrices)
    norms = np.abs(matrices).sum(axis=2).max(axis=1, initial=0)[:, None]
    errors = np.broadcast_to(100 * EPS * norms, values.shape).astype(float)
    # An ill-conditioned eigenvalue moves further. That matters only close to the axis.
    doubtful = (np.abs(values.real) > errors) & (np.abs(values.real) < 1e-6 * norms)
    for k in np.flatnonzero(doubtful.any(axis=1)):
        found, left, right = scipy.linalg.eig(matrices[k], left=True)
        values = values.astype(complex)
        values[k], overlap = found, np.abs((left.conj() * right).sum(axis=0))
        errors[k] = np.minimum(errors[k] / np.maximum(overlap, 1e-300), 1e-6 * norms[k])
    return values.ravel(), errors.ravel()


def _rightmost(flow: Flow, frame: Frame, W: np.ndarray, n: int, neutral: np.ndarray) -> _Spectrum:
    """The eigenvalues of largest real part, by Arnoldi's method on directional derivatives."""
    root = root_speeds(frame, W)

    def jacobian(v: np.ndarray) -> np.ndarray:
        directions = (root * v).reshape(1, *W.shape)
        return root * rule_derivatives(flow, frame, W, n, directions)[1].ravel()

    start = probe = np.random.default_rng(0).standard_normal(W.size)
    for _ in range(10):
        probe = jacobian(probe / np.linalg.norm(probe))
    radius = np.linalg.norm(probe)

    def shifted(v: np.ndarray) -> np.ndarray:
        # The shift makes the tolerance absolute. The last term moves the symmetries far left.
        return jacobian(v) + radius * (v - neutral @ (neutral.T @ v))

    operator = scipy.sparse.linalg.LinearOperator((W.size, W.size), shifted, dtype=float)
    try:
        values = scipy.sparse.linalg.eigs(
            operator,
            2,
            which="LR",
            v0=start,
            ncv=40,
            maxiter=1000,
            tol=1e-11,
            return_eigenvectors=False,
        )
    except scipy.sparse.linalg.ArpackNoConvergence:
        values = np.empty(0)
    return _Spectrum(
        np.zeros(neutral.shape[1]), values - radius, np.full(len(values), 1e-9 * radius)
    )
