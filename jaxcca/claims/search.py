"""A search for counterexamples by gradient ascent, over problems and states together.

Each objective is a cosine or a damping ratio, so it cannot be raised by mere scaling.
Whatever scores above zero is then confirmed by integration at tight tolerances.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..analysis.equilibria import equilibrium, symmetry_generators
from ..core import checks
from ..core.checks import InputError
from ..core.precision import float64
from ..engine.batching import vmap
from ..flows.measures import lyapunov
from ..flows.rules import Flow, State, check_flow
from ..problems.problem import Problem, planted
from .counterexample import Counterexample
from .properties import Cases

GOALS = ("lyapunov", "exit", "escape", "unstable")
RESTARTS, STEPS = 48, 250
_CANDIDATES = 8
_MAX_SIZE = 400

Parameters = dict[str, Array]


def find_counterexample(
    flow: Flow,
    goal: str,
    shape: tuple[int, int, int] = (3, 3, 2),
    *,
    condition: float = 1000.0,
    restarts: int = RESTARTS,
    steps: int = STEPS,
    seed: int = 0,
) -> Counterexample | None:
    """Seek a problem of shape (n, m, p), and a state, at which the flow misbehaves.

    The goals are "lyapunov" (V̇ > 0 inside Ω₁), "exit" (a run leaves Ω₁), "escape" (a run
    from Ω₁ never settles) and "unstable" (the optimum repels). `condition` bounds the
    condition numbers of B and C. None means that nothing was found, and proves nothing.
    """
    check_flow(flow)
    checks.one_of(goal, "goal", GOALS)
    n, m = checks.whole_number(shape[0], "n"), checks.whole_number(shape[1], "m")
    p = checks.pair_count(shape[2], n, m)
    if (n + m) * p > _MAX_SIZE:
        raise InputError(f"the search takes shapes with (n + m)·p up to {_MAX_SIZE}; got {shape}")
    if not 1 <= checks.positive(condition, "condition") <= 1e8:
        raise InputError(f"condition must be from 1 to 1e8; got {condition}")
    if goal == "lyapunov" and flow.limit_scale(p) is None:
        raise InputError(f"V needs the α of xᵀBx → αI, and flow {flow.name!r} has none")
    random, count = np.random.default_rng(seed), checks.whole_number(restarts, "restarts")
    sizes = {
        "rho": (min(n, m),),
        "P": (n, n),
        "Q": (m, m),
        "u": (n, p),
        "v": (m, p),
        "S": (2, p, p),
    }
    start = {name: random.standard_normal((count, *size)) for name, size in sizes.items()}
    generators = np.zeros((0, 2, p, p))
    if goal == "unstable":
        generators = symmetry_generators(
            flow, planted(np.linspace(0.9, 0.2, min(n, m)), n, 3, m=m), p
        )
    objective = "exit" if goal == "escape" else goal
    with float64():
        found = _ascend(
            flow, objective, start, generators, condition, checks.whole_number(steps, "steps")
        )
        scores, problems, states = jax.tree.map(np.asarray, found)
    for k in np.argsort(-scores)[: _CANDIDATES * (4 if goal == "escape" else 1)]:
        if scores[k] <= 1e-6:
            break
        problem = Problem(problems.A[k], problems.B[k], problems.C[k])
        for cases in _candidates(flow, goal, problem, states[0][k], states[1][k]):
            if cases.judge().fails[0] and (confirmed := Counterexample.confirmed(cases)):
                return confirmed
    return None


def _candidates(
    flow: Flow, goal: str, problem: Problem, x: np.ndarray, y: np.ndarray
) -> Iterator[Cases]:
    states = [(x, y)]
    if goal == "unstable":
        try:
            states = [equilibrium(flow, problem, range(x.shape[1]))]
        except InputError:
            states = []
    elif goal != "lyapunov":
        # Step back from the boundary into Ω₁. A larger start is the likelier to escape.
        dx, dy = flow(problem, x, y)
        reach = np.linalg.norm(np.vstack([x, y])) / np.linalg.norm(np.vstack([dx, dy]))
        states = [
            (scale * (x - back * reach * dx), scale * (y - back * reach * dy))
            for scale in ((1, 3, 10) if goal == "escape" else (1,))
            for back in (1e-2, 1e-3, 1e-5)
        ]
    return (Cases(goal, flow, problem, x[None], y[None]) for x, y in states)


@functools.partial(jax.jit, static_argnums=1)
def _ascend(
    flow: Flow, goal: str, start: Parameters, generators: Array, condition: Array, steps: Array
) -> tuple[Array, Problem, State]:
    optimizer = optax.chain(optax.zero_nans(), optax.clip(10.0), optax.adam(0.05))

    def loss(parameters: Parameters) -> tuple[Array, tuple[Array, Problem, State]]:
        problem, rho, P, Q = _problem(parameters, condition)
        if goal == "unstable":
            guide, score, state = _instability(flow, problem, P, Q, generators)
        else:
            guide, state = _misbehaviour(flow, goal, parameters, problem, rho, P, Q)
            score = guide
        return -guide, (jnp.nan_to_num(score, nan=-1.0), problem, state)

    def climb(parameters: Parameters) -> Any:
        def step(_: Array, carry: Any) -> Any:
            parameters, memory, best = carry
            gradient, here = jax.grad(loss, has_aux=True)(parameters)
            # Keep a clear case, not the extreme one, which tends to be nearly degenerate.
            best = optax.tree.where((here[0] > best[0]) & (best[0] < 0.2), here, best)
            change, memory = optimizer.update(gradient, memory)
            return optax.apply_updates(parameters, change), memory, best

        nothing = jax.tree.map(lambda a: -jnp.ones(a.shape), jax.eval_shape(loss, parameters)[1])
        first = parameters, optimizer.init(parameters), nothing
        return jax.lax.fori_loop(0, steps, step, first)[2]

    return vmap(climb)(start)


def _problem(parameters: Parameters, condition: Array) -> tuple[Problem, Array, Array, Array]:
    """A = P·diag(ρ)·Qᵀ, B = PPᵀ and C = QQᵀ, with distinct ρ and bounded condition numbers."""

    def root(free: Array) -> Array:
        skew, eye = jnp.triu(free, 1) - jnp.triu(free, 1).T, jnp.eye(len(free))
        scales = condition ** (jnp.tanh(jnp.diag(free)) / 4)
        return scales[:, None] * jnp.linalg.solve(eye + skew, eye - skew)

    gaps = 0.01 + jax.nn.softmax(parameters["rho"])
    rho = 0.95 * jnp.cumsum(gaps)[::-1] / gaps.sum()
    P, Q = root(parameters["P"]), root(parameters["Q"])
    return Problem(P[:, : len(rho)] * rho @ Q[:, : len(rho)].T, P @ P.T, Q @ Q.T), rho, P, Q


def _misbehaviour(
    flow: Flow, goal: str, parameters: Parameters, problem: Problem, rho: Array, P: Array, Q: Array
) -> tuple[Array, State]:
    """The cosine between the velocity and ∇V inside Ω₁, or the outward normal on its boundary."""
    u, v, (root, skew) = (3 * jnp.tanh(parameters[name] / 3) for name in ("u", "v", "S"))
    p = u.shape[1]
    inner = root @ root.T + 0.05 * jnp.eye(p)
    normal = root[:, 0] / jnp.linalg.norm(root[:, 0])
    if goal == "exit":
        across = jnp.eye(p) - jnp.outer(normal, normal)
        inner = across @ inner @ across
    # Move v as little as possible to give S that symmetric part.
    image = (jnp.eye(len(v), len(rho)) * rho) @ u[: len(rho)]
    v += image @ jnp.linalg.solve(image.T @ image, (inner + skew - skew.T) / 4 - image.T @ v)
    state = jnp.linalg.solve(P.T, u), jnp.linalg.solve(Q.T, v)

    def height(x: Array, y: Array) -> Array:
        return (
            lyapunov(flow, problem, x, y)
            if goal == "lyapunov"
            else -normal @ x.T @ problem.A @ y @ normal
        )

    slope, (dx, dy) = jax.grad(height, (0, 1))(*state), flow(problem, *state)
    slope = jnp.vstack([jnp.linalg.solve(P, slope[0]), jnp.linalg.solve(Q, slope[1])])
    speed = jnp.vstack([P.T @ dx, Q.T @ dy])
    cosine = jnp.vdot(slope, speed) / (jnp.linalg.norm(slope) * jnp.linalg.norm(speed))
    return cosine / (1 + 1e-3 * jnp.sum(v**2)), state


def _instability(
    flow: Flow, problem: Problem, P: Array, Q: Array, generators: Array
) -> tuple[Array, Array, State]:
    """A smooth and a sharp maximum of Re λ/|λ| at the optimum, outside the symmetries."""
    n, p = len(P), generators.shape[-1]
    W = jnp.vstack([jnp.linalg.inv(P).T[:, :p], jnp.linalg.inv(Q).T[:, :p]])
    W *= np.sqrt(flow.limit_scale(p) or 1)

    def field(W: Array, problem: Problem) -> Array:
        return jnp.vstack(flow(problem, W[:n], W[n:])).ravel()

    def jacobian(W: Array, problem: Problem) -> Array:
        return jax.jacfwd(field)(W, problem).reshape(W.size, W.size)

    def newton(W: Array, problem: Problem) -> Array:
        inverse = jnp.linalg.pinv(jacobian(*jax.lax.stop_gradient((W, problem))), rtol=1e-9)
        return W - (inverse @ field(W, problem)).reshape(W.shape)

    if flow.theory is None:  # only the last step needs a gradient
        W, fixed = jax.lax.stop_gradient((W, problem))
        W = newton(jax.lax.fori_loop(0, 10, lambda _, W: newton(W, fixed), W), problem)
    J = jacobian(W, problem)
    neutral = jnp.hstack([W[:n] @ generators[:, 0], W[n:] @ generators[:, 1]]).reshape(-1, W.size)
    if len(neutral):  # move their zero eigenvalues far to the left
        J -= neutral.T @ jnp.linalg.solve(
            neutral @ neutral.T + 1e-12 * jnp.eye(len(neutral)), neutral
        )
    values = jnp.linalg.eigvals(jnp.nan_to_num(J))
    damping = values.real / (jnp.abs(values) + 1e-9)
    return jax.nn.logsumexp(20 * damping) / 20, damping.max(), (W[:n], W[n:])
