"""What the text in a cell means: a name, a number or a missing value."""

import contextlib
import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..core.checks import InputError

MISSING = ["", "na", "n/a", "nan", "null", "none", "#n/a", "#null!", "<na>", "?", ".", "-"]
TEXT = pd.ArrowDtype(pa.string())
_GROUPERS = " \xa0\u202f'’"
_NUMBER = {
    mark: rf"^[-+−]?((\d+|[1-9]\d?\d?([{other}{_GROUPERS}]\d\d\d)+)({fraction})?|[{mark}]\d+)"
    r"([eE][-+]?\d+)?$"
    for mark, other, fraction in [(".", ",", r"\.\d*"), (",", ".", r",\d+")]
}
_ANY_NUMBER = re.compile("|".join(_NUMBER.values()))


def is_number(cell: str) -> bool:
    return bool(_ANY_NUMBER.match(cell))


def normal(name: object) -> str:
    """A name without the case, spacing and comment mark that vary between saves."""
    words = unicodedata.normalize("NFC", str(name)).replace("_", " ").split()
    return " ".join(words).casefold().removeprefix("# ")


def _as_text(column: pd.Series) -> pa.ChunkedArray:
    cells = column.array if column.dtype == TEXT else column.astype("string")
    return pa.table({"": cells})[0].cast(pa.string())


def parse_numbers(path: Path, table: pd.DataFrame, decimal: str | None) -> np.ndarray:
    """Text cells as floats, with NaN for missing ones. One decimal mark serves the table."""
    text = pa.chunked_array(
        [c for _, column in table.items() for c in _as_text(column).chunks], pa.string()
    )
    doubt = table.attrs.get("points may group")
    if decimal == "." or not (decimal or doubt):
        try:
            return text.cast(pa.float64()).to_numpy().reshape(table.shape, order="F")
        except pa.ArrowInvalid:
            pass  # missing values, or another way of writing numbers

    def cell(mask: np.ndarray) -> str:
        column, row = divmod(int(mask.argmax()), len(table))
        where = f"{path}, line {table.index[row]}, column {table.columns[column]!r}"
        return f"{where}: {str(table.iloc[row, column]).strip()!r}"

    text = pc.utf8_trim(text.fill_null(""), ' \t\xa0"')
    valid = {m: pc.match_substring_regex(text, _NUMBER[m]).to_numpy() for m in decimal or ".,"}
    mark = max(valid, key=lambda mark: valid[mark].sum())
    missing = pc.is_in(pc.utf8_lower(text), pa.array(MISSING)).to_numpy()
    if (bad := ~valid[mark] & ~missing).any():
        raise InputError(f"{cell(bad)} is not a number with the decimal mark {mark!r}")
    if not decimal and np.array_equal(valid["."], valid[","]):
        unsure = pc.match_substring_regex(text, r"\d[.,]" if doubt else ",").to_numpy()
        if unsure.any():
            raise InputError(
                f"{cell(unsure)} has a mark that could be for decimals or for thousands. "
                "Give the decimal mark with --decimal (decimal = ... in a config)"
            )
    text = pc.replace_substring_regex(text, f"[{'.,'.replace(mark, '')}{_GROUPERS}]", "")
    text = pc.replace_substring(pc.replace_substring(text, mark, "."), "−", "-")
    numbers = pc.if_else(missing, "nan", text).cast(pa.float64())
    return numbers.to_numpy().reshape(table.shape, order="F")


def comparable(column: pd.Series) -> pd.Index:
    """Values to compare: 007 equals 7.0, and case and spacing do not matter."""
    if column.dtype.kind in "fiu":
        return pd.Index(column.to_numpy())
    text, readings = pc.utf8_trim_whitespace(_as_text(column)), []
    with contextlib.suppress(pa.ArrowInvalid):  # floats would round long IDs together
        return pd.Index(np.asarray(text.cast(pa.int64())))
    for decimal in ".,":
        with contextlib.suppress(InputError):
            readings.append(parse_numbers(Path(), column.to_frame(), decimal)[:, 0])
    if readings:  # in a key, 1,234 is a whole number
        return pd.Index(min(readings, key=lambda numbers: np.nansum(np.modf(numbers)[0] ** 2)))
    words = (normal(cell or "") for cell in text.to_pylist())
    return pd.Index([None if word in MISSING else word for word in words], dtype=object)
