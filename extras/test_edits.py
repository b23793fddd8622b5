"""An edit to the two files reaches every method and every row. Each is in a copy."""

import ast
import importlib
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import diversevit
from extras.experiment.tests.helpers import cells, flags
from test_diversevit import source  # noqa: F401

ROOT = Path(__file__).parents[1]
SMALL = dict(epochs=2, batch_size=20, dim=8, head_dim=4, device="cpu")
FEWER = [  # images, so that `shapes` is quick
    ("split(0, 4000,", "split(0, 120,"),
    ("split(1, 400,", "split(1, 36,"),
    ("test=split(2, 1600, chance", "test=split(2, 72, chance"),
    ("split(2, 1600, correlation", "split(2, 72, correlation"),
]


def write(folder, *edits):
    texts = {x: (ROOT / x).read_text("utf-8") for x in ("diversevit.py", "data.py")}
    for old, new in (*FEWER, *edits):
        (name,) = [name for name, text in texts.items() for _ in range(text.count(old))]
        texts[name] = texts[name].replace(old, new)
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")


@contextmanager
def edited(folder, *edits):
    """`diversevit`, imported from an edited copy of the project in `folder`."""

    def forget():
        ours = [
            x
            for x in sys.modules
            if x.split(".")[0] in ("diversevit", "data", "extras")
        ]
        return {name: sys.modules.pop(name) for name in ours}

    ignored = shutil.ignore_patterns("tests", "exercises", "studies", "__pycache__")
    shutil.copytree(
        ROOT / "extras", folder / "extras", ignore=ignored, dirs_exist_ok=True
    )
    write(folder, *edits)
    originals = forget()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            patch.chdir(folder)
            patch.setattr(sys, "dont_write_bytecode", True)
            yield importlib.import_module("diversevit")
    finally:
        forget()
        sys.modules.update(originals)


def manual(title):
    """The edits of a section of docs/editing.md: each old text, and the new."""
    text = (ROOT / "docs/editing.md").read_text("utf-8")
    section = text.split(f"## {title}\n")[1].split("\n## ")[0]
    for block in re.findall(r"```diff\n(.*?)```", section, re.S):
        lines = block.splitlines()
        yield tuple("\n".join(x[1:] for x in lines if x[:1] != other) for other in "+-")


def without_reports(dv):
    dv.data.tool().reports.write_reports = lambda *_: None


