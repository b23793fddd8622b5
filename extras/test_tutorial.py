"""The tutorial runs in a fresh kernel, and what is committed of it is fit to read."""

import inspect
import re
import textwrap
from functools import reduce
from pathlib import Path

import pytest

import diversevit

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")

TUTORIAL = Path(__file__).parents[1] / "tutorial.ipynb"


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_it_runs_and_prints_what_its_prose_says(tmp_path, monkeypatch):
    notebook = nbformat.read(TUTORIAL, 4)
    (cell,) = [cell for cell in notebook.cells if "seeds=5" in cell.source]
    cell.source = cell.source.replace("seeds=5", "seeds=2, epochs=1")  # .ci/run runs all of it
    monkeypatch.setenv("PYTHONPATH", str(TUTORIAL.parent))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=1200)
    printed = "".join(output.get("text", "") for output in outputs(notebook))
    assert "Same as by hand: True" in printed and "add up to the whole: True" in printed
    without, with_it = map(float, re.findall(r"changes a weight gradient by (\S+)", printed))
    assert without == 0 < with_it
    before, after = map(float, re.search(r"L_Div went from (\S+) to (\S+)", printed).groups())
    in_channels, on_data = map(float, re.search(r"after Eq. 7 +(\S+) +(\S+)", printed).groups())
    assert after < before / 10 and in_channels < on_data / 10
    assert sum("image/png" in output.get("data", {}) for output in outputs(notebook)) == 10


def test_the_committed_outputs_are_small_and_show_the_present_source():
    text, notebook = TUTORIAL.read_text(encoding="utf-8"), nbformat.read(TUTORIAL, 4)
    assert len(text.encode()) < 2_000_000
    assert not re.search(r"site-packages|ipykernel_\d|\"stderr\"", text)
    shown = [output.get("data", {}).get("text/markdown", "") for output in outputs(notebook)]
    calls = re.findall(r"^show\((.*)\)", "\n".join(cell.source for cell in notebook.cells), re.M)
    names = ", ".join(calls).split(", ")
    assert len(names) >= 7
    for name in names:
        source = inspect.getsource(reduce(getattr, name.split(".")[1:], diversevit))
        assert textwrap.dedent(source) in "".join(shown), f"{name} changed: run the tutorial again"
