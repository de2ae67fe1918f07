"""Run `reproduce` or `audit`, and write its report."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ..claims import audit as auditing
from ..claims import reproduce as reproducing
from ..claims.experiments import Result, Setting, Verdict
from ..claims.tables import equilibrium_summary
from ..core import checks
from ..core.names import OPTIMAL
from ..flows.catalogue import PAPER_FLOWS
from ..flows.rules import Flow
from ..studies.tasks import environment
from ..tables.writing import write_atomically, write_csv
from . import claim_figures
from .page import number, save_figures, write_page


def reproduce(
    out: str | Path | None = None,
    *,
    seed: int = 0,
    thorough: bool = False,
    only: Sequence[str] = (),
    flows: Mapping[str, Flow] | None = None,
) -> list[dict[str, Any]]:
    """Test the paper's claims, and return the records of claims.json.

    With `out`, also write the report there. `thorough` takes 100 times the starts. `only`
    lists claim ids. `flows` puts other flows in the place of named ones.
    """
    replaced = {
        checks.one_of(name, "flow", PAPER_FLOWS): flow for name, flow in (flows or {}).items()
    }
    setting = dataclasses.replace(_setting(seed, thorough), flows=PAPER_FLOWS | replaced)
    folder = _claimed(out, "claims.json")
    found = reproducing.reproduce(setting, [only] if isinstance(only, str) else only)
    records = [_record(verdict, folder) for verdict in found.verdicts]
    if folder:
        write_atomically(folder / "claims.json", json.dumps(records, indent=1, ensure_ascii=False))
        _write_reproduction(folder, found, records)
    return records


def audit(
    flow: Flow, out: str | Path | None = None, *, seed: int = 0, thorough: bool = False
) -> auditing.Audit:
    """Check a rule: its equilibria, outcomes, rate, Euler step, and any counterexamples.

    With `out`, also write the report there.
    """
    folder = _claimed(out, "audit.json")
    found = auditing.audit(flow, _setting(seed, thorough))
    if folder is None:
        return found
    results = [
        _result(result, folder, f"{k}-{result.check.kind}")
        for k, result in enumerate(found.checks, 1)
    ]
    summary = audit_summary(found)
    record = {
        "flow": flow.name,
        "metric": flow.metric,
        "seed": seed,
        "summary": summary,
        "checks": results,
    }
    record |= {
        name: json.loads(getattr(found, name).to_json(orient="records"))
        for name in ("shares", "rates")
    }
    write_atomically(folder / "audit.json", json.dumps(record, indent=1, ensure_ascii=False))
    write_csv(folder / "equilibria.csv", found.equilibria)
    figures = {"shares": claim_figures.region_shares(found.shares)}
    if refuting := {r.check.kind: [r] for r in reversed(found.checks) if r.counterexample}:
        figures["counterexamples"] = claim_figures.evidence(list(refuting.items()))
    table = found.equilibria
    write_page(
        folder / "report.html",
        "audit.html",
        title=f"Audit of {flow.name}, {flow.metric}",
        audit=found,
        summary=summary,
        census=pd.DataFrame([equilibrium_summary(table)]),
        stable=table[table["verdict"].str.match("stable|inconclusive")].drop(columns="agrees"),
        shares=found.shares[found.shares["count"] > 0],
        results=results,
        images=save_figures(folder, figures),
        environment=environment(),
    )
    return found


def audit_summary(found: auditing.Audit) -> dict[str, str]:
    census, own = equilibrium_summary(found.equilibria), found.rates.iloc[0]
    summary = {
        "finds": found.finds,
        "optimum": census["optimum"],
        "stable equilibria": f"{census['stable']} of {census['equilibria']}",
    }
    for region, rows in found.shares.groupby("region"):
        optimal = rows[rows["outcome"].isin(OPTIMAL)]["count"].sum()
        summary[f"optimal from {region}"] = f"{optimal:,} of {rows['count'].sum():,} starts"
    return summary | {
        "rate": ", ".join(f"{number(own[f'{k} rate'])} {k}" for k in ("measured", "predicted")),
        "largest Euler step": number(found.max_step),
        "counterexamples": ", ".join(found.counterexamples) or "none found",
    }


def _setting(seed: int, thorough: bool) -> Setting:
    return Setting.of(checks.whole_number(seed, "seed", 0), thorough=thorough)


def _claimed(out: str | Path | None, marker: str) -> Path | None:
    """The folder, made before any work is done. It must not hold another command's report."""
    if out is None:
        return None
    folder = Path(out)
    if (folder / "report.html").exists() and not (folder / marker).exists():
        raise checks.InputError(f"{folder} holds another kind of report; choose another --out")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _result(result: Result, folder: Path | None, stem: str) -> dict[str, Any]:
    record: dict[str, Any] = {
        "flow": result.subject,
        "test": result.check.kind,
        "tried": result.tried,
    }
    found, file = result.counterexample, f"counterexamples/{stem}.json"
    if found and folder:
        found.save(folder / file)
    return record | {
        "failure": found and found.evidence,
        "counterexample": found and folder and file,
    }


