"""The kinds of flow. Each is a rule G(x, y) and a metric that turns G into a velocity.

A rule reads the problem through `problem.A @ y`, `problem.A.T @ x`, `problem.B @ x` and
`problem.C @ y`, so that one definition serves dense, whitened and minibatch forms.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import checks, precision
from ..core.checks import InputError
from ..core.names import METRICS
from ..engine.algebra import T, mul, store
from ..engine.batching import vmap
from ..engine.lanes import each_lane
from ..problems.problem import Problem

State = tuple[Array, Array]


@dataclasses.dataclass(frozen=True)
class Theory:
    """What is known in closed form about a flow. Users' own rules have none of it."""

    alpha: float  # the limit of xᵀBx is alpha·I
    # The rotations of the columns that map solutions to solutions.
    rotations: Literal["none", "joint", "separate"] = "none"
    # The changes of sign of y's columns, alone, that do.
    flips: Literal["none", "all", "any"] = "none"


class Flow(eqx.Module):
    """ẋ = Gx, ẏ = Gy (euclidean), or ẋ = B⁻¹Gx, ẏ = C⁻¹Gy (riemannian)."""

    form: ClassVar[str] = ""  # what all flows of a kind share; `equation` completes it
    name: str = eqx.field(static=True, kw_only=True)
    metric: str = eqx.field(static=True, kw_only=True, default="euclidean")
    equation: str = eqx.field(static=True, kw_only=True, default="")
    theory: Theory | None = eqx.field(static=True, kw_only=True, default=None)

    def __check_init__(self) -> None:
        checks.one_of(self.metric, "metric", METRICS)

    @abc.abstractmethod
    def rule(self, problem: Any, x: Array, y: Array) -> State:
        """(Gx, Gy)."""

    def limit_scale(self, p: int) -> float | None:
        """The α in xᵀBx → αI, or None if the flow has no such limit that is known."""
        return self.theory.alpha if self.theory else None

    def speed(self, problem: Problem) -> float:
        """The size of G to expect at unit distance from an equilibrium."""
        return float(problem.basis.levels[0]) or 1.0

    def with_metric(self, metric: str) -> Self:
        return dataclasses.replace(self, metric=metric)

    def __call__(self, problem: Problem, x: Any, y: Any) -> tuple[Any, Any]:
        """The velocity (ẋ, ẏ) at one state, or at a stack of them."""
        return at_states(velocity, self, problem, x, y)

    def __repr__(self) -> str:
        return f"Flow({self.name!r}, metric={self.metric!r})"


class Elliptic(Flow):
    """`multipliers` maps S = xᵀAy to (Kx, Ky)."""

    form: ClassVar[str] = "Gx = Ay − Bx·Kx, Gy = Aᵀx − Cy·Ky"
    multipliers: Callable[[Array], State] = eqx.field(static=True)

    def rule(self, problem: Any, x: Array, y: Array) -> State:
        Ay = problem.A @ y
        Kx, Ky = store(self.multipliers(store(mul(T(x), Ay))))
        return Ay - mul(problem.B @ x, Kx), problem.A.T @ x - mul(problem.C @ y, Ky)

    def limit_scale(self, p: int) -> float | None:
        """For a user's K, the α with S + Sᵀ = α(K + Kᵀ), if one holds at random matrices S."""
        if self.theory:
            return self.theory.alpha
        S = np.random.default_rng(0).standard_normal((p, p, 4)) * [0.1, 0.5, 1, 5]
        with jax.ensure_compile_time_eval(), precision.float64():
            K = np.asarray(self.multipliers(jnp.asarray(S))[0])
        S, K = S + S.swapaxes(0, 1), K + K.swapaxes(0, 1)
        alpha = np.vdot(S, K) / max(np.vdot(K, K), 1e-300)
        return float(alpha) if alpha > 0 and np.allclose(S, alpha * K, atol=1e-9) else None


class Logarithmic(Flow):
    """`multipliers` maps S to (Mx, My).

    `orientation(S)` gives numbers that change sign only where the multipliers do not exist.
    """

    form: ClassVar[str] = "Gx = Ay·Mx − Bx, Gy = Aᵀx·My − Cy"
    multipliers: Callable[[Array], State] = eqx.field(static=True)
    orientation: Callable[[Array], Array] = eqx.field(static=True)

    def speed(self, problem: Problem) -> float:
        return 1.0

    def rule(self, problem: Any, x: Array, y: Array, S: Array | None = None) -> State:
        Ay = problem.A @ y
        Mx, My = store(self.multipliers(store(mul(T(x), Ay)) if S is None else S))
        return mul(Ay, Mx) - problem.B @ x, mul(problem.A.T @ x, My) - problem.C @ y


