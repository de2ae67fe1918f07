"""A confirmed failure of a claim, as a small file that can be replayed."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from ..core.checks import InputError, one_of, real_array
from ..flows.catalogue import FLOWS
from ..flows.flow import Flow
from ..flows.lookup import find_flow
from ..problems.problem import Problem
from ..tables.writing import write_atomically
from .properties import KINDS, Cases, Finding

FORMAT_VERSION = 1
_MAX_JOINT_STARTS = 64


@dataclasses.dataclass(frozen=True, repr=False)
class Counterexample:
    """A problem and a state at which a property fails, even at tight tolerances."""

    cases: Cases
    finding: Finding

    @classmethod
    def confirmed(cls, cases: Cases, k: int = 0) -> "Counterexample | None":
        """Case k, in as few digits as still fail; None if it passes at tight tolerances."""
        rows = slice(_MAX_JOINT_STARTS) if KINDS[cases.kind].jointly else slice(k, k + 1)
        exact = dataclasses.replace(cases, x=cases.x[rows], y=cases.y[rows])
        for digits in (2, 4, None):
            try:
                trial = exact if digits is None else _rounded(exact, digits)
                if trial.judge().fails[0] and (finding := trial.judge(tight=True)).fails[0]:
                    return cls(trial, finding)
            except InputError:  # too few digits
                continue
        return None

    @property
    def flow(self) -> Flow:
        return self.cases.flow

    @property
    def problem(self) -> Problem:
        return self.cases.problem

    @property
    def x(self) -> np.ndarray:
        return self.cases.x[0]

    @property
    def y(self) -> np.ndarray:
        return self.cases.y[0]

    @property
    def evidence(self) -> str:
        return self.finding.describe(0)

    def __repr__(self) -> str:
        return f"Counterexample({self.cases.kind}: {self.evidence})"

    def save(self, path: str | Path) -> None:
        cases = self.cases
        record = {"format": FORMAT_VERSION, "kind": cases.kind, "evidence": self.evidence}
        if cases.flow is not None:
            record |= {"flow": cases.flow.name, "metric": cases.flow.metric}
            if values := cases.flow.parameters:
                record["parameters"] = values.as_json()
            record |= {name: getattr(cases.problem, name).tolist() for name in "ABC"}
        options = {k: v.name if isinstance(v, Flow) else v for k, v in cases.options.items()}
        record |= {"x": cases.x.tolist(), "y": cases.y.tolist(), "options": options}
        lines = (
            f" {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}"
            for key, value in record.items()
        )
        write_atomically(Path(path), "{\n" + ",\n".join(lines) + "\n}\n")


def replay(path: str | Path, flow: Flow | str | None = None) -> tuple[bool, str]:
    """Test a saved counterexample afresh: whether it still fails, and what was measured.

    A file never loads code, so a rule of your own is given as `flow`.
    """
    try:
        record = json.loads(Path(path).read_text(encoding="utf-8-sig"))
        if record["format"] != FORMAT_VERSION:
            raise InputError(f"it has format {record['format']}; upgrade jaxcca")
        options, problem = dict(record["options"]), None
        x, y = (real_array(record[name], name, ndim=3) for name in "xy")
        if "flow" in record:
            if flow is None and record["flow"] not in FLOWS:
                raise InputError(f"it is about the rule {record['flow']!r}; give that with --flow")
            chosen, values = flow or record["flow"], dict(record.get("parameters", {}))
            rule = chosen if isinstance(chosen, Flow) else find_flow(chosen, Path.cwd(), values)[0]
            rule = rule.with_parameters(**values)
            flow, problem = rule.with_metric(record["metric"]), Problem(*(record[k] for k in "ABC"))
        if "other" in options:
            options["other"] = FLOWS[options["other"]].with_metric(record["metric"])
        cases = Cases(one_of(record["kind"], "kind", KINDS), flow, problem, x, y, options)
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot replay {path}: {cause}") from None
    finding = cases.judge(tight=True)
    return bool(finding.fails[0]), finding.describe(0)


def _rounded(cases: Cases, digits: int) -> Cases:
    if cases.problem is None or cases.kind == "unstable":
        return cases

    def short(matrix: np.ndarray) -> np.ndarray:
        return (
            np.round(matrix, digits - 1 - int(np.floor(np.log10(np.abs(matrix).max() or 1)))) + 0.0
        )

    problem = Problem(*(short(getattr(cases.problem, name)) for name in "ABC"))
    if np.abs(problem.basis.correlations - cases.problem.basis.correlations).max() > 0.02:
        raise InputError("rounding has made it another problem")
    return dataclasses.replace(cases, problem=problem, x=short(cases.x), y=short(cases.y))
