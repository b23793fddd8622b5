"""`Dataset.of`: PyTorch data sets as the experiment's data."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from diversevit import data

from ..terminal import note
from . import images
from .labels import OwnDataset, checked, leaks, rank
from .listing import NO_VALUE, Entry, check_count, tidy

MAX_BYTES = 8 * 10**9  # of one split
READ_TWICE = 200  # training images, to see whether their transform is random


class Item(NamedTuple):
    where: str  # such as "train[0]"
    split: str
    pixels: Tensor
    label: int | str
    attribute: int | str  # or ""


def pixels_of(image: Any, where: str, size: images.Size | None) -> Tensor:
    """One image as (channels, height, width), in bytes or as float32."""
    if isinstance(image, Image.Image):
        grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
        image, remark = images.flattened(image)
        if remark:
            note(f"{where} has {remark}")
        image = np.array(image).transpose(2, 0, 1)[: 1 if grey else 3]
    if isinstance(image, np.ndarray):
        image = torch.from_numpy(image.copy())
    if not isinstance(image, Tensor):
        wanted = "expected a tensor or a PIL image"
        raise data.InputError(f"{where}: {wanted}, not {type(image)}")
    image = image.detach().cpu().as_subclass(Tensor)
    if image.ndim == 2:
        image = image[None]
    expected = f"{where}: expected (channels, height, width), not {tuple(image.shape)}"
    if image.ndim != 3 or not image.numel():
        raise data.InputError(expected)
    last, others = image.shape[2], min(image.shape[:2])
    too_narrow = last < others and last <= max(4, others / 4)
    if len(image) not in (1, 3) and too_narrow:
        raise data.InputError(f"{expected}. Use .permute(2, 0, 1)")
    if image.dtype != torch.uint8:
        if not image.is_floating_point() and image.dtype != torch.bool:
            wanted = "expected bytes or floats in 0 to 1"
            raise data.InputError(f"{where}: {wanted}, not {image.dtype}")
        image = image.float()
        if not (image.min() >= -1e-3 and image.max() <= 1 + 1e-3):
            raise data.InputError(
                f"{where}: pixels must lie in 0 to 1, and these run from "
                f"{image.min():.3g} to {image.max():.3g}. "
                "Leave out Normalize, or divide by 255"
            )
    if size is None:
        return image
    resized = F.interpolate(image[None].float(), size, mode="bilinear", antialias=True)[
        0
    ]
    return resized.round().byte() if image.dtype == torch.uint8 else resized


def value_of(value: Any, what: str, where: str) -> int | str:
    if (
        isinstance(value, Tensor | np.ndarray | np.generic)
        and math.prod(value.shape) == 1
    ):
        value = value.item()
    if value is None or tidy(str(value)) in NO_VALUE:
        raise data.InputError(f"{where} has no {what}: {value!r} is a missing value")
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and float(value).is_integer():
        return int(value)
    wanted = "one whole number or a name"
    raise data.InputError(f"{where}: the {what} must be {wanted}: {value!r:.60}")


def items_of(
    source: Any, name: str, about: float = math.inf
) -> Iterable[tuple[int, Any]]:
    """By number: all or, spread over a source that has a length, `about` so many."""
    if isinstance(source, DataLoader):
        raise data.InputError(f"{name} is a DataLoader: give its .dataset")
    indexed = hasattr(source, "__getitem__")
    indexed = indexed and not isinstance(source, IterableDataset | Mapping)
    bare = any(map(torch.is_tensor, source if isinstance(source, tuple) else [source]))
    if bare or not (indexed or isinstance(source, Iterable)):
        wanted = "(image, label), as a TensorDataset does"
        raise data.InputError(f"{name} must yield {wanted}")
    if indexed and hasattr(source, "__len__"):  # it need not raise at its end
        step = max(math.ceil(len(source) / about), 1)
        return ((i, source[i]) for i in range(0, len(source), step))
    return enumerate(source)


def refuse_random(train: Any, items: list[Item], size: images.Size | None) -> None:
    again = items_of(train, "train", READ_TWICE)
    for i, item in itertools.islice(again, min(READ_TWICE, len(items))):
        if not pixels_of(item[0], "train", size).equal(items[i].pixels):
            raise data.InputError(
                "train gives other pixels each time, and we read each image only once: "
                "its random transform would be frozen for all epochs. Take that out, "
                "and set augment=True for our shifts and mirrors. "
                "To train on one fixed draw, give list(train)"
            )


def read(source: Any, name: str, size: images.Size | None) -> list[Item]:
    found: list[Item] = []
    held = 0
    for i, item in items_of(source, name):
        where = f"{name}[{i}]"
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            wanted = "(image, label) or (image, label, attribute)"
            raise data.InputError(f"{where}: expected {wanted}")
        pixels = pixels_of(item[0], where, size)
        label = value_of(item[1], "label", where)
        attribute = value_of(item[2], "attribute", where) if len(item) == 3 else ""
        found.append(Item(where, name, pixels, label, attribute))
        check_count(name, len(found))
        held += pixels.nbytes
        if held > MAX_BYTES:
            raise data.InputError(f"{name} is past the limit of 8 GB")
    if not found:
        raise data.InputError(f"{name} is empty")
    return found


def catalogue(source: Any) -> list[tuple[int, str]]:
    """Each item's class number and name as torchvision stores them, if that is sure."""
    if isinstance(source, Subset):
        whole = catalogue(source.dataset)
        return [whole[i] for i in source.indices if whole]
    if isinstance(source, ConcatDataset):
        parts = [catalogue(part) for part in source.datasets]
        return sum(parts, []) if all(parts) else []
    names = {
        number: name for name, number in getattr(source, "class_to_idx", {}).items()
    }
    targets = np.ravel(getattr(source, "targets", [])).tolist() if names else []
    # Targets that do not use every class have been edited, perhaps in their meaning.
    return [(y, names[y]) for y in targets] if set(targets) == set(names) else []


