"""Which columns identify rows, and how the rows of two tables pair."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core.checks import InputError
from .cells import comparable, is_number, normal

_UNNAMED = re.compile(r"|#|index|row|row[. ]?names?|unnamed: 0")
_ID = re.compile(r"(.*\W)?id|(subj(ect)?|participant|patient|sample)\W?(id|no|nr|number)?")
_QUANTITY = re.compile(r"\W{0,2}\d[\d.,\s]*(e[-+]?\d+)?(\W|\s\w+)?")  # 5, $5, 5% and 5 kg


def is_label_name(name: object) -> bool:
    return bool(_UNNAMED.fullmatch(normal(name)) or _ID.fullmatch(normal(name)))


def row_labels(table: pd.DataFrame) -> list[int]:
    """The columns that name or count the rows, to judge by their names and values."""
    found = list(range(table.attrs.get("index columns", 0)))
    for k, (name, cell) in enumerate(table.iloc[0].items() if table.shape[1] > 1 else ()):
        named = is_label_name(name)
        if k in found or (not named and is_number(str(cell)) and cell not in ("0", "1", 0, 1)):
            continue
        values = comparable(table.iloc[:1000, k]).dropna()
        if values.dtype == object:
            words = not any(map(_QUANTITY.fullmatch, values))
            label = named or (words and (values.is_unique or k == len(found)))
        else:
            whole = len(values) > 0 and (values == np.round(values)).all()
            label = whole and (named or (len(values) > 4 and _counts(values)))
        if label or (k == 0 and not name):
            found.append(k)
    return found


def may_be_id(column: pd.Series) -> bool:
    """Distinct whole numbers that rise, or that are long and all of one length."""
    values = comparable(column.iloc[:1000])
    if len(values) < 10 or values.dtype.kind not in "iu" or not values.is_unique:
        return False
    return values.is_monotonic_increasing or len(str(values.min())) == len(str(values.max())) > 4


class Match(NamedTuple):
    """A column of X and one of Y that may identify the same rows."""

    name: str
    places: tuple[int, int]
    x: pd.Index
    y: pd.Index
    is_key: bool  # it has the same name, and the same distinct values, in both


def pair_rows(
    tables: Sequence[pd.DataFrame], labels: Sequence[list[int]], named: Sequence[set[int]]
) -> tuple[np.ndarray, list[Match]]:
    """For each row of X its row of Y, by key or else by position; and the matches that agree.

    A column that the user `named` in both views is a measurement, unless it is a key.
    """
    matches = list(_matches(tables, labels))
    key = next((match for match in matches if match.is_key), None)
    rows = key.y.get_indexer(key.x) if key else np.arange(len(tables[1]))
    agreed = []
    for match in matches:
        measured = match.places[0] in named[0] and match.places[1] in named[1]
        if match.x.equals(match.y[rows]):
            if measured:
                raise InputError(f"{match.name} is the key; leave it out of x and y")
            agreed.append(match)
        elif key and match.is_key:
            raise InputError(f"{key.name} and {match.name} pair the rows differently; remove one")
        elif not (key or measured):
            alone = tables[1].index[~match.y.isin(match.x)]
            cause = (
                f"line {alone[0]} of the second has no partner"
                if len(alone)
                else "their orders differ"
            )
            raise InputError(
                f"they may pair by {match.name} or by position, and {cause}. To join them, give "
                "both a column with the same name and the same values, none repeated or missing. "
                "To pair by position, remove it from one or, if it is a measurement, name it in "
                "both x and y"
            )
    return rows, agreed


def _matches(tables: Sequence[pd.DataFrame], labels: Sequence[list[int]]) -> Iterator[Match]:
    """Among the columns that share a name, the first and last columns, and the row labels."""
    names = [["" if _UNNAMED.fullmatch(n) else n for n in map(normal, t.columns)] for t in tables]
    in_y = {name: j for j, name in enumerate(names[1])}
    namesakes = [(i, in_y[name]) for i, name in enumerate(names[0]) if name in in_y]
    likely = [[0, *own, table.shape[1] - 1] for table, own in zip(tables, labels, strict=True)]
    for i, j in dict.fromkeys([*namesakes, *itertools.product(*likely)]):
        x, y = comparable(tables[0].iloc[:, i]), comparable(tables[1].iloc[:, j])
        if (x.dtype == object) != (y.dtype == object):  # one has an odd cell among its numbers
            x, y = (v.astype(str).str.removesuffix(".0").astype(object) for v in (x, y))
        name, other = (repr(n or "row names") for n in (tables[0].columns[i], tables[1].columns[j]))
        shared, namesake = x.unique().isin(y).sum(), names[0][i] == names[1][j]
        numbering = (_counts(x) and _counts(y)) or (not shared and (_counts(x) or _counts(y)))
        if x.nunique() < 2 or (numbering and not (namesake and names[0][i])):
            continue  # a constant, or row numbers that the other table does not reorder
        one_to_one = shared == len(x) and not x.hasnans
        labelled = i in labels[0] and j in labels[1]
        # Mere row numbers overlap with any small IDs.
        numbered = (_counts(x) and not names[0][i]) or (_counts(y) and not names[1][j])
        suspect = not numbered and _same_subjects(x, y, shared, labelled)
        if namesake and (labelled or suspect or _alike(x, y, shared)):
            yield Match(name, (i, j), x, y, is_key=one_to_one)
        elif one_to_one or suspect:
            yield Match(f"{name} ({other} in the second)", (i, j), x, y, is_key=False)


def _counts(values: pd.Index) -> bool:
    return values.dtype != object and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _same_subjects(x: pd.Index, y: pd.Index, shared: int, labelled: bool) -> bool:
    """Whatever their names. Measurements that share many values also repeat some, unevenly."""
    even = all(v.dtype == object or v.value_counts().nunique() == 1 for v in (x, y))
    same = shared > 3 and x.sort_values().equals(y.sort_values())
    return same or (labelled and shared > 2) or (even and shared > max(5, x.nunique() / 5))


def _alike(x: pd.Index, y: pd.Index, shared: int) -> bool:
    """Whether they share more values than two measurements, such as ratings, would by chance."""
    if shared < max(len(x.unique()), len(y.unique())):
        return shared >= len(x) / 2
    return shared >= len(x) / 5 or x.sort_values().equals(y.sort_values())
