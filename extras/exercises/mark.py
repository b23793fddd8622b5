"""Mark a folder of handed-in notebooks into a new CSV, one point for each task that passes.

Training cells are skipped. A cell that crashes, or passes a limit, costs only what it failed to
define. A tensor made on the CPU costs no point. A notebook without task 9 has that column blank.
"""

import argparse
import csv
import re
import sys
import tempfile
import unicodedata
import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import nbformat

from ..experiment import listing, terminal
from .checks import TASKS, Verdict
from .kernel import Kernel

WARNING = (
    "This runs the students' code with your rights, in no sandbox. For work that you do not "
    "trust, use a container or a spare account."
)
COLUMNS = ["file", "total", *TASKS, "notes"]
# The verdict comes from the functions that the notebook defines, never from what it prints.
# The seed is fixed, so that everyone gets the same inputs.
JUDGE = f"from {__package__}.checks import judge as _judge\n"
JUDGE += "_verdict = tuple(_judge({task!r}, globals().get({task!r}), seed=0))"
CHECK = re.compile(r'check\("\w+", \w+\)')  # a cell that JUDGE repeats
OPTIONAL = "on_data_loss"  # left blank in a notebook that was handed out without it


def read_cells(path: Path) -> dict[int, str]:
    """The code to run, by its cell's place in the notebook. Training earns no points."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # editors leave harmless flaws, such as in ids
        notebook = nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
    return {
        number: cell.source
        for number, cell in enumerate(notebook.cells, 1)
        if cell.cell_type == "code" and "training" not in cell.get("metadata", {}).get("tags", [])
    }


def mark_notebook(path: Path, timeout: float, memory: float = 4) -> dict[str, int | str]:
    """One row of the CSV, without the file's name."""
    try:
        cells = read_cells(path)
    except Exception as error:  # nbformat raises many kinds, depending on what the file holds
        return {"total": 0, "notes": f"not a readable notebook ({type(error).__name__})"}
    notes, points = [], {}
    absent = {} if any(OPTIONAL in code for code in cells.values()) else {OPTIONAL: ""}
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with scratch, closing(Kernel(scratch.name, timeout, memory)) as kernel:
        for number, code in cells.items():
            if not CHECK.fullmatch(code.strip()) and (problem := kernel.run(code).problem):
                notes.append(f"cell {number} {problem}")
        for task in (task for task in TASKS if task not in absent):
            outcome = kernel.run(JUDGE.format(task=task), "_verdict", remember=False)
            verdict = Verdict(*outcome.value or ("error", outcome.problem))
            points[task] = int(verdict.status == "passed")
            if not points[task]:
                notes.append(f"{task}: {verdict}")
    one_line = " | ".join(" ".join(note.split())[:300] for note in notes)
    return {"total": sum(points.values()), **points, **absent, "notes": one_line}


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
        writer = csv.DictWriter(file, COLUMNS, restval=0, quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        for path in files:
            name = path.relative_to(folder).as_posix()  # macOS stores its accents apart
            name = terminal.as_text(unicodedata.normalize("NFC", name))
            if path not in notebooks:
                print(f"{name}: skipped, not an .ipynb file")
                continue
            row = mark_notebook(path, timeout, memory)
            writer.writerow({"file": name} | row)
            file.flush()
            tasks = len(TASKS) - (row.get(OPTIONAL) == "")
            print(f"{name}: {row['total']} of {tasks}", flush=True)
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
        except RuntimeError as error:
            sys.exit(f"Error: {error}")
        except KeyboardInterrupt:
            print(f"\nStopped. The notebooks marked so far are in {out}.", file=sys.stderr)
            sys.exit(130)


if __name__ == "__main__":
    main()
