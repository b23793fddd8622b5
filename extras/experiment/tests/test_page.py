"""What page.py puts into the page. extras/test_browser.py sees what it does there."""

import base64
import copy
import html
import io
import json
import re
import shutil
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import diversevit as dv
from diversevit import data
from extras.experiment import files
from extras.experiment.inputs import datasets
from extras.experiment.methods import blocks
from extras.experiment.runs import models, store
from extras.experiment.tests.helpers import flags
from extras.experiment.views import advice, page, plots
from extras.experiment.views import reports as writer

WRITE_REPORTS = writer.write_reports  # which the fixture `tiny` turns off


def toy(heads=3, classes=2, attributes=2, n=120, side=8, **changes):
    """Noise in unequal groups, and an untrained model whose heads answer apart."""
    torch.manual_seed(0)

    def split():
        labels, images = (
            torch.arange(n) % classes,
            torch.randint(256, (n, 3, side, side)).byte(),
        )
        spurious = (labels + (torch.rand(n) < 0.3)) % attributes if attributes else None
        return data.Split(images, labels, spurious)

    names = (
        [f"class {i}" for i in range(classes)],
        [f"value {i}" for i in range(attributes)],
    )
    dataset = data.Dataset("noise", *names, split(), split(), split())
    shape = dv.ViTConfig(
        (side, side), 4, 8, 1, heads, 4, 16, classes, mean=(0.5,), std=(0.02,)
    )
    model = dv.ViT(replace(shape, **changes)).eval()
    with torch.no_grad():
        for name, weights in model.named_parameters():
            if "norm" in name:  # or a pass that forgot them would do as well
                weights += 0.2 * torch.randn_like(weights)
        model.last.out.weight *= 10
        model.classifier.bias -= dv.predict(model, dataset.val).mean(dim=0)
    return model, dataset


def ours(model):
    """As the tool holds the models of a run."""
    return blocks.faster(copy.deepcopy(model))


def content(text):
    return json.loads(
        re.search(r'type="application/json">(.*?)</script>', text, re.S)[1]
    )


def unpacked(text):
    return torch.tensor(np.frombuffer(zlib.decompress(base64.b64decode(text)), "<f4"))


def stored_answers(text):
    (found,) = content(text)["runs"]
    rows = unpacked(found["answers"]).view(len(found["sets"]), -1)
    return dict(zip(found["sets"], rows.long(), strict=True))


def assert_exact(text, model, dataset):
    for key, answers in stored_answers(text).items():
        keep = [int(head) for head in key.split(",")]
        assert answers.equal(dv.predict(model, dataset.val, keep).argmax(dim=1)), key


@pytest.fixture
def reports(tiny, monkeypatch):
    monkeypatch.setattr(writer, "write_reports", WRITE_REPORTS)
    monkeypatch.setattr(plots, "write", lambda *_: None)
    monkeypatch.setattr(plots, "draw_report", lambda *_: None)


@pytest.mark.parametrize("heads, sets", [(1, 1), (3, 7), (8, 255)])
def test_few_heads_bring_the_answers_of_every_set(heads, sets):
    model, dataset = toy(heads, n=40)
    text = page.of_model(ours(model), dataset)
    assert (
        len(stored_answers(text)) == sets and content(text)["runs"][0]["tail"] is None
    )
    assert len({tuple(x.tolist()) for x in stored_answers(text).values()}) > sets // 2
    assert_exact(text, model, dataset)


@pytest.mark.parametrize("residual", [False, True])
def test_many_heads_bring_the_end_of_the_model(residual):
    model, dataset = toy(9, residual=residual)
    tail = content(page.of_model(ours(model), dataset))["runs"][0]["tail"]
    assert unpacked(tail["last.out.weight"]).equal(model.last.out.weight.flatten())
    assert len(unpacked(tail["heads"])) == 120 * 9 * 4
    assert bool(unpacked(tail["residual"]).any()) == residual


