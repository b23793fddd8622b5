"""Mark a folder of handed-in notebooks into a new CSV, with a point for each task.

An answer is marked as it stood when it was checked. If it fails there, it is tried
again at the notebook's end. One that calls the project's own function gets no point.
The total is of the lab's eight tasks, and task 9 is homework with a column of its own.
All that stands under a written question is copied, for you to mark. Training cells are
skipped. A cell that crashes, or passes a limit, costs only what it failed to define.
"""

import argparse
import csv
import json
import re
import sys
import tempfile
import unicodedata
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ..experiment import terminal
from ..experiment.inputs import listing
from .checks import TASKS, Verdict
from .kernel import Kernel

WARNING = (
    "This runs the students' code with your rights, in no sandbox. For work that you "
    "do not trust, use a container or a spare account."
)
HOMEWORK = "on_data_loss"
LAB = [task for task in TASKS if task != HOMEWORK]
QUESTIONS = [f"answer {number}" for number in (1, 2, 3, 4)]
COLUMNS = ["file", "total", "out of", *LAB, HOMEWORK, *QUESTIONS, "notes"]
# The verdict comes from the functions that the notebook defines, never from what it
# prints. The seed is fixed, so that everyone gets the same inputs.
JUDGE = f"""
import torch as _torch
from {__package__}.checks import judge as _judge
with _torch.device("cpu"):
    _verdict = tuple(_judge({{task!r}}, globals().get({{task!r}}), seed=0))
"""
CHECK = r"""check\(\s*["'](\w+)["'], *\w+\s*\)"""
UNWRITTEN = "*Write two or three sentences here.*"
# How a cell begins that opens a question, that ends the questions, or that is a teacher's.
OPENS = r"(?:### Question (\d).*\n\n.*|\*\*Answer (\d)\.\*\*)"
ENDS = r"## (Task \d|Open task|Four questions|Back to the paper|For the teacher)"
TEACHERS = "> **For the teacher"
Row = dict[str, int | str]


class HandIn(NamedTuple):
    code: dict[int, str]  # by its cell's place in the notebook
    written: dict[str, str]


def read(path: Path) -> HandIn:
    """A cell that is malformed is left out. So is training, which earns no points."""
    found = HandIn({}, {})
    cells = json.loads(path.read_text(encoding="utf-8-sig"))["cells"]
    question = None  # under which this cell stands
    parts: dict[str, list[str]] = {name: [] for name in QUESTIONS}
    for number, cell in enumerate(cells, start=1):
        try:
            text = "".join(cell["source"]).encode(errors="replace").decode()
            tags = list((cell.get("metadata") or {}).get("tags") or [])
            is_code = cell["cell_type"] == "code"
        except (AttributeError, KeyError, TypeError):
            continue
        if is_code and "training" not in tags:
            found.code[number] = text
        opening = re.match(OPENS, text)
        tagged = [name for name in QUESTIONS if name.replace(" ", "-") in tags]
        if opening:
            question = f"answer {opening[1] or opening[2]}"
            text = text[opening.end() :]
        elif re.match(ENDS, text):
            question = None
        elif tagged:
            question = tagged[0]
        if question in parts and not text.startswith(TEACHERS):
            parts[question].append(text.replace(UNWRITTEN, "").strip())
    for name, texts in parts.items():
        found.written[name] = terminal.as_text("\n\n".join(filter(None, texts)))
    return found


def tasks_in(code: str, everything: str) -> list[str]:
    """Those that a cell checks, or that it defines and no cell checks."""
    checked = re.findall(CHECK, everything)
    defined = [x for x in re.findall(r"^def (\w+)", code, re.M) if x not in checked]
    return [task for task in re.findall(CHECK, code) + defined if task in TASKS]


def mark_notebook(path: Path, timeout: float, memory: float = 4) -> Row:
    """One row of the CSV, without the file's name."""
    code, written = read(path)
    everything = "\n".join(code.values())
    notes = []
    verdicts: dict[str, Verdict] = {}

    def judge(task: str) -> None:
        if task not in verdicts or verdicts[task].status != "passed":
            outcome = kernel.run(JUDGE.format(task=task), "_verdict", remember=False)
            verdicts[task] = Verdict(*outcome.value or ("error", outcome.problem))

    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with scratch, closing(Kernel(scratch.name, timeout, memory)) as kernel:
        for number, cell in code.items():
            if not re.fullmatch(CHECK, cell.strip()):  # which `judge` stands in for
                problem = kernel.run(cell).problem
                if problem:
                    notes.append(f"cell {number} {problem}")
            for task in tasks_in(cell, everything):
                judge(task)
        for task in TASKS:
            judge(task)

    if verdicts[HOMEWORK].status in ("missing", "not attempted"):
        del verdicts[HOMEWORK]
    points = {task: int(x.status == "passed") for task, x in verdicts.items()}
    notes += [f"{task}: {verdicts[task]}" for task in points if not points[task]]
    one_line = " | ".join(" ".join(note.split())[:300] for note in notes)
    total = sum(points[task] for task in LAB)
    return {"total": total, **points, **written, "notes": one_line}


def row_for(path: Path, timeout: float, memory: float) -> Row:
    """Whatever a hand-in holds or does, the next one is marked."""
    try:
        return mark_notebook(path, timeout, memory)
    except ImportError:  # which is our fault, and would hit every notebook
        raise
    except Exception as error:
        return {"total": 0, "notes": f"not a readable notebook ({type(error).__name__})"}


def mark_folder(folder: Path, out: Path, timeout: float, memory: float = 4) -> None:
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")
    files = [path for path in listing.files_below(folder) if path.is_file()]
    notebooks = [path for path in files if path.suffix.lower() == ".ipynb"]
    if not notebooks:
        raise FileNotFoundError(f"{folder} holds no .ipynb files")
    if out.exists():
        raise FileExistsError(f"{out} exists. Move it, or name another file with --out")
    print(WARNING)
    # The byte-order mark tells Excel that the file is UTF-8.
    with out.open("x", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, restval="", quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        for path in files:
            name = path.relative_to(folder).as_posix()  # macOS stores its accents apart
            name = terminal.as_text(unicodedata.normalize("NFC", name))
            if path not in notebooks:
                print(f"{name}: skipped, not an .ipynb file")
                continue
            row = row_for(path, timeout, memory)
            writer.writerow({"file": name, "out of": len(LAB), **row})
            file.flush()
            homework = f", and homework {row[HOMEWORK]} of 1" if HOMEWORK in row else ""
            print(f"{name}: {row['total']} of {len(LAB)}{homework}", flush=True)
    print(f"Wrote {out}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(f"python -m {__package__}.mark", description=__doc__)
    parser.epilog = WARNING
    add = parser.add_argument
    add("folder", type=Path, help="the notebooks, which may be in subfolders")
    add("--out", type=Path, help="a new CSV file (default: FOLDER/marks.csv)")
    add("--timeout", type=float, default=30, help="seconds for each cell or check (default: 30)")
    add("--memory", type=float, default=4, help="gigabytes for each notebook (default: 4)")
    args = parser.parse_args(argv)
    if not (args.timeout > 0 and args.memory > 0):
        parser.error("--timeout and --memory must be more than 0")
    out = args.out or args.folder / "marks.csv"
    with terminal.plain_errors():
        try:
            mark_folder(args.folder, out, args.timeout, args.memory)
        except ImportError as error:
            sys.exit(f"Error: {error}")
        except KeyboardInterrupt:
            print(f"\nStopped. The notebooks marked so far are in {out}.", file=sys.stderr)
            sys.exit(130)


if __name__ == "__main__":
    main()
