"""Delimited text: find the separator and the header, and let pyarrow parse the rest."""

import csv
import re
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from bs4 import UnicodeDammit

from ..core.checks import InputError
from .cells import MISSING, TEXT, is_number, normal
from .keys import is_label_name

_BLANK = re.compile(rb'(?:[\s,;|]|"")*')
_ROW_NAME = re.compile(r"\d+|[^\W\d].*")
Lines = dict[int, bytes]  # by line number, as are the rows
Rows = dict[int, list[str]]


def read_delimited(
    path: Path, wanted: set[str], header: bool | None, decimal: str | None
) -> pd.DataFrame:
    """The table by line number, without titles and blank rows. All but plain decimals stay text."""
    lines = _lines(path)
    sample = {number: lines[number] for number in list(lines)[:100]}
    separator = _separator(sample)
    rows = _split(sample, separator)
    later = list(rows.values())[len(rows) // 2 :]  # these are data, whatever is above them
    width = statistics.mode(map(len, reversed(later)))
    columns = list(zip(*(row for row in later if len(row) == width), strict=True))
    last, names = _header(path, rows, columns, wanted, header)
    commas = separator == ";" or any("," in c and is_number(c) for row in later for c in row)
    plain = [not commas and decimal != "," and "." in c[-1] and is_number(c[-1]) for c in columns]
    table = _parse(path, {n: line for n, line in lines.items() if n > last}, separator, plain)
    # A separator that ends each row but the header may instead come before an empty last cell.
    doubt = header is not False and len(rows[last]) < len(names) and not is_label_name(names[0])
    doubt = doubt and table.iloc[:, 0].is_unique and all(map(_ROW_NAME.fullmatch, columns[0]))
    if (
        len(names) < width or doubt
    ):  # R writes no name above its row names, and quotes them by default
        first, names = table.iloc[:, 0].astype(str), ["", *names]
        rising = first.str.isdigit().all() and first.astype(float).is_monotonic_increasing
        rising &= (separator, width) != (",", 2)  # 1,5 is as likely one number
        distinct = first.is_unique and (rising or not any(map(is_number, first)))
        if doubt or not (distinct or lines[table.index[0]].startswith(b'"')):
            raise InputError(
                f"{path} has one name too few: its first column may be row names, or another may "
                "lack a name. Name every column, and quote numbers that hold the separator"
            )
    table.columns, table.attrs["points may group"] = names, commas
    return table


def _lines(path: Path) -> Lines:
    """The lines that are not blank, by number."""
    with pa.input_stream(path) as stream:
        text = UnicodeDammit(stream.read(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    if "\0" in text:
        raise InputError(f"{path} is not plain text; unpack it, or save it as CSV")
    numbered = enumerate(text.encode().splitlines(), 1)
    lines = {number: line for number, line in numbered if not _BLANK.fullmatch(line)}
    if not lines:
        raise InputError(f"{path} holds no table")
    return lines


def _split(lines: Lines, separator: str) -> Rows:
    text = (_tidy(line, separator).decode() + "\n" for line in lines.values())
    reader, numbers = csv.reader(text, delimiter=separator, skipinitialspace=True), list(lines)
    rows = ((reader.line_num, row) for row in reader)  # a quoted cell may span lines
    return {numbers[count - 1]: [cell.strip() for cell in row] for count, row in rows}


def _tidy(line: bytes, separator: str) -> bytes:
    """A run of white space is one separator."""
    if separator != " ":
        return line
    return b" ".join(line.split()) if b"  " in line or b"\t" in line else line.strip()


def _separator(sample: Lines) -> str:
    """The one that leaves the most digits in numbers. Spaces yield to tabs, semicolons and bars."""
    later = [line.decode()[:1000] for line in sample.values()][len(sample) // 2 :][-10:]

    def digits(separator: str) -> int:
        rows = csv.reader(later, delimiter=separator, skipinitialspace=True)
        cells = (cell.strip() for row in rows if len(row) > 1 for cell in row)
        return sum(map(str.isdigit, "".join(filter(is_number, cells))))

    return max("\t;|," if any(map(digits, "\t;|")) else "\t, ", key=digits)


def _header(
    path: Path, rows: Rows, columns: list[tuple[str, ...]], wanted: set[str], header: bool | None
) -> tuple[int, list[str]]:
    """The last line before the data, and the names. A header names every column of numbers."""
    width = len(columns)
    found: list[tuple[tuple[bool, ...], int, list[str]]] = []  # merit, line and names
    numeric = [k for k, column in enumerate(columns) if any(map(is_number, column))]
    for line, row in rows.items():
        if header is False:
            if any(map(is_number, row)) and (len(row) == width or all(map(is_number, row))):
                return line - 1, [str(k) for k in range(width)]
            continue
        row = row[1:] if row[:1] == ["#"] and len(row) > width else row  # as NumPy writes it
        short = len(row) == width - 1 and any(columns[-1])
        names = ([""] * short + row + [""] * width)[:width]
        cells = [names[k] for k in numeric if k or names[0]]
        words = [not is_number(cell) and cell.casefold() not in MISSING for cell in cells]
        asked = any(words) and not wanted.isdisjoint(map(normal, row))
        if any(row[width:]) or not (all(cells) or (asked and len(row) == width)):
            continue  # a title
        wordy = any(words[:1]) or sum(words) >= len(words) / 2
        counted = cells == list(map(str, range(len(cells))))  # pandas's names, if not data
        counted &= not names[0] or not all(map(str.isdigit, columns[-1]))
        if asked or wordy or counted or (header and not found):
            merit = asked, line + 1 in rows, not short  # a title may be as wide
            found.append((merit, line, names[short:]))
        if cells and not any(words):
            break
    if not found:
        raise InputError(
            f"{path} has no row that names its {width} column(s) of numbers. If it has no header, "
            "or its names are numbers, say so with --no-header or --header (header = ... in a "
            "config). Otherwise name every column, and quote names that hold the separator"
        )
    return max(found, key=lambda candidate: candidate[0])[1:]


def _parse(path: Path, lines: Lines, separator: str, plain: list[bool]) -> pd.DataFrame:
    if not lines:
        raise InputError(f"{path} has no rows of data")
    rows = [_tidy(line, separator) for line in lines.values()]
    content = b"\n".join([*rows, b""])
    types = {str(k): pa.float64() if fast else pa.string() for k, fast in enumerate(plain)}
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
        ends = ends[np.cumsum([line.count(b'"') for line in rows]) % 2 == 0]
    if len(table) != len(ends):
        raise InputError(f"{path} has a quote that is never closed")
    return table.to_pandas(types_mapper={pa.string(): TEXT}.get).set_axis(ends)