def no_rescaling(model, monkeypatch):
    def prune(heads, keep):
        return [head * (i in keep) for i, head in enumerate(heads)]

    monkeypatch.setattr(dv, "prune", prune)
    return models.for_tool(model, dv.configure(device="cpu"))


def too_large(model, monkeypatch):
    monkeypatch.setattr(page, "NUMBERS", 1000)
    return ours(model)


def patched(model, monkeypatch):
    plain = model.forward
    model.forward = lambda images, keep=None: -plain(images, keep)
    return model


def subclass(model, monkeypatch):
    class Mirrored(dv.ViT):
        def forward(self, images, keep=None):
            return super().forward(images.flip(3), keep)

    mirrored = Mirrored(model.config)
    mirrored.load_state_dict(model.state_dict())
    return mirrored


@pytest.mark.parametrize("edit", [no_rescaling, too_large, patched, subclass])
def test_a_model_that_the_page_cannot_finish_brings_only_what_is_exact(
    edit, monkeypatch
):
    model, dataset = toy(9, n=40)
    model = edit(model, monkeypatch)
    text = page.of_model(model, dataset)
    assert content(text)["runs"][0]["tail"] is None
    assert len(stored_answers(text)) == 9 + 9 + 1
    assert_exact(text, model, dataset)


def test_thumbnails_are_bounded_and_a_rare_group_is_all_there():
    model, dataset = toy(n=600)
    dataset.val.spurious = (torch.arange(600) < 10).long()
    (images,) = content(page.of_model(model, dataset))["images"]
    index = torch.tensor([x["index"] for x in images["shown"]])
    groups = unpacked(images["group"]).long()[index]
    assert groups.bincount().tolist() == [95, 5, 95, 5] and len(index.unique()) == 200
    assert groups[:4].tolist() == [0, 1, 2, 3]


def test_maps_and_thumbnails_are_of_the_same_images():
    model, dataset = toy()
    dataset.val.inputs[:, :, :4] = (2 * torch.arange(120)).byte().view(-1, 1, 1, 1)
    found = content(page.of_model(model, dataset))
    maps = unpacked(found["runs"][0]["maps"]).view(24, 3, 4)
    for shown, own in zip(found["images"][0]["shown"], maps, strict=False):
        i = shown["index"]
        model(dataset.val.batch(slice(i, i + 1)), seen=(seen := {}))
        weights = torch.cat(seen["attention"], dim=1)[0, :, 1:]
        assert torch.allclose(own, 99 * weights / weights.amax(1, True), atol=0.51)
        picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(shown["jpeg"]))))
        assert abs(picture[:3].mean() - 2 * i) < 6


def test_large_images_pass_the_trunk_a_few_at_a_time():
    model, dataset = toy(heads=4, n=4, side=160)
    sizes = []
    model.trunk.embed.register_forward_hook(
        lambda _, __, tokens: sizes.append(len(tokens))
    )
    text = page.of_model(model, dataset)
    assert max(sizes) == 3
    assert_exact(text, model, dataset)


def test_explore_shows_a_model_and_leaves_it_as_it_was():
    model, dataset = toy(stem=True)
    before = files.weights_digest(model.train())
    frame = dv.explore(model, dataset)._repr_html_()
    assert model.training and files.weights_digest(model) == before
    inner = html.unescape(
        re.fullmatch(
            r'<small>.*trust.*<iframe [^>]* srcdoc="([^"]*)"></iframe>', frame
        )[1]
    )
    assert inner == page.of_model(model, dataset)
    assert_exact(inner, model.eval(), dataset)


def test_explore_says_what_it_needs(tmp_path):
    model, dataset = toy()
    for arguments in ([model], [model, dataset.val], [tmp_path, dataset], [3]):
        with pytest.raises(data.InputError, match="a ViT and a Dataset"):
            dv.explore(*arguments)
    with pytest.raises(
        data.InputError, match="The model has 2 classes, and the data 3"
    ):
        dv.explore(model, toy(classes=3)[1])
    with pytest.raises(data.InputError, match="results.json is missing"):
        dv.explore(tmp_path)


