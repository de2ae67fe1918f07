"""Tables for the terminal. Users' text is never read as markup or as control codes."""

import pandas as pd
from rich import box
from rich.console import Console
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from ..core.printing import printable


def print_table(frame: pd.DataFrame) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name, column in frame.items():
        heading = _lines(name)
        narrow = column.astype(str).str.len().max() < len(heading)
        table.add_column(Text(heading.replace(" ", "\n", int(narrow))), overflow="fold")
    for row in frame.itertuples(index=False):
        table.add_row(*(Text(_lines(value)) for value in row))
    console = Console()
    if not console.is_terminal:  # a log has no edge to wrap at
        console.width = Measurement.get(console, console.options.update_width(1000), table).maximum
    console.print(table)


def _lines(value: object) -> str:
    return "\n".join(map(printable, str(value).split("\n")))
