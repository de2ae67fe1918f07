"""A user's rule beside the named flow: python experiments/rules.py [CHECKOUT]

With the folder of another checkout, its named flows are timed too, turn and turn about.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
from jax import Array
from timing import machine, seconds, standard_problem

import jaxcca as jc

SHAPES = {(6, 5, 3): 16384, (32, 24, 4): 2048, (76, 64, 4): 256}
TURNS = 12


def eq16(problem: jc.Problem, x: Array, y: Array) -> tuple[Array, Array]:
    K = jnp.triu(x.T @ problem.A @ y + y.T @ problem.A.T @ x)
    return problem.A @ y - problem.B @ x @ K, problem.A.T @ x - problem.C @ y @ K


def eq24(problem: jc.Problem, x: Array, y: Array) -> tuple[Array, Array]:
    S = x.T @ (problem.A @ y)
    Mx, My = jnp.triu(jnp.linalg.inv(S)), jnp.triu(jnp.linalg.inv(S.T))
    return problem.A @ y @ Mx - problem.B @ x, problem.A.T @ x @ My - problem.C @ y


def timer(name: str, metric: str, shape: tuple[int, ...], own: bool) -> Callable[[], float]:
    """Each call surveys the same starts, and gives the µs for each."""
    flow = jc.custom(globals()[name], metric) if own else jc.flow(name, metric)
    problem = standard_problem(*shape)
    starts = jc.sample(problem, shape[2], SHAPES[shape])
    jc.survey(flow, problem, *starts, progress=False)
    return lambda: (
        1e6 * seconds(lambda: jc.survey(flow, problem, *starts, progress=False)) / SHAPES[shape]
    )


def serve() -> None:
    """In the other checkout: time a case for each line of input."""
    timers = {}
    for line in sys.stdin:
        name, metric, *shape = line.split()
        if line not in timers:
            timers[line] = timer(name, metric, tuple(map(int, shape)), own=False)
        print(timers[line](), flush=True)


def main(checkout: str | None) -> None:
    other = checkout and subprocess.Popen(
        [sys.executable, __file__, "--serve"],
        env=os.environ | {"PYTHONPATH": str(Path(checkout).resolve())},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )

    def elsewhere(*case: object) -> float:
        print(*case, file=other.stdin, flush=True)
        return float(other.stdout.readline())

    print(machine())
    for name in ("eq16", "eq24"):
        for metric in ("riemannian", "euclidean"):
            for shape in SHAPES:
                timers = [timer(name, metric, shape, own) for own in (False, True)]
                turns = [
                    [*(t() for t in timers), *([elsewhere(name, metric, *shape)] if other else [])]
                    for _ in range(TURNS)
                ]
                named, own, *old = map(min, zip(*turns, strict=True))
                line = f"{name} {metric} {shape}: named {named:.1f} µs, user's {own / named:.2f}×"
                print(line + "".join(f"; named over the other's {named / t:.2f}×" for t in old))
    if other:
        other.communicate()


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main(next(iter(sys.argv[1:]), None))