def test_explore_shows_a_stored_page_or_says_how_to_write_it(
    command, reports, tmp_path
):
    results, out = command(out="my run"), tmp_path / "my run"
    text = (out / "report.html").read_text(encoding="utf-8")
    for source in (out, str(out), results):
        assert html.escape(text) in dv.explore(source)._repr_html_()
    (out / "report.html").unlink()
    with pytest.raises(data.InputError, match=r"""--out ['"].*my run['"] --resume"""):
        dv.explore(out)
    dv.main(["--out", str(out), "--resume"])
    assert html.escape(text) in dv.explore(out)._repr_html_()


def test_an_exported_model_shows_all_its_heads(command, source, tmp_path):
    command()
    out, file = tmp_path / "out", tmp_path / "pruned.pt"
    dv.main(
        ["--out", str(out), "--method", "div", "--keep", "1,3", "--export", str(file)]
    )
    pruned, dataset = models.load_model(file), datasets.load("mnist-cifar", source)
    text = page.of_model(pruned, dataset)
    assert content(text)["runs"][0]["rows"] == {"exported": {"keep": [1, 3]}}
    assert pruned.keep == [1, 3]
    assert_exact(text, models.load_model(store.model_file(out, 0, "div")), dataset)


def test_seeds_are_bounded_and_all_advise(command, source, tmp_path, monkeypatch):
    results = command(seed=2, seeds=4, epochs=1)
    dataset = datasets.load("mnist-cifar", source)

    def load(run):
        file = store.model_file(tmp_path / "out", run["seed"], run["method"])
        return models.load_model(file), dataset

    found = content(page.html(results, load))
    assert [x["seed"] for x in found["runs"]] == [2, 2, 3, 3, 4, 4]
    assert len(found["images"]) == 1 and found["results"]["seeds"] == 4
    assert tuple(found["results"]["best"]) == advice.recommended(results, 2).best
    monkeypatch.setattr(page, "BYTES", 1)
    assert [x["seed"] for x in content(page.html(results, load))["runs"]] == [2, 2]


def test_the_page_names_no_file_or_folder(folder, reports, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder / "metadata.csv").unlink()
    shutil.copy(folder / "train/dog/d.png", folder / "val/dog/secret-patient.png")
    where = ["--dataset", "secret-images", "--data", "secret-cache", "--out"]
    folder.rename("secret-images")
    dv.main([*where, "secret-run", *flags(image_size=8, dim=8, epochs=1)])
    shutil.copy("secret-run/seed0-div.pt", "secret-model.pt")
    dv.main([*where, "secret-scores", "--model", "secret-model.pt"])
    for out in ("secret-run", "secret-scores"):
        text = (tmp_path / out / "report.html").read_text(encoding="utf-8")
        assert "The same image is in two splits" in text
        assert not re.search(rf"secret-|\.png|{tmp_path.name}", text)


def test_explore_shows_the_results_that_it_is_given(tiny, reports):
    def shown(source):
        return dv.explore(source)._repr_html_()

    first = dv.run(dv.configure(**tiny))
    before = shown(first)
    second = dv.run(dv.configure(**tiny, lr=0.1))
    assert shown(first) == before != shown(second) == shown(tiny["out"])
    dv.run(dv.configure(**tiny, seed=1), resume=True)
    assert shown(second) == shown(tiny["out"])  # which now holds another seed too
    shutil.rmtree(tiny["out"] / "old-1")
    with pytest.raises(data.InputError, match="no longer holds these results"):
        shown(first)


@pytest.mark.parametrize(("rarest", "name"), [(56, "waterbird"), (57, "1")])
def test_waterbirds_zeros_and_ones_get_their_names(rarest, name):
    groups = torch.arange(4).repeat_interleave(torch.tensor([3498, 184, rarest, 1057]))
    split = data.Split(torch.zeros(len(groups), 3, 2, 2), groups // 2, groups % 2)
    dataset = data.Dataset("birds", ["0", "1"], ["0", "1"], split, split, split)
    assert page.images_of(dataset)["classes"][1] == name
