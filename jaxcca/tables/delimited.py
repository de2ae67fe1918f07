"""Delimited text, as people save it: any common separator, with titles and blank rows."""

import collections
import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..core.checks import InputError

_SAMPLE_BYTES = 2**20
_MISSING = ["", "na", "n/a", "nan", "null", "none", "#n/a", "?", ".", "-"]
_NUMBER = re.compile(r"[-+−]?[.,]?\d([\d.,\xa0\u202f]*\d)?\.?(e[-+]?\d+)?", re.IGNORECASE)
_PLAIN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def normal(name: object) -> str:
    """A column name without the case and spacing that vary between saves."""
    return " ".join(str(name).replace("_", " ").split()).casefold()


def read_text_table(path: Path, wanted: Sequence[str], header: bool | None) -> pd.DataFrame:
    """Every cell as text, indexed by line number, without blank rows."""
    with pa.input_stream(path) as stream:
        data = stream.read().removeprefix(b"\xef\xbb\xbf")
    try:
        lines = data[:_SAMPLE_BYTES].splitlines()[: -1 if len(data) > _SAMPLE_BYTES else None]
        sample = b"\n".join(lines[:200]).decode()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    separator = max("\t;,| ", key=lambda candidate: _fit(_rows(sample, candidate)))
    rows = _rows(sample, separator)
    if not rows:
        raise InputError(f"{path} holds no table")
    width = collections.Counter(map(len, reversed(rows.values()))).most_common(1)[0][0]
    skip, names = _find_header(path, rows, width, wanted, header)

    def on_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.strip(" \t,;|") else "skip"

    columns = [str(k) for k in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(skip_rows=skip, column_names=columns, block_size=2**24),
            pyarrow.csv.ParseOptions(
                delimiter=separator, ignore_empty_lines=False, invalid_row_handler=on_ragged_row
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string())),
        )
    except pa.ArrowInvalid as error:
        raise InputError(f"{path} is not a regular table: {str(error)[:200]}") from None
    cells = [pc.utf8_trim_whitespace(column) for column in table.columns]
    frame = pa.table(cells, columns).to_pandas(types_mapper=pd.ArrowDtype)
    frame.index += skip + 1
    frame = frame[np.logical_or.reduce([pc.not_equal(c, "").to_numpy() for c in cells])]
    frame.columns, frame.attrs["separator"] = names, separator
    return frame


def _rows(sample: str, separator: str) -> dict[int, list[str]]:
    reader = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=separator != " ")
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error:
        return {}
    return {line: row for line, row in rows if any(row)}


