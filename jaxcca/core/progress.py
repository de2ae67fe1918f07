"""A progress bar that appears only once a job has turned out to be long."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

_DELAY = 2.0
_LOG_INTERVAL = 10.0


@contextlib.contextmanager
def progress_bar(label: str | None, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that records work done. A label of None shows nothing.

    The bar goes to standard error. In a log, it is one line every ten seconds.
    """
    if label is None or threading.current_thread() is not threading.main_thread():
        yield lambda _: None
        return
    done, finished = 0, threading.Event()

    def advance(amount: int) -> None:
        nonlocal done
        done += amount

    def show() -> None:
        if finished.wait(_DELAY):
            return
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        console, begun = Console(stderr=True), time.monotonic() - _DELAY
        if console.is_terminal or console.is_jupyter:
            with Progress(console=console, transient=True) as bar:
                task = bar.add_task(escape(label), total=total)
                while not finished.wait(0.2):
                    bar.update(task, completed=done)
        else:
            while not finished.wait(_LOG_INTERVAL):
                seconds = time.monotonic() - begun
                console.out(
                    f"{label}: {done:,} of {total:,} after {seconds:.0f} s", highlight=False
                )

    painter = threading.Thread(target=show, daemon=True)
    painter.start()
    try:
        yield advance
    finally:
        finished.set()
        painter.join()
