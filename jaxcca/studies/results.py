"""A result folder as pandas tables, finished or not."""

import collections
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..analysis.stability import disagreement
from ..analysis.survey import Runs
from ..core.checks import InputError
from ..core.names import OPTIMAL, OUTCOMES
from ..flows.flow import Flow
from ..problems.problem import Problem
from .folder import Folder
from .study import Study
from .tasks import SCHEMA, Note

# Quantiles come from this many of a cell's first starts, which keeps memory bounded.
QUANTILE_STARTS = 250_000
TIME_COLUMNS = ["time_q05", "time_q25", "time_median", "time_q75", "time_q95"]


class Replay(NamedTuple):
    """One start of a study, with all that is needed to follow it, and its run made afresh."""

    flow: Flow
    problem: Problem
    x0: np.ndarray
    y0: np.ndarray
    run: Runs


class Results:
    """`summary` has a row for each cell, and `starts` a row for each start."""

    def __init__(self, path: str | Path) -> None:
        self._folder = Folder(path)
        self.path, self.config = self._folder.path, self._folder.manifest.config
        self.format = self._folder.manifest.format
        self.environments: list[dict[str, str]] = []
        # For each cell: its linearisation, correlations, curves and error.
        self.notes: dict[int, Note] = collections.defaultdict(dict)
        self._counts = np.zeros((len(self.config), len(OUTCOMES)), dtype=np.int64)
        self._parts: dict[int, bool] = {}  # whether each holds starts for the quantiles
        for task, header in self._folder.headers():
            if header["environment"] not in self.environments:
                self.environments.append(header["environment"])
            for note in header["pieces"]:
                self.notes[note["cell"]] = note | self.notes[note["cell"]]
                self._counts[note["cell"]] += [
                    note.get("counts", {}).get(name, 0) for name in OUTCOMES
                ]
            self._parts[task] = any(
                n["size"] and n["first"] < QUANTILE_STARTS for n in header["pieces"]
            )
        self.notes = dict(self.notes)

    @functools.cached_property
    def summary(self) -> pd.DataFrame:
        def noted(name: str, default: object) -> list[Any]:
            return [self.notes.get(cell, {}).get(name, default) for cell in range(len(self.config))]

        table = self._keys()
        table["starts"] = done = self._counts.sum(axis=1)
        table[list(OUTCOMES)] = self._counts
        quantiles = self._quantiles()
        table["verdict"], table["rate_predicted"] = (
            noted("verdict", ""),
            noted("rate_predicted", np.nan),
        )
        table[["rate_measured", *TIME_COLUMNS]] = quantiles
        for column, name in (("correlations", "correlations"), ("correlations_exact", "exact")):
            table[column] = [" ".join(f"{rho:.8f}" for rho in found) for found in noted(name, [])]
        errors = np.array(noted("error", ""))
        finished = (done == self.config.counts) & (table["verdict"] != "")
        table["status"] = np.where(errors != "", "failed", np.where(finished, "done", "unfinished"))
        table["error"] = errors
        return table

    @functools.cached_property
    def starts(self) -> pd.DataFrame:
        parts = [SCHEMA.empty_table(), *(self._folder.read(task).rows for task in self._parts)]
        rows = pa.concat_tables(parts).to_pandas()
        rows["outcome"] = rows["outcome"].astype(str).astype(pd.CategoricalDtype(OUTCOMES))
        keys = self._keys().drop(columns="cell")
        keys = keys.apply(
            lambda column: column if column.dtype.kind in "fiub" else column.astype("category")
        )
        return rows.join(keys, on="cell")

    @property
    def failures(self) -> dict[int, str]:
        return {cell: note["error"] for cell, note in self.notes.items() if "error" in note}

    @property
    def disagreements(self) -> dict[int, str]:
        """The cells in which the verdict and the runs tell different stories."""
        optimal, starts = self._counts[:, : len(OPTIMAL)].sum(axis=1), self._counts.sum(axis=1)
        found = {
            cell: disagreement(note.get("verdict", ""), optimal[cell], starts[cell])
            for cell, note in sorted(self.notes.items())
        }
        return {cell: text for cell, text in found.items() if text}

    def replay(self, row: pd.Series | Mapping[str, int]) -> Replay:
        """Rebuild and rerun the start in a row of `starts`, or in {"cell": …, "start": …}."""
        index, start = int(row["cell"]), int(row["start"])
        if not 0 <= index < len(self.config) or not 0 <= start < self.config.counts[index]:
            raise InputError(f"this study has no start {start} in cell {index}")
        study, cell = self._study, self.config.cell(index)
        x0, y0 = study.starts(cell, start, 1)
        return Replay(
            study.flow(cell), study.problem(cell), x0[0], y0[0], study.survey(cell, x0, y0)
        )

    def __repr__(self) -> str:
        return (
            f"Results({str(self.path)!r}: {len(self.config):,} cells, {self._counts.sum():,} "
            "starts)"
        )

    @functools.cached_property
    def _study(self) -> Study:
        study = Study.of(self.config)
        self._folder.check_same(study)
        return study

    def _keys(self) -> pd.DataFrame:
        table = pd.DataFrame({"cell": np.arange(len(self.config))})
        for key in dict.fromkeys(["flow", "metric", "p", *self.config.axes]):
            values = self.config.column(key)
            table[key] = [" ".join(map(str, v)) if isinstance(v, list) else v for v in values]
        if "metric" not in self.config.fixed | self.config.axes:
            table["metric"] = [self.notes.get(cell, {}).get("metric", "") for cell in table["cell"]]
        return table

    def _quantiles(self) -> np.ndarray:
        """The median rate and the settle-time quantiles of the runs that found the optimum."""
        found = np.full((len(self.config), 1 + len(TIME_COLUMNS)), np.nan)
        held: dict[int, list[np.ndarray]] = collections.defaultdict(list)

        def finish(cell: int) -> None:
            rates, times = (values[np.isfinite(values)] for values in np.hstack(held.pop(cell)))
            found[cell, 0] = np.median(rates) if len(rates) else np.nan
            found[cell, 1:] = (
                np.quantile(times, [0.05, 0.25, 0.5, 0.75, 0.95]) if len(times) else np.nan
            )

        for task in (task for task, useful in self._parts.items() if useful):
            rows = self._folder.read(task, ["cell", "start", "outcome", "rate", "time"]).rows
            keep = pc.is_in(rows["outcome"], pa.array(OPTIMAL)).to_numpy()
            keep &= rows["start"].to_numpy() < QUANTILE_STARTS
            cells, values = rows["cell"].to_numpy(), np.array([rows["rate"], rows["time"]])
            for cell in np.unique(cells):
                for earlier in [other for other in held if other < cell]:
                    finish(earlier)
                held[cell].append(values[:, keep & (cells == cell)])
        for cell in list(held):
            finish(cell)
        return found
