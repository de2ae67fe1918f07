"""Derive the explicit Runge-Kutta pair that `survey` uses, and print its coefficients.

The pair has orders 5 and 4 and takes seven evaluations a step. Subject to a long, damped
stability interval on the negative real axis, it minimises the sixth-order error terms.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

STAGES, INTERVAL = 7, 8.9
jax.config.update("jax_enable_x64", True)


@functools.cache
def trees(order: int) -> list[tuple]:
    """Rooted trees, each as the sorted tuple of its subtrees."""
    grafts = (
        tuple(sorted((*trunk, branch)))
        for size in range(1, order)
        for trunk, branch in itertools.product(trees(order - size), trees(size))
    )
    return sorted(set(grafts)) or [()]


def size(tree: tuple) -> int:
    return 1 + sum(map(size, tree))


def density(tree: tuple) -> int:
    return size(tree) * math.prod(map(density, tree))


def symmetry(tree: tuple) -> int:
    return math.prod(
        math.factorial(tree.count(t)) * symmetry(t) ** tree.count(t) for t in set(tree)
    )


def weights(a: jax.Array, tree: tuple) -> jax.Array:
    return math.prod((a @ weights(a, branch) for branch in tree), start=jnp.ones(len(a)))


def matrix(free: jax.Array) -> jax.Array:
    """The last row holds the solution's weights: its slope also begins the next step."""
    return jnp.zeros((STAGES + 1, STAGES + 1)).at[np.tril_indices(STAGES + 1, -1)].set(free)


def defects(a: jax.Array, order: int) -> jax.Array:
    return jnp.array([(a[-1] @ weights(a, t) - 1 / density(t)) / symmetry(t) for t in trees(order)])


def amplification(a: jax.Array, z: np.ndarray) -> jax.Array:
    powers = itertools.accumulate([a] * STAGES, lambda v, a: a @ v, initial=jnp.ones(len(a)))
    return sum(v[-1] * z**k for k, v in enumerate(powers))


def penalties(free: jax.Array, strictness: float) -> jax.Array:
    a = matrix(free)
    c = a.sum(axis=1)
    # Stage order 2 beyond the first stage gives the embedded fourth-order weights room to exist.
    exact = [*(defects(a, order) for order in range(1, 6)), (a @ c - c**2 / 2)[2:], a[-1, 1:2]]
    bounds = [jnp.abs(amplification(a, -np.linspace(2, INTERVAL, 40))) - 0.7, c - 1, 0.05 - c[1:]]
    soft = [
        defects(a, 6),
        0.3 * defects(a, 7),
        1e-4 * free,
        3 * jnp.maximum(jnp.concatenate(bounds), 0),
    ]
    return jnp.concatenate([strictness * jnp.concatenate(exact), *soft])


def main() -> None:
    residuals, jacobian = jax.jit(penalties), jax.jit(jax.jacfwd(penalties))
    random, found = np.random.default_rng(0), []
    for _ in range(30):
        free = random.uniform(0, 0.3, STAGES * (STAGES + 1) // 2)
        for strictness in (1.0, 100.0, 1e4):
            fit = scipy.optimize.least_squares(
                residuals, free, jacobian, method="lm", max_nfev=600, args=(strictness,)
            )
            free = fit.x
        found.append((fit.cost, free.tolist()))
    free = np.array(min(found)[1])
    exact = sum(len(trees(order)) for order in range(1, 6)) + STAGES
    for _ in range(8):  # meet the order conditions to rounding
        free -= np.linalg.lstsq(
            jacobian(free, 1.0)[:exact], residuals(free, 1.0)[:exact], rcond=1e-9
        )[0]
    a = np.array(matrix(free))

    def terms(order: int) -> np.ndarray:
        return np.array([weights(a, t) / symmetry(t) for t in trees(order)])

    def estimates(order: int) -> np.ndarray:
        return scipy.linalg.null_space(np.vstack([terms(k + 1) for k in range(order)]), rcond=1e-11)

    # There is one estimate of order 4. Scale it to the sensitivity of Tsit5's.
    (error,) = estimates(4).T
    error *= 1.1e-3 / np.linalg.norm(terms(5) @ error)
    # Of those of order 3, take the one that comes next closest to order 4.
    backup = estimates(3) @ np.linalg.svd(terms(4) @ estimates(3))[2][-2]
    backup *= 4e-5 / np.linalg.norm(terms(4) @ backup)
    print("rows =", [row[:k].tolist() for k, row in enumerate(a)][1:])
    print("error =", error.tolist())
    print("backup error =", backup.tolist())
    print("order defect", max(np.abs(defects(a, order)).max() for order in range(1, 6)))
    print("sixth-order error norm", np.linalg.norm(defects(a, 6)))
    z = -np.linspace(0, 12, 1201)
    print("stable to", z[np.argmax(np.abs(amplification(a, z)) > 1 + 1e-12) - 1])


if __name__ == "__main__":
    main()
