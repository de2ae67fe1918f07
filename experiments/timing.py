"""What the benchmarks share."""

import importlib.metadata
import platform
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import jaxcca as jc


def standard_problem(
    n: int, m: int, p: int, condition: float = 10, gap: float | None = None
) -> Any:
    """Correlations evenly spaced from 0.9 to 0.5 for the first p, and then from 0.35 to 0.05."""
    rho = np.append(np.linspace(0.9, 0.5, p), np.linspace(0.35, 0.05, m - p))
    if gap:
        rho[p] = rho[p - 1] - gap
    return jc.planted(rho, n, condition)


def seconds(function: Callable[[], Any]) -> float:
    begun = time.perf_counter()
    function()
    return time.perf_counter() - begun


def best_time(function: Callable[[], Any]) -> float:
    """The least of up to 20 runs, within about a second."""
    times = [seconds(function)]
    while sum(times) < 1 and len(times) < 20:
        times.append(seconds(function))
    return min(times)


def peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # ru_maxrss would inherit the parent's peak
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_fresh_process(code: str) -> list[float]:
    """The numbers on the last line that the code prints."""
    here = Path(__file__).parent
    output = subprocess.run(
        [sys.executable, "-c", code], cwd=here, stdout=subprocess.PIPE, text=True, check=True
    )
    return [float(word) for word in output.stdout.splitlines()[-1].split()]


def machine() -> str:
    import jax

    return (
        f"{platform.machine()}, JAX device {jax.devices()[0].device_kind!r}, "
        f"Python {platform.python_version()}, jax {importlib.metadata.version('jax')}"
    )
