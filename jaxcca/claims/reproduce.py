"""Test every claim of the paper, and measure what it leaves open."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
import threadpoolctl

from ..core import checks
from ..core.names import METRICS
from ..core.progress import progress_bar
from ..engine.dispatch import in_parallel
from ..flows.catalogue import PAPER_FLOWS
from ..flows.flow import Flow
from .experiments import Verdict, run_check
from .paper import CLAIMS
from .setting import Setting
from .tables import census, equilibrium_summary, rank_study, rate_study

MEASURED = list(PAPER_FLOWS)


@dataclasses.dataclass(frozen=True)
class Reproduction:
    setting: Setting
    verdicts: list[Verdict]
    equilibria: pd.DataFrame
    rates: pd.DataFrame
    ranks: pd.DataFrame


def run_jobs(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    with progress_bar("experiments", len(jobs)) as advance, threadpoolctl.threadpool_limits(1):

        def run(job: Callable[[], Any]) -> Any:
            result = job()
            advance(1)
            return result

        return list(in_parallel(run, list(jobs), lookahead=len(jobs)))


def reproduce(setting: Setting, only: Sequence[str] = ()) -> Reproduction:
    """With `only`, test just those claims, and skip the measurements."""
    ids = [claim.id for claim in CLAIMS]
    wanted = [checks.one_of(name, "claim", ids) for name in only] or ids
    pairs = [(claim, metric) for claim in CLAIMS if claim.id in wanted for metric in claim.metrics]
    measured = () if only else MEASURED
    flows = [
        setting.flows[name].with_metric(metric) for name in measured for metric in METRICS[::-1]
    ]

    def measure(flow: Flow) -> list[list[dict[str, Any]]]:
        table = census(flow, setting.typical_problem, setting.p, seed=setting.seed)
        keys = {"flow": flow.name, "metric": flow.metric}
        studies = [equilibrium_summary(table)], rate_study(flow, setting), rank_study(flow, setting)
        return [[keys | row for row in rows] for rows in studies]

    jobs: list[Callable[[], Any]] = [functools.partial(measure, flow) for flow in flows]
    for claim, metric in pairs:
        jobs += [functools.partial(run_check, check, metric, setting) for check in claim.checks]
    found = iter(run_jobs(jobs))
    measurements = [next(found) for _ in flows]
    verdicts = [
        Verdict(claim, metric, [next(found) for _ in claim.checks]) for claim, metric in pairs
    ]
    tables = (pd.DataFrame([row for each in measurements for row in each[k]]) for k in range(3))
    return Reproduction(setting, verdicts, *tables)
