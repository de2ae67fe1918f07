"""Writing files that are whole or absent, and in which users' text stays text."""

import os
import threading
from pathlib import Path
from typing import Any

import pandas as pd


def write_atomically(path: Path, content: bytes | str) -> None:
    """After a crash or a full disk, the path holds the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_ident()}.draft")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """A spreadsheet would run text that starts like a formula, so such text gets a quote."""

    def inert(value: Any) -> Any:
        risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r"))
        return f"'{value}" if risky else value

    table = table.apply(lambda column: column if column.dtype.kind in "fiub" else column.map(inert))
    write_atomically(path, table.rename(columns=inert).to_csv(index=False, lineterminator="\n"))