def _record(verdict: Verdict, folder: Path | None) -> dict[str, Any]:
    stem = "-".join(filter(None, (verdict.claim.id, verdict.metric)))
    results = [
        _result(result, folder, f"{stem}-{k}") for k, result in enumerate(verdict.results, 1)
    ]
    return {
        "id": verdict.claim.id,
        "metric": verdict.metric,
        "verdict": verdict.verdict,
        "claim": verdict.claim.statement,
        "evidence": verdict.evidence,
        "trials": verdict.trials,
        "failure_rate_bound": verdict.failure_rate_bound,
        "counterexample": next(
            filter(None, (result["counterexample"] for result in results)), None
        ),
        "checks": results,
    }


def _write_reproduction(
    folder: Path, found: reproducing.Reproduction, records: list[dict[str, Any]]
) -> None:
    figures, claims = {"verdicts": claim_figures.verdict_grid(found.verdicts)}, []
    for claim in {verdict.claim.id: verdict.claim for verdict in found.verdicts}.values():
        own = [verdict for verdict in found.verdicts if verdict.claim is claim]
        figures[claim.id] = claim_figures.evidence(
            [(f"{v.metric or 'no metric'}: {v.verdict}", v.results) for v in own]
        )
        names = dict.fromkeys(
            name
            for check in claim.checks
            for name in (check.flow, check.options.get("other"))
            if name
        )
        flows = {name: found.setting.flows[name] for name in names}
        equations = {k: ", ".join(filter(None, (f.form, f.equation))) for k, f in flows.items()}
        claims.append(
            (claim, equations, [record for record in records if record["id"] == claim.id])
        )
    tables = {}
    if len(found.rates):
        figures |= {
            f"rates-{axis}": claim_figures.rate_panels(found.rates, axis)
            for axis in ("gap", "condition")
        }
        tables = {
            "equilibria": found.equilibria,
            "rates": _rate_table(found.rates),
            "ranks": _rank_table(found.ranks),
        }
        for name, table in (tables | {"rates": found.rates}).items():
            write_csv(
                folder / f"{name}.csv",
                table.rename(columns=lambda column: column.replace("\n", " ")),
            )
    write_page(
        folder / "report.html",
        "reproduce.html",
        title="Sanger's type flows for CCA: the claims, tested",
        setting=found.setting,
        claims=claims,
        tables=tables,
        images=save_figures(folder, figures),
        environment=environment(),
    )


def _rate_table(rates: pd.DataFrame) -> pd.DataFrame:
    errors = (
        (rates["rate"] / rates["predicted"] - 1).abs().groupby([rates["flow"], rates["metric"]])
    )
    middle = rates[(rates["axis"] == "condition") & (rates["condition"] == 10)]
    table = middle[["flow", "metric", "predicted", "rate", "time", "evaluations"]].rename(
        columns={"rate": "measured"}
    )
    return table.join(
        errors.max().map("{:.1%}".format).rename("worst rate error,\nall cells"),
        on=["flow", "metric"],
    )


def _rank_table(ranks: pd.DataFrame) -> pd.DataFrame:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{name} {count}" for name, count in counts.items())

    def exact(row: Any) -> str:
        if pd.isna(row["keeps_rank"]):
            return "undefined"
        if not row["keeps_rank"]:
            return "regains rank"
        return (
            "keeps rank: the runs differ" if set(row["outcomes"]) & set(OPTIMAL) else "keeps rank"
        )

    return ranks[["flow", "metric", "start"]].assign(
        **{
            "in exact arithmetic": ranks.apply(exact, axis=1),
            "in float64": ranks["outcomes"].map(listed),
            "moved by 1e-9": ranks["nudged"].map(listed),
        }
    )