def own_names(
    sources: dict[str, Any], parts: dict[str, list[Item]]
) -> dict[int, str] | None:
    """torchvision's class names, but only if every label came out as it was stored."""
    seen = set()  # of (label, stored number, stored name)
    for split, items in parts.items():
        stored = catalogue(sources[split])
        if len(stored) == len(items):
            seen |= {(x.label, *pair) for x, pair in zip(items, stored, strict=True)}
    names = {number: name for _, number, name in seen}
    distinct = len({name for _, _, name in seen})
    kept = all(label == number for label, number, _ in seen)
    alike = len({(number, name) for _, number, name in seen}) == len(names) == distinct
    # A transform may have made the splits' labels agree.
    mended = not kept and len({(label, name) for label, _, name in seen}) == distinct
    if not alike and not mended:
        problem = "The splits number their classes differently"
        raise data.InputError(f"{problem}: see their class_to_idx")
    named = all(item.label in names for items in parts.values() for item in items)
    return names if kept and named else None


def naming(values: set[Any], given: Any, what: str) -> dict[Any, str]:
    """Each value that occurs, in order, with its name."""
    kinds = {type(value) for value in values}
    if len(kinds) > 1:
        raise data.InputError(f"The {what}s are partly numbers and partly names")
    if given is None:
        order = sorted(values, key=lambda value: rank(tidy(str(value))))
        return {value: tidy(str(value)) for value in order}
    if isinstance(given, Mapping):
        pairs = list(given.items())
        to_numbers = all(isinstance(x, int) for x in given.values())
        if to_numbers and not values <= given.keys():  # as class_to_idx is
            pairs = [(number, name) for name, number in pairs]
        pairs.sort(key=lambda pair: rank(str(pair[0])))
    elif isinstance(given, Iterable) and not isinstance(given, str | set | frozenset):
        listed = given.tolist() if hasattr(given, "tolist") else given
        pairs = [(x if kinds == {str} else i, x) for i, x in enumerate(listed)]
    else:
        wanted = f"Give the {what}s' names in order, as a list"
        raise data.InputError(f"{wanted}, not {given!r:.60}")
    pairs = [(value, str(name)) for value, name in pairs if value in values]
    stray = values - dict(pairs).keys()
    if stray:
        problem = f"The {what} {min(stray)!r} has no name"
        raise data.InputError(f"{problem} among those given")
    if not len(pairs) == len(values) == len({tidy(name) for _, name in pairs}):
        wanted = f"Each {what} needs one name"
        raise data.InputError(f"{wanted}, and two cannot have the same name")
    return dict(pairs)


