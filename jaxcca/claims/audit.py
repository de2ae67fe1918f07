"""Put any rule through the checks that the paper's flows get."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd

from ..analysis.survey import finite_median, survey
from ..core.checks import InputError
from ..core.intervals import wilson
from ..core.names import OPTIMAL, OUTCOMES
from ..flows.catalogue import PAPER_FLOWS
from ..flows.measures import in_omega1
from ..flows.rules import Flow, check_flow
from .experiments import Check, P, Result, Setting, random_starts, run_check
from .reproduce import run_jobs
from .search import GOALS
from .tables import at_optimum, census

_COMPARED = ("eq3", "eq11", "eq14", "eq16", "eq19", "eq20", "eq24")


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    flow: Flow
    setting: Setting
    equilibria: pd.DataFrame
    shares: pd.DataFrame  # by region and outcome
    rates: pd.DataFrame  # the rule first, then built-in flows in the same metric
    checks: list[Result]

    @property
    def finds(self) -> str:
        """What most runs from inside Ω₁ find: "ordered pairs", "subspace" or "neither"."""
        inside = self.shares[self.shares["region"] == "inside Ω₁"].set_index("outcome")["share"]
        if inside[list(OPTIMAL)].sum() <= 0.5:
            return "neither"
        return (
            "subspace"
            if inside["subspace"] > inside["canonical"] + inside["flipped"]
            else "ordered pairs"
        )

    @property
    def max_step(self) -> float:
        """The largest Euler step that keeps the optimum of the standard problem stable."""
        return float(self.rates["largest Euler step"].iloc[0])

    @property
    def counterexamples(self) -> dict[str, Any]:
        return {r.check.kind: r.counterexample for r in reversed(self.checks) if r.counterexample}

    def __repr__(self) -> str:
        return (
            f"Audit({self.flow!r}: finds {self.finds}; counterexamples: "
            f"{list(self.counterexamples)})"
        )


def audit(flow: Flow, setting: Setting) -> Audit:
    check_flow(flow)
    setting = dataclasses.replace(setting, flows={flow.name: flow})
    problem = setting.typical_problem
    flow(problem, *setting.draw(problem, 0))  # a broken rule fails here, in plain words
    goals = [goal for goal in GOALS if goal != "lyapunov" or flow.limit_scale(P)]
    checks = [Check(flow.name, goal, source=None) for goal in goals]
    checks += [Check(flow.name, goal) for goal in goals if goal != "unstable"]
    jobs = [
        functools.partial(census, flow, problem, P, seed=setting.seed),
        functools.partial(_shares, flow, setting),
        functools.partial(_rates, flow, setting),
        *(functools.partial(run_check, check, flow.metric, setting) for check in checks),
    ]
    table, shares, rates, *results = run_jobs(jobs)
    return Audit(flow, setting, table, shares, rates, results)


def _shares(flow: Flow, setting: Setting) -> pd.DataFrame:
    rows = []
    for label, region in (("inside Ω₁", "omega1"), ("outside Ω₁", "anywhere")):
        outcomes = []
        for problem, x, y in random_starts(setting, flow, region):
            keep = in_omega1(problem, x, y) == (region == "omega1")
            outcomes += survey(flow, problem, x[keep], y[keep], progress=False).outcome.tolist()
        for name in OUTCOMES:
            count = outcomes.count(name)
            rows.append([label, name, count, count / len(outcomes), *wilson(count, len(outcomes))])
    return pd.DataFrame(rows, columns=["region", "outcome", "count", "share", "low", "high"])


def _rates(flow: Flow, setting: Setting) -> pd.DataFrame:
    problem, rows = setting.typical_problem, []
    for rule in dict.fromkeys(
        [flow, *(PAPER_FLOWS[name].with_metric(flow.metric) for name in _COMPARED)]
    ):
        runs = survey(rule, problem, *setting.draw(problem, 0), progress=False)
        try:
            found = at_optimum(rule, problem)
            rate, step = found.rate, found.max_step
        except InputError:
            rate = step = np.nan
        medians = (finite_median(a[runs.optimal]) for a in (runs.rate, runs.time))
        rows.append([rule.name, rate, *medians, step, rate * step])
    columns = [
        "flow",
        "predicted rate",
        "measured rate",
        "settle time",
        "largest Euler step",
        "rate × step",
    ]
    return pd.DataFrame(rows, columns=columns)
