"""The tutorial runs beside the two files alone, says what is true, and shows the present source.

python -m extras.test_tutorial          refreshes the source that it shows, in seconds
python -m extras.test_tutorial --all    trains too, and stores every output but the optional ones
"""

import inspect
import re
import shutil
import sys
import textwrap
from operator import attrgetter
from pathlib import Path

import pytest

import diversevit

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")
pytest.importorskip("ipykernel")

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "tutorial.ipynb"

# A few steps of a shallow model serve the claims that are exact. .ci/run runs the whole notebook.
SHORTEN = """
dv.MINI, dv.MINI_RECIPE = replace(dv.MINI, depth=2), replace(dv.MINI_RECIPE, epochs=2)
full, device = data.shapes(0.9, SEED), "cpu"
first = lambda split: data.Split(split.inputs[:200], split.labels[:200], split.spurious[:200])
short = replace(full, train=first(full.train), test=first(full.test), id_test=first(full.id_test))
data.shapes = data.COLLAGES["shapes"] = lambda *_: short
data.mnist_cifar = data.COLLAGES["mnist-cifar"] = None  # nothing may download unasked
"""
COMPARE = """
runs = dv.table_1(seed=SEED, device="cpu")
for name, model in models.items():
    ours, its = model.state_dict(), runs[name][0].model.state_dict()
    print(name, "has the same weights:", all(torch.equal(ours[key], its[key]) for key in ours))
"""
CHANGES = {  # the line that the reader changes, and what it becomes
    "opposite": ("[(1, 1), (1, -1)]", "[(1, 1), (-1, -1)]"),
    "patches": ("patch_size=8", "patch_size=4"),
    "graph": ("create_graph=True", "create_graph=False"),
    "every head": ("keep = [best]", "keep = [0, 1, 2, 3]"),
}


def outputs(cells):
    return [output for cell in cells for output in cell.get("outputs", [])]


def printed(*cells):
    return "".join(output.get("text", "") for output in outputs(cells))


def cell_with(notebook, words):
    """The first code cell that holds these words."""
    return next(x for x in notebook.cells if x.cell_type == "code" and words in x.source)


def table_in(text):
    rows = re.findall(r"^((?:ERM|Div).*?) +([\d.]+) +([\d.]+) +([\d.]+) *$", text, re.M)
    return {name: [float(figure) for figure in figures] for name, *figures in rows}


def present_source(notebook):
    """Each cell that calls `show`, with the outputs that it would have now."""
    for cell in notebook.cells:
        if call := re.fullmatch(r"show\((.*)\)", cell.source):
            parts = [attrgetter(x.removeprefix("dv."))(diversevit) for x in call[1].split(", ")]
            yield cell, [f"```python\n{textwrap.dedent(inspect.getsource(x))}```" for x in parts]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """The notebook after a short run beside the two files, with the reader's changes at its end."""
    folder, notebook = tmp_path_factory.mktemp("alone"), nbformat.read(TUTORIAL, 4)
    for name in ("diversevit.py", "data.py"):
        shutil.copy(ROOT / name, folder)
    cell_with(notebook, "SEED = 0").source += SHORTEN
    changed = [cell_with(notebook, old).source.replace(old, new) for old, new in CHANGES.values()]
    tool = "print([name for name in sys.modules if name.startswith(('extras', 'diversevit.'))])"
    notebook.cells += map(nbformat.v4.new_code_cell, [*changed, COMPARE, tool])
    return nbclient.execute(notebook, cwd=str(folder), timeout=1200)


@pytest.fixture(scope="module")
def stored():
    return nbformat.read(TUTORIAL, 4)


def test_it_needs_only_the_two_files(ran):
    assert printed(ran.cells[-1]) == "[]\n"
    assert printed(cell_with(ran, "dv.explore")).startswith("Skipped")
    assert cell_with(ran, "REAL_IMAGES = False").outputs == []
    pictures = [output for output in outputs(ran.cells) if "image/png" in output.get("data", {})]
    assert len(pictures) == 7 + 1  # the first exercise draws its picture again


def test_its_loop_and_its_table_are_those_of_table_1(ran):
    theirs = printed(cell_with(ran, COMPARE))
    assert theirs.count("has the same weights: True") == 3
    ours = table_in(printed(cell_with(ran, "Test accuracy in %")))
    assert len(ours) == 6 and ours == table_in(theirs)