class Rival(Flow):
    """A rule from elsewhere, in the lane algebra, that has the same form in any coordinates."""

    form: ClassVar[str] = "W = [x; y], 𝐀 = [[0, A], [Aᵀ, 0]], 𝐁 = diag(B, C)"
    function: Callable[[Any, Array, Array], State] = eqx.field(static=True)

    def rule(self, problem: Any, x: Array, y: Array) -> State:
        return self.function(problem, x, y)


class Custom(Flow):
    """Any rule. It is always evaluated in the user's own coordinates."""

    function: Callable[[Any, Array, Array], State] = eqx.field(static=True)

    def rule(self, problem: Any, x: Array, y: Array) -> State:
        def one(x: Array, y: Array) -> State:
            result = self.function(problem, x, y)
            parts = result if isinstance(result, tuple | list) else [result]
            _check_result(f"rule {self.name!r}", parts, [x.shape, y.shape])
            return jnp.asarray(result[0], x.dtype), jnp.asarray(result[1], y.dtype)

        return each_lane(one, x, y)


def elliptic(
    K: Callable[[Array], Array], metric: str = "euclidean", *, name: str | None = None
) -> Flow:
    """System (8): Gx = Ay − Bx·K(S), Gy = Aᵀx − Cy·K(S). Write K with `jax.numpy`."""
    name = _name_of(K, name)

    def multipliers(S: Array) -> State:
        def one(S: Array) -> Array:
            result = K(S)
            _check_result(f"K of {name!r}", [result], [S.shape])
            return jnp.asarray(result, S.dtype)

        return (each_lane(one, S),) * 2

    return Elliptic(multipliers, name=name, metric=metric, equation="Kx = Ky = K(S)")


def custom(
    rule: Callable[[Any, Array, Array], State],
    metric: str = "euclidean",
    *,
    name: str | None = None,
    equation: str = "",
) -> Flow:
    """A flow from `rule(problem, x, y) -> (Gx, Gy)`, written with `jax.numpy` for one state."""
    # A partial is hashable, by identity, even where the rule itself is not.
    name = _name_of(rule, name)
    return Custom(functools.partial(rule), name=name, metric=metric, equation=equation)


def velocity(flow: Flow, problem: Problem, x: Array, y: Array) -> State:
    G = flow.rule(problem, x, y)
    return G if flow.metric == "euclidean" else precondition(problem, *G)


def precondition(problem: Problem, gx: Array, gy: Array) -> State:
    solve = functools.partial(jax.scipy.linalg.solve, assume_a="pos")
    return solve(problem.B, gx), solve(problem.C, gy)


def checked_states(problem: Problem, x: Any, y: Any, ndim: int | None = None) -> tuple[Any, Any]:
    """x and y as real arrays that fit the problem: one state (ndim 2) or a stack (ndim 3)."""
    if not isinstance(problem, Problem):
        raise InputError(f"expected a Problem; got {type(problem).__name__}")
    x, y = precision.checked(x, "x"), precision.checked(y, "y")
    checks.state_shapes(x.shape, y.shape, problem.n, problem.m)
    if ndim is not None and x.ndim != ndim:
        wanted = "one state, of shape (n, p)" if ndim == 2 else "of shape (count, n, p)"
        raise InputError(f"x must be {wanted}; got shape {x.shape}")
    return x, y


def check_flow(flow: Any) -> None:
    if not isinstance(flow, Flow):
        raise InputError(f"expected a flow, from flow(), elliptic() or custom(); got {flow!r}")


def at_states(function: Callable[..., Any], flow: Any, problem: Problem, x: Any, y: Any) -> Any:
    """Evaluate `function(flow, problem, x, y)` on checked input, over any leading axes."""
    x, y = checked_states(problem, x, y)
    return precision.call(functools.partial(_mapped, function, flow), problem, x, y)


@functools.partial(jax.jit, static_argnums=0)
def _mapped(function: Callable[..., Any], flow: Any, problem: Problem, x: Array, y: Array) -> Any:
    one = functools.partial(function, flow, problem)
    if x.ndim == 2:
        return one(x, y)
    results = vmap(one)(x.reshape(-1, *x.shape[-2:]), y.reshape(-1, *y.shape[-2:]))
    return jax.tree.map(lambda a: a.reshape(x.shape[:-2] + a.shape[1:]), results)


def _name_of(function: Any, name: str | None) -> str:
    if not callable(function):
        raise InputError(f"a rule must be a function; got {function!r}")
    own = getattr(function, "__name__", "<lambda>")
    return name or ("custom" if own == "<lambda>" else own)


def _check_result(source: str, parts: Any, shapes: list[tuple[int, ...]]) -> None:
    found = [getattr(part, "shape", type(part).__name__) for part in parts]
    if found != shapes:
        raise InputError(f"{source} must return arrays of shapes {shapes}; got {found}")
    if any(jnp.iscomplexobj(part) for part in parts):
        raise InputError(f"{source} returned complex values")
