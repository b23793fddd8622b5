"""Models that leave a run, or come from elsewhere: export, predict, score and draw."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import data
import diversevit as dv
from extras.experiment import attention, training
from extras.experiment.tests.helpers import (
    contents,
    flags,
)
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
    return command("--crop", dataset=folder, data="cache", image_size=8, epochs=8, lr=0.02)


def test_the_export_is_the_best_on_validation_data_unless_it_is_named(pets):
    rows = {(run["method"], way): row for run in pets["runs"] for way, row in run["rows"].items()}
    images = torch.rand(3, 3, 8, 8)

    def exported_is(method, way):
        whole = dv.load_model(f"out/seed0-{method}.pt")
        return torch.equal(dv.load_model("p.pt")(images), whole(images, rows[method, way]["keep"]))

    dv.main(flags(out="out", export="p.pt"))
    best = max(row["val"] for row in rows.values())
    assert any(exported_is(*name) for name, row in rows.items() if row["val"] == best)
    dv.main(flags(out="out", export="p.pt", method="div", rule="Sel"))
    assert exported_is("div", "head") and not exported_is("div", "all")
    model = dv.load_model("p.pt")
    assert (model.crop, model.config.image_size) == (True, (8, 8))
    assert model.classes == pets["data"]["classes"]
    dv.main(flags(out="out", export="p.pt", method="erm", keep="1,3"))
    assert dv.load_model("p.pt").keep == [1, 3]


@pytest.mark.parametrize(("rule", "way"), [("sel", "head"), ("all", "all")])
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
    before = contents(Path("out"))
    for settings in (
        {"out": "out", "export": "out/seed0-erm.pt"},
        {"model": "out/seed0-erm.pt", "predict": "pets", "csv": "out/results.json"},
    ):
        with pytest.raises(SystemExit, match="exists, and"):
            dv.main(flags(**settings))
    with pytest.raises(SystemExit, match="holds the results of training"):
        dv.main(flags(model="out/seed0-erm.pt", dataset="pets", data="cache", out="out"))
    assert contents(Path("out")) == before
    Path("pets/test/0.jpg").write_text("no image")
    with pytest.raises(SystemExit, match="with 12 images. These could not be read:\n.*0.jpg"):
        dv.main(flags(model="out/seed0-erm.pt", predict="pets/test"))
    assert Path("predictions.csv").read_bytes().count(b"\n") == 13


def test_an_exported_model_passes_through_torch_export(pets):
    dv.main(flags(out="out", export="p.pt", rule="sel"))
    model, images = dv.load_model("p.pt"), torch.rand(5, 3, 8, 8)
    any_batch = ({0: torch.export.Dim("batch", max=1000)},)
    program = torch.export.export(model, (images[:2],), dynamic_shapes=any_batch)
    torch.testing.assert_close(program.module()(images), model(images))


def test_a_given_model_gets_the_rows_that_its_run_had(command, source, tmp_path, monkeypatch):
    rows = command()["runs"][1]["rows"]
    monkeypatch.setattr(training, "train", None)
    model = tmp_path / "out/seed0-div.pt"
    dv.main(flags(model=model, dataset="mnist-cifar", data=source, out=tmp_path / "scored"))
    del rows["blind"], rows["band"]
    assert data.read_results(tmp_path / "scored")["runs"][0]["rows"] == rows


def test_weights_in_the_authors_layout_compute_what_that_layout_means(tmp_path):
    torch.manual_seed(0)
    shapes = {"pos_embedding": (1, 129, 64), "cls_token": (1, 1, 64)}
    affine = {"to_patch_embedding.1": (64, 48), "mlp_head.0": (64,), "mlp_head.1": (2, 64)}
    for layer in (f"transformer.layers.{i}" for i in range(6)):
        shapes[f"{layer}.0.fn.to_qkv.weight"] = (768, 64)
        affine |= {f"{layer}.0.norm": (64,), f"{layer}.0.fn.proj.0": (64, 256)}
        affine |= {f"{layer}.1.norm": (64,), f"{layer}.1.fn.net.0": (128, 64)}
        affine |= {f"{layer}.1.fn.net.3": (64, 128)}
    for name, shape in affine.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    w = {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}
    torch.save({f"vit.{name}": tensor for name, tensor in w.items()}, tmp_path / "theirs.pth")

    def apply(name, x):
        weight, bias = w[f"{name}.weight"], w[f"{name}.bias"]
        return (
            F.linear(x, weight, bias) if weight.ndim == 2 else F.layer_norm(x, [64], weight, bias)
        )

    image = torch.rand(3, 64, 32)
    corners = [(row, column) for row in range(0, 64, 4) for column in range(0, 32, 4)]
    patches = [image[:, r : r + 4, c : c + 4].permute(1, 2, 0).flatten() for r, c in corners]
    x = apply("to_patch_embedding.1", torch.stack(patches))
    x = torch.cat([w["cls_token"][0], x]) + w["pos_embedding"][0]
    for i in range(6):
        layer = f"transformer.layers.{i}"
        parts = F.linear(apply(f"{layer}.0.norm", x), w[f"{layer}.0.fn.to_qkv.weight"]).split(64, 1)
        heads = [(parts[h] @ parts[4 + h].T / 8).softmax(dim=1) @ parts[8 + h] for h in range(4)]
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


def test_the_sheet_shows_every_group_and_marks_the_kept_heads(tiny):
    config = dv.configure(**tiny, heads=12)
    dataset = data.load_for(config)
    model, record = dv.fit(config, dataset)
    texts = [
        x.get_text().replace("\n", " ")
        for x in attention.draw_sheet(model, dataset, record, "").texts
    ]
    assert texts.count("MISLEADS: car, digit 1") == texts.count("truck, digit 1") == 2
    (kept,) = record["rows"]["head"]["keep"]
    (row,) = [i for i, text in enumerate(texts) if text.startswith(f"head {kept} ")]
    assert texts[row + 1].startswith("kept by Sel") and sum("Sel" in x for x in texts) == 1


def test_attention_lights_the_patch_that_it_is_on():
    model, weights = small(image_size=(8, 10))[0], torch.zeros(2, 3)
    weights[1, 2] = 1  # half of this patch lies past the image's edge
    red = attention.overlay(model, np.zeros((8, 10, 3)), weights)[..., 0]
    rows, columns = np.nonzero(red > red.max() * 0.8)
    assert rows.min() / red.shape[0] == pytest.approx(0.5, abs=0.05)
    assert columns.min() / red.shape[1] == pytest.approx(0.8, abs=0.05)
