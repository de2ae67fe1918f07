"""Many starts in one pass: where each ends (`survey`), or where each is on the way."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core import checks
from ..core.checks import InputError
from ..core.intervals import wilson
from ..core.names import OPTIMAL, OUTCOMES
from ..engine.dispatch import in_chunks, layout_for
from ..flows.coordinates import chart_of
from ..flows.rules import Flow, check_flow, checked_states
from ..integration.batch import Batch
from ..integration.clock import Controls, Status
from ..integration.trajectory import checked_times
from ..problems.problem import Problem
from .settling import Ends, optimum_attracts, settle

if TYPE_CHECKING:
    import pandas as pd

RTOL = 1e-5
MAX_STEPS = 20_000


@dataclasses.dataclass(frozen=True, repr=False)
class Runs:
    """The result of `survey`. Each array has one entry for each start."""

    flow: Flow
    outcome: np.ndarray
    x: np.ndarray  # the last state, in the user's coordinates
    y: np.ndarray
    time: np.ndarray  # when the residual last fell to tol; NaN if the run did not settle
    rate: np.ndarray  # the measured slope of −log r, over its last 30-fold fall to tol
    residual: np.ndarray  # at the last state
    end_time: np.ndarray  # of the last state; for a run that diverged, its escape time
    steps: np.ndarray
    evaluations: np.ndarray  # of the vector field

    def __len__(self) -> int:
        return len(self.outcome)

    @property
    def optimal(self) -> np.ndarray:
        """Whether each run found the leading subspace: canonical, flipped or subspace."""
        return np.isin(self.outcome, OPTIMAL)

    def counts(self) -> dict[str, int]:
        return {name: int(np.count_nonzero(self.outcome == name)) for name in OUTCOMES}

    def shares(self, confidence: float = 0.95) -> "pd.DataFrame":
        """Each outcome's count and share, with the ends of its Wilson interval."""
        import pandas as pd

        count = np.array(list(self.counts().values()))
        low, high = wilson(count, len(self), confidence)
        columns = {"count": count, "share": count / len(self), "low": low, "high": high}
        return pd.DataFrame(columns, index=pd.Index(OUTCOMES, name="outcome"))

    def __repr__(self) -> str:
        lines = [
            f"{self.flow.name}, {self.flow.metric}: {len(self):,} starts",
            f"{'outcome':<10}{'count':>10}{'share':>9}{'95% interval':>20}"
            f"{'median time':>13}{'median rate':>13}",
        ]
        for name, count in self.counts().items():
            if count:
                low, high = wilson(count, len(self))
                middle = (finite_median(a[self.outcome == name]) for a in (self.time, self.rate))
                lines.append(
                    f"{name:<10}{count:>10,}{count / len(self):>9.2%}"
                    f"{f'{low:.2%} to {high:.2%}':>20}"
                    + "".join(f"{'-' if np.isnan(v) else f'{v:.4g}':>13}" for v in middle)
                )
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class Snapshots:
    """States and residuals of many runs, time first and then start."""

    t: np.ndarray
    x: np.ndarray
    y: np.ndarray
    residual: np.ndarray
    stopped: np.ndarray  # for each start: "", "diverged", "singular" or "unsettled"


def finite_median(values: Any) -> float:
    finite = np.asarray(values)[np.isfinite(values)]
    return float(np.median(finite)) if len(finite) else np.nan


