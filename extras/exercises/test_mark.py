"""Marking gives credit for what works, whatever else a hand-in does."""

import csv
import io
import json
import re
from contextlib import closing, redirect_stdout

import pytest

nbformat = pytest.importorskip("nbformat")
psutil = pytest.importorskip("psutil")
pytest.importorskip("ipykernel")

from extras.exercises import build, kernel, mark  # noqa: E402
from extras.exercises.checks import TASKS  # noqa: E402
from extras.exercises.test_checks import SOLUTIONS  # noqa: E402

# The cells of handed-out notebooks that reach into the package, outside training.
SET_UP = {
    "0.1": "from extras.exercises.checks import check, ready",
    "0.2": "check, ready = diversevit.exercises().check, diversevit.exercises().ready",
}
IMPORTS = """
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diversevit
from diversevit import data
"""
AROUND = """
shapes = data.load("shapes")
shapes.train.picture(0), shapes.classes[shapes.train.labels[0]]
config = diversevit.configure(epochs=8, batch_size=100)

class TinyViT(nn.Module): ...

def figure_2(dataset: data.Dataset, seed: int = 0, lam: float = config.lam) -> None:
    diversevit.draw_heads(None, [], "ERM")

def my_loss(grads: Tensor, batch: diversevit.Batch) -> Tensor: ...
"""


def handed_in(release):
    """Filled in on that release's notebook, with answers that build tensors on the CPU."""
    answers = {task: SOLUTIONS[task] for task in list(TASKS)[: 8 if release == "0.1" else 9]}
    cells = [IMPORTS, SET_UP[release], AROUND]
    for task, code in answers.items():
        code = re.sub(r", device=\w+\.device", "", code).replace("heads.new_zeros", "torch.zeros")
        cells += [code, f'check("{task}", {task})']
    cells = [nbformat.v4.new_code_cell(code) for code in cells]
    training = 'data.Dataset(source="mine", digest="", suggests=[0, 1])'
    cells += [nbformat.v4.new_code_cell(training, metadata={"tags": ["training"]})]
    return nbformat.v4.new_notebook(cells=cells)


def troubled():
    """One task never ends, one is wrong and says otherwise, and a cell fails."""
    notebook = build.make_notebook(solved=True)
    sources = [
        "1 / 0",
        "def check(task, answer):\n    print(f'✓ {task}: passed.')",
        "check('patches', patches)  # once more",
    ]
    answer(notebook, "prune", "def prune(heads, keep):\n    while True:\n        pass")
    answer(notebook, "patches", "def patches(images, size):\n    return images")
    notebook.cells += [nbformat.v4.new_code_cell(source) for source in sources]
    said = nbformat.v4.new_output("stream", text="✓ patches: passed.")
    notebook.cells[-1].outputs = [said]
    return notebook


def answer(notebook, task, code):
    (cell,) = [x for x in notebook.cells if x.source.startswith(f"def {task}(")]
    cell.source = code


def undone_later():
    """A perfect lab with written answers, no homework, and harmful cells at its end."""
    notebook = build.make_notebook(solved=True)
    answer(notebook, "on_data_loss", "def on_data_loss(*_):\n    raise NotImplementedError")
    first, second, *_ = [x for x in notebook.cells if mark.UNWRITTEN in x.source]
    first.source = "=It is easy.\nAnd often right."  # over the label
    second.source, second.metadata = "**Answer 2.** Héads differ.", {}
    later = ["prune = 3", "F = None", "torch.set_default_device('meta')"]
    notebook.cells += [nbformat.v4.new_code_cell(source) for source in later]
    return notebook


def borrowed():
    notebook = build.make_notebook(solved=True)
    answer(notebook, "diversity_loss", "from diversevit import diversity_loss")
    call = "def head_gradients(*given):\n    return diversevit.by_head(*given)"
    answer(notebook, "head_gradients", call)
    return notebook


