"""Models that leave a run, or come from elsewhere: export, predict, score and draw."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import TensorDataset

import data
import diversevit as dv
from extras.experiment.methods import judge, replay
from extras.experiment.runs import store, training
from extras.experiment.tests.helpers import (
    TINY,
    contents,
    flags,
)
from extras.experiment.views import page
from test_diversevit import small


@pytest.fixture
def pets(folder, command, tmp_path, monkeypatch):
    """A run on images that it gets partly right, with names that look like formulas."""
    monkeypatch.chdir(tmp_path)
    (folder / "metadata.csv").unlink()
    rng = np.random.default_rng(0)
    for file in sorted(folder.glob("*/*/*")):
        pixels = np.asarray(Image.open(file)) // 8 + rng.integers(0, 200, 3, np.uint8)
        Image.fromarray(pixels).save(file)
    for split in ("train", "val", "test"):
        (folder / split / "dog").rename(folder / split / "=dog")
    return command(
        "--crop", dataset=folder, data="cache", image_size=8, epochs=8, lr=0.02
    )


def test_the_export_is_the_best_by_cross_validation_unless_it_is_named(pets):
    images = torch.rand(3, 3, 8, 8)
    for rule in ("all", "head", "subset", "factors"):
        for run in pets["runs"]:
            run["rows"][rule] |= {
                "held_out": 70 + (run["method"] == "div" and rule == "head")
            }
            run["train"] = run["rows"][rule]["val"] = run["rows"]["blind"]["val"] = 100
    store.write_results(Path("out"), pets)
    dv.main(flags(out="out", export="p.pt"))
    model, whole = dv.load_model("p.pt"), dv.load_model("out/seed0-div.pt")
    assert torch.equal(
        model(images), whole(images, pets["runs"][1]["rows"]["head"]["keep"])
    )
    assert (model.crop, model.config.image_size) == (True, (8, 8))
    assert model.classes == pets["data"]["classes"]
    dv.main(flags(out="out", export="q.pt", method="erm", keep="1,3"))
    assert torch.equal(
        dv.load_model("q.pt")(images), dv.load_model("out/seed0-erm.pt")(images, [1, 3])
    )


@pytest.mark.parametrize(
    ("rule", "way"), [("sel", "head"), ("all", "all"), ("factors", "factors")]
)
def test_predictions_on_the_test_folder_are_the_tables(pets, rule, way):
    dv.main(flags(out="out", export="p.pt", method="div", rule=rule))
    dv.main(flags(model="p.pt", predict="pets/test", csv="p.csv"))
    with open("p.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["file", "class", "probability"] and len(rows) == 12
    right = sum(row["file"].split("/")[0] == row["class"] for row in rows)
    assert 100 * right / 12 == pets["runs"][1]["rows"][way]["ood"]
    assert sum(row["file"].startswith("'=dog/") for row in rows) == 4


def test_nothing_else_is_overwritten_and_a_bad_image_loses_no_answer(pets):
    dv.main(flags(out="out", export="out/p.pt", method="div", rule="sel"))
    Path("out/p.csv").write_text("file,class,probability\ncorrected.jpg,dog,1")
    before = contents(Path("out"))
    for settings in (
        {"out": "out", "export": "out/seed0-erm.pt"},
        {"out": "out", "export": "out/p.pt"},
        {"model": "out/p.pt", "predict": "pets", "csv": "out/p.csv"},
        {"model": "out/seed0-erm.pt", "predict": "pets", "csv": "out/results.json"},
    ):
        with pytest.raises(SystemExit, match="exists, and is kept"):
            dv.main(flags(**settings))
    with pytest.raises(SystemExit, match="holds the results of training"):
        dv.main(
            flags(model="out/seed0-erm.pt", dataset="pets", data="cache", out="out")
        )
    assert contents(Path("out")) == before
    Path("pets/test/0.jpg").write_text("no image")
    with pytest.raises(
        SystemExit, match="with 12 images. These could not be read:\n.*0.jpg"
    ):
        dv.main(flags(model="out/seed0-erm.pt", predict="pets/test"))
    assert Path("predictions.csv").read_bytes().count(b"\n") == 13


def test_an_exported_model_passes_through_torch_export(pets):
    dv.main(flags(out="out", export="p.pt", method="div", rule="sel"))
    model, images = dv.load_model("p.pt"), torch.rand(5, 3, 8, 8)
    any_batch = ({0: torch.export.Dim("batch", max=1000)},)
    program = torch.export.export(model, (images[:2],), dynamic_shapes=any_batch)
    torch.testing.assert_close(program.module()(images), model(images))


def test_a_given_model_gets_the_rows_that_its_run_had(
    command, source, tmp_path, monkeypatch
):
    rows = command()["runs"][1]["rows"]
    monkeypatch.setattr(training, "Training", None)
    model = tmp_path / "out/seed0-div.pt"
    dv.main(
        flags(model=model, dataset="mnist-cifar", data=source, out=tmp_path / "scored")
    )
    del rows["blind"]
    assert store.read_results(tmp_path / "scored")["runs"][0]["rows"] == rows


def test_weights_in_the_authors_layout_compute_what_that_layout_means(tmp_path):
    torch.manual_seed(0)
    shapes = {"pos_embedding": (1, 129, 64), "cls_token": (1, 1, 64)}
    affine = {
        "to_patch_embedding.1": (64, 48),
        "mlp_head.0": (64,),
        "mlp_head.1": (2, 64),
    }
    for layer in (f"transformer.layers.{i}" for i in range(6)):
        shapes[f"{layer}.0.fn.to_qkv.weight"] = (768, 64)
        affine |= {f"{layer}.0.norm": (64,), f"{layer}.0.fn.proj.0": (64, 256)}
        affine |= {f"{layer}.1.norm": (64,), f"{layer}.1.fn.net.0": (128, 64)}
        affine |= {f"{layer}.1.fn.net.3": (64, 128)}
    for name, shape in affine.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    w = {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}
    torch.save(
        {f"vit.{name}": tensor for name, tensor in w.items()}, tmp_path / "theirs.pth"
    )

    def apply(name, x):
        weight, bias = w[f"{name}.weight"], w[f"{name}.bias"]
        return (
            F.linear(x, weight, bias)
            if weight.ndim == 2
            else F.layer_norm(x, [64], weight, bias)
        )

    image = torch.rand(3, 64, 32)
    corners = [(row, column) for row in range(0, 64, 4) for column in range(0, 32, 4)]
    patches = [
        image[:, r : r + 4, c : c + 4].permute(1, 2, 0).flatten() for r, c in corners
    ]
    x = apply("to_patch_embedding.1", torch.stack(patches))
    x = torch.cat([w["cls_token"][0], x]) + w["pos_embedding"][0]
    for i in range(6):
        layer = f"transformer.layers.{i}"
        parts = F.linear(
            apply(f"{layer}.0.norm", x), w[f"{layer}.0.fn.to_qkv.weight"]
        ).split(64, 1)
        heads = [
            (parts[h] @ parts[4 + h].T / 8).softmax(dim=1) @ parts[8 + h]
            for h in range(4)
        ]
        x = apply(f"{layer}.0.fn.proj.0", torch.cat(heads, dim=1)) + x * (i < 5)
        hidden = F.gelu(apply(f"{layer}.1.fn.net.0", apply(f"{layer}.1.norm", x)))
        x = x + apply(f"{layer}.1.fn.net.3", hidden)
    expected = apply("mlp_head.1", apply("mlp_head.0", x[0]))
    ours = dv.load_model(tmp_path / "theirs.pth")(image[None])[0]
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_sound_weights_of_another_kind_are_not_called_damaged(tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "linear.pt")
    with pytest.raises(data.InputError, match="linear.pt holds weights, but neither"):
        dv.load_model(tmp_path / "linear.pt")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"version https://git-lfs.github.com/spec/v1", "a Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (b"", "empty"),
        (torch.nn.Linear(2, 2), "a whole pickled model"),
        (torch.zeros(3), "another program's checkpoint"),
    ],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, content, named):
    path = tmp_path / "model.pt"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(
        content, path
    )
    with pytest.raises(data.InputError, match=f"model.pt is .*{named}"):
        dv.load_model(path)


def test_a_model_trained_on_grey_tensors_takes_grey_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, parts = np.random.default_rng(0), []
    for split in ("train", "val", "test"):
        labels = np.arange(24) % 2
        pixels = (
            rng.integers(0, 200, (24, 8, 12)) + 20 * labels[:, None, None]
        ).astype(np.uint8)
        parts.append(TensorDataset(torch.tensor(pixels)[:, None], torch.tensor(labels)))
        for i, label in enumerate(labels):
            Path("grey", split, str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[i]).save(f"grey/{split}/{label}/{i}.png")
    trained = dv.run(dv.configure(out="out", **TINY), dataset=data.Dataset.of(*parts))[
        "runs"
    ][0]
    dv.main(flags(model="out/seed0-erm.pt", dataset="grey", data="cache", out="scored"))
    assert store.read_results("scored")["runs"][0]["heads"] == trained["heads"]
    model = dv.load_model("out/seed0-erm.pt")
    image = data.load_image("grey/test/1/1.png", model.config.image_size, model.crop)
    torch.testing.assert_close(model(image[None]), model(parts[2][1][0][None] / 255))


def test_tensors_of_five_channels_work_to_the_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parts = [
        TensorDataset(torch.rand(12, 5, 8, 16), torch.arange(12) % 2) for _ in range(3)
    ]
    settings = {name: x for name, x in TINY.items() if name != "batch_size"}
    config = dv.run(dv.configure(**settings), dataset=data.Dataset.of(*parts))["config"]
    assert config["out"].startswith("runs/tensors-") and (
        config["batch_size"],
        config["augment"],
    ) == (8, False)
    assert {"report.png", "report.html"} < set(contents(Path(config["out"])))
    dv.main(flags(out=config["out"], export="p.pt", method="div"))
    assert dv.load_model("p.pt")(torch.rand(1, 5, 8, 16)).shape == (1, 2)
    with pytest.raises(SystemExit, match="takes 5 channels"):
        dv.main(flags(model="p.pt", predict="."))


def test_attention_is_laid_out_as_the_patches_are_and_few_images_are_held_at_once(
    monkeypatch,
):
    monkeypatch.setattr(page, "at_once", lambda _: 4)
    model, sizes = small(image_size=(8, 10))[0].float(), []
    model.trunk.register_forward_pre_hook(
        lambda _, images: sizes.append(len(images[0]))
    )
    split = data.Split(torch.rand(30, 3, 8, 10), torch.zeros(30))
    maps = page.attention_maps(model, split)
    assert max(sizes) <= 4
    model(split.inputs, seen=(seen := {}))
    torch.testing.assert_close(maps[:, 2, 1, 0], seen["attention"][2][:, 0, 1 + 3])


def test_large_images_are_scored_a_few_at_a_time_to_the_same_logits():
    shape = dv.ViTConfig((36, 36), patch_size=1, dim=4, depth=2, head_dim=2, mlp_dim=4)
    model, sizes = dv.ViT(shape).eval(), []
    split = data.Split(torch.rand(9, 3, 36, 36), torch.zeros(9))
    whole = dv.predict(model, split, [1])
    bounded = judge.Judge.of(split, at_once=judge.at_once(shape))
    model.trunk.blocks.register_forward_pre_hook(
        lambda _, tokens: sizes.append(len(tokens[0]))
    )
    torch.testing.assert_close(replay.Outputs(model, bounded, False)([1]), whole)
    assert max(sizes) < 9
