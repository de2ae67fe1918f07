"""Delimited text: find the separator and the header, and let pyarrow parse the rest."""

import csv
import fnmatch
import io
import itertools
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from bs4 import UnicodeDammit

from ..core.checks import InputError
from .cells import MISSING, TEXT, is_number, normal

_SAMPLE_ROWS = 100
_BLANK = re.compile(rb'(?:[\s,;|]|"")*')
Rows = dict[int, list[str]]  # cells, by line number


def read_delimited(
    path: Path, wanted: Sequence[str], header: bool | None, decimal: str | None
) -> pd.DataFrame:
    """The table by line number, without titles and blank rows. All but plain decimals stay text."""
    lines = _lines(path)
    samples = {candidate: _sample(lines, candidate) for candidate in "\t;,| "}
    if any(_fit(samples[candidate])[0] for candidate in "\t;|"):
        del samples[" "]  # spaces are then part of the cells; commas may yet be decimal marks
    separator, rows = max(samples.items(), key=lambda item: _fit(item[1]))
    last, names = _header(path, rows, wanted, header)
    lines = {number: _tidy(line, separator) for number, line in lines.items() if number > last}
    if not lines:
        raise InputError(f"{path} has no rows of data")
    body = _body(rows)
    commas = separator == ";" or any("," in c and is_number(c) for row in body for c in row)
    plain = [not (commas or decimal == ",") and "." in c and bool(is_number(c)) for c in body[-1]]
    table = _parse(path, lines, separator, plain)
    if len(names) < table.shape[1]:
        names, quoted = ["", *names], next(iter(lines.values())).startswith(b'"')
        # Under one name, 1,5 is as likely a decimal comma as a row name and a value.
        lone = separator == "," and len(names) == 2 and is_number(str(table.iloc[0, 0]))
        if not quoted and (lone or not _are_row_names(table.iloc[:, 0].astype(str))):
            raise InputError(
                f"{path} has one name too few: its first column may be row names, or another may "
                "lack a name. Name every column, and quote numbers that hold the separator"
            )
    table.columns, table.attrs["points may group"] = names, commas
    return table


def _lines(path: Path) -> dict[int, bytes]:
    """The lines that are not blank, by number."""
    with pa.input_stream(path) as stream:
        text = UnicodeDammit(stream.read(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    if "\0" in text:
        raise InputError(f"{path} is not plain text; unpack it, or save it as CSV")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    numbered = enumerate(io.BytesIO(text.encode()), 1)
    del text  # its memory serves for the lines
    lines = {number: line for number, line in numbered if not _BLANK.fullmatch(line)}
    if not lines:
        raise InputError(f"{path} holds no table")
    return lines


def _tidy(line: bytes, separator: str) -> bytes:
    """A run of white space is one separator."""
    return b" ".join(line.split()) + b"\n" if separator == " " else line


def _sample(lines: dict[int, bytes], separator: str) -> Rows:
    numbers = list(itertools.islice(lines, _SAMPLE_ROWS))
    text = (_tidy(lines[number], separator).decode() for number in numbers)
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, row) for row in reader]
    except csv.Error:  # a cell of over 128 kB: this is not the separator
        return {1: [""]}
    return {numbers[count - 1]: [cell.strip() for cell in row] for count, row in rows}


def _body(rows: Rows) -> list[list[str]]:
    """The later rows that have the usual width. These are data, whatever is above them."""
    later = list(rows.values())[len(rows) // 2 :]
    width = statistics.mode(map(len, reversed(later)))
    return [row for row in later if len(row) == width]


def _fit(rows: Rows) -> tuple[bool, int]:
    """The right separator cuts most rows alike, and leaves the most digits in numbers."""
    body = _body(rows)
    cells = (cell for row in body[:10] for cell in row[:200])
    numbers = "".join(cell for cell in cells if is_number(cell) and not cell.endswith(","))
    cuts = len(body[0]) > 1 and len(body) >= len(rows) / 4
    return cuts and bool(numbers), sum(map(numbers.count, "0123456789"))


def _header(
    path: Path, rows: Rows, wanted: Sequence[str], header: bool | None
) -> tuple[int, list[str]]:
    """The last line before the data, and the names, which R leaves one short."""
    columns = list(zip(*_body(rows), strict=True))
    width = len(columns)
    numeric = [k for k, column in enumerate(columns) if any(map(is_number, column))]
    found: list[tuple[tuple[bool, ...], int, list[str]]] = []  # merit, line and names
    for line, row in rows.items():
        if header is False:
            if any(map(is_number, row)) and (len(row) == width or all(map(is_number, row))):
                return line - 1, [str(k) for k in range(width)]
            continue
        row = row[1:] if row[0] == "#" and len(row) > width else row  # as NumPy writes it
        short = len(row) == width - 1 and any(columns[-1])
        names = ([""] * short + row + [""] * width)[:width]
        cells = [names[k] for k in numeric if k or names[0]]
        words = [not is_number(cell) and cell.casefold() not in MISSING for cell in cells]
        asked = any(words) and bool(wanted) and all(_has(row, pattern) for pattern in wanted)
        if any(row[width:]) or not (all(cells) or asked):
            continue
        counted = cells == list(map(str, range(len(cells))))  # pandas's names, if not data
        counted &= not names[0] or not all(map(str.isdigit, columns[-1]))
        wordy = any(words[:1]) or sum(words) >= len(words) / 2
        if asked or wordy or counted or (header and not found):
            found.append(((asked, line + 1 in rows, not short), line, names[short:]))
        if cells and not any(words):
            break
    if not found:
        raise InputError(
            f"{path} has no row that names its {width} column(s) of numbers. If it has no header, "
            "or its names are numbers, say so with --no-header or --header (header = ... in a "
            "config). Names that hold the separator need quotes"
        )
    return max(found, key=lambda candidate: candidate[0])[1:]


def _has(row: list[str], pattern: str) -> bool:
    return pattern in row or bool(fnmatch.filter(map(normal, row), normal(pattern)))


def _parse(path: Path, lines: dict[int, bytes], separator: str, plain: list[bool]) -> pd.DataFrame:
    types = {str(k): pa.float64() if fast else pa.string() for k, fast in enumerate(plain)}
    content = b"".join([*lines.values(), b"\n"])
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=list(types), block_size=2**24),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=b'"' in content),
            pyarrow.csv.ConvertOptions(column_types=types),
        )
    except pa.ArrowInvalid as error:
        if any(plain):  # as text, the odd cell can be read or named
            return _parse(path, lines, separator, [False] * len(plain))
        raise InputError(f"{path} is not a regular table: {str(error)[:200]}") from None
    ends = np.array(list(lines))
    if len(table) != len(ends):  # some quoted cells span lines
        ends = ends[np.cumsum([line.count(b'"') for line in lines.values()]) % 2 == 0]
    if len(table) != len(ends):
        raise InputError(f"{path} has a quote that is never closed")
    return table.to_pandas(types_mapper={pa.string(): TEXT}.get).set_axis(ends)


def _are_row_names(first: pd.Series) -> bool:
    counts = first.str.isdigit().all() and first.astype(float).is_monotonic_increasing
    return first.is_unique and (counts or not any(map(is_number, first)))
