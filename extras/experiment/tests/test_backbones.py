"""Tiny models as `transformers` saves them, against what it computes with them."""

import csv
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import data
import diversevit as dv
from extras.experiment import edits
from extras.experiment.runs import store
from extras.experiment.tests.helpers import flags, numbers


def test_a_backbone_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(data.InputError, match=r"extra \[pretrained\]"):
        dv.ViT.from_pretrained("facebook/dinov2-small")


def saved(folder, family="ViT", kind="Model", **fields):
    transformers = pytest.importorskip("transformers")
    shape = dict(
        hidden_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=8
    )
    shape |= {"patch_size": 4} | ({"intermediate_size": 12} if family == "ViT" else {})
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**shape | fields)
    model = getattr(transformers, family + kind)(config).eval().requires_grad_(False)
    for weights in model.parameters():
        weights += 0.3 * torch.randn_like(weights)
    model.save_pretrained(folder)
    return model


def change(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.mark.parametrize(
    ("family", "fields", "preprocessor", "pixels"),
    [
        ("ViT", {}, {}, lambda x: 2 * x - 1),
        ("ViT", {"qkv_bias": False, "layer_norm_eps": 0.1}, {}, lambda x: 2 * x - 1),
        ("ViT", {}, {"do_normalize": False, "image_mean": [0.5] * 3}, lambda x: x),
        ("ViT", {}, {"image_mean": 0.2, "image_std": 0.4}, lambda x: (x - 0.2) / 0.4),
        (
            "ViT",
            {},
            {"do_rescale": False, "image_mean": 99, "image_std": 50},
            lambda x: 5.1 * x - 1.98,
        ),
        (
            "ViT",
            {},
            {"rescale_factor": 2 / 255, "do_normalize": False},
            lambda x: 2 * x,
        ),
        (
            "ViT",
            {"num_channels": 1},
            {"image_mean": [0.2], "image_std": [1]},
            lambda x: x - 0.2,
        ),
        ("ViT", {"image_size": [4, 16], "patch_size": [4, 4]}, {}, lambda x: 2 * x - 1),
        ("Dinov2", {"mlp_ratio": 3}, {"do_normalize": False}, lambda x: x),
    ],
)
@pytest.mark.parametrize("as_in_memory", [False, True])
def test_each_field_is_followed(
    tmp_path, family, fields, preprocessor, pixels, as_in_memory
):
    theirs = saved(tmp_path, family, **fields)
    if (
        as_in_memory
    ):  # from version 5 on, its own names for the weights are not its files'
        from safetensors.torch import save_file

        save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    size = tuple(fields.get("image_size", (8, 8)))
    images = torch.rand(2, fields.get("num_channels", 3), *size)
    expected = theirs(pixels(images)).last_hidden_state[:, 0]
    ours = dv.ViT.from_pretrained(tmp_path, image_size=size)
    torch.testing.assert_close(ours.features(images), expected, atol=1e-4, rtol=0)
    ours = dv.ViT.from_pretrained(
        tmp_path, image_size=size, channels=3
    )  # as for a folder
    torch.testing.assert_close(
        ours.features(images.expand(2, 3, *size)), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "clip"}, "describes a clip model"),
        ({"hidden_act": "quick_gelu"}, "hidden_act = 'quick_gelu' is not supported"),
        ({"patch_size": [4, 2]}, "patch_size = .* is not supported"),
        ({"num_channels": 4}, "num_channels = 4 is not supported"),
        ({"num_hidden_layers": 1}, "num_hidden_layers is 1, and there are 2"),
        ({"qkv_bias": False}, "qkv_bias is false, and there are such biases"),
        (
            {"intermediate_size": 1},
            r"mlp.0.weight should be \(1, 8\), and is \(12, 8\)",
        ),
        ({"image_size": 16}, "does not fit the 4 positions"),
    ],
)
def test_a_field_that_cannot_be_followed_is_refused_by_name(tmp_path, fields, message):
    saved(tmp_path)
    change(tmp_path / "config.json", **fields)
    with pytest.raises(data.InputError, match=message):
        dv.ViT.from_pretrained(tmp_path, image_size=(8, 8))


