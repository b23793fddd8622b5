"""The two notebooks come from one source; the solved one passes every check, the other none."""

import pytest

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")
pytest.importorskip("ipykernel")

from extras.exercises import build  # noqa: E402
from extras.exercises.checks import TASKS  # noqa: E402


def outputs_of(notebook):
    """Run it as JupyterLab would, in its own folder. A cell that raises fails the test."""
    resources = {"metadata": {"path": build.STUDENT.parent}}
    nbclient.NotebookClient(notebook, timeout=600, resources=resources).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    return text, [output for output in outputs if "image/png" in output.get("data", {})]


def test_the_committed_notebook_is_the_one_that_the_source_builds():
    committed = nbformat.read(build.STUDENT, as_version=4)
    assert committed == build.make_notebook(solved=False), "rebuild it with --force"


def test_the_student_notebook_runs_to_its_end_and_passes_nothing():
    text, _ = outputs_of(nbformat.read(build.STUDENT, as_version=4))
    assert all(f"{task}: not attempted" in text for task in TASKS)
    assert "passed" not in text


def test_the_solutions_pass_everything_then_train_and_draw_figure_2():
    notebook = build.make_notebook(solved=True)
    for cell in notebook.cells:  # a few steps show that the parts fit together
        cell.source = cell.source.replace("configure()", "configure(epochs=1)")
        cell.source = cell.source.replace(
            "train(dataset.train,", "train(dataset.train.sample(500),"
        )
    text, pictures = outputs_of(notebook)
    assert all(f"{task}: passed" in text for task in TASKS)
    assert text.count("OOD test accuracy") == 4
    assert len(pictures) == 4  # samples and Figure 2, for each of the two shortcuts


def test_building_does_not_replace_work_unless_forced(tmp_path):
    path = tmp_path / "solutions.ipynb"
    path.write_text("my work")
    with pytest.raises(SystemExit, match="--force"):
        build.main(["--solutions", "--out", str(path)])
    assert path.read_text() == "my work"
    build.main(["--solutions", "--out", str(path), "--force"])
    assert nbformat.read(path, as_version=4) == build.make_notebook(solved=True)


def test_a_lone_marker_does_not_leak_a_solution():
    with pytest.raises(ValueError, match="lacks its partner"):
        build.make_cell("", "def f():\n    # BEGIN SOLUTION\n    return 1", solved=False)