def test_orthogonal_heads_need_not_part_the_cues(ran):
    rows = re.findall(r"cos² (\S+) +both heads (\d+)% +best head (\d+)%", printed(*ran.cells))
    assert rows[:2] == [("1.00", "50", "50"), ("0.00", "50", "100")]
    assert rows[2][:2] == ("0.00", "50") and 70 < int(rows[2][2]) < 80


def test_the_shares_by_hand_are_eq_4(ran):
    lines = printed(cell_with(ran, "create_graph=True")).splitlines()
    assert [line.split(": ")[1] for line in lines] == ["(1, 4, 19, 64)", "True", "True", "True"]


def test_l_div_is_about_direction_and_not_place(ran):
    values = re.findall(r"L_Div = +(\S+)", printed(cell_with(ran, "random directions")))
    assert [float(x) for x in values[:4]] == pytest.approx([12, 12, 0, 12 / 64], abs=0.02)


def test_the_answers_to_the_exercises_are_right(ran, stored):
    marked = [x for cell in stored.cells for x in cell.source.splitlines() if "# change me" in x]
    assert all(old in line for (old, _), line in zip(CHANGES.values(), marked, strict=True))
    before = {name: printed(cell_with(ran, old)) for name, (old, _) in CHANGES.items()}
    after = {name: printed(cell_with(ran, new)) for name, (_, new) in CHANGES.items()}
    assert "cos² 1.00" in after["opposite"].splitlines()[2]
    assert after["patches"] == before["patches"].replace("19", "73").replace("6, 3", "12, 6")
    assert after["graph"] == before["graph"].replace("weights: True", "weights: False")
    unpruned, kept = (part.splitlines()[1:] for part in after["every head"].split("\n\n"))
    assert len(kept) == 5 and kept == unpruned


def test_the_stored_outputs_bear_out_the_text(stored):
    table = table_in(printed(cell_with(stored, "Test accuracy in %")))
    erm, div, control = (table[name] for name in ("ERM", "Div", "ERM + warm-up"))
    assert erm == table["ERM + Sel"] == [90, 50, 0]
    assert div[1] > control[1] > (erm[1] + div[1]) / 2 > 60
    for name in ("Div", "ERM + warm-up"):
        same, ood, worst = (b - a for a, b in zip(table[name], table[f"{name} + Sel"], strict=True))
        assert same < 0 and 1 < ood < 6 and worst < 5
    losses = re.findall(r"training loss (\S+),", printed(cell_with(stored, "erm = train")))
    assert float(losses[-1]) == pytest.approx(0.325, abs=0.005)
    l_divs = dict(re.findall(r"^(ERM|Div): L_Div = (\S+)", printed(*stored.cells), re.M))
    assert float(l_divs["Div"]) < 0.01 and 0.1 < float(l_divs["ERM"]) < 0.2


def test_the_stored_outputs_show_the_present_source(stored):
    shown = list(present_source(stored))
    assert len(shown) == 9
    for cell, sources in shown:
        there = [output.data["text/markdown"] for output in cell.outputs]
        assert there == sources, "The source changed. Run: python -m extras.test_tutorial"


def test_what_is_stored_is_small_and_holds_no_page_or_real_image(stored):
    text = TUTORIAL.read_text(encoding="utf-8")
    assert len(text.encode()) < 1_000_000
    assert not re.search(r"site-packages|ipykernel_\d|\"stderr\"|text/html", text)
    assert outputs(cell_with(stored, words) for words in ("dv.explore", "REAL_IMAGES")) == []


def test_its_links_lead_to_files(stored):
    links = re.findall(r"\]\((?!https)(.*?)\)", "".join(cell.source for cell in stored.cells))
    assert "docs/reproduce.md" in links and all((ROOT / link).is_file() for link in links)


if __name__ == "__main__":
    notebook = nbformat.read(TUTORIAL, 4)
    if "--all" in sys.argv:
        nbclient.execute(notebook, str(ROOT), skip_cells_with_tag="optional", record_timing=False)
    for cell, sources in present_source(notebook):
        bundles = [{"text/markdown": source} for source in sources]
        cell.outputs = [nbformat.v4.new_output("display_data", bundle) for bundle in bundles]
    for cell in notebook.cells:
        if "optional" in cell.metadata.get("tags", []):
            cell.outputs, cell.execution_count = [], None
    nbformat.write(notebook, TUTORIAL)
