"""An edit to the two files reaches every method and every row. Each is made in a copy."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from extras.experiment import store
from test_diversevit import source  # noqa: F401

ROOT = Path(__file__).parents[1]
# Runs in the copy: `table_1`, the command, and the command with its short cuts and our losses.
PROGRAM = """
import sys, torch, data, diversevit as dv
from extras.experiment import run, store

run.write_reports = lambda *_: None
small = dict(epochs=2, batch_size=20, depth=2, device="cpu")
flags = [x for name, value in small.items() for x in (f"--{name.replace('_', '-')}", str(value))]
flags += ["--dataset", "mnist-cifar", "--data", sys.argv[1], "--no-bfloat16", "--jobs", "2"]
plain = dv.table_1("mnist-cifar", sys.argv[1], **small)
dv.main([*flags, "--out", "plain"])
for (one,), record in zip(plain.values(), store.read_results("plain")["runs"]):
    stored = dv.load_model(f"plain/seed0-{record['method']}.pt")
    torch.testing.assert_close(stored.state_dict(), one.model.state_dict(), atol=0, rtol=0)
    assert all(row == {x: record["rows"][way][x] for x in row} for way, row in one.rows.items())

dv.main([*flags, "--out", "fast", "--preset", "brief", "--loss", "eq6,on-data,place"])
test = data.mnist_cifar(0.9, 0, sys.argv[1]).test
for record in store.read_results("fast")["runs"]:
    model = dv.load_model(f"fast/seed0-{record['method']}.pt")
    for row in (row for row in record["rows"].values() if "factors" not in row):
        keep = row["keep"] if len(row["keep"]) < 4 else None
        assert row["test"] == test.accuracy(dv.predict(model, test, keep)), row
"""
EVERY = {"erm", "div", "on-data", "place"}
EDITS = {
    "ViT.forward": (
        "tokens = self.trunk(images)",
        "tokens = self.trunk(torch.cat([0 * images[:, :, :32], images[:, :, 32:]], dim=2))",
        EVERY,
    ),
    "attention beyond seven tokens": (
        "heads.append(weights[i] @ V)",
        "heads.append(weights[i][..., :8] @ V[:, :8])",
        EVERY,
    ),
    "dropout in Block": (
        "return y + self.mlp(self.norm2(y))",
        "return y + F.dropout(self.mlp(self.norm2(y)), 0.5, self.training)",
        EVERY,
    ),
    "L_ERM": (
        "cross_entropy(logits, labels)",
        "cross_entropy(logits, labels, label_smoothing=0.5)",
        EVERY,
    ),
    "L_Div": ("cosines(grads).square()", "cosines(grads).abs()", {"div", "on-data"}),
    "prune": ("if i in kept else 0)", "if i in kept else -3)", {"place"}),
    "the loop": ("optimizer.step()", "optimizer.step() if step % 2 else None", EVERY),
    "a collage": ("collage(digits[dealt],", "collage(255 - digits[dealt],", EVERY),
    "QUICK": ("depth=2, head_dim=16)", "depth=2, head_dim=16, mlp_dim=9)", EVERY),
}


def copy(folder, *edits):
    shutil.copytree(
        ROOT / "extras/experiment",
        folder / "extras/experiment",
        ignore=shutil.ignore_patterns("tests"),
    )
    texts = {name: (ROOT / name).read_text("utf-8") for name in ("diversevit.py", "data.py")}
    for old, new in edits:
        (name,) = [name for name, text in texts.items() for _ in range(text.count(old))]
        texts[name] = texts[name].replace(old, new)
    for name, text in (texts | {"extras/__init__.py": ""}).items():
        (folder / name).write_text(text, "utf-8")
    return folder


def python(folder, *words):
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def losses_after(folder, cache, *edits):
    python(copy(folder, *edits), "-c", PROGRAM, cache)
    runs = store.read_results(folder / "fast")["runs"]
    return {run["method"]: [epoch["l_erm"] for epoch in run["history"]] for run in runs}


@pytest.fixture(scope="module")
def unedited(tmp_path_factory, source):  # noqa: F811
    return losses_after(tmp_path_factory.mktemp("unedited"), source)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_reaches_every_method_and_row(name, unedited, tmp_path, source):  # noqa: F811
    old, new, trained_anew = EDITS[name]
    edited = losses_after(tmp_path, source, (old, new))
    # Further apart than a short cut's rounding could take them.
    assert {x for x in edited if edited[x] != pytest.approx(unedited[x], rel=1e-4)} == trained_anew


def recipe(title):
    """The edits of a section of docs/editing.md: each old line, and what replaces it."""
    section = (
        (ROOT / "docs/editing.md").read_text("utf-8").split(f"## {title}\n")[1].split("\n## ")[0]
    )
    for block in re.findall(r"```diff\n(.*?)```", section, re.S):
        lines = block.splitlines()
        yield tuple("\n".join(x[1:] for x in lines if x[:1] != other) for other in "+-")


TOY = [
    "diversevit.py",
    "--epochs",
    "1",
    "--depth",
    "1",
    "--dim",
    "8",
    "--head-dim",
    "4",
    "--seeds",
    "1",
]
TOY += ["--loss", "none", "--device", "cpu"]


def test_the_manual_adds_a_setting(tmp_path):
    copy(tmp_path, *recipe("Add a setting"))
    for value in ("0", "0.5"):
        python(tmp_path, *TOY, "--smoothing", value, "--out", value)
    plain, smooth = (store.read_results(tmp_path / value) for value in ("0", "0.5"))
    assert smooth["config"]["smoothing"] == 0.5
    assert smooth["runs"][0]["history"][0]["l_erm"] > plain["runs"][0]["history"][0]["l_erm"] + 0.01


def test_the_manual_changes_the_model_and_only_that_outdates_a_run(tmp_path):
    python(copy(tmp_path / "a"), *TOY, "--out", "run")
    moved = (tmp_path / "a").rename(tmp_path / "moved")
    assert "Reusing 2 stored runs, and training 0" in python(moved, *TOY, "--out", "run")
    shutil.copy(copy(tmp_path / "b", *recipe("Change the model")) / "diversevit.py", moved)
    assert "the code changed since" in python(moved, *TOY, "--out", "run")
    old, new = (torch.load(moved / x / "seed0-erm.pt")["weights"] for x in ("run/old-1", "run"))
    assert not torch.equal(old["classifier.weight"], new["classifier.weight"])


def test_the_manual_adds_a_collage(tmp_path):
    copy(tmp_path, *recipe("Add a collage"))
    assert "ERM + Sel" in python(tmp_path, *TOY, "--dataset", "swapped", "--out", "run")
    program = """
import data, diversevit
diversevit.table_1("swapped", epochs=1, depth=1, dim=8)
plain, swapped = (data.COLLAGES[x](0.9, 0, "").val.inputs for x in ("shapes", "swapped"))
assert (plain[::2, :, :24] == swapped[::2, :, 24:]).all() and (plain[1::2] == swapped[1::2]).all()
"""
    assert "shapes, with its halves swapped" in python(tmp_path, "-c", program)
