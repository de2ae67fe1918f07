"""The memory and the overhead of sweeps: python experiments/sweeps.py"""

import tempfile

import numpy as np
from timing import in_fresh_process, machine, seconds

import jaxcca as jc

BASE = {
    "flow": "eq16",
    "metric": "riemannian",
    "p": 3,
    "problem": {"n": 6, "m": 5, "condition": 10},
}


def memory() -> None:
    for count in (1_000_000, 10_000_000):
        elapsed, peak = in_fresh_process(f"""
import tempfile, timing, jaxcca as jc
with tempfile.TemporaryDirectory() as out:
    study = {BASE | {"starts": {"count": count}}}
    print(timing.seconds(lambda: jc.report(jc.run(study, out))), timing.peak_megabytes())
""")
        print(f"{count:,} starts, with the report: {elapsed:.0f} s, peak {peak:.0f} MB")


def overhead(metrics: list[str]) -> None:
    axes = {
        "metric": metrics,
        "problem.gap": {"linear": [0.05, 0.3, 10]},
        "problem.condition": {"log": [1, 20, 20 // len(metrics)]},
    }
    study = BASE | {"starts": {"count": 4096}, "sweep": axes}
    with tempfile.TemporaryDirectory() as out:
        warm = jc.run(study, f"{out}/warm")
        work = [warm.replay({"cell": cell, "start": 0})[:2] for cell in range(200)]
        starts = [jc.sample(problem, 3, 4096) for _, problem in work]
        bare = sweep = np.inf
        for attempt in range(2):
            bare = min(
                bare,
                sum(
                    seconds(lambda a=a, b=b: jc.survey(*a, *b))
                    for a, b in zip(work, starts, strict=True)
                ),
            )
            sweep = min(sweep, seconds(lambda attempt=attempt: jc.run(study, f"{out}/{attempt}")))
        page = seconds(lambda: jc.report(f"{out}/0"))
    print(
        f"200 cells of 4,096 starts, {' and '.join(metrics)}: bare surveys {bare:.1f} s, "
        f"sweep {sweep:.1f} s "
        f"({bare / sweep:.0%} of the throughput); with the report {sweep + page:.1f} s "
        f"({bare / (sweep + page):.0%})"
    )


if __name__ == "__main__":
    print(machine())
    overhead(["riemannian"])
    overhead(["riemannian", "euclidean"])
    memory()
