"""Write the student notebook from solutions.ipynb, or run the solutions anew."""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nbclient
import nbformat
from nbformat import NotebookNode

from ..experiment import terminal
from . import kernel

SOURCE = Path(__file__).with_name("solutions.ipynb")
IN_CLONE = __package__ == "extras.exercises"
STUDENT = SOURCE.with_name("student.ipynb") if IN_CLONE else Path("student.ipynb")
SOLUTION = re.compile(r"^( *)# BEGIN SOLUTION\n.*?\n *# END SOLUTION$", re.MULTILINE | re.DOTALL)


def unsolved(code: str) -> str:
    left = SOLUTION.sub(r"\1raise NotImplementedError", code)
    if " SOLUTION" in left or code.count("BEGIN SOLUTION") != code.count("END SOLUTION"):
        sys.exit(f"Error: a solution marker lacks its partner in this cell:\n{code}")
    return left


def make_notebook(solved: bool, address: str = "") -> NotebookNode:
    """With no outputs, and nothing of the machine on which the source last ran."""
    notebook = nbformat.read(SOURCE, as_version=4)
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec}
    if not solved:
        notebook.cells = [x for x in notebook.cells if "for-the-teacher" not in x.id]
    setting = f"ADDRESS = {json.dumps(address, ensure_ascii=False)}"
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        code = cell.source if solved else unsolved(cell.source)
        cell.update(source=code.replace('ADDRESS = ""', setting), outputs=[], execution_count=None)
    return notebook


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
        client = nbclient.NotebookClient(notebook, record_timing=False, coalesce_streams=True)
        client.execute(cwd=scratch, env=kernel.environment())
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(f"python -m {__package__}.build", description=__doc__)
    add = parser.add_argument
    add("--solutions", action="store_true", help="keep the solutions in, and run them")
    add("--no-run", action="store_true", help="leave the solutions without outputs")
    add("--address", default="", help="what the first cell gives pip, such as git+https://...")
    add("--out", type=Path, help="the file (default: student.ipynb, or runs/solutions.ipynb)")
    add("--force", action="store_true", help="replace a file that differs")
    args = parser.parse_args(argv)
    path = args.out or (Path("runs/solutions.ipynb") if args.solutions else STUDENT)
    with terminal.plain_errors():
        notebook = make_notebook(args.solutions, args.address)
        if path.resolve() == SOURCE.resolve() and not args.solutions:
            sys.exit(f"Error: {path} is the source of both notebooks. Give another --out.")
        if path.exists() and not args.force and holds_other_work(path, notebook):
            sys.exit(f"Error: {path} differs, and may hold someone's work. --force replaces it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if args.solutions and not args.no_run:
            print("Running the solutions, which takes a minute or two.", flush=True)
            execute(notebook)
        path.write_bytes((nbformat.writes(notebook) + "\n").encode())
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
