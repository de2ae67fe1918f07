"""From a claim to a verdict: random trials, then a search, then confirmation."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..analysis.equilibria import equilibrium
from ..core.intervals import failure_bound
from ..flows.catalogue import PAPER_FLOWS
from ..flows.rules import Flow
from ..flows.starts import sample
from ..problems.problem import Problem, planted
from .counterexample import Counterexample
from .properties import KINDS, Cases
from .search import RESTARTS, STEPS, find_counterexample

CORRELATIONS = (0.9, 0.7, 0.5, 0.3, 0.1)
N, M, P = 6, 5, 3
_SCALES = (0.3, 1.0, 3.0)
_MAX_CONDITION = 30
_MAX_CONFIRMATIONS = 20


@dataclasses.dataclass(frozen=True)
class Setting:
    """How much to try, and with which flows."""

    seed: int = 0
    problems: int = 12
    starts: int = 192  # on each problem
    restarts: int = RESTARTS
    flows: Mapping[str, Flow] = dataclasses.field(default_factory=lambda: PAPER_FLOWS)

    @classmethod
    def of(cls, seed: int, *, thorough: bool) -> "Setting":
        usual = cls(seed)
        return (
            cls(seed, 10 * usual.problems, 10 * usual.starts, 10 * RESTARTS) if thorough else usual
        )

    @functools.cached_property
    def random_problems(self) -> list[Problem]:
        """Correlations at least 0.05 apart, and condition numbers from 1 to 30."""
        random = np.random.default_rng([self.seed, 0])
        spectra = np.cumsum(0.05 + 0.7 * random.dirichlet(np.ones(M + 1), self.problems), axis=1)
        return self._planted(spectra[:, :M])

    @functools.cached_property
    def standard_problems(self) -> list[Problem]:
        """The same correlations throughout, with random covariances."""
        return self._planted([CORRELATIONS] * self.problems)

    @property
    def typical_problem(self) -> Problem:
        return self.standard_problems[self.problems // 2]

    @property
    def few_starts(self) -> int:
        """Enough for a median."""
        return self.starts * self.problems // 72 + 1

    def _planted(self, spectra: Iterable[Any]) -> list[Problem]:
        conditions = np.geomspace(_MAX_CONDITION, 1, self.problems)
        return [planted(rho, N, conditions[k], (self.seed, 1, k)) for k, rho in enumerate(spectra)]

    def draw(
        self, problem: Problem, number: int, region: str = "omega1"
    ) -> tuple[np.ndarray, np.ndarray]:
        x, y = sample(problem, P, self.starts, region, (self.seed, 2, number))
        scales = np.resize(_SCALES, self.starts)[:, None, None]
        return scales * x, scales * y


def random_starts(
    setting: Setting, flow: Flow, region: str = "omega1"
) -> Iterator[tuple[Any, ...]]:
    return (
        (problem, *setting.draw(problem, k, region))
        for k, problem in enumerate(setting.random_problems)
    )


def standard_starts(setting: Setting, flow: Flow) -> Iterator[tuple[Any, ...]]:
    return (
        (problem, *setting.draw(problem, k)) for k, problem in enumerate(setting.standard_problems)
    )


def origins(setting: Setting, flow: Flow) -> Iterator[tuple[Any, ...]]:
    many = dataclasses.replace(setting, problems=25 * setting.problems).random_problems
    return ((problem, np.zeros((1, N, P)), np.zeros((1, M, P))) for problem in many)


def positive_equilibria(setting: Setting, flow: Flow) -> Iterator[tuple[Any, ...]]:
    """The full-rank equilibria in Ω₁ whose columns are canonical pairs."""
    for problem in setting.random_problems[:3]:
        states = [
            equilibrium(flow, problem, modes) for modes in itertools.permutations(range(M), P)
        ]
        yield problem, *map(np.array, zip(*states, strict=True))


@dataclasses.dataclass(frozen=True)
class Check:
    """One way in which a claim could fail, for one flow: by trial of `source`, or by search."""

    flow: str | None
    kind: str
    source: Callable[[Setting, Any], Iterable[tuple[Any, ...]]] | None = random_starts
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Result:
    check: Check
    tried: str
    values: np.ndarray  # one for each trial that met the hypothesis
    counterexample: Counterexample | None

    @property
    def subject(self) -> str:
        other = self.check.options.get("other")
        return (self.check.flow or "matrices") + (f" against {other}" if other else "")


def run_check(check: Check, metric: str | None, setting: Setting) -> Result:
    flow: Any = check.flow and setting.flows[check.flow].with_metric(metric or "")
    if check.source is None:
        found = find_counterexample(flow, check.kind, restarts=setting.restarts, seed=setting.seed)
        tried = (
            f"a gradient search from {setting.restarts} random problems "
            f"of shape (3, 3, 2), {STEPS} steps each"
        )
        return Result(check, tried, np.empty(0), found)
    options = dict(check.options)
    if "other" in options:
        options["other"] = setting.flows[options["other"]].with_metric(flow.metric)
    values, found, offered, suspects = [], None, 0, 0
    for problem, x, y in check.source(setting, flow):
        cases = Cases(check.kind, flow, problem, x, y, options)
        finding = cases.judge()
        offered += len(finding.value)
        failures = np.flatnonzero(finding.fails)
        for k in failures[np.argsort(-KINDS[check.kind].worse * finding.value[failures])]:
            suspects += 1
            if not found and suspects <= _MAX_CONFIRMATIONS:
                found = Counterexample.confirmed(cases, k)
        # A failure that does not recur at tight tolerances is no evidence either way.
        values.append(finding.value[finding.applies & (~finding.fails | bool(found))])
    if suspects > _MAX_CONFIRMATIONS and not found:
        raise ArithmeticError(
            f"{check.flow}: many trials fail '{check.kind}', but none at tight tolerances"
        )
    measured = np.concatenate(values)
    unit = (
        f"comparisons of {setting.starts} paired starts" if KINDS[check.kind].jointly else "trials"
    )
    tried = f"{len(measured):,} {unit}" + (f" on {len(values)} problem(s)" if flow else "")
    if offered > len(measured):
        tried += (
            f" ({offered - len(measured):,} more fell outside the hypothesis or were undecided)"
        )
    return Result(check, tried, measured, found)


@dataclasses.dataclass(frozen=True)
class Claim:
    id: str
    statement: str
    checks: Sequence[Check]
    remark: str = ""

    @property
    def metrics(self) -> tuple[str | None, ...]:
        return ("riemannian", "euclidean") if self.checks[0].flow else (None,)


@dataclasses.dataclass(frozen=True)
class Verdict:
    claim: Claim
    metric: str | None
    results: list[Result]

    @property
    def refutation(self) -> Result | None:
        return next((result for result in self.results if result.counterexample), None)

    @property
    def trials(self) -> int:
        """The fewest for any one flow: flows share their starts, so the counts do not add."""
        return min(len(result.values) for result in self.results if result.check.source)

    @property
    def verdict(self) -> str:
        """A claim whose hypothesis no trial met is "untested"."""
        return "refuted" if self.refutation else "supported" if self.trials else "untested"

    @property
    def failure_rate_bound(self) -> float | None:
        return failure_bound(self.trials) if self.verdict == "supported" else None

    @property
    def evidence(self) -> str:
        ratios = "".join(
            f" Median time ratio, {result.subject}: {np.median(result.values):.2f}."
            for result in self.results
            if result.check.kind == "pace" and len(result.values)
        )
        if self.refutation and (found := self.refutation.counterexample):
            return f"For {self.refutation.subject}, {found.evidence}.{ratios}"
        if not self.trials:
            return "No trial met the claim's hypothesis."
        return (
            f"No failure in {self.trials:,} trials{' for each flow' * bool(self.metric)}: "
            "in such trials "
            f"the failure rate is below {self.failure_rate_bound:.2%}, with 95% confidence.{ratios}"
        )
