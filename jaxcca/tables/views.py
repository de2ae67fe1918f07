"""Choose the columns of X and Y from one table or two, and pair their rows."""

import difflib
import fnmatch
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..core.checks import DataWarning, InputError
from .delimited import normal, parse_numbers, read_text_table

_LABEL_NAMES = {"", "id", "index", "row", "unnamed: 0", "rownames", "row.names"}
_SUMMARY_LABELS = {"total", "totals", "grand total", "sum", "mean", "average"}


def read_views(
    path: str | Path,
    x: Sequence[str] = (),
    y: Sequence[str] = (),
    *,
    y_path: str | Path | None = None,
    drop_missing: bool = False,
    decimal: str | None = None,
    header: bool | None = None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """X and Y from CSV, TSV, Parquet or NumPy files, indexed by their place in the file.

    `x` and `y` list column names or patterns such as "fou*". With `y_path`, or an .npz file
    of arrays X and Y, each view has a table of its own, and defaults to all of its columns.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ','; got {decimal!r}")
    paths, patterns = [Path(path), Path(y_path or path)], [_listed(x), _listed(y)]
    if y_path or paths[0].suffix.lower() == ".npz":
        tables = [_read(*source, header) for source in zip(paths, "XY", patterns, strict=True)]
        _check_pairing(paths, tables)
        patterns = [wanted or ["*"] for wanted in patterns]
    else:
        tables = [_read(paths[0], "X", patterns[0] + patterns[1], header)] * 2
        if not all(patterns):
            raise InputError(
                f"name the columns of both views, x and y; {_offer(paths[0], tables[0])}"
            )
    chosen = list(map(_select, paths, tables, patterns))
    if tables[0] is tables[1] and (both := [k for k in chosen[0] if k in chosen[1]]):
        raise InputError(f"column {tables[0].columns[both[0]]!r} is in both x and y")
    views = [
        _numbers(p, t.iloc[:, k], decimal) for p, t, k in zip(paths, tables, chosen, strict=True)
    ]
    complete = np.logical_and(*(view.notna().all(axis=1).to_numpy() for view in views))
    if complete.all():
        return views[0], views[1]
    source, view = next(
        (p, v) for p, v in zip(paths, views, strict=True) if v.isna().any(axis=None)
    )
    row, column = np.argwhere(view.isna().to_numpy())[0]
    count = f"{np.count_nonzero(~complete)} of {len(complete)} rows"
    if not drop_missing or not complete.any():
        raise InputError(
            f"{count} have missing values, first in {source}, line {view.index[row]}, column "
            f"{view.columns[column]!r}. To leave them out, pass --drop-missing "
            "(drop_missing = true in a config)"
        )
    warnings.warn(f"left out {count}, which have missing values", DataWarning, stacklevel=2)
    return views[0][complete], views[1][complete]


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of an .npz file, by upper-case name."""
    try:
        with np.load(path) as archive:
            return {name.upper(): archive[name] for name in archive.files}
    except (ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a readable .npz file: {error}") from None


def _listed(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]


def _read(path: Path, view: str, wanted: list[str], header: bool | None) -> pd.DataFrame:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    suffix = path.suffix.lower()
    table: Any
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a spreadsheet; save it as CSV UTF-8")
    if suffix == ".npz":
        arrays = read_arrays(path)
        if view not in arrays and len(arrays) != 1:
            raise InputError(f"{path} must hold arrays X and Y, and holds {', '.join(arrays)}")
        table = arrays.get(view, next(iter(arrays.values())))
    elif suffix not in (".npy", ".parquet", ".pq"):
        table = read_text_table(path, wanted, header)
    try:
        if suffix in (".npz", ".npy"):
            table = pd.DataFrame(table if suffix == ".npz" else np.load(path))
        elif suffix in (".parquet", ".pq"):
            table = pd.read_parquet(path)
            if table.index.name or not pd.api.types.is_integer_dtype(table.index):
                table = table.reset_index(names="" if table.index.nlevels == 1 else None)
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a readable table: {error}") from None
    if table.empty:
        raise InputError(f"{path} has no rows of data")
    labels = _row_labels(table)
    if labels is not None and normal(labels.iloc[-1]) in _SUMMARY_LABELS:
        raise InputError(f"{path} ends with a summary row, {labels.iloc[-1]!r}; remove it")
    return table.rename(columns=str)


def _row_labels(table: pd.DataFrame) -> pd.Series | None:
    """The first column, if it names or counts the rows."""
    if table.shape[1] < 2:
        return None
    first = table.iloc[:, 0]
    if normal(first.name) in _LABEL_NAMES:
        return first
    head = first.iloc[:1000].astype(str)
    numbers = pd.to_numeric(head.str.replace(r"[,−]", "", regex=True), errors="coerce").to_numpy(
        float
    )
    words = np.isnan(numbers).all() and head.nunique() > 1
    counts = len(head) > 4 and numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    return first if words or (counts and isinstance(first.name, str)) else None


def _check_pairing(paths: list[Path], tables: list[pd.DataFrame]) -> None:
    both = f"{paths[0]} and {paths[1]}"
    if len(tables[0]) != len(tables[1]):
        raise InputError(f"{both} have {len(tables[0])} and {len(tables[1])} rows, which must pair")
    labels = [_row_labels(table) for table in tables]
    if labels[0] is not None and labels[1] is not None:
        first, second = (list(map(normal, column)) for column in (labels[0], labels[1]))
        if first == second:
            return
        same_kind = normal(labels[0].name) == normal(labels[1].name) != ""
        if same_kind or sorted(first) == sorted(second):
            raise InputError(f"the row labels of {both} differ, or are in a different order")
    gaps = [np.diff(table.index) > 1 for table in tables if "separator" in table.attrs]
    if len(gaps) == 2 and all(map(np.any, gaps)) and (gaps[0] != gaps[1]).any():
        raise InputError(f"{both} have blank rows in different places, so their rows may not pair")


def _offer(path: Path, table: pd.DataFrame) -> str:
    return f"{path} has {', '.join(table.columns[:12])}" + ", …" * (table.shape[1] > 12)


def _select(path: Path, table: pd.DataFrame, patterns: list[str]) -> list[int]:
    """Exact names win over names in another case, and those over patterns."""
    names, normals = list(table.columns), list(map(normal, table.columns))
    chosen: list[int] = []
    for pattern in patterns:
        found = [k for k, name in enumerate(names) if name == pattern]
        found = found or [k for k, name in enumerate(normals) if name == normal(pattern)]
        if len(found) > 1:
            raise InputError(f"{path} has {len(found)} columns named {pattern!r}")
        if not found:
            found = [
                k for k, name in enumerate(normals) if fnmatch.fnmatchcase(name, normal(pattern))
            ]
            found = [k for k in found if names[k] or (table.iloc[:, k] != "").any()]
            if found[:1] == [0] and _row_labels(table) is not None:
                found.pop(0)
                message = f"took the first column of {path}, {names[0]!r}, as row labels"
                warnings.warn(message, DataWarning, stacklevel=3)
        if not found:
            close = difflib.get_close_matches(pattern, names, n=1)
            hint = f"did you mean {close[0]!r}?" if close else _offer(path, table)
            raise InputError(f"no column of {path} matches {pattern!r}; {hint}")
        chosen += found
    return list(dict.fromkeys(chosen))


def _numbers(path: Path, table: pd.DataFrame, decimal: str | None) -> pd.DataFrame:
    numeric = np.array([dtype.kind in "fiub" for dtype in table.dtypes])
    values = np.empty(table.shape, order="F")
    values[:, numeric] = table.loc[:, numeric].to_numpy(float, na_value=np.nan)
    if not numeric.all():
        text = table.loc[:, ~numeric]
        text = text if "separator" in table.attrs else text.astype("string")
        values[:, ~numeric] = parse_numbers(path, text, decimal)
    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0]
        raise InputError(
            f"{path}, line {table.index[row]}, column {table.columns[column]!r} is infinite"
        )
    # Data stored in float32 stays so, because its rounding decides which columns are duplicates.
    single = all(dtype == np.float32 for dtype in table.dtypes)
    return pd.DataFrame(
        values, table.index, table.columns, np.float32 if single else None, copy=False
    )
