"""The solved notebook is the source of the student's. It passes every check, the other none."""

import copy
import re
import sys
from contextlib import nullcontext

import pytest
import torch

import diversevit

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")
pytest.importorskip("ipykernel")

from extras.exercises import build, kernel, tally  # noqa: E402
from extras.exercises.checks import TASKS  # noqa: E402
from extras.experiment.tests.helpers import cells  # noqa: E402


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def outputs_of(notebook, folder):
    """Run it as JupyterLab would. A cell that raises fails the test."""
    nbclient.execute(notebook, cwd=str(folder), timeout=600)
    text = "".join(output.get("text", "") for output in outputs(notebook))
    return text, [output for output in outputs(notebook) if "image/png" in output.get("data", {})]


def test_the_student_notebook_is_built_from_solutions_that_have_run():
    committed = nbformat.read(build.STUDENT, as_version=4)
    assert committed == build.make_notebook(solved=False), "rebuild it with --force"
    assert sum(cell.source.count("    raise NotImplementedError") for cell in committed.cells) == 10
    assert "Rubric" not in str(committed) and str(committed).count("**Answer ") == 4
    assert not outputs(committed) and "For the teacher" not in str(committed)
    text = "".join(output.get("text", "") for output in outputs(nbformat.read(build.SOURCE, 4)))
    assert all(f"{task}: passed" in text for task in TASKS) and "mine + Sel" in text
    assert "crash on a GPU" not in text


def test_the_student_notebook_runs_to_its_end_and_passes_nothing():
    text, _ = outputs_of(nbformat.read(build.STUDENT, as_version=4), build.STUDENT.parent)
    assert all(f"{task}: not attempted" in text for task in TASKS)
    assert "passed" not in text


def test_the_solutions_pass_everything_then_train_and_draw_figure_2(tmp_path, monkeypatch):
    notebook = build.make_notebook(solved=True)
    shorter = {  # a few steps show that the parts fit together
        "MINI_RECIPE, seed=seed": "MINI_RECIPE, epochs=1, seed=seed",
        'lines = """': 'lines = """1 50 75 80 76',
        "train(dataset.train,": "train(dataset.val,",
        "my_seed = None": "my_seed = 7",
        "seed=my_seed)": "seed=my_seed, epochs=1, depth=1, dim=8, batch_size=1000)",
        "seeds=1)": "seeds=1, epochs=1, dim=8, batch_size=1000)",
    }
    for old, new in shorter.items():
        (cell,) = [cell for cell in notebook.cells if old in cell.source]
        cell.source = cell.source.replace(old, new)
    monkeypatch.setenv("PYTHONPATH", str(kernel.ROOT))
    text, pictures = outputs_of(notebook, tmp_path)
    assert all(f"{task}: passed" in text for task in TASKS)
    assert text.count("OOD test accuracy:") == 6
    assert len(pictures) == 6  # two for each of two shortcuts, the tally and task 9's
    ood = cells(text.split("Hand in")[0])
    assert f"Hand in: 7 {' '.join(ood[row][2] for row in tally.ROWS)}\n" in text
    assert "(mine + Sel) - (ERM, tuned + Sel)" in text
    erm, erm_sel, div, div_sel, *_ = map(float, re.findall(r"([\d.]+)%(?:, and| with Sel)", text))
    gains = [float(line[1]) for name, line in cells(text).items() if name.startswith("Does")]
    assert gains == pytest.approx([div - erm, erm_sel - erm, div_sel - erm_sel], abs=0.16)


def test_the_labs_model_and_step_are_those_of_mini():
    code = [x.source for x in build.make_notebook(True).cells if x.cell_type == "code"]
    names = {}
    exec(code[1], names)
    for cell in code:
        if cell.startswith(("def ", "class ")) and "ready(" not in cell:
            exec(cell, names)
    theirs = names["TinyViT"]()
    ours, recipe = copy.deepcopy(theirs.vit), diversevit.MINI_RECIPE
    images, labels = torch.rand(20, 3, 48, 24), torch.arange(20) % 2
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0)
    names["training_step"](theirs, optimizer, images, labels, recipe.lam)
    diversevit.objective(ours, images, labels, recipe)[0].backward()
    grads = [[weight.grad for weight in x.parameters()] for x in (theirs, ours)]
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("address", ["", 'C:\\a "b"\\diversevit.whl'])
def test_the_first_cell_installs_from_the_teachers_address(address, monkeypatch):
    every = build.make_notebook(False, address).cells
    first, calls = next(cell.source for cell in every if cell.cell_type == "code"), []
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr("subprocess.run", lambda words, check: calls.append(words[2:]))
    with nullcontext() if address else pytest.raises(ModuleNotFoundError, match="set ADDRESS"):
        exec(first, {})
    assert calls == [["pip", "install", "--quiet", address]] * bool(address)


def test_the_student_notebook_never_replaces_its_source(tmp_path, monkeypatch):
    before = build.SOURCE.read_bytes()
    monkeypatch.setattr(build, "SOURCE", tmp_path / "solutions.ipynb")
    build.SOURCE.write_bytes(before)
    with pytest.raises(SystemExit, match="the source of both"):
        build.main(["--out", str(build.SOURCE), "--force"])
    assert build.SOURCE.read_bytes() == before


def test_building_does_not_replace_work_unless_forced(tmp_path):
    path = tmp_path / "solutions.ipynb"
    path.write_text("my work")
    with pytest.raises(SystemExit, match="--force"):
        build.main(["--solutions", "--out", str(path)])
    assert path.read_text() == "my work"
    build.main(["--solutions", "--no-run", "--out", str(path), "--force"])
    assert nbformat.read(path, as_version=4) == build.make_notebook(solved=True)


@pytest.mark.parametrize("markers", [["BEGIN"], ["END"], ["BEGIN", "BEGIN", "END"]])
def test_a_lone_marker_does_not_leak_a_solution(markers):
    with pytest.raises(SystemExit, match="lacks its partner"):
        build.unsolved("".join(f"# {marker} SOLUTION\nx = 1\n" for marker in markers))