def _fit(rows: dict[int, list[str]]) -> tuple[bool, int]:
    """A separator fits if it cuts the lines evenly, into cells that hold no other separator."""
    last = list(rows.values())[len(rows) // 2 :]
    widths = collections.Counter(map(len, last))
    if not last or widths.most_common(1)[0][0] < 2:
        return False, 0
    numeric = [cell for row in last for cell in row if _NUMBER.fullmatch(cell)]
    return widths.most_common(1)[0][1] > len(last) / 2, sum(map(len, numeric))


def _find_header(
    path: Path, rows: dict[int, list[str]], width: int, wanted: Sequence[str], header: bool | None
) -> tuple[int, list[str]]:
    """The number of lines before the data, and the columns' names."""
    body = [row for row in list(rows.values())[len(rows) // 2 :] if len(row) == width]
    numeric = [k for k in range(width) if any(_NUMBER.fullmatch(row[k]) for row in body)]

    def is_text(cell: str) -> bool:
        return not _NUMBER.fullmatch(cell) and cell.casefold() not in _MISSING

    def padded(row: list[str]) -> list[str]:
        labelled = [r[0] for r in body]
        counts = all(map(str.isdigit, labelled)) and (np.diff(np.array(labelled, float)) == 1).all()
        if len(row) == width - 1 > 1 and any(r[-1] for r in body) and (counts or 0 not in numeric):
            return ["", *row]  # R writes no name above the row labels
        return [*row, *[""] * width][:width]

    literal = {normal(name) for name in wanted if not re.search(r"[*?\[]", name)}
    for line, row in rows.items():
        names = padded(row)
        if header is False:
            if any(_NUMBER.fullmatch(cell) for cell in row):
                return line - 1, [str(k) for k in range(width)]
        elif literal and literal <= set(map(normal, row)) and len(row) >= width - 1:
            return line, names
    for line, row in rows.items():
        names = padded(row)
        cells = [names[k] for k in numeric if k or names[k]]
        if cells and all(cells) and (len(row) > 1 or width == 1):
            if header or any(map(is_text, cells)) or cells == list(map(str, range(len(cells)))):
                return line, names
            break
        if len(row) == width and sum(bool(_NUMBER.fullmatch(cell)) for cell in row) > width / 2:
            break
    raise InputError(
        f"{path} has no row that names its {width} column(s) of numbers. If it has no header, "
        "or its names are numbers, say so with --no-header or --header (header = ... in a config)"
    )


def parse_numbers(path: Path, frame: pd.DataFrame, decimal: str | None) -> np.ndarray:
    """Text cells as floats, with NaN for missing ones. One decimal mark serves the table."""
    columns = [pa.array(frame.iloc[:, k]).cast(pa.string()) for k in range(frame.shape[1])]
    if decimal == "." or (decimal is None and frame.attrs.get("separator") != ";"):
        try:
            return np.array(
                [c.cast(pa.float64()).to_numpy(zero_copy_only=False) for c in columns]
            ).T
        except pa.ArrowInvalid:
            pass  # missing values, or another way of writing numbers
    columns = [pc.replace_substring(column.fill_null(""), "−", "-") for column in columns]
    spaced = r"(\d)[ \x{a0}\x{202f}](\d{3})"  # thousands, as French writes them
    columns = [pc.replace_substring_regex(column, spaced, r"\1\2") for column in columns]
    decimal = decimal or _decimal_mark(path, columns, frame.attrs.get("separator") == ";")
    group = "." if decimal == "," else ","
    numbers = np.empty(frame.shape)
    for k, text in enumerate(columns):
        grouped = pc.match_substring_regex(
            text, rf"^[-+]?[1-9]\d?\d?([{group}]\d{{3}})+([{decimal}]\d*)?$"
        )
        plain = pc.if_else(grouped, pc.replace_substring(text, group, ""), text)
        foreign = pc.match_substring(plain, group)
        plain = pc.replace_substring(plain, decimal, ".")
        valid = pc.and_not(pc.match_substring_regex(plain, _PLAIN), foreign)
        bad = pc.index(
            pc.or_(valid, pc.is_in(pc.utf8_lower(text), pa.array(_MISSING))), False
        ).as_py()
        if bad >= 0:
            raise InputError(
                f"{path}, line {frame.index[bad]}, column {frame.columns[k]!r}: "
                f"{text[bad].as_py()!r} is not a number with the decimal mark {decimal!r}"
            )
        numbers[:, k] = (
            pc.if_else(valid, plain, None).cast(pa.float64()).to_numpy(zero_copy_only=False)
        )
    return numbers


def _decimal_mark(path: Path, columns: list[pa.Array], semicolons: bool) -> str:
    unsure = {}
    for mark, other in (",.", ".,"):
        for column in columns:
            marked = column.filter(
                pc.match_substring_regex(column, rf"^[-+]?[\d{other}]*[{mark}]\d+([eE][-+]?\d+)?$")
            )
            could_group = pc.match_substring_regex(marked, rf"^[-+]?[1-9]\d?\d?[{mark}]\d{{3}}$")
            if len(marked) and not pc.all(could_group).as_py():
                return mark
            if len(marked):
                unsure[mark] = marked[0].as_py()
    if example := unsure.get(",") or (semicolons and unsure.get(".")):
        raise InputError(
            f"{path}: the mark in {example!r} could be for decimals or for thousands. "
            "Give the decimal mark with --decimal (decimal = ... in a config)"
        )
    return "."
