"""The docs' programs run as they are printed, and do what the docs say."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import diversevit as dv
from extras.experiment.cli import main_parser as parser
from extras.experiment.tests.helpers import ROOT, TINY, example, flags


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch, no_pictures):
    monkeypatch.chdir(tmp_path)


def shortened(code, old, new):
    assert old in code
    return code.replace(old, new)


def test_an_idea_gets_its_paired_interval(capsys):
    tiny = "seeds=2, epochs=1, dim=8, batch_size=1000"
    exec(shortened(example("own-ideas.md", "def penalty"), "seeds=10", tiny), {})
    assert re.search(r"^mine \+ Sel .* \[.*, .*\]", capsys.readouterr().out, re.MULTILINE)


def test_coloured_mnist_has_the_shortcut_that_it_says(monkeypatch, capsys):
    digits = torch.randint(1, 256, (7500, 28, 28), dtype=torch.uint8)
    mnist = SimpleNamespace(data=digits, targets=torch.tensor([0, 1, 0, 1, 7]).repeat(1500))
    monkeypatch.setattr("torchvision.datasets.MNIST", lambda *_, **__: mnist)
    code, names = example("own-ideas.md", "def coloured"), {}
    exec(shortened(code, "epochs=8, seeds=5", "epochs=1, dim=8, batch_size=1000"), names)
    train, test = names["dataset"].train, names["dataset"].test
    assert torch.equal(train.inputs[:, 1, 0, 0] > 0, train.spurious == 1)
    agreement = [(split.labels == split.spurious).float().mean() for split in (train, test)]
    assert agreement == pytest.approx([0.9, 0.5], abs=0.04)
    assert "on-data + Sel" in capsys.readouterr().out


def test_torchvisions_vit_is_split_by_head_trained_apart_and_pruned():
    code, names, found = example("own-ideas.md", "def by_head"), {}, []
    exec(code, names)
    model, images, labels = (names[name] for name in ("model", "images", "labels"))
    torch.nn.init.normal_(model.heads.head.weight)
    layer = model.encoder.layers[-1].self_attention

    names["diversity_loss"] = lambda grads: found.append(grads) or dv.diversity_loss(grads)
    names["objective"](images, labels)
    logits = model(images)
    (whole,) = torch.autograd.grad(logits.max(dim=1).values.sum(), names["seen"]["x"])
    torch.testing.assert_close(found[0].sum(dim=1), whole, atol=1e-4, rtol=1e-3)
    (moved,) = torch.autograd.grad(dv.diversity_loss(found[0]), layer.in_proj_weight)
    assert moved.any()

    names["keep"] = [1]
    pruned = model(images)
    layer._forward_hooks.clear()
    torch.testing.assert_close(model(images), logits, atol=1e-4, rtol=1e-3)
    layer.out_proj.weight.data *= torch.tensor([0, 4, 0, 0]).repeat_interleave(16)
    torch.testing.assert_close(model(images), pruned, atol=1e-4, rtol=1e-3)

    with pytest.raises(RuntimeError, match="derivative"):
        exec(shortened(code, "SDPBackend.MATH", "SDPBackend.FLASH_ATTENTION"), {})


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
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
            assert not anchor or anchor in anchors, f"{page.name}: {target}#{anchor}"
        for command in re.findall(r"python diversevit\.py ([^`#\n]*)", text):
            assert set(re.findall(r"--[\w-]+", command)) <= known, f"{page.name}: {command}"
