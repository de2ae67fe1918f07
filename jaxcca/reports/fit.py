"""The output of `jaxcca fit`: a summary, a JSON record, and saved variates and figures."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..estimators.linear import CCA
from ..tables.writing import write_atomically, write_csv
from .terminal import print_table

_SHOWN_PAIRS, _SHOWN_COLUMNS = 5, 20


def record(model: Any, rows: int, permutation_p: np.ndarray | None) -> dict[str, Any]:
    """The fit as JSON values. Infinite statistics, from a correlation of 1, become null."""
    found: dict[str, Any] = {
        "rows": rows,
        "x": model.x_names_,
        "y": model.y_names_,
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


def print_summary(found: dict[str, Any]) -> None:
    print(
        f"{found['rows']:,} rows; X has {len(found['x'])} column(s) and Y has {len(found['y'])}\n"
    )
    regularised = bool(np.any(found["ridge"]))
    headings = {
        "correlations": "correlation",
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
            digits = ".6f" if key in ("correlations", "objective") else ".4g"
            table[heading] = ["∞" if value is None else f"{value:{digits}}" for value in found[key]]
    print_table(table)
    if regularised:
        print("\nThe correlation is that of the variates on these rows; expect less on new rows.")
    for view in "xy" if "x_weights" in found else ():
        table = pd.DataFrame({view.upper(): found[view]})
        for kind, digits in (("weight", ".4g"), ("loading", ".3f")):
            for k, column in enumerate(np.transpose(found[f"{view}_{kind}s"])[:_SHOWN_PAIRS], 1):
                table[f"{kind} {k}"] = [f"{value:{digits}}" for value in column]
        print()
        print_table(table.head(_SHOWN_COLUMNS))
        if len(table) > _SHOWN_COLUMNS:
            print(f"… and {len(table) - _SHOWN_COLUMNS} more columns; --json has them all")


def save(folder: Path, model: Any, X: pd.DataFrame, Y: pd.DataFrame, found: dict[str, Any]) -> None:
    from . import fit_figures as plots
    from .page import save_figures

    u, v = model.transform(X, Y)
    names = [f"{view}{k + 1}" for view in "xy" for k in range(u.shape[1])]
    table = pd.DataFrame(np.hstack([u, v]), X.index, names)
    write_csv(folder / "variates.csv", table.reset_index(names="line"))
    write_atomically(folder / "fit.json", json.dumps(found, indent=1))
    figures = {"variates": plots.variates(model, X, Y)}
    if linear := isinstance(model, CCA):
        figures["loadings"] = plots.loadings(model)
    if X.shape[1] == Y.shape[1] == 2 and (not linear or model.problem_.A.shape == (2, 2)):
        for draw in (plots.constraint_ellipse, plots.directions) if linear else (plots.isolines,):
            figures[draw.__name__] = draw(model, X, Y)
    save_figures(folder, figures)