def called_by_table_1(cache):
    """The file and the syntax tree of each function of the two files that it runs."""
    found = set()

    def note(frame, event, _):
        found.add((Path(frame.f_code.co_filename), frame.f_code.co_name))

    sys.setprofile(note)
    try:
        diversevit.table_1("mnist-cifar", cache, **SMALL)
    finally:
        sys.setprofile(None)
    for file in (ROOT / "diversevit.py", ROOT / "data.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.FunctionDef) and (file, node.name) in found:
                yield file, node


def test_breaking_what_table_1_calls_to_train_or_score_breaks_the_command(
    source, tmp_path
):
    # These read table_1's arguments, or print its lines.
    others = {"table_1", "table", "__str__", "check_version", "progress", "after_epoch"}
    others |= {"reported"}
    broken = []
    for file, node in called_by_table_1(source):
        lines = file.read_text("utf-8").splitlines(keepends=True)
        first = node.body[0]
        if node.name in others or "stream" in [x.arg for x in node.args.args]:
            continue
        before = "".join(lines[node.lineno - 1 : first.lineno + 2])
        lines.insert(first.lineno - 1, " " * first.col_offset + "1 / 0\n")
        bomb = "".join(lines[node.lineno - 1 : first.lineno + 3])
        where = flags(dataset="mnist-cifar", data=source, out=len(broken), **SMALL)
        with (
            pytest.raises(BaseException, match="division by zero"),
            edited(tmp_path, (before, bomb)) as dv,
        ):
            without_reports(dv)
            dv.main(where)
        broken.append(node.name)
    assert {"fit", "scores", "accuracy", "training", "select_heads"} < set(broken)
    assert {"methods", "attention", "objective", "by_head", "prune"} < set(broken)


def losses_after(folder, *edits, pictures=False):
    """Checks that table_1 and the command agree, and gives each method's L_ERM."""
    with edited(folder, *edits) as dv:
        if not pictures:
            without_reports(dv)
        runs = dv.table_1(**SMALL)
        more = dict(seeds=1, jobs=2, loss="eq6,on-data,windows")
        results = dv.run(dv.configure(**SMALL, **more, out="out"))
        for (run,), stored in zip(runs.values(), results["runs"], strict=False):
            model = dv.load_model(f"out/seed0-{stored['method']}.pt")
            weights = model.state_dict(), run.model.state_dict()
            torch.testing.assert_close(*weights, atol=0, rtol=0)
            for way, row in run.rows.items():
                assert row.items() <= stored["rows"][way].items()
        theirs = cells(dv.data.table(runs, dict.fromkeys(runs, 0)))
        ours = {x.removesuffix(" *"): y for x, y in cells(dv.table(results)).items()}
        for name in (name for name in theirs if name.startswith(("ERM", "Div"))):
            assert ours[name][1:4] == theirs[name][1:]

        test = dv.data.shapes(0.9, 0).test
        for stored in results["runs"]:
            model = dv.load_model(f"out/seed0-{stored['method']}.pt")
            for row in stored["rows"].values():
                if "factors" in row or "keep" not in row:
                    continue
                keep = row["keep"] if len(row["keep"]) < model.config.heads else None
                assert row["test"] == test.accuracy(dv.predict(model, test, keep)), row
        if pictures:
            dv.data.draw_runs(runs).savefig("figure-2.png")
            dv.main(flags(out="out", export="pruned.pt", method="div", rule="sel"))
            exported = dv.score(dv.load_model("pruned.pt"), runs["Div"][0].dataset)
            assert exported == runs["Div"][0].rows["head"]
        return {
            x["method"]: [e["l_erm"] for e in x["history"]] for x in results["runs"]
        }, results


@pytest.fixture(scope="module")
def unedited(tmp_path_factory):
    return losses_after(tmp_path_factory.mktemp("unedited"))[0]


def moved(losses, unedited):
    """The methods that are further apart than rounding could take them."""
    return {
        x for x in losses if losses[x] != pytest.approx(unedited.get(x, []), rel=1e-4)
    }


EVERY = {"erm", "div", "erm-tuned", "on-data", "windows"}
EDITS = {
    "ViT.forward": ("self.trunk(images)", "self.trunk(images.flip(2))", EVERY),
    "attention": ("weights[i] @ V)", "weights[i][..., :8] @ V[:, :8])", EVERY),
    "dropout": (
        "self.mlp(self.norm2(y))",
        "F.dropout(self.mlp(self.norm2(y)), 0.5, self.training)",
        EVERY,
    ),
    "L_ERM": ("(logits, labels)", "(logits, labels, label_smoothing=0.5) + 1", EVERY),
    "L_Div": ("cosines(grads).square()", "cosines(grads).abs()", {"div", "on-data"}),
    "predict": (
        "[model(images.to(device), keep)",
        "[-model(images.flip(2), keep)",
        set(),
    ),
    "prune": ("if i in kept else 0 ", "if i in kept else -3 ", {"windows"}),
    "the loop": ("optimizer.step()", "optimizer.step() if step % 2 else None", EVERY),
    "a collage": (
        "collage(draw_bars(cues, rng),",
        "collage(~draw_bars(cues, rng),",
        EVERY,
    ),
    "a frozen trunk": (
        "self.trunk = Trunk(config)",
        "self.trunk = Trunk(config).requires_grad_(False)",
        EVERY,
    ),
    "another optimizer": (
        "or adamw(model, recipe)",
        "or torch.optim.SGD(model.parameters())",
        EVERY,
    ),
    "another loss": (
        "loss or objective",
        "loss or (lambda *step: [1 + 2 * x for x in objective(*step)])",
        {"erm", "div", "erm-tuned"},
    ),
    "a comment": ("import bisect", "import bisect  # for the schedule", set()),
    "MINI_MODEL": (
        "MINI_MODEL = ViTConfig(",
        "MINI_MODEL = ViTConfig(mlp_dim=9, ",
        EVERY,
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_reaches_every_method_and_row(name, unedited, tmp_path):
    old, new, trained_anew = EDITS[name]
    assert moved(losses_after(tmp_path, (old, new))[0], unedited) == trained_anew


IN_FIT = "keep = select_heads(alone, val)", "keep = [0, 2]"
EIGHT_HEADS = (
    "shape_for(dataset, model))",
    "shape_for(dataset, replace(model, heads=8)))",
)
EARLY_STOP = [
    ("import bisect", "import bisect\nimport copy"),
    (
        "        history.append(epoch)\n",
        "        history.append(epoch)\n"
        "        if len(history) == 1:\n"
        "            first = copy.deepcopy(model)\n",
    ),
    (
        "    alone = each_head(model, val)\n",
        "    model = first\n    alone = each_head(model, val)\n",
    ),
]
ONE_MORE_ROW = (
    "    cues = [val.cues(",
    '    rows["two"] = score(model, dataset, [0, 1])\n    cues = [val.cues(',
)
KEPT = (
    "        return heads, weights",
    "        self.kept = weights\n        return heads, weights",
)


@pytest.mark.parametrize(
    ("edits", "trained_anew", "heads", "classes"),
    [
        (list(manual("Let Sel keep two heads")), set(), 2, 2),
        ([IN_FIT], set(), 2, 2),
        (list(manual("Pool all tokens")), EVERY, 1, 2),
        (list(manual("Add a class")), EVERY, 1, 3),
        ([KEPT], set(), 1, 2),
        ([EIGHT_HEADS], EVERY - {"windows"}, 1, 2),
        (EARLY_STOP, set(), 1, 2),
        ([ONE_MORE_ROW], set(), 1, 2),
        (list(manual("Add a method")), {"div-early"}, 1, 2),
    ],
)
def test_these_edits_work_to_the_pictures_and_the_export(
    edits, trained_anew, heads, classes, unedited, tmp_path
):
    losses, results = losses_after(tmp_path, *edits, pictures=True)
    assert moved(losses, unedited) == trained_anew
    assert {len(run["rows"]["head"]["keep"]) for run in results["runs"]} == {heads}
    assert len(results["data"]["classes"]) == classes
    assert (tmp_path / "out/report.png").exists() and (tmp_path / "pruned.pt").exists()


def test_the_manual_adds_a_setting(tmp_path):
    with edited(tmp_path, *manual("Add a setting")) as dv:
        dv.main(["--sweep", "smoothing=0,0.9", *flags(out="out", seeds=1, **SMALL)])
        cells = [
            dv.data.tool().store.read_results(x)
            for x in sorted(Path("out").glob("smo*"))
        ]
        assert dv.table_1(smoothing=0.5, **SMALL)
    assert [cell["config"]["smoothing"] for cell in cells] == [0, 0.9]
    plain, smooth = [cell["runs"][0]["history"][-1]["l_erm"] for cell in cells]
    assert smooth != pytest.approx(plain, abs=1e-3)


def test_only_a_change_of_the_code_that_runs_outdates_a_run(tmp_path, capsys):
    def reused(dv):
        without_reports(dv)
        dv.main(flags(out=tmp_path / "run", seeds=1, **SMALL))
        return "Reusing 3" in capsys.readouterr().err

    autoreload = pytest.importorskip("IPython.extensions.autoreload")
    sharper = list(manual("Change the model"))
    with edited(tmp_path / "a") as dv:
        assert not reused(dv)
    with edited(tmp_path / "b") as dv:
        assert reused(dv)
        write(tmp_path / "b", *sharper)  # on disk alone: the old code would run
        with pytest.raises(SystemExit, match="has changed since it was imported"):
            reused(dv)
        before = (tmp_path / "run/seed0-erm.pt").read_bytes()
        autoreload.superreload(dv)
        assert not reused(dv)
        assert (tmp_path / "run/seed0-erm.pt").read_bytes() != before
    with edited(tmp_path / "c") as dv:
        assert not reused(dv)
        write(tmp_path / "c", *sharper)
        importlib.reload(dv)  # which leaves the tool's subclasses as they were
        with pytest.raises(SystemExit, match="Block was reloaded"):
            reused(dv)


def test_the_manual_adds_a_collage(tmp_path, capsys):
    with edited(tmp_path, *manual("Add a collage")) as dv:
        dv.main(flags(dataset="swapped", **SMALL))
        dv.table_1("swapped", **SMALL)
        plain, swapped = [
            dv.data.make(x, 0.9, 0, "").val.inputs for x in ("shapes", "swapped")
        ]
    assert capsys.readouterr().out.count("shapes, with its halves swapped") == 2
    assert plain[::2, :, :24].equal(swapped[::2, :, 24:]) and plain[1::2].equal(
        swapped[1::2]
    )


def test_a_method_with_a_recipe_of_its_own_and_a_new_column_reach_the_command(tmp_path):
    found = '    found = {"ERM": erm, "Div": recipe}'
    modern = '\n    found["Modern"] = replace(QUICK_RECIPE, seed=recipe.seed, epochs=1)'
    ood = '        row["ood"] = self.test.accuracy(logits)'
    column = [('"worst group"}', '"worst group", "mine": "Mine"}')]
    column.append((ood, f'{ood}\n        row["mine"] = 12.5'))
    with edited(tmp_path, (found, found + modern), *column) as dv:
        printed = cells(dv.table(dv.run(dv.configure(seeds=1, out="out", **SMALL))))
    assert printed["Modern"][0] == "0.002" and printed["Modern"][4] == "12.5"
    assert ",Mine," in (tmp_path / "out/results.csv").read_text("utf-8")


def test_a_fit_that_needs_an_epoch_is_named_when_it_must_score_without(tmp_path):
    with edited(tmp_path, *EARLY_STOP) as dv:
        without_reports(dv)
        dv.main(flags(out="out", seeds=1, **SMALL))
        with pytest.raises(SystemExit, match="no epoch left, and yours then says"):
            dv.main(flags(out="out", select_by="worst-group"))


def test_a_setting_may_be_none(tmp_path):
    line = "    lam: float = 0.1"
    added = f"    clip: float | None = None\n    label: str | None = 'a'\n{line}"
    with edited(tmp_path, (line, added)) as dv:
        where = flags(out="out", seeds=1, loss="none", label="Mine", **SMALL)
        dv.main(["--sweep", "clip=none,1", *where])
        assert {"clip=None", "clip=1.0"} < cells(dv.table("out")).keys()
        assert "Mine" in Path("out/results.csv").read_text("utf-8")
        with pytest.raises(SystemExit, match="--label was Mine and is None"):
            dv.main(["--resume", *flags(out="out/clip1.0", label="none")])


def test_a_script_that_is_run_again_after_an_edit_never_trains_the_old_code(
    tmp_path, capsys
):
    def run(name, *words):  # as %run does
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", [name, *words])
            runpy.run_path(name, run_name="__main__")

    words = flags(out="out", seeds=1, **SMALL)
    with edited(tmp_path) as dv:
        without_reports(dv)
        run("diversevit.py", *words)
        Path("copy.py").write_text(dv.TEXT + "# mine\n", "utf-8")
        with pytest.raises(SystemExit, match="this script differs from it"):
            run("copy.py", *words)
        write(tmp_path, *manual("Change the model"))
        with pytest.raises(SystemExit, match="restart Python"):
            run("diversevit.py", *words)
        run("diversevit.py")
    assert "these runs get no page" in capsys.readouterr().err
    assert [x.name for x in tmp_path.glob("runs/first-run/*")] == ["figure-2.png"]


def test_other_line_endings_are_no_edit(tmp_path):
    shutil.copytree(ROOT / "extras/experiment", tmp_path / "extras/experiment")
    (tmp_path / "extras/__init__.py").touch()
    for name in ("diversevit.py", "data.py"):
        text = (ROOT / name).read_text("utf-8")
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    code = "from extras.experiment import edits; assert edits.untouched()"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_saving_the_file_changes_nothing_in_a_command_that_runs(tmp_path):
    with edited(tmp_path) as dv:
        without_reports(dv)
        write(tmp_path, ("import bisect", "# a comment\nimport bisect, half typ("))
        assert "factors" in dv.run(dv.configure(seeds=1, **SMALL))["runs"][0]["rows"]
