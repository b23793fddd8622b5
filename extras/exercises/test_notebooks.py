"""The two notebooks come from one source; the solved one passes every check, the other none."""

import re
import sys
from contextlib import nullcontext

import pytest

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")
pytest.importorskip("ipykernel")

from extras.exercises import build  # noqa: E402
from extras.exercises.checks import TASKS  # noqa: E402
from extras.experiment.tests.helpers import ROOT  # noqa: E402

SOLVED = build.STUDENT.with_name("solutions.ipynb")


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def outputs_of(notebook, folder):
    """Run it as JupyterLab would. A cell that raises fails the test."""
    nbclient.execute(notebook, cwd=str(folder), timeout=600)
    text = "".join(output.get("text", "") for output in outputs(notebook))
    return text, [output for output in outputs(notebook) if "image/png" in output.get("data", {})]


def test_the_committed_notebooks_are_those_that_the_source_builds():
    committed = nbformat.read(build.STUDENT, as_version=4)
    assert committed == build.make_notebook(solved=False), "rebuild it with --force"
    assert not build.holds_other_work(SOLVED, build.make_notebook(solved=True))
    text = "".join(output.get("text", "") for output in outputs(nbformat.read(SOLVED, 4)))
    assert all(f"{task}: passed" in text for task in TASKS) and "mine + Sel" in text


def test_the_student_notebook_runs_to_its_end_and_passes_nothing():
    text, _ = outputs_of(nbformat.read(build.STUDENT, as_version=4), build.STUDENT.parent)
    assert all(f"{task}: not attempted" in text for task in TASKS)
    assert "passed" not in text


def test_the_solutions_pass_everything_then_train_and_draw_figure_2(tmp_path, monkeypatch):
    notebook = build.make_notebook(solved=True)
    shorter = {  # a few steps show that the parts fit together
        "configure(epochs=8": "configure(epochs=1",
        "train(dataset.train,": "train(dataset.train.sample(500),",
        "seeds=3)": "seeds=2, epochs=1, dim=8)",
    }
    for old, new in shorter.items():
        (cell,) = [cell for cell in notebook.cells if old in cell.source]
        cell.source = cell.source.replace(old, new)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    text, pictures = outputs_of(notebook, tmp_path)
    assert all(f"{task}: passed" in text for task in TASKS)
    assert text.count("OOD test accuracy") == 4
    assert len(pictures) == 4  # samples and Figure 2, for each of the two shortcuts
    for name in ("task 9", "mine"):
        assert re.search(rf"^{name} \+ Sel .* \[.*, .*\]", text, re.MULTILINE)


@pytest.mark.parametrize("address", ["", 'C:\\a "b"\\diversevit.whl'])
def test_the_first_cell_installs_from_the_teachers_address(address, monkeypatch):
    cells = build.make_notebook(False, address).cells
    first, calls = next(cell.source for cell in cells if cell.cell_type == "code"), []
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr("subprocess.run", lambda words, check: calls.append(words[2:]))
    with nullcontext() if address else pytest.raises(ModuleNotFoundError, match="set ADDRESS"):
        exec(first, {})
    assert calls == [["pip", "install", "--quiet", address]] * bool(address)


def test_the_tutorial_opens_with_the_same_cell():
    notebooks = (nbformat.read(path, 4) for path in (build.STUDENT, ROOT / "tutorial.ipynb"))
    ours, its = (next(x.source for x in y.cells if x.cell_type == "code") for y in notebooks)
    assert ours == its


def test_building_does_not_replace_work_unless_forced(tmp_path):
    path = tmp_path / "solutions.ipynb"
    path.write_text("my work")
    with pytest.raises(SystemExit, match="--force"):
        build.main(["--solutions", "--out", str(path)])
    assert path.read_text() == "my work"
    build.main(["--solutions", "--no-run", "--out", str(path), "--force"])
    assert nbformat.read(path, as_version=4) == build.make_notebook(solved=True)


def test_a_lone_marker_does_not_leak_a_solution():
    with pytest.raises(ValueError, match="lacks its partner"):
        build.make_cell("", "def f():\n    # BEGIN SOLUTION\n    return 1", solved=False)
