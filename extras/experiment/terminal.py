"""Notes, progress and errors, as a person at a terminal should see them."""

import io
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.hub import tqdm

from diversevit import data


def note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)


def some(names: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return separator.join(listed[:most]) + more


def refuse(headline: str, problems: Sequence[str]) -> None:
    if problems:
        raise data.InputError(f"{headline}:\n  " + some(problems, 100, "\n  "))


def progress(label: str, total: int, unit: str) -> Any:
    """A bar with `update(n)`, for a `with`. A log gets a line only now and then."""
    pause = 0.2 if sys.stderr.isatty() else 20
    return tqdm(total=total, desc=label, unit=unit, leave=False, mininterval=pause, delay=pause)


def command(*flags: object) -> str:
    """Our command with these flags, quoted for this system's shell."""
    words = ["diversevit"] if data.__package__ else ["python", "diversevit.py"]
    words += map(str, flags)
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


@contextmanager
def plain_errors() -> Iterator[None]:
    """For commands: end with the message alone when the fault is not the program's."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack a letter of a class's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (data.InputError, OSError, FloatingPointError) as error:
        sys.exit(f"Error: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "alloc" in str(error):
            sys.exit("Error: out of memory. Try a lower --batch-size or --jobs, or a smaller model")
        raise
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from what was finished.", file=sys.stderr)
        sys.exit(130)


def as_text(cell: str) -> str:
    """A CSV cell that a spreadsheet shows as it is, and does not take for a formula."""
    cell = cell.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
