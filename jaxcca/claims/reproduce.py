"""Test every claim of the paper, and measure what it leaves open."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
import threadpoolctl

from .. import checks
from ..blocks import in_parallel
from ..progress import progress_bar
from ..vocabulary import METRICS
from .experiments import P, Setting, Verdict, judge
from .paper import CLAIMS
from .tables import census, equilibrium_summary, rank_study, rate_study


@dataclasses.dataclass(frozen=True)
class Reproduction:
    setting: Setting
    verdicts: list[Verdict]
    equilibria: pd.DataFrame
    rates: pd.DataFrame
    ranks: pd.DataFrame


def run_jobs(label: str, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    found = []
    with progress_bar(label, len(jobs)) as advance, threadpoolctl.threadpool_limits(1):
        for result in in_parallel(lambda job: job(), list(jobs), lookahead=len(jobs)):
            found.append(result)
            advance(1)
    return found


def reproduce(setting: Setting, only: Sequence[str] = ()) -> Reproduction:
    """With `only`, test just those claims, and skip the measurements."""
    ids = [claim.id for claim in CLAIMS]
    wanted = [checks.one_of(name, "claim", ids) for name in only] or ids
    pairs = [(claim, metric) for claim in CLAIMS if claim.id in wanted for metric in claim.metrics]
    flows = [
        flow.with_metric(metric)
        for flow in setting.flows.values()
        for metric in METRICS[::-1]
        if not only
    ]

    def measure(flow: Any) -> list[list[dict[str, Any]]]:
        table = census(flow, setting.standard_problems[setting.problems // 2], P, seed=setting.seed)
        keys = {"flow": flow.name, "metric": flow.metric}
        studies = [equilibrium_summary(table)], rate_study(flow, setting), rank_study(flow, setting)
        return [[keys | row for row in rows] for rows in studies]

    jobs = [functools.partial(measure, flow) for flow in flows]
    found = run_jobs(
        "experiments", [*jobs, *(functools.partial(judge, *pair, setting) for pair in pairs)]
    )
    tables = (
        pd.DataFrame([row for each in found[: len(flows)] for row in each[k]]) for k in range(3)
    )
    return Reproduction(setting, found[len(flows) :], *tables)
