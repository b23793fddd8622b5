"""Write the student notebook from solutions.py or, on request, the one with the solutions."""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nbclient
import nbformat
from nbformat import NotebookNode, v4

from extras.exercises import kernel
from extras.experiment import terminal

SOURCE = Path(__file__).with_name("solutions.py")
IN_CLONE = not __package__.startswith("diversevit")
STUDENT = Path(__file__).with_name("student.ipynb") if IN_CLONE else Path("student.ipynb")
CELL_START = re.compile(r"^# %%(.*)\n", re.MULTILINE)
SOLUTION = re.compile(r"^( *)# BEGIN SOLUTION\n(.*?)\n *# END SOLUTION$", re.MULTILINE | re.DOTALL)
METADATA = {
    "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
    "language_info": {"name": "python"},
}


def make_cell(heading: str, text: str, solved: bool) -> NotebookNode:
    if heading == "[markdown]":
        return v4.new_markdown_cell(re.sub(r"^# ?", "", text, flags=re.MULTILINE))
    code = SOLUTION.sub(r"\2" if solved else r"\1raise NotImplementedError", text)
    if " SOLUTION" in code:
        raise ValueError(f"A solution marker lacks its partner in this cell:\n{text}")
    return v4.new_code_cell(code, metadata={"tags": heading.split()} if heading else {})


def make_notebook(solved: bool, address: str = "") -> NotebookNode:
    source = SOURCE.read_text(encoding="utf-8")
    source = source.replace('ADDRESS = ""', f"ADDRESS = {json.dumps(address, ensure_ascii=False)}")
    _, *parts = CELL_START.split(source)
    cells: list[NotebookNode] = []
    for heading, text in zip(parts[::2], parts[1::2], strict=True):
        cell = make_cell(heading.strip(), text.strip(), solved)
        cell.id = f"cell-{len(cells)}"  # random by default, which would change every build
        cells.append(cell)
    return v4.new_notebook(cells=cells, metadata=METADATA)


def holds_other_work(path: Path, notebook: NotebookNode) -> bool:
    """Whether the file's cells differ from these in more than their outputs."""
    try:
        there = nbformat.read(path, as_version=4).cells
    except ValueError:
        return True
    return [cell.source for cell in there] != [cell.source for cell in notebook.cells]


def execute(notebook: NotebookNode) -> None:
    """In a folder that vanishes, and without the lines of progress."""
    with tempfile.TemporaryDirectory() as scratch:
        resources = {"metadata": {"path": scratch}}
        client = nbclient.NotebookClient(
            notebook, resources=resources, record_timing=False, coalesce_streams=True
        )
        client.execute(env=kernel.environment())
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m extras.exercises.build", description=__doc__)
    parser.add_argument(
        "--solutions", action="store_true", help="keep the solutions in, and run them"
    )
    parser.add_argument("--no-run", action="store_true", help="leave the solutions without outputs")
    parser.add_argument(
        "--address", default="", help="what the first cell gives pip, such as git+https://..."
    )
    parser.add_argument(
        "--out",
        type=Path,
        help="the file (default: extras/exercises/student.ipynb, or runs/solutions.ipynb)",
    )
    parser.add_argument("--force", action="store_true", help="replace a file that differs")
    args = parser.parse_args(argv)
    path = args.out or (Path("runs/solutions.ipynb") if args.solutions else STUDENT)
    notebook = make_notebook(args.solutions, args.address)
    with terminal.plain_errors():
        if path.exists() and not args.force and holds_other_work(path, notebook):
            sys.exit(f"Error: {path} differs, and may hold someone's work. --force replaces it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if args.solutions and not args.no_run:
            print("Running the solutions, which takes a few minutes.", flush=True)
            execute(notebook)
        path.write_bytes((nbformat.writes(notebook) + "\n").encode())
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
