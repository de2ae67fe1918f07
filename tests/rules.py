"""One rule of every kind, each written for any array module: `jax.numpy`, or NumPy as reference."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxcca as jc


def eq16(problem, x, y, xp=jnp):
    A, B, C = problem.A, problem.B, problem.C
    K = xp.triu(x.T @ A @ y + y.T @ A.T @ x)
    return A @ y - B @ x @ K, A.T @ x - C @ y @ K


def eq24(problem, x, y, xp=jnp):
    A, B, C = problem.A, problem.B, problem.C
    S = x.T @ A @ y
    Mx, My = xp.triu(xp.linalg.inv(S)), xp.triu(xp.linalg.inv(S.T))
    return A @ y @ Mx - B @ x, A.T @ x @ My - C @ y


def blend(problem, x, y, mu, xp=jnp):
    """(16), with a share of the Gram matrices in K. Its scale depends on the correlations."""
    A, B, C = problem.A, problem.B, problem.C
    K = xp.triu(2 * (1 - mu) * x.T @ A @ y + mu * (x.T @ B @ x + y.T @ C @ y))
    return A @ y - B @ x @ K, A.T @ x - C @ y @ K


def clipped(problem, x, y, xp=jnp):
    """(16) wherever the entries are below 3, which is far from its solutions."""
    gx, gy = eq16(problem, x, y, xp)
    return gx - (x - xp.clip(x, -3, 3)), gy


def squashed(problem, x, y, gain, xp=jnp):
    """It has the equilibria of (16), but no change of coordinates keeps its form."""
    gx, gy = eq16(problem, x, y, xp)
    return xp.tanh(gain * gx), gy


class Squashed(jc.Flow):
    gain: float

    def rule(self, problem, x, y):
        return squashed(problem, x, y, self.gain)


def bio_init(problem, x, y, xp=jnp):
    return {"M": xp.eye(x.shape[1]), "W": xp.vstack([x, y])}


def bio_readout(problem, state, xp=jnp):
    V = state["W"] @ xp.linalg.inv(state["M"])
    return V[: problem.n], V[problem.n :]


def bio_field(problem, state, tau, xp=jnp):
    """Bio-CCA, of Lipshutz and others (2021)."""
    A, B, C, n = problem.A, problem.B, problem.C, problem.n
    (x, y), W = bio_readout(problem, state, xp), state["W"]
    H = xp.vstack([A @ y + B @ x, A.T @ x + C @ y])
    own = xp.vstack([B @ W[:n], C @ W[n:]])
    return {"M": (xp.vstack([x, y]).T @ H - state["M"]) / tau, "W": 2 * (H - own)}


def als(problem, x, y, xp=jnp):
    """Alternating least squares, of Golub and Zha (1995)."""

    def orthonormal(w, covariance):
        return w @ xp.linalg.inv(xp.linalg.cholesky(w.T @ covariance @ w)).T

    x = orthonormal(xp.linalg.solve(problem.B, problem.A @ y), problem.B)
    return x, orthonormal(xp.linalg.solve(problem.C, problem.A.T @ x), problem.C)


def euler(problem, x, y, eta, xp=jnp):
    gx, gy = eq16(problem, x, y, xp)
    return x + eta * gx, y + eta * gy


def normalised(w, covariance, xp=jnp):
    values, vectors = xp.linalg.eigh(w.T @ (covariance @ w))
    return w @ (vectors / xp.sqrt(values)) @ vectors.T


def appgrad_readout(problem, state, xp=jnp):
    return normalised(state[0], problem.B, xp), normalised(state[1], problem.C, xp)


def appgrad_step(problem, state, eta, xp=jnp):
    """AppGrad, of Ma, Lu and Foster (2015)."""
    (x, y), (u, v) = appgrad_readout(problem, state, xp), state
    return u - eta * (problem.B @ u - problem.A @ y), v - eta * (problem.C @ v - problem.A.T @ x)


def reversing(problem, x, y):
    """Its weights make it put the largest correlation last."""
    D, S = jnp.diag(jnp.arange(1.0, x.shape[1] + 1)), x.T @ problem.A @ y
    K = D @ (S + S.T) / 2
    return problem.A @ y @ D - problem.B @ x @ K, problem.A.T @ x @ D - problem.C @ y @ K


def same(problem, *state, xp=None):
    return state if len(state) == 2 else state[0]


class Kind(NamedTuple):
    """A flow, and the same rule in NumPy."""

    flow: jc.Flow
    field: object
    outcome: str
    init: object = same
    readout: object = same


def in_numpy(rule, metric="euclidean", **parameters):
    def field(problem, state):
        gx, gy = rule(problem, *state, xp=np, **parameters)
        if metric == "riemannian":
            return np.linalg.solve(problem.B, gx), np.linalg.solve(problem.C, gy)
        return gx, gy

    return field


def numpy(function, **parameters):
    return functools.partial(function, xp=np, **parameters)


NAMED = Kind(jc.flow("eq24"), in_numpy(eq24), "canonical")
ELLIPTIC = Kind(
    jc.elliptic(lambda S, gain: gain * jnp.triu(S + S.T), "riemannian", parameters={"gain": 1}),
    in_numpy(eq16, "riemannian"),
    "canonical",
)
CUSTOM = Kind(jc.custom(blend, parameters={"mu": 0.9}), in_numpy(blend, mu=0.9), "canonical")
CLIPPED = Kind(jc.custom(clipped), in_numpy(clipped), "canonical")
SUBCLASS = Kind(Squashed(2.0, name="squashed"), in_numpy(squashed, gain=2), "canonical")
SYSTEM = Kind(
    jc.system(bio_init, bio_field, bio_readout, parameters={"tau": 0.5}),
    numpy(bio_field, tau=0.5),
    "subspace",
    numpy(bio_init),
    numpy(bio_readout),
)
MAP = Kind(
    jc.custom(euler, discrete=True, parameters={"eta": 0.3}), in_numpy(euler, eta=0.3), "canonical"
)
DISCRETE_SYSTEM = Kind(
    jc.system(same, appgrad_step, appgrad_readout, parameters={"eta": 0.5}, discrete=True),
    numpy(appgrad_step, eta=0.5),
    "subspace",
    readout=numpy(appgrad_readout),
)
KINDS = ["NAMED", "ELLIPTIC", "CUSTOM", "CLIPPED", "SUBCLASS", "SYSTEM", "MAP", "DISCRETE_SYSTEM"]
