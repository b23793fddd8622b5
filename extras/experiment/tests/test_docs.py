"""The docs' programs run as they are printed, and do what the docs say."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

import diversevit as dv
from extras.experiment.settings.flags import main_parser as parser
from extras.experiment.tests.helpers import ROOT, TINY, example, flags
from test_diversevit import small


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch, no_pictures):
    monkeypatch.chdir(tmp_path)


def shortened(code, old, new):
    assert old in code
    return code.replace(old, new)


def test_an_idea_gets_its_paired_interval(capsys):
    tiny = "seeds=5, epochs=1, dim=8, batch_size=2000"
    exec(shortened(example("own-ideas.md", "def penalty"), "seeds=10", tiny), {})
    paired = r"\| \(mine \+ Sel\) - \(ERM \+ Sel\) .* \[.*, .*\]"
    assert re.search(paired, capsys.readouterr().out)


def test_an_idea_gets_its_sweep(capsys):
    pytest.importorskip("pandas")
    tiny = "seeds=1, epochs=1, dim=8, depth=1, batch_size=1000"
    names = {}
    exec(shortened(example("own-ideas.md", "def mine"), "seeds=5", tiny), names)
    assert (names["found"].out / "sweep.png").exists()
    assert re.search(r"\n +mine \+ Sel +\d", capsys.readouterr().out)


def recipe_on_the_two_files(containing, old="", new=""):
    """What a recipe of docs/editing.md prints beside a bare copy of them."""
    for name in ("diversevit.py", "data.py"):
        shutil.copy(ROOT / name, name)
    code = shortened(example("editing.md", containing), old, new)
    return subprocess.check_output([sys.executable, "-c", code], text=True)


def test_the_recipe_for_centred_pruning_changes_sels_row():
    short = "table_1(epochs=1, tuned_lr=0, dim=16)"
    printed = recipe_on_the_two_files("def centred", "table_1()", short)
    zeroed, centred = map(ast.literal_eval, re.findall("{.*?}", printed))
    assert zeroed.keys() == centred.keys() and zeroed != centred


def test_the_recipe_for_a_rule_without_labels_is_paired_with_sel():
    short = "seeds=2, epochs=1, dim=8, depth=1, tuned_lr=0, batch_size=500"
    printed = recipe_on_the_two_files("def most_confident", "seeds=5", short)
    assert re.search(r"\nDiv against Sel: [+-][\d.]+ \d of 2\n", printed)


def test_the_recipe_for_tokens_learns_more_than_the_shortcut():
    whole, sel = re.findall(r"[\d.]+", recipe_on_the_two_files("nn.Embedding"))
    assert float(whole) > 65 and float(sel) > 65


def test_batch_has_the_fields_that_the_manual_lists():
    text = (ROOT / "docs/own-ideas.md").read_text("utf-8")
    table = text.split("| `batch.` | is |")[1].split("\n\n")[0]
    names = [
        x
        for row in table.splitlines()[2:]
        for x in re.findall(r"`(\w+)", row.split("|")[1])
    ]
    (model, images, labels), seen = small(), {}
    seen["logits"] = model(images, seen=seen)
    batch = dv.Batch(model, images, labels, seen)
    assert len(names) == 9 and all(hasattr(batch, name) for name in names)
    assert batch.attention.shape == (4, 3, 7) and batch.heads[0].shape == (4, 5)


def test_coloured_mnist_has_the_shortcut_that_it_says(monkeypatch, capsys):
    digits = torch.randint(1, 256, (7500, 28, 28), dtype=torch.uint8)
    mnist = SimpleNamespace(
        data=digits, targets=torch.tensor([0, 1, 0, 1, 7]).repeat(1500)
    )
    monkeypatch.setattr("torchvision.datasets.MNIST", lambda *_, **__: mnist)
    code, names = example("own-ideas.md", "def coloured"), {}
    exec(
        shortened(code, "epochs=8, seeds=5", "epochs=1, dim=8, batch_size=1000"), names
    )
    train, test = names["dataset"].train, names["dataset"].test
    assert torch.equal(train.inputs[:, 1, 0, 0] > 0, train.spurious == 1)
    agreement = [
        (split.labels == split.spurious).float().mean() for split in (train, test)
    ]
    assert agreement == pytest.approx([0.9, 0.5], abs=0.04)
    assert "on-data + Sel" in capsys.readouterr().out


@pytest.mark.parametrize("layer", ["[-1]", "[0]"])
@pytest.mark.parametrize(
    ("library", "switch", "without"),
    [
        ("timm", "fused_attn = False", "fused_attn = True"),
        ("transformers", '"eager"', '"sdpa"'),
        ("torchvision", "SDPBackend.MATH", "SDPBackend.FLASH_ATTENTION"),
    ],
)
def test_another_librarys_vit_is_split_by_head_trained_apart_and_pruned(
    library, switch, without, layer
):
    pytest.importorskip(library)
    helper = example("own-ideas.md", "def watch")
    code = shortened(example("own-ideas.md", switch), "[-1]", layer)
    names = {}
    exec(helper + code, names)
    model, images, seen = names["model"], names["images"], names["seen"]
    if library == "torchvision":
        torch.nn.init.normal_(model.heads.head.weight)

    def logits():
        with sdpa_kernel(SDPBackend.MATH):
            output = model(images)
        return getattr(output, "logits", output)

    whole = logits()
    grads = dv.by_head(whole, seen["heads"], seen["x"])
    top = whole.max(dim=1).values.sum()
    (expected,) = torch.autograd.grad(top, seen["x"], retain_graph=True)
    torch.testing.assert_close(grads.sum(dim=1), expected, atol=1e-4, rtol=1e-3)
    (projection,) = [x for x in model.modules() if x._forward_pre_hooks]
    assert torch.autograd.grad(dv.diversity_loss(grads), projection.weight)[0].any()

    H, seen["keep"] = grads.shape[1], [1]
    pruned = logits()
    projection._forward_pre_hooks.clear()
    torch.testing.assert_close(logits(), whole)
    scales = H * (torch.arange(H) == 1)
    projection.weight.data *= scales.repeat_interleave(projection.in_features // H)
    torch.testing.assert_close(logits(), pruned, atol=1e-4, rtol=1e-3)
    assert not torch.allclose(pruned, whole)

    with pytest.raises(RuntimeError, match="derivative"):
        exec(helper + shortened(code, switch, without), {})


def test_the_documented_lines_classify_a_new_picture(folder, tmp_path, capsys):
    settings = TINY | {"epochs": 30, "batch_size": 6, "lr": 0.02, "image_size": 8}
    dv.main(flags(dataset=folder, data=tmp_path, export="pruned.pt", **settings))
    Image.new("RGB", (40, 30), "blue").save("new.jpg")
    capsys.readouterr()
    exec(example("own-images.md", "load_model"), {})
    assert capsys.readouterr().out == "dog\n"


def test_every_link_and_flag_in_the_docs_exists():
    known = set(parser()._option_string_actions)
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        text = page.read_text(encoding="utf-8")
        prose = re.sub(r"`[^`\n]*`", "", text)
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            path = Path(page.parent, target) if target else page
            assert path.exists(), f"{page.name}: {target}"
            titles = (
                re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M) if anchor else []
            )
            anchors = [
                re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles
            ]
            assert not anchor or anchor in anchors, f"{page.name}: {target}#{anchor}"
        for command in re.findall(r"python diversevit\.py ([^`#\n]*)", text):
            assert set(re.findall(r"--[\w-]+", command)) <= known, (
                f"{page.name}: {command}"
            )
