"""Which columns identify rows, and how the rows of two tables pair."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..core.checks import InputError
from .cells import MISSING, as_text, is_number, normal, parse_numbers

_UNNAMED = re.compile(r"|#|index|row|row[. ]?names?|unnamed: 0")
_ID = re.compile(r"(.*\W)?id|(subj(ect)?|participant|patient|sample)\W?(id|no|nr|number)?")
_QUANTITY = re.compile(r"\W{0,2}\d[\d.,\s]*(e[-+]?\d+)?(\W|\s\w+)?")  # $5, 5% and 5 kg


class Key(NamedTuple):
    """A column that both tables have: its name, its place in each, and its values in each."""

    name: str
    places: tuple[int, int]
    x: pd.Index
    y: pd.Index


def row_labels(table: pd.DataFrame) -> list[int]:
    """The columns that name or count the rows, to judge by their names and values."""
    found = list(range(table.attrs.get("index columns", 0)))
    for k, (name, cell) in enumerate(table.iloc[0].items() if table.shape[1] > 1 else ()):
        named = _UNNAMED.fullmatch(normal(name)) or _ID.fullmatch(normal(name))
        if k in found or (not named and is_number(str(cell)) and cell not in ("0", "1", 0, 1)):
            continue
        values = _values(table.iloc[:1000, k]).dropna()
        if values.dtype == object:
            words = not any(is_number(value) or _QUANTITY.fullmatch(value) for value in values)
            label = named or (words and (values.is_unique or k == len(found)))
        else:
            whole = len(values) > 0 and (values == np.round(values)).all()
            label = whole and (named or (len(values) > 4 and _counts(values)))
        if label or (k == 0 and not name):
            found.append(k)
    return found


def may_be_id(column: pd.Series) -> bool:
    """Distinct whole numbers that rise, or that are long and all of one length."""
    values = _values(column.iloc[:1000])
    if len(values) < 10 or values.dtype.kind not in "iu" or not values.is_unique:
        return False
    return values.is_monotonic_increasing or len(str(values.min())) == len(str(values.max())) > 4


def find_keys(
    tables: Sequence[pd.DataFrame], labels: Sequence[list[int]], named: Sequence[set[int]]
) -> list[Key]:
    """The columns that may pair the rows. `named` are those that the user asked for by name."""
    names = [["" if _UNNAMED.fullmatch(n) else n for n in map(normal, t.columns)] for t in tables]
    in_y = {name: j for j, name in enumerate(names[1])}
    alike = [(i, in_y[name]) for i, name in enumerate(names[0]) if name in in_y]
    keys, doubts = [], []
    for i, j in dict.fromkeys([*alike, *itertools.product([0, *labels[0]], [0, *labels[1]])]):
        x, y = _values(tables[0].iloc[:, i]), _values(tables[1].iloc[:, j])
        if (x.dtype == object) != (y.dtype == object):  # one has an odd cell among its numbers
            x, y = (v.astype(str).str.removesuffix(".0").astype(object) for v in (x, y))
        labelled, overlap = i in labels[0] and j in labels[1], x.isin(y).sum()
        if not (labelled or overlap) or x.nunique() < 2:
            continue
        same = x.sort_values().equals(y.sort_values())
        exact, measured = same and x.is_unique, i in named[0] and j in named[1]
        key = Key(tables[0].columns[i] or "row names", (i, j), x, y)
        if names[0][i] != names[1][j]:
            if exact and not measured and not x.equals(y):
                doubts.append(f"{key.name!r} and {tables[1].columns[j] or 'row names'!r}")
            is_key = exact and x.equals(y) and not (measured or _counts(x))
        elif not names[0][i] and _counts(x) + _counts(y) > bool(overlap):
            is_key = False  # mere row numbers, which the other table does not reorder
        else:
            is_key = exact or (not measured and (same or labelled or _much_alike(x, y)))
        keys += [key] if is_key else []
    if doubts and not any(key.x.is_unique for key in keys):
        raise InputError(
            f"{doubts[0]} hold the same values in a different order. If they are the key, give "
            "them one name; if not, remove one, or name them in x and y"
        )
    return keys


def join(keys: list[Key]) -> tuple[np.ndarray, list[Key]]:
    """For each row of X its row of Y, or -1; and the keys that this pairing bears out."""
    if all(key.x.equals(key.y) for key in keys):
        return np.arange(len(keys[0].x)), keys
    unique = [key for key in keys if key.x.is_unique and key.y.is_unique]
    # Keys that repeat, such as subject and visit, may identify a row together.
    options = [[key] for key in unique] or [keys]
    found = {}
    for option in options:
        name = " and ".join(repr(key.name) for key in option)
        x = pd.MultiIndex.from_arrays([key.x for key in option])
        y = pd.MultiIndex.from_arrays([key.y for key in option])
        if not (x.is_unique and y.is_unique):
            raise InputError(
                f"{name} may be a key, but it has repeats or gaps, in another order. Add a column "
                "that tells the rows apart, or name it in both x and y if it is a measurement"
            )
        if len(keys) == 1 and _renumbered(keys[0]):
            raise InputError(
                "one counts its rows and the other skips some, so they may pair by position or by "
                "row name. Give both a key, or save them without row names"
            )
        found[name] = np.where(option[0].x.isna(), -1, y.get_indexer(x))
    best = max(found, key=lambda name: (found[name] >= 0).sum())
    rows, paired = found[best], found[best] >= 0
    if not paired.any():
        raise InputError(f"no value of {best} is in both. If it is not a key, rename it in one")
    for name, other in found.items():
        if (other >= 0).sum() == paired.sum() and (other != rows).any():
            raise InputError(f"{best} and {name} pair the rows differently. Remove one of them")
    return rows, [key for key in keys if key.x[paired].equals(key.y[rows[paired]])]


def _values(column: pd.Series) -> pd.Index:
    """Values to compare: 007 equals 7.0, and case and spacing do not matter."""
    if column.dtype.kind in "fiu":
        return pd.Index(column.to_numpy())
    text, readings = pc.utf8_trim_whitespace(as_text(column)), []
    with contextlib.suppress(pa.ArrowInvalid):  # floats would round long IDs together
        return pd.Index(np.asarray(text.cast(pa.int64())))
    for decimal in ".,":
        with contextlib.suppress(InputError):
            readings.append(parse_numbers(Path(), column.to_frame(), decimal)[:, 0])
    if readings:  # in a key, 1,234 is a whole number
        return pd.Index(min(readings, key=lambda numbers: np.nansum(np.modf(numbers)[0] ** 2)))
    words = (normal(cell or "") for cell in text.to_pylist())
    return pd.Index([None if word in MISSING else word for word in words], dtype=object)


def _counts(values: pd.Index) -> bool:
    return values.dtype != object and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _renumbered(key: Key) -> bool:
    counted = key.name == "row names" and (_counts(key.x) or _counts(key.y))
    return counted and len(key.x) == len(key.y) and not key.x.isin(key.y).all()


def _much_alike(x: pd.Index, y: pd.Index) -> bool:
    """Whether more values are shared than two measurements would share by chance."""
    rows, shared = min(len(x), len(y)), x.unique().isin(y).sum()
    fewest, most = sorted([x.nunique(dropna=False), y.nunique(dropna=False)])
    return (fewest > 0.8 * rows and shared >= rows / 2) or (shared == most >= rows / 5)
