"""Data sets in memory."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
)
from torchvision.datasets import ImageFolder
from torchvision.transforms import RandomCrop, RandomHorizontalFlip

from diversevit import data

from ..inputs import datasets
from .helpers import CLASSES


def made(n, seed=0, shape=(3, 6, 10)):
    pixels = torch.randint(
        256, (n, *shape), generator=torch.Generator().manual_seed(seed)
    )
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
    dataset = data.Dataset.of(
        *splits(lambda x, y, g: (form(x), int(y), g), shape=shape)
    )
    pixels, labels, groups = made(12, 1, shape)
    torch.testing.assert_close(dataset.val.batch(slice(None)), pixels / 255)
    assert torch.equal(dataset.val.labels, labels) and torch.equal(
        dataset.val.spurious, groups
    )
    assert dataset.val.picture(0).shape == (6, 10, 3)


def test_torchvisions_classes_keep_their_names_and_mixed_sizes_need_a_size(folder):
    parts = [ImageFolder(folder / name) for name in ("train", "val", "test")]
    with pytest.raises(data.InputError, match=r"train\[1\] is .* give size="):
        data.Dataset.of(*parts)
    dataset = data.Dataset.of(*parts, size=(4, 6))
    assert dataset.classes == list(CLASSES) and dataset.test.inputs.shape == (
        12,
        3,
        4,
        6,
    )
    assert "train[0] = val[0] = test[0]" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda x, y, g: (x.permute(1, 2, 0), y),
            r"train\[0\].*not \(6, 10, 3\). Use .permute",
        ),
        (lambda x, y, g: (x.float(), y), "must lie in 0 to 1.*divide by 255"),
        (lambda x, y, g: (x / 128 - 1, y), "Leave out Normalize"),
        (lambda x, y, g: (x * math.nan, y), "from nan"),
        (lambda x, y, g: (x.long(), y), "not torch.int64"),
        (lambda x, y, g: (x, y / 2), r"train\[1\]: the label must be one whole number"),
        (lambda x, y, g: (x, F.one_hot(y, 3)), "one whole number"),
        (lambda x, y, g: (x, 0), "At least two classes"),
        (lambda x, y, g: (x, y, 2 * y + g), "occurs with one class only"),
        (
            lambda x, y, g: (x, y, g) if y else (x, y),
            r"have an attribute, but not train\[0\]",
        ),
        (lambda x, y, g: (torch.zeros(8, 8, 4), y), "Use .permute"),
        (lambda x, y, g: (torch.zeros(64, 64, 13), y), "Use .permute"),
        (lambda x, y, g: (x[: 2 + g], y), r"train\[3\].*the same channels"),
        (lambda x, y, g: (x, ["cat", "dog", "Dog"][y]), "both 'Dog' and 'dog'"),
        (lambda x, y, g: (x, y, ["in", "In"][g]), "both 'In' and 'in'"),
        (lambda x, y, g: (x, ["cat", "dog", "NA"][y]), r"train\[2\] has no label"),
        (lambda x, y, g: (x, y, [0, math.nan][g]), r"train\[3\] has no attribute"),
        (lambda x, y, g: {"image": x}, r"expected \(image, label\)"),
    ],
)
def test_wrong_shapes_ranges_and_labels_are_named(change, message):
    with pytest.raises(data.InputError, match=message):
        data.Dataset.of(*splits(change))


@pytest.mark.parametrize(
    "transform", [RandomHorizontalFlip(), RandomCrop(6, padding=1)]
)
def test_a_random_transform_is_refused_and_not_frozen(transform):
    class Augmented(TensorDataset):
        def __getitem__(self, i):
            image, label, _ = super().__getitem__(i)
            return transform(image), label

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(random)

    torch.manual_seed(0)
    random = Augmented(*made(30, shape=(3, 6, 6)))
    fixed = TensorDataset(*made(900, 1, shape=(3, 6, 6))[:2])
    others = splits(lambda x, y, g: (x, y), shape=(3, 6, 6))[1:]
    for train in (random, ConcatDataset([fixed, *[random] * 10]), Stream()):
        with pytest.raises(data.InputError, match=r"frozen .* augment=True"):
            data.Dataset.of(train, *others)
    assert len(data.Dataset.of(list(random), *others).train) == 30


def test_what_is_no_data_set_is_named():
    train, val, test = splits()
    for wrong, message in (
        (DataLoader(val), "its .dataset"),
        (made(3), "TensorDataset"),
        (None, "val must yield"),
        ([], "empty"),
    ):
        with pytest.raises(data.InputError, match=message):
            data.Dataset.of(train, wrong, test)
    with pytest.raises(data.InputError, match="no training image:\n  '7'"):
        data.Dataset.of(train, val, [(test[0][0], 7, 0)])


@pytest.mark.parametrize("shape", [(2, 6, 10), (4, 6, 10), (13, 6, 10), (200, 9, 9)])
def test_any_number_of_channels_is_kept_and_drawn(shape):
    dataset = data.Dataset.of(*splits(shape=shape))
    assert torch.equal(dataset.val.inputs, made(12, 1, shape)[0])
    assert dataset.val.picture(0).shape == (*shape[1:], 3)


def test_grey_images_among_colour_ones_become_colour():
    dataset = data.Dataset.of(*splits(lambda x, y, g: (x[:1] if y == 0 else x, y)))
    assert torch.equal(dataset.train.inputs[0], made(12)[0][0, :1].expand(3, -1, -1))


WRAPPERS = [
    lambda x: x,
    lambda x: Subset(x, range(1, 12)),
    lambda x: ConcatDataset([x, x]),
]


def image_folders(folder, wrap=lambda x: x, **options):
    return [
        wrap(ImageFolder(folder / name, **options)) for name in ("train", "val", "test")
    ]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize(
    ("transform", "names"),
    [
        (None, list(CLASSES)),
        (torch.tensor, list(CLASSES)),
        (lambda y: int(y != 1), ["0", "1"]),
        (lambda y: 2 - y, ["0", "1", "2"]),
    ],
)
def test_names_are_kept_only_where_they_belong_to_the_labels(
    folder, wrap, transform, names
):
    parts = image_folders(folder, wrap, target_transform=transform)
    assert data.Dataset.of(*parts, size=4).classes == names


def test_edited_targets_get_numbers_for_names(folder):
    for part in (parts := image_folders(folder)):
        part.samples = [(file, int(y != 1)) for file, y in part.samples]
        part.targets = [y for _, y in part.samples]
    assert data.Dataset.of(*parts, size=4).classes == ["0", "1"]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("transform", [None, lambda y: int(y != 1)])
def test_splits_that_number_their_classes_differently_are_refused(
    folder, wrap, transform
):
    (folder / "val/dog").rename(folder / "val/beagle")
    with pytest.raises(data.InputError, match="number their classes differently"):
        data.Dataset.of(
            *image_folders(folder, wrap, target_transform=transform), size=4
        )


@pytest.mark.parametrize(("n", "repeats"), [(4, 1), (12, 1), (12, 2), (400, 1)])
def test_an_index_is_no_attribute(n, repeats):
    parts = [TensorDataset(*made(n, seed)[:2], torch.arange(n)) for seed in range(3)]
    with pytest.raises(data.InputError, match="third item is no attribute"):
        data.Dataset.of(ConcatDataset(parts[:1] * repeats), *parts[1:])


def test_the_limit_of_values_holds_for_tensors():
    pixels, labels, _ = made(804, shape=(1, 2, 2))
    many = torch.arange(804) // 4
    for columns, what in (((many,), "label"), ((labels, many), "attribute")):
        with pytest.raises(
            data.InputError, match=f"the {what} has 201 different values"
        ):
            data.Dataset.of(*[TensorDataset(pixels, *columns)] * 3)


def test_an_id_test_that_was_trained_on_is_named():
    train, val, test = splits()
    assert not data.Dataset.of(
        train, val, test, id_test=TensorDataset(*made(12, 3))
    ).warnings
    (warning,) = data.Dataset.of(train, val, test, id_test=train[5:]).warnings
    assert "train[5] = id_test[0]" in warning


@pytest.mark.parametrize(
    "given",
    [
        ("c", "a", "b"),
        np.array(["c", "a", "b"]),
        {2: "b", 0: "c", 1: "a"},
        {"a": 1, "b": 2, "c": 0},
    ],
)
def test_names_may_be_a_sequence_or_a_dict_either_way_round(given):
    dataset = data.Dataset.of(*splits(), classes=given, attributes={"out": 1, "in": 0})
    assert (dataset.classes, dataset.attributes) == (["c", "a", "b"], ["in", "out"])
    assert torch.equal(dataset.train.labels, made(12)[1])


def test_labels_that_are_names_sort_as_a_folders_do_or_as_given():
    parts = splits(lambda x, y, g: (x, ["10", "2", "cat"][y]))
    for given, names in (
        (None, ["2", "10", "cat"]),
        (["cat", "10", "2"], ["cat", "10", "2"]),
    ):
        dataset = data.Dataset.of(*parts, classes=given)
        assert dataset.classes == names
        assert [names[y] for y in dataset.val.labels[:3]] == ["10", "2", "cat"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": {"a", "b", "c"}}, "in order, as a list"),
        ({"classes": "abc"}, "in order, as a list"),
        ({"attributes": 2}, "in order, as a list"),
        ({"classes": ["a", "b"]}, "label 2 has no name"),
        ({"classes": {0: "a", "b": 1}}, "label 1 has no name"),
        ({"classes": ["a", "b", "a"]}, "same name"),
        ({"classes": {"car": 0, "truck": 0, "cat": 1, "dog": 2}}, "needs one name"),
        ({"classes": ["cat", "dog", "Dog"]}, "both 'Dog' and 'dog'"),
        ({"size": "64"}, "from 1 to 2,048"),
    ],
)
def test_options_that_cannot_be_used_are_refused(options, message):
    with pytest.raises(data.InputError, match=message):
        data.Dataset.of(*splits(), **options)


def test_the_digest_is_of_what_is_there_now():
    dataset = data.load("shapes")
    seen = [datasets.digest(dataset)]
    assert seen == [datasets.digest(data.load("shapes"))]
    for tensor in (
        dataset.train.inputs[-1],
        dataset.val.labels,
        dataset.id_test.spurious,
    ):
        tensor[-1] ^= 1
        seen.append(datasets.digest(dataset))
    dataset.attributes.reverse()
    assert len({*seen, datasets.digest(dataset)}) == 5


def test_a_value_suggests_the_class_that_shows_it_most_for_its_size():
    groups = [(0, 0)] * 3 + [(0, 1)] * 7 + [(1, 0)] * 2 + [(1, 1)]
    part = [(torch.zeros(2, 2), y, a) for y, a in groups]
    dataset = data.Dataset.of(part, part, part)
    assert datasets.suggests(dataset) == [1, 0]
    assert datasets.suggests(datasets.in_order(dataset, ["1", "0"])) == [0, 1]
    assert datasets.suggests(data.Dataset.of(*splits(lambda x, y, g: (x, y)))) == []


@pytest.mark.parametrize("correlation", [0.1, 0.5])
def test_a_collages_cue_suggests_its_own_class_at_any_correlation(
    source, monkeypatch, correlation
):
    monkeypatch.setitem(data.COLLAGES, "mine", data.mnist_cifar)
    for name in ("mnist-cifar", "mine"):
        dataset = data.load(name, source, correlation=correlation)
        assert datasets.suggests(dataset) == [0, 1]
        assert datasets.suggests(datasets.in_order(dataset, ["truck", "car"])) == [1, 0]


def test_a_sample_is_seeded_and_keeps_images_with_their_labels():
    split = data.Split(
        torch.arange(50).view(-1, 1, 1, 1), torch.arange(50), torch.arange(50)
    )
    first, again, other = (datasets.sample(split, 9, seed) for seed in (0, 0, 1))
    assert (
        first.inputs.flatten().tolist()
        == first.labels.tolist()
        == first.spurious.tolist()
    )
    assert first.labels.tolist() == again.labels.tolist() != other.labels.tolist()
    assert len(first) == 9 and len(datasets.sample(split, 99)) == 50