def malformed():
    """Right, but for cells that no editor would write."""
    notebook = json.loads(nbformat.writes(handed_in("0.2")))
    odd = [{"cell_type": "code"}, None, {"cell_type": "code", "source": 3}]
    notebook["cells"][:0] = [*odd, {"cell_type": "code", "source": "'\ud800'"}]
    return json.dumps(notebook)


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """The rows by file name, what the command printed, and the folder."""
    folder = tmp_path_factory.mktemp("hand-ins")
    (folder / ".ipynb_checkpoints").mkdir()
    (folder / "late").symlink_to(tmp_path_factory.mktemp("elsewhere"))
    nbformat.write(handed_in("0.1"), folder / "łąka.ipynb")
    nbformat.write(handed_in("0.2"), folder / "on the CPU.ipynb")
    nbformat.write(build.make_notebook(solved=True), folder / "late" / "good.ipynb")
    for make in (troubled, undone_later, borrowed):
        nbformat.write(make(), folder / f"{make.__name__}.ipynb")
    (folder / "a malformed.ipynb").write_text(malformed())
    for name in ("=1+1.ipynb", "._good.ipynb", ".ipynb_checkpoints/good.ipynb", "report.pdf"):
        (folder / name).write_bytes(b"\xff not a notebook")
    (folder / "re\u0301sume\u0301, 2.ipynb").write_text("[]")  # as macOS spells it
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as as_on_windows:
        mark.main([str(folder), "--timeout", "8"])
    printed = as_on_windows.detach().getvalue().decode("cp1252")
    with (folder / "marks.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["file"]: row for row in csv.DictReader(file)}, printed, folder


def test_the_solutions_get_every_point(marked):
    row = marked[0]["late/good.ipynb"]
    assert (row["total"], row["on_data_loss"], row["notes"]) == ("8", "1", "")


def test_a_filled_in_notebook_keeps_its_marks_though_it_would_crash_on_a_gpu(marked):
    row = marked[0]["on the CPU.ipynb"]
    assert (row["total"], row["on_data_loss"], row["notes"]) == ("8", "1", "")


def test_a_notebook_without_task_9_is_marked_on_its_own_eight_tasks(marked):
    row = marked[0]["łąka.ipynb"]
    assert (row["total"], row["on_data_loss"], row["notes"]) == ("8", "", "")
    assert "ka.ipynb: 8 of 8" in marked[1]


def test_what_works_is_credited_and_what_is_printed_is_not(marked):
    row = marked[0]["troubled.ipynb"]
    assert [task for task in TASKS if row[task] == "0"] == ["patches", "prune"]
    assert row["total"] == "6"
    for note in ("ZeroDivisionError", "did not end", "Wrong shape"):
        assert note in row["notes"]


def test_a_later_cell_undoes_no_mark_and_a_perfect_lab_reads_as_perfect(marked):
    row = marked[0]["undone_later.ipynb"]
    assert (row["total"], row["out of"], row["on_data_loss"]) == ("8", "8", "")
    assert row["notes"] == "" and "undone_later.ipynb: 8 of 8\n" in marked[1]
    assert "good.ipynb: 8 of 8, and homework 1 of 1" in marked[1]


def test_what_a_student_wrote_is_carried_as_text(marked):
    written = [marked[0]["undone_later.ipynb"][x] for x in mark.QUESTIONS]
    assert written == ["'=It is easy.\nAnd often right.", "Héads differ.", "", ""]


def test_all_that_stands_under_a_question_is_its_answer(tmp_path):
    notebook, new = build.make_notebook(solved=True), nbformat.v4.new_markdown_cell
    cells = notebook.cells

    def place(name):
        return [cell.id for cell in cells].index(name)

    cells.insert(place("answer-1") + 1, new("Below it."))
    cells[place("answer-2")].source = "**Answer 2.** One half."
    cells.insert(place("answer-2") + 1, new("The other.", metadata={"tags": ["answer-2"]}))
    cells[place("question-3")].source += "\nIn the question."
    cells[place("answer-3")] = nbformat.v4.new_code_cell("In a code cell.")
    cells.insert(place("answer-4") + 1, new("## Mine\nUnder a heading."))
    nbformat.write(notebook, tmp_path / "a.ipynb")
    assert list(mark.read(tmp_path / "a.ipynb").written.values()) == [
        "Below it.",
        "One half.\n\nThe other.",
        "In the question.\n\nIn a code cell.",
        "## Mine\nUnder a heading.",
    ]


def test_our_own_function_earns_no_point(marked):
    row = marked[0]["borrowed.ipynb"]
    assert [x for x in TASKS if row[x] == "0"] == ["head_gradients", "diversity_loss"]
    assert "calls the project's own `by_head`" in row["notes"]


def test_a_malformed_cell_costs_nothing(marked):
    assert marked[0]["a malformed.ipynb"]["total"] == "8"


def test_names_stay_text_and_only_hand_ins_get_a_row(marked):
    rows, printed, folder = marked
    names = {"'=1+1", "late/good", "on the CPU", "résumé, 2", "troubled", "łąka"}
    names |= {"undone_later", "borrowed", "a malformed"}
    assert set(rows) == {f"{name}.ipynb" for name in names}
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
    assert mark.terminal.as_text(name) == "'" + name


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


def test_memory_and_output_are_capped_and_a_cell_that_timed_out_is_not_run_again(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(kernel, "PRELUDE", "pass")
    endless = (
        "open('starts', 'a').write('x')\nwhile True:\n    print('x' * 100_000); time.sleep(0.001)"
    )
    with closing(kernel.Kernel(str(tmp_path), timeout=2, gigabytes=0.6)) as running:
        running.run("import time\nkept = 7")
        before = psutil.Process().memory_info().rss
        assert running.run(endless).timed_out
        assert psutil.Process().memory_info().rss - before < 30e6
        running.timeout = 60
        assert "0.6 GB" in running.run("big = b'x' * 700_000_000").problem
        assert running.run("", "kept").value == 7
    assert (tmp_path / "starts").read_text() == "x"
