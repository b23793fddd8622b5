"""Write the student notebook from solutions.py or, on request, the one with the solutions."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import nbformat
from nbformat import NotebookNode, v4

SOURCE = Path(__file__).with_name("solutions.py")
STUDENT = Path(__file__).with_name("student.ipynb")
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


def make_notebook(solved: bool) -> NotebookNode:
    _, *parts = CELL_START.split(SOURCE.read_text(encoding="utf-8"))
    cells: list[NotebookNode] = []
    for heading, text in zip(parts[::2], parts[1::2], strict=True):
        cell = make_cell(heading.strip(), text.strip(), solved)
        cell.id = f"cell-{len(cells)}"  # random by default, which would change every build
        cells.append(cell)
    return v4.new_notebook(cells=cells, metadata=METADATA)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m extras.exercises.build", description=__doc__)
    parser.add_argument("--solutions", action="store_true", help="keep the solutions in")
    parser.add_argument(
        "--out",
        type=Path,
        help="the file (default: extras/exercises/student.ipynb, or runs/solutions.ipynb)",
    )
    parser.add_argument("--force", action="store_true", help="replace a file that differs")
    args = parser.parse_args(argv)
    path = args.out or (Path("runs/solutions.ipynb") if args.solutions else STUDENT)
    content = (nbformat.writes(make_notebook(args.solutions)) + "\n").encode()
    try:
        if path.exists() and path.read_bytes() != content and not args.force:
            sys.exit(f"Error: {path} differs, and may hold someone's work. --force replaces it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        sys.exit(f"Error: {error}")
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
