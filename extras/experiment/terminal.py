"""Notes, progress and errors, as a person at a terminal should see them."""

import io
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from data import InputError

T = TypeVar("T")


def note(text: str) -> None:
    # A console's encoding may lack a letter of a class's name.
    encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
    print(f"Note: {text}".encode(encoding, "backslashreplace").decode(encoding), file=sys.stderr)


def some(names: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return separator.join(listed[:most]) + more


def refuse(headline: str, problems: Sequence[str]) -> None:
    if problems:
        raise InputError(f"{headline}:\n  " + some(problems, 100, "\n  "))


class Progress:
    """One line on stderr with the share done and the time left, however many threads report."""

    def __init__(self, label: str) -> None:
        self.label, self.lock = label, threading.Lock()
        self.live = sys.stderr.isatty()  # a terminal gets a line that moves, a log one now and then
        self.start = self.shown = time.monotonic()
        self.first: float | None = None  # the share that was done already

    def show(self, share: float) -> None:
        with self.lock:
            now = time.monotonic()
            if self.first is None:
                self.first, self.start = share, now
            pause = 0.2 if self.live else max(10, (now - self.start) / 10)
            if now - self.shown > pause and share > self.first:
                left = (now - self.start) / (share - self.first) * (1 - share)
                minutes, seconds = divmod(round(left), 60)
                line = f"{self.label}: {share:.0%}, {minutes}:{seconds:02} left"
                end = "\r" if self.live else "\n"
                print(line.ljust(70 * self.live), end=end, file=sys.stderr, flush=True)
                self.shown = now

    def close(self) -> None:
        if self.live:
            print(" " * 70, end="\r", file=sys.stderr)


def progress(label: str, items: Sequence[T]) -> Iterator[T]:
    line = Progress(label)
    for done, item in enumerate(items, 1):
        yield item
        line.show(done / len(items))
    line.close()


@contextmanager
def plain_errors() -> Iterator[None]:
    """For commands: end with the message alone when the fault is not the program's."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (InputError, OSError, FloatingPointError) as error:
        sys.exit(f"Error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "alloc" not in str(
            error
        ):
            raise
        sys.exit("Error: out of memory. Try a lower --batch-size or --jobs, or a smaller model")
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from what was finished.", file=sys.stderr)
        sys.exit(130)


def as_text(cell: str) -> str:
    """A CSV cell that a spreadsheet shows as it is, and does not take for a formula."""
    cell = cell.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
