"""The output of `jaxcca fit`: a summary, a JSON record, and saved variates and figures."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..core.checks import InputError
from ..core.printing import printable, say
from ..estimators.held_out import LEAST_ROWS
from ..estimators.kernel import KernelCCA
from ..estimators.linear import CCA
from ..tables.writing import write_atomically, write_csv
from .terminal import print_table

_SHOWN_PAIRS, _SHOWN_COLUMNS = 5, 20
# The digits of a column, and what stands for null in it.
_FORMATS = {
    "held_out_correlations": (".3f", "–"),
    "correlations": (".6f", "–"),
    "objective": (".6f", "–"),
}
_PLANES = ("constraint_ellipse", "directions")
_FIGURES = ("variates", "loadings", "isolines", *_PLANES)
Record = dict[str, Any]  # as in fit.json


def record(
    model: CCA | KernelCCA, rows: int, held_out: np.ndarray | None, permutation_p: np.ndarray | None
) -> Record:
    """The fit as JSON values. Unknown values, and infinite statistics, become null."""
    found: Record = {
        "rows": rows,
        "x": model.x_names_,
        "y": model.y_names_,
        "held_out_correlations": held_out,
        "correlations": model.correlations_,
        "objective": model.objective_,
        "ridge": getattr(model, "ridge_", model.ridge),
        "wilks_p": None,
        "permutation_p": permutation_p,
    }
    if isinstance(model, CCA):
        for name in (
            f"{v}_{k}" for k in ("weights", "loadings", "redundancy", "mean") for v in "xy"
        ):
            found[name] = getattr(model, f"{name}_")
    else:
        found |= {"kernel": model.kernel, "gamma": model.gamma_}
    if hasattr(model, "tests_"):
        tests = model.tests_.head(len(model.correlations_)).drop(columns="correlation")
        names = {name: f"wilks_{name}" for name in ("F", "df1", "df2", "p")}
        found |= tests.rename(columns=names).to_dict("list")
    text = json.dumps(found, default=np.ndarray.tolist)
    return json.loads(text, parse_constant=lambda _: None)


def print_summary(found: Record) -> None:
    say(
        f"{found['rows']:,} rows; X has {len(found['x'])} column(s) and Y has {len(found['y'])}", ""
    )
    regularised, held_out = bool(np.any(found["ridge"])), found["held_out_correlations"]
    headings = {
        "held_out_correlations": "held-out correlation",
        "correlations": "training correlation" if held_out else "correlation",
        "objective": "regularised objective" if regularised else None,
        "wilks": "Wilks Λ",
        "wilks_F": "F",
        "wilks_df1": "df1",
        "wilks_df2": "df2",
        "wilks_p": "p",
        "permutation_p": "permutation p",
        "x_redundancy": "X redundancy",
        "y_redundancy": "Y redundancy",
    }
    table = pd.DataFrame({"pair": range(1, len(found["correlations"]) + 1)})
    for key, heading in headings.items():
        if heading and found.get(key):
            digits, null = _FORMATS.get(key, (".4g", "∞"))
            table[heading] = [null if v is None else f"{v:{digits}}" for v in found[key]]
    print_table(table)
    if held_out and found["rows"] < LEAST_ROWS:
        say("", f"Held-out correlations need at least {LEAST_ROWS} rows.")
    elif held_out and None in held_out:
        say("", "A dash marks a pair that the rows of a fold are too few to fit.")
    for view in "xy" if "x_weights" in found else ():
        table = pd.DataFrame({view.upper(): map(printable, found[view])})
        for kind, digits in (("weight", ".4g"), ("loading", ".3f")):
            for k, column in enumerate(np.transpose(found[f"{view}_{kind}s"])[:_SHOWN_PAIRS], 1):
                table[f"{kind} {k}"] = [f"{value:{digits}}" for value in column]
        say("")
        print_table(table.head(_SHOWN_COLUMNS))
        if len(table) > _SHOWN_COLUMNS:
            say(f"… and {len(table) - _SHOWN_COLUMNS} more columns; --json has them all")


def check_folder(folder: Path, inputs: Sequence[Path]) -> None:
    """Refuse a folder in which saving would replace an input, or a file of no earlier fit."""
    for path in (folder / "figures", *(folder / "figures").parents):
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is not a folder; choose another --out")
    own = _earlier_files(folder)
    for path in filter(Path.exists, _files(folder, _FIGURES)):
        if any(source.exists() and path.samefile(source) for source in inputs):
            raise InputError(f"saving would overwrite the input {path}; choose another --out")
        if path not in own:
            raise InputError(f"{path} is not from an earlier fit; choose another --out")


def save(
    folder: Path, model: CCA | KernelCCA, X: pd.DataFrame, Y: pd.DataFrame, found: Record
) -> None:
    from . import fit_figures as plots
    from .page import save_figures

    u, v = model.transform(X, Y)
    table = pd.DataFrame(np.hstack([u, v]), X.index, _variate_names(u.shape[1]))
    # A view with a redundant column has no ellipse.
    flat = isinstance(model, CCA) and model.problem_.A.shape != (2, 2)
    figures = {
        name: plots.loadings(model) if name == "loadings" else getattr(plots, name)(model, X, Y)
        for name in _figure_names(found)
        if not (flat and name in _PLANES)
    }
    # The record goes last and comes first, so that it always accounts for the other files.
    for path in reversed(_earlier_files(folder)):
        path.unlink(missing_ok=True)
    write_atomically(folder / "fit.json", json.dumps(found, indent=1))
    write_csv(folder / "variates.csv", table.reset_index(names="line"))
    save_figures(folder, figures)


def _variate_names(pairs: int) -> list[str]:
    return [f"{view}{k + 1}" for view in "xy" for k in range(pairs)]


def _figure_names(found: Record) -> list[str]:
    planes = len(found["x"]) == len(found["y"]) == 2
    if "kernel" in found:
        return ["variates", "isolines"] if planes else ["variates"]
    return ["variates", "loadings", *(_PLANES if planes else ())]


def _files(folder: Path, figures: Sequence[str]) -> list[Path]:
    images = [folder / "figures" / f"{name}.png" for name in figures]
    return [folder / "fit.json", folder / "variates.csv", *images]


def _earlier_files(folder: Path) -> list[Path]:
    """The files that the folder's fit.json accounts for, beginning with itself."""
    try:
        found = json.loads((folder / "fit.json").read_bytes())
        files, pairs = _files(folder, _figure_names(found)), len(found["objective"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []
    if files[1].exists():
        with files[1].open(encoding="utf-8", errors="replace") as variates:
            if variates.readline().rstrip().split(",") != ["line", *_variate_names(pairs)]:
                del files[1]
    return files