def test_sound_files_of_other_kinds_are_named_for_what_they_are(tmp_path):
    def refused(message):
        with pytest.raises(
            data.InputError, match=f"{message}.*Supported are"
        ) as caught:
            dv.ViT.from_pretrained(tmp_path, image_size=(8, 8))
        assert "damaged" not in str(caught.value)

    model = saved(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    refused("as a .bin file")
    model.save_pretrained(tmp_path, max_shard_size="2KB")
    refused("in shards")
    (tmp_path / "config.json").write_text('{"architecture": "vit_small_patch16_224"}')
    refused("a timm model")


def test_other_weights_are_noticed_and_predictions_are_the_tables(
    folder, tmp_path, monkeypatch, no_pictures, capsys
):
    monkeypatch.chdir(tmp_path)
    model = saved(tmp_path / "weights")
    words = flags(
        dataset=folder,
        data="cache",
        out="out",
        backbone="weights",
        image_size=8,
        epochs=2,
    )
    dv.main([*words, *flags(export="p.pt", method="erm", rule="sel")])
    dv.main(flags(model="p.pt", predict=folder / "test"))
    rows = list(
        csv.reader(Path("predictions.csv").read_text("utf-8-sig").splitlines()[1:])
    )
    right = sum(file.split("/")[0] == label for file, label, _ in rows)
    assert (
        100 * right / 12 == store.read_results("out")["runs"][0]["rows"]["head"]["ood"]
    )
    model.layernorm.bias += 1
    model.save_pretrained(tmp_path / "weights")
    dv.main(words)
    assert "the pretrained weights changed since" in capsys.readouterr().err

    plain = dv.ViT.forward  # an edit that cached tokens would skip
    monkeypatch.setattr(dv.ViT, "forward", lambda m, x, *a: plain(m, x.flip(1), *a))
    with pytest.raises(SystemExit, match="cached tokens, which would skip your edit"):
        dv.main(words)


def test_an_edit_to_the_trunk_computes_the_tokens_again(folder, tmp_path, monkeypatch):
    saved(tmp_path / "weights")
    trunk = dv.ViT.from_pretrained(tmp_path / "weights", image_size=8).trunk

    def tokens():
        dataset = data.load(folder, tmp_path / "cache", image_size=8, trunk=trunk)
        return dataset.val.batch(slice(None))

    before, plain = tokens(), dv.Trunk.forward
    monkeypatch.setattr(dv.Trunk, "forward", lambda trunk, x: 2 * plain(trunk, x))
    torch.testing.assert_close(tokens(), 2 * before, atol=1e-3, rtol=1e-3)
    monkeypatch.setattr(dv.Trunk, "forward", lambda trunk, x: plain(trunk, x))
    assert tokens().equal(before)  # an edit that changes no token finds the first cache
    assert len(list(tmp_path.glob("cache/rows-*"))) == 2


def test_with_edited_files_a_backbone_trains_as_with_plain(
    folder, tmp_path, monkeypatch, no_pictures
):
    saved(tmp_path / "weights")
    settings = dict(dataset=folder, data=tmp_path, out=tmp_path / "out", epochs=2)
    config = dv.configure(backbone=tmp_path / "weights", image_size=8, **settings)
    plain = numbers(dv.run(replace(config, plain=True)))
    monkeypatch.setattr(edits, "DIGEST", "of another text")
    assert numbers(dv.run(config)) == plain


def test_the_hub_is_asked_once_and_the_data_folder_then_works_offline(
    folder, tmp_path, monkeypatch, no_pictures
):
    saved(tmp_path / "hub")
    asked = []

    def download(name, **_):
        asked.append(name)
        return tmp_path / "hub"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    settings = dict(dataset=folder, backbone="some/model", image_size=8, epochs=1)
    dv.main(flags(data=tmp_path / "cache", out=tmp_path / "a", seeds=2, **settings))
    stick = (tmp_path / "cache").rename(tmp_path / "stick")
    dv.main(flags(data=stick, out=tmp_path / "b", **settings))
    assert asked == ["some/model"]


def test_a_fine_tuned_classifier_keeps_its_logits_classes_and_size(tmp_path):
    names = {0: "oak", 1: "ash", 2: "elm"}
    theirs = saved(tmp_path, kind="ForImageClassification", id2label=names)
    ours, images = dv.ViT.from_pretrained(tmp_path), torch.rand(2, 3, 8, 8)
    assert ours.classes == ["oak", "ash", "elm"] and type(ours.trunk) is dv.Trunk
    torch.testing.assert_close(ours(images), theirs(2 * images - 1).logits)
    assert dv.ViT.from_pretrained(tmp_path, classes=5)(images).shape == (2, 5)


def test_a_classifier_that_we_cannot_follow_is_refused(tmp_path):
    saved(tmp_path, "Dinov2", "ForImageClassification")
    with pytest.raises(data.InputError, match="reads the mean of the patches too"):
        dv.ViT.from_pretrained(tmp_path)
    assert dv.ViT.from_pretrained(tmp_path, classes=2).classes == ["0", "1"]
