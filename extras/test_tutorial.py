"""The tutorial runs beside the two files, says what is true, and shows today's source.

python -m extras.test_tutorial        refreshes its source and its picture, in seconds
python -m extras.test_tutorial --all  trains too, and stores all but optional outputs
"""

import base64
import inspect
import re
import shutil
import sys
import textwrap
from operator import attrgetter
from pathlib import Path

import pytest

import diversevit
from extras.experiment.tests.helpers import cells

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")
pytest.importorskip("ipykernel")

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "tutorial.ipynb"

RATES = ROOT / "docs/figures/rates.png"

# A few steps serve the claims that are exact. .ci/run runs the whole notebook.
SHORTEN = """
dv.MINI_RECIPE = replace(dv.MINI_RECIPE, epochs=2)
full, device = data.shapes(0.9, SEED), "cpu"
first = lambda x: data.Split(x.inputs[:200], x.labels[:200], x.spurious[:200])
short = replace(full, train=first(full.train), test=first(full.test))
short.id_test = first(full.id_test)
data.shapes = data.COLLAGES["shapes"] = lambda *_: short
data.mnist_cifar = data.COLLAGES["mnist-cifar"] = None  # nothing may download unasked
"""
COMPARE = 'dv.table_1(seed=SEED, device="cpu");'
CHANGES = {  # the line that the reader changes, and what it becomes
    "patches": ("patch_size=8", "patch_size=4"),
    "every head": ("keeps = best ", "keeps = [[0, 1, 2, 3]] * 3 "),
    "centred": ("keep = trio[0].keep ", "keep = [on_the_bar] "),
    "graph": ("create_graph=True", "create_graph=False"),
    "opposite": ("[(1, 1), (1, -1)]", "[(1, 1), (-1, -1)]"),
}


def outputs(some):
    return [output for cell in some for output in cell.get("outputs", [])]


def printed(*some):
    return "".join(output.get("text", "") for output in outputs(some))


def cell_with(notebook, words):
    """The first code cell that holds these words."""
    return next(
        x for x in notebook.cells if x.cell_type == "code" and words in x.source
    )


def table_in(text):
    rows = {x: y for x, y in cells(text).items() if x.startswith(("ERM", "Div"))}
    return {name: [float(figure) for figure in row[1:]] for name, row in rows.items()}


def present_source(notebook):
    """Each cell that calls `show`, with the outputs that it would have now."""
    for cell in notebook.cells:
        if call := re.fullmatch(r"show\((.*)\)", cell.source):
            parts = [
                attrgetter(x.removeprefix("dv."))(diversevit)
                for x in call[1].split(", ")
            ]
            yield (
                cell,
                [
                    f"```python\n{textwrap.dedent(inspect.getsource(x))}```"
                    for x in parts
                ],
            )


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """After a short run beside the two files, with the reader's changes at its end."""
    folder, notebook = tmp_path_factory.mktemp("alone"), nbformat.read(TUTORIAL, 4)
    for name in ("diversevit.py", "data.py"):
        shutil.copy(ROOT / name, folder)
    cell_with(notebook, "SEED = 0").source += SHORTEN
    changed = [
        cell_with(notebook, old).source.replace(old, new)
        for old, new in CHANGES.values()
    ]
    tool = "print([x for x in sys.modules if x.startswith(('extras', 'diversevit.'))])"
    notebook.cells += map(nbformat.v4.new_code_cell, [*changed, COMPARE, tool])
    return nbclient.execute(notebook, cwd=str(folder), timeout=1200)


@pytest.fixture(scope="module")
def stored():
    return nbformat.read(TUTORIAL, 4)


def test_it_needs_only_the_two_files(ran):
    assert printed(ran.cells[-1]) == "[]\n"
    assert printed(cell_with(ran, "dv.explore")).startswith("Skipped")
    assert cell_with(ran, "REAL_IMAGES = False").outputs == []
    pictures = [
        output for output in outputs(ran.cells) if "image/png" in output.get("data", {})
    ]
    assert len(pictures) == 8 + 2  # two exercises draw their pictures again


def test_its_table_is_that_of_table_1(ran):
    theirs = printed(cell_with(ran, COMPARE))
    ours = table_in(printed(cell_with(ran, "data.table(")))
    assert len(ours) == 6 and ours == table_in(theirs)


def test_orthogonal_heads_need_not_part_the_cues(ran):
    rows = re.findall(
        r"cos² (\S+) +both heads (\d+)% +best head (\d+)%", printed(*ran.cells)
    )
    assert rows[:2] == [("1.00", "50", "50"), ("0.00", "50", "100")]
    assert rows[2][:2] == ("0.00", "50") and 70 < int(rows[2][2]) < 80


def test_the_shares_by_hand_are_eq_4(ran):
    lines = printed(cell_with(ran, "create_graph=True")).splitlines()
    assert [line.split(": ")[1] for line in lines] == [
        "(1, 4, 19, 64)",
        "True",
        "True",
        "True",
    ]


