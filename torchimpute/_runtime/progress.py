"""One line on standard error, which says how long work has run and how far it has come."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass

DELAY, PERIOD = 2.0, 0.5  # seconds before the line appears, and between its updates


@dataclass
class Task:
    name: str
    total: int  # rows; 0 if that is not known
    done: int = 0


_task: ContextVar[Task | None] = ContextVar("task", default=None)


def is_wanted(progress: bool | str) -> bool:
    """The option. "auto" is on where someone watches: in a terminal or a notebook."""
    if progress != "auto":
        return bool(progress)
    with suppress(AttributeError, ValueError):  # standard error may be absent or closed
        return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    return False


def advance(rows: int) -> None:
    if task := _task.get():
        task.done += rows


@contextmanager
def shown(name: str, total: int = 0) -> Iterator[None]:
    """A thread writes the line, so it moves on even while one long step runs."""
    task, ended = Task(name, total), threading.Event()
    writer = threading.Thread(target=_write, args=(task, ended), daemon=True)
    with suppress(RuntimeError):  # from Python 3.12, no thread starts once the program is ending
        writer.start()
    token = _task.set(task)
    try:
        yield
    finally:
        _task.reset(token)
        ended.set()
        if writer.is_alive():
            writer.join()


def _write(task: Task, ended: threading.Event) -> None:
    start, line = time.monotonic(), ""
    with suppress(AttributeError, OSError, ValueError):
        while not ended.wait(PERIOD if line else DELAY):
            minutes, seconds = divmod(int(time.monotonic() - start), 60)
            line = f"torchimpute: {task.name}, {minutes}:{seconds:02}"
            if task.total and task.done:
                line += f", {min(99, 100 * task.done // task.total)}% of {task.total:,} rows"
            sys.stderr.write("\r" + line + "\x1b[K" * sys.stderr.isatty())  # over any other bar
            sys.stderr.flush()
        if line:
            sys.stderr.write("\r" + " " * len(line) + "\r")
            sys.stderr.flush()