def channels_of(items: list[Item]) -> int:
    """Refuses images of other shapes than the first, but for grey among colour."""
    first = tuple(items[0].pixels.shape)
    channels = {len(item.pixels) for item in items}
    for item in items:
        shape = tuple(item.pixels.shape)
        problem = f"{item.where} is {shape} and train[0] {first}"
        if shape[1:] != first[1:]:
            raise data.InputError(f"{problem}: give size=")
        if shape[0] != first[0] and channels != {1, 3}:
            raise data.InputError(f"{problem}: give all the same channels")
    return max(channels)


def spelled(value: int | str, names: dict[Any, str]) -> str:
    """Names go to the checks as they were spelled."""
    return value if isinstance(value, str) else names[value]


def dataset_of(
    train: Any,
    val: Any,
    test: Any,
    *,
    id_test: Any = None,
    classes: Iterable[str] | Mapping[Any, Any] | None = None,
    attributes: Iterable[str] | Mapping[Any, Any] | None = None,
    name: str = "tensors",
    size: images.Size | None = None,
) -> data.Dataset:
    """Images are PIL's, or tensors in bytes or in 0 to 1, with any number of channels.

    Each is read now, for all epochs. `classes` and `attributes` name the numbers.
    """
    sources = {"train": train, "val": val, "test": test}
    if id_test is not None:
        sources["id_test"] = id_test
    if size is not None:
        size = images.sides(size)
    parts = {split: read(source, split, size) for split, source in sources.items()}
    refuse_random(train, parts["train"], size)
    every = [item for items in parts.values() for item in items]
    channels = channels_of(every)
    in_bytes = all(item.pixels.dtype == torch.uint8 for item in every)

    own = own_names(sources, parts)
    labels = naming(
        {x.label for x in every}, own if classes is None else classes, "label"
    )
    values = naming({x.attribute for x in every} - {""}, attributes, "attribute")
    entries = [
        Entry(x.where, spelled(x.label, labels), x.split, spelled(x.attribute, values))
        for x in every
    ]
    checked(entries, name, "third item")
    class_names = list(labels.values())
    value_names = list(values.values())

    def stacked(items: list[Item]) -> data.Split:
        pixels = [item.pixels for item in items]
        if not in_bytes:
            pixels = [x if x.is_floating_point() else x / 255 for x in pixels]
        inputs = torch.stack([x.expand(channels, -1, -1) for x in pixels])
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        numbers = [class_names.index(labels[item.label]) for item in items]
        split = data.Split(inputs, torch.tensor(numbers))
        if values:
            numbers = [value_names.index(values[item.attribute]) for item in items]
            split.spurious = torch.tensor(numbers)
        return split

    splits = {split: stacked(items) for split, items in parts.items()}
    contents = (x.numpy().tobytes() for split in splits.values() for x in split.inputs)
    warnings = leaks(entries, (hashlib.sha256(x).digest() for x in contents))
    source = f"{name} ({len(every):,} images in memory)"
    return OwnDataset(source, class_names, value_names, **splits, warnings=warnings)