def survey(
    flow: Flow,
    problem: Problem,
    x0: Any,
    y0: Any,
    tol: float = 1e-6,
    *,
    rtol: float = RTOL,
    t_max: float = np.inf,
    max_steps: int = MAX_STEPS,
    dtype: Any = "float64",
    progress: bool = True,
) -> Runs:
    """Integrate each start to its limit, and label it.

    `tol` is the residual that defines the settle time, and `rtol` the solver's relative
    error per step. `t_max` and `max_steps` are each start's budget. With `dtype="float32"`,
    single precision carries runs down to a residual of 1e-4, and float64 does the rest.
    """
    x0, y0 = _checked_starts(flow, problem, x0, y0)
    if checks.positive(tol, "tol") < 1e-13:
        raise InputError(f"tol must be at least 1e-13, or rounding hides it; got {tol}")
    t_max = t_max if t_max == np.inf else checks.positive(t_max, "t_max")
    controls = _controls(tol, min(tol, 1e-3), rtol, max_steps)._replace(t_max=t_max)
    dtype = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    float32 = checks.one_of(dtype, "dtype", ("float64", "float32")) == "float32"
    optimum_attracts(flow, problem, x0.shape[2])  # once, before the workers each need it

    def work(x: np.ndarray, y: np.ndarray) -> Ends:
        return settle(flow, problem, x, y, controls, float32)

    label = f"{flow.name}, {flow.metric}" if progress else None
    code, *rest = in_chunks(work, (x0, y0), layout_for(x0[0].size + y0[0].size), label)
    return Runs(flow, np.array(OUTCOMES)[code], *rest)


def snapshots(
    flow: Flow,
    problem: Problem,
    x0: Any,
    y0: Any,
    ts: Any,
    *,
    rtol: float = RTOL,
    max_steps: int = MAX_STEPS,
) -> Snapshots:
    """The states of many runs at the times `ts`, of shapes (len(ts), count, n or m, p).

    The runs start at `ts[0]`. One that diverges, meets a singularity or uses up its steps
    is NaN from then on, and `stopped` says which.
    """
    x0, y0 = _checked_starts(flow, problem, x0, y0)
    ts = checked_times(ts)
    checks.fits_in_memory(len(ts) * (x0.nbytes + y0.nbytes), "that many snapshots", "take fewer")
    controls = _controls(1.0, -1.0, rtol, max_steps)._replace(max_steps=max_steps + len(ts))
    chart = chart_of(flow, problem)

    def work(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
        batch = Batch(flow, chart, x, y)
        xs, ys = (np.full((len(x), len(ts), *a.shape[1:]), np.nan) for a in (x, y))
        residuals, alive = np.full((len(x), len(ts)), np.nan), np.arange(len(x))
        for k, t in enumerate(ts - ts[0]):
            batch.clock.status[alive] = Status.RUNNING
            while len(rows := batch.running()):
                batch.round(rows, controls._replace(t_max=t))
            alive = alive[(batch.clock.t[alive] >= t) & (batch.clock.status[alive] == Status.SPENT)]
            xs[alive, k], ys[alive, k] = chart.outward(batch.x[alive], batch.y[alive])
            residuals[alive, k] = batch.clock.residual[alive]
        reasons = np.array(["", "", "diverged", "singular", "unsettled"])
        batch.clock.status[alive] = Status.RUNNING
        return xs, ys, residuals, reasons[batch.clock.status.astype(int)]

    *histories, stopped = in_chunks(work, (x0, y0), layout_for(x0[0].size + y0[0].size))
    xs, ys, residuals = (history.swapaxes(0, 1) for history in histories)
    return Snapshots(ts, xs, ys, residuals, stopped)


def _controls(tol: float, pause: float, rtol: float, max_steps: int) -> Controls:
    if not 1e-13 <= checks.positive(rtol, "rtol") <= 1e-3:
        raise InputError(f"rtol must be from 1e-13 to 1e-3; got {rtol}")
    return Controls(tol, pause, rtol, np.inf, checks.whole_number(max_steps, "max_steps"), 0)


def _checked_starts(
    flow: Flow, problem: Problem, x0: Any, y0: Any
) -> tuple[np.ndarray, np.ndarray]:
    check_flow(flow)
    x0, y0 = checked_states(problem, x0, y0)
    if not isinstance(x0, np.ndarray) or not isinstance(y0, np.ndarray):
        raise InputError("an ensemble cannot run under jit, vmap or grad; `integrate` can")
    if x0.ndim > 3 or x0.size == 0:
        raise InputError(f"x0 must have shape (count, n, p) with count ≥ 1; got {x0.shape}")
    return x0.reshape(-1, *x0.shape[-2:]), y0.reshape(-1, *y0.shape[-2:])
