"""Notes, progress and errors, as a person at a terminal should see them."""

import io
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from tqdm import tqdm

import diversevit as dv
from diversevit import data


def note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)


def some(names: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    listed = [str(name) for name in names]
    text = separator.join(listed[:most])
    if len(listed) > most:
        text += f" and {len(listed) - most:,} more"
    return text


def refuse(headline: str, problems: Sequence[str]) -> None:
    if problems:
        raise data.InputError(f"{headline}:\n  " + some(problems, 100, "\n  "))


def progress(label: str, total: int, unit: str) -> tqdm:
    """A line with `update(n)`, for a `with`. A log gets it only now and then."""
    pause = 0.2 if sys.stderr.isatty() else 20
    line = f"{label}: {{n:,.0f}} of {{total:,}} {unit}s, {{remaining}} to go"
    timing = {"mininterval": pause, "delay": pause, "miniters": 0, "smoothing": 0}
    return tqdm(total=total, bar_format=line, leave=False, **timing)


def command(*flags: object) -> str:
    """Our command with these flags, as it can be pasted into this shell."""
    name = "diversevit" if data.__package__ else "python"
    ours = shutil.which(name, path=os.path.dirname(sys.executable))
    if ours and ours != shutil.which(name):  # its environment is not activated
        name = ours
    words = [name]
    if not data.__package__:
        file = Path(dv.__file__).resolve()
        words.append(file.name if file.parent == Path.cwd() else str(file))
    words += map(str, flags)
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


@contextmanager
def plain_errors() -> Iterator[None]:
    """For commands: end with the message alone when the fault is not the program's."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack a letter
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (data.InputError, OSError, FloatingPointError) as error:
        sys.exit(f"Error: {error}")
    except (MemoryError, RuntimeError) as error:
        full = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if full or "alloc" in str(error):
            advice = "Try a lower --batch-size or --jobs, or a smaller model"
            sys.exit(f"Error: out of memory. {advice}")
        raise
    except KeyboardInterrupt:
        said = "Stopped. The same command goes on from what was stored."
        print(f"\n{said}", file=sys.stderr)
        sys.exit(130)


def as_text(cell: str) -> str:
    """A CSV cell that a spreadsheet shows as it is, and does not take for a formula."""
    cell = cell.encode(errors="backslashreplace").decode()  # a name need not be UTF-8
    if cell.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + cell
    return cell
