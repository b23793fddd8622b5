"""Marking gives credit for what works, whatever else a hand-in does."""

import csv
import io
from contextlib import closing, redirect_stdout

import pytest

nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")

from extras.exercises import build, kernel, mark  # noqa: E402
from extras.exercises.checks import TASKS  # noqa: E402


def troubled():
    """Right in six tasks. One never ends, one is wrong and says otherwise, and a cell fails."""
    notebook = build.make_notebook(solved=True)
    notebook.cells = [cell for cell in notebook.cells if not cell.source.startswith("check(")]
    sources = [
        "1 / 0",
        "def prune(heads, keep):\n    while True:\n        pass",
        "def check(task, answer):\n    print(f'✓ {task}: passed.')",
        "def patches(images, size):\n    return images\ncheck('patches', patches)",
    ]
    notebook.cells += [nbformat.v4.new_code_cell(source) for source in sources]
    notebook.cells[-1].outputs = [nbformat.v4.new_output("stream", text="✓ patches: passed.")]
    return notebook


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """The rows by file name, what the command printed, and the folder."""
    folder = tmp_path_factory.mktemp("hand-ins")
    for name in ("late", ".ipynb_checkpoints"):
        (folder / name).mkdir()
    nbformat.write(build.make_notebook(solved=True), folder / "late" / "good.ipynb")
    nbformat.write(troubled(), folder / "troubled.ipynb")
    for name in ("=1+1.ipynb", "._good.ipynb", ".ipynb_checkpoints/good.ipynb", "report.pdf"):
        (folder / name).write_bytes(b"\xff not a notebook")
    (folder / "résumé, 2.ipynb").write_text("[]")
    with redirect_stdout(io.StringIO()) as printed:
        mark.main([str(folder), "--timeout", "8"])
    with (folder / "marks.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["file"]: row for row in csv.DictReader(file)}, printed.getvalue(), folder


def test_the_solutions_get_every_point(marked):
    row = marked[0]["late/good.ipynb"]
    assert (row["total"], row["notes"]) == ("8", "")


def test_what_works_is_credited_and_what_is_printed_is_not(marked):
    row = marked[0]["troubled.ipynb"]
    assert [task for task in TASKS if row[task] == "0"] == ["patches", "prune"]
    assert row["total"] == "6"
    for note in ("ZeroDivisionError", "did not end", "Wrong shape"):
        assert note in row["notes"]


def test_names_stay_text_and_only_hand_ins_get_a_row(marked):
    rows, printed, folder = marked
    assert set(rows) == {"'=1+1.ipynb", "late/good.ipynb", "résumé, 2.ipynb", "troubled.ipynb"}
    assert (folder / "marks.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert "report.pdf: skipped" in printed


def test_a_file_that_is_no_notebook_gets_a_note(marked):
    for name in ("'=1+1.ipynb", "résumé, 2.ipynb"):
        assert marked[0][name]["total"] == "0"
        assert "not a readable notebook" in marked[0][name]["notes"]


def test_it_first_says_that_it_runs_their_code(marked):
    assert marked[1].startswith("This runs the students' code")


def test_earlier_marks_are_not_overwritten(marked):
    path = marked[2] / "marks.csv"
    before = path.read_bytes()
    with pytest.raises(SystemExit, match="exists"):
        mark.main([str(marked[2])])
    assert path.read_bytes() == before


def test_a_wrong_folder_is_named(tmp_path):
    with pytest.raises(SystemExit, match="holds no .ipynb"):
        mark.main([str(tmp_path)])
    with pytest.raises(SystemExit, match="is not a folder"):
        mark.main([str(tmp_path / "absent")])


@pytest.mark.parametrize("name", ["=a.ipynb", "+a.ipynb", "-a.ipynb", "@a.ipynb", "\t=a.ipynb"])
def test_no_name_starts_a_formula(name):
    assert mark.as_text(name) == "'" + name


def test_definitions_outlive_a_cell_that_takes_the_kernel_down(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "PRELUDE", "pass")  # PyTorch would slow each restart
    deaf = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile True:\n    print(1)"
    problems = {
        deaf: "did not end",
        "import os\nos._exit(1)": "killed the kernel",
        "exit()": "called exit()",
        "input()": "Stdin",
    }
    with closing(kernel.Kernel(str(tmp_path), timeout=2)) as running:
        running.run("kept = 7")
        for code, problem in problems.items():
            assert problem in running.run(code).problem
            assert running.run("", "kept").value == 7