def test_the_answers_to_the_exercises_are_right(ran, stored):
    marked = [
        x
        for cell in stored.cells
        for x in cell.source.splitlines()
        if "# change me" in x
    ]
    assert all(
        old in line for (old, _), line in zip(CHANGES.values(), marked, strict=True)
    )
    before = {name: printed(cell_with(ran, old)) for name, (old, _) in CHANGES.items()}
    after = {name: printed(cell_with(ran, new)) for name, (_, new) in CHANGES.items()}
    assert "cos² 1.00" in after["opposite"].splitlines()[2]
    assert after["patches"] == before["patches"].replace("19", "73").replace(
        "6, 3", "12, 6"
    )
    assert after["graph"] == before["graph"].replace("weights: True", "weights: False")
    unpruned, kept = (
        part.splitlines()[1:] for part in after["every head"].split("\n\n")
    )
    assert len(kept) == 5 and kept == unpruned


def test_the_stored_outputs_show_the_three_lessons(stored):
    table = table_in(printed(cell_with(stored, "data.table(")))
    erm, div, tuned = (table[name] for name in ("ERM", "Div", "ERM, tuned"))
    assert all(
        same > 89 and ood < 80 and worst < 60 for same, ood, worst in (erm, div, tuned)
    )
    assert all(table[f"{x} + Sel"][0] < table[x][0] for x in ("Div", "ERM, tuned"))
    assert table["Div + Sel"][1] > div[1] + 3
    assert erm[1] < 55 and abs(div[1] - tuned[1]) < 4
    found = re.findall(r"^(.*): L_Div = (\S+)", printed(*stored.cells), re.M)
    before, erm, div, tuned = (float(value) for _, value in found)
    random = 12 / 64  # twelve pairs of arrows in 64 dimensions
    assert div < 0.005 < before < random < min(erm, tuned)


def test_the_stored_outputs_show_a_threshold_that_centring_mends(stored):
    text = printed(cell_with(stored, "on_the_bar ="))
    zeroed, centred = [
        list(map(float, x)) for x in re.findall(r"(\S+)% right, (\d+)", text)
    ]
    assert centred[0] > zeroed[0] and abs(centred[1] - 50) < abs(zeroed[1] - 50)


def test_it_ends_with_the_readers_answers_to_the_papers_questions(ran):
    table = table_in(printed(cell_with(ran, "data.table(")))
    answers = list(cells(printed(cell_with(ran, "def ood("))).values())[2:]
    for column, erm in enumerate(["ERM", "ERM, tuned"], start=1):
        pairs = [("Div", erm), (f"{erm} + Sel", erm), ("Div + Sel", f"{erm} + Sel")]
        gains = [table[above][1] - table[below][1] for above, below in pairs]
        assert [float(x[column]) for x in answers] == pytest.approx(gains, abs=0.16)


def test_its_picture_of_rates_is_the_manuals(stored):
    (cell,) = [cell for cell in stored.cells if "attachments" in cell]
    assert (
        base64.b64decode(cell.attachments["rates.png"]["image/png"])
        == RATES.read_bytes()
    )


def test_the_stored_outputs_show_the_present_source(stored):
    shown = list(present_source(stored))
    assert len(shown) == 9
    for cell, sources in shown:
        there = [output.data["text/markdown"] for output in cell.outputs]
        assert there == sources, (
            "The source changed. Run: python -m extras.test_tutorial"
        )


def test_what_is_stored_is_small_and_holds_no_page_or_real_image(stored):
    text = TUTORIAL.read_text(encoding="utf-8")
    assert len(text.encode()) < 1_000_000
    assert not re.search(r"site-packages|ipykernel_\d|\"stderr\"|text/html", text)
    assert (
        outputs(cell_with(stored, words) for words in ("dv.explore", "REAL_IMAGES"))
        == []
    )


def test_its_links_lead_to_files(stored):
    links = re.findall(
        r"\]\((?!https|attachment)(.*?)\)",
        "".join(cell.source for cell in stored.cells),
    )
    assert "docs/reproduce.md" in links and all(
        (ROOT / link.split("#")[0]).is_file() for link in links
    )


if __name__ == "__main__":
    notebook = nbformat.read(TUTORIAL, 4)
    if "--all" in sys.argv:
        nbclient.execute(
            notebook, str(ROOT), skip_cells_with_tag="optional", record_timing=False
        )
    for cell, sources in present_source(notebook):
        bundles = [{"text/markdown": source} for source in sources]
        cell.outputs = [
            nbformat.v4.new_output("display_data", bundle) for bundle in bundles
        ]
    for cell in notebook.cells:
        if "attachment:rates.png" in cell.source:
            picture = base64.b64encode(RATES.read_bytes()).decode()
            cell.attachments = {"rates.png": {"image/png": picture}}
        if "optional" in cell.metadata.get("tags", []):
            cell.outputs, cell.execution_count = [], None
    nbformat.write(notebook, TUTORIAL)
