"""Data sets in memory."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import data
import diversevit as dv
from extras.experiment import settings
from extras.experiment.tests.helpers import (
    CLASSES,
)


def made(n, seed=0, shape=(3, 6, 10)):
    pixels = torch.randint(256, (n, *shape), generator=torch.Generator().manual_seed(seed))
    return pixels.byte(), torch.arange(n) % 3, torch.arange(n) // 3 % 2


def splits(change=lambda *item: item, **options):
    parts = [zip(*made(12, seed, **options), strict=True) for seed in range(3)]
    return [[change(*item) for item in part] for part in parts]


def as_pil(image):
    return Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: x / 255, lambda x: x.double().numpy() / 255, as_pil]
)
def test_every_form_gives_the_same_pixels(form, channels):
    shape = (channels, 6, 10)
    dataset = data.Dataset.of(*splits(lambda x, y, g: (form(x), int(y), g), shape=shape))
    pixels, labels, groups = made(12, 1, shape)
    torch.testing.assert_close(dataset.val.batch(slice(None)), pixels / 255)
    assert torch.equal(dataset.val.labels, labels) and torch.equal(dataset.val.spurious, groups)
    assert dataset.val.picture(0).shape == (6, 10, 3)


def test_torchvisions_classes_keep_their_names_and_mixed_sizes_need_a_size(folder):
    from torchvision.datasets import ImageFolder

    parts = [ImageFolder(folder / name) for name in ("train", "val", "test")]
    with pytest.raises(data.InputError, match=r"train\[1\] is .* give size="):
        data.Dataset.of(*parts)
    dataset = data.Dataset.of(*parts, size=(4, 6))
    assert dataset.classes == list(CLASSES) and dataset.test.inputs.shape == (12, 3, 4, 6)
    assert "train[0] = val[0] = test[0]" in dataset.warnings[0]


def test_it_trains_with_its_own_defaults_and_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(settings, "LEAST_STEPS", 20)
    config = dv.configure(dim=8, head_dim=4, depth=1, patch_size=4)
    parts = [TensorDataset(*made(12, seed, (1, 6, 10))[:2]) for seed in range(3)]
    dataset = data.Dataset.of(*parts, classes=["a", "b", "c"])
    first = dv.run(config, dataset=dataset)
    assert [first["config"][x] for x in ("epochs", "batch_size", "augment")] == [20, 8, False]
    model = dv.load_model(Path(first["config"]["out"], "seed0-div.pt"))
    assert (model.config.channels, model.config.image_size) == (1, (6, 10))
    assert model.classes == ["a", "b", "c"]
    dataset.test.labels[0] = 2
    with pytest.raises(data.InputError, match="other images or labels"):
        dv.run(replace(config, out=first["config"]["out"]), dataset=dataset)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y, g: (x.permute(1, 2, 0), y), r"train\[0\].*not \(6, 10, 3\). Use .permute"),
        (lambda x, y, g: (x.float(), y), "must lie in 0 to 1.*divide by 255"),
        (lambda x, y, g: (x / 128 - 1, y), "Leave out Normalize"),
        (lambda x, y, g: (x * math.nan, y), "from nan"),
        (lambda x, y, g: (x.long(), y), "not torch.int64"),
        (lambda x, y, g: (x, y / 2), r"train\[1\]: the label must be one whole number"),
        (lambda x, y, g: (x, F.one_hot(y, 3)), "one whole number"),
        (lambda x, y, g: (x, 0), "At least two classes"),
        (lambda x, y, g: (x, y, 2 * y + g), "Each group occurs with one class only"),
        (lambda x, y, g: (x, y, g) if y else (x, y), "only one has a group"),
        (lambda x, y, g: {"image": x}, r"expected \(image, label\)"),
    ],
)
def test_wrong_shapes_ranges_and_labels_are_named(change, message):
    with pytest.raises(data.InputError, match=message):
        data.Dataset.of(*splits(change))


def test_what_is_no_data_set_is_named():
    train, val, test = splits()
    for wrong, message in (
        (DataLoader(val), "its .dataset"),
        (made(3), "TensorDataset"),
        ([], "empty"),
    ):
        with pytest.raises(data.InputError, match=message):
            data.Dataset.of(train, wrong, test)
    with pytest.raises(data.InputError, match="no training image:\n  '7'"):
        data.Dataset.of(train, val, [(test[0][0], 7, 0)])
