"""`Dataset.of`: PyTorch data sets as the experiment's data."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

import data
from data import InputError
from extras.experiment import folders, images, store
from extras.experiment.metadata import MAX_IMAGES
from extras.experiment.terminal import note

MAX_BYTES = 8 * 10**9
Size = int | tuple[int, int] | None


def pixels_of(image: Any, where: str, size: Size) -> Tensor:
    """One image as (channels, height, width), in bytes or as float32."""
    if isinstance(image, Image.Image):
        grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
        image, remark = images.flattened(image)
        if remark:
            note(f"{where} has {remark}")
        image = torch.from_numpy(np.array(image)).permute(2, 0, 1)[: 1 if grey else 3]
    elif isinstance(image, np.ndarray):
        image = torch.from_numpy(image.copy())
    if not isinstance(image, Tensor):
        raise InputError(f"{where}: expected a tensor or a PIL image, not {type(image).__name__}")
    image = image.detach().cpu().as_subclass(Tensor)
    image = image[None] if image.ndim == 2 else image
    if image.ndim != 3 or image.shape[0] not in (1, 3) or not image.numel():
        last = ". Use .permute(2, 0, 1)" if image.ndim == 3 and image.shape[2] in (1, 3) else ""
        raise InputError(
            f"{where}: expected (1 or 3 channels, height, width), not {tuple(image.shape)}{last}"
        )
    if image.dtype != torch.uint8:
        if not image.is_floating_point() and image.dtype != torch.bool:
            raise InputError(f"{where}: expected bytes or floats in 0 to 1, not {image.dtype}")
        image = image.float()
        if not (image.min() >= -1e-3 and image.max() <= 1 + 1e-3):
            raise InputError(
                f"{where}: pixels must lie in 0 to 1, and these run from {image.min():.3g} to "
                f"{image.max():.3g}. Leave out Normalize, or divide by 255"
            )
    if size:
        resized = F.interpolate(image[None].float(), size, mode="bilinear", antialias=True)[0]
        image = resized.round().byte() if image.dtype == torch.uint8 else resized
    return image


def value_of(value: Any, what: str, where: str) -> int | str:
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, str) or (isinstance(value, int | float) and float(value).is_integer()):
        return value if isinstance(value, str) else int(value)
    raise InputError(f"{where}: the {what} must be one whole number or a name, not {value!r:.60}")


def items_of(source: Any, name: str) -> Iterator[Any]:
    if isinstance(source, torch.utils.data.DataLoader):
        raise InputError(f"{name} is a DataLoader: give its .dataset")
    if isinstance(source, Tensor) or (isinstance(source, tuple) and torch.is_tensor(source[0])):
        raise InputError(f"{name} must yield (image, label): use TensorDataset(images, labels)")
    if hasattr(source, "__len__") and hasattr(source, "__getitem__"):
        return (source[i] for i in range(len(source)))
    return iter(source)


def read(source: Any, name: str, size: Size) -> list[tuple[Any, ...]]:
    found: list[tuple[Any, ...]] = []
    held = 0
    for i, item in enumerate(items_of(source, name)):
        where = f"{name}[{i}]"
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise InputError(f"{where}: expected (image, label) or (image, label, group)")
        kinds = zip(item[1:], ("label", "group"), strict=False)
        found.append((pixels_of(item[0], where, size), *(value_of(*x, where) for x in kinds)))
        held += found[-1][0].nbytes
        if len(found) > MAX_IMAGES or held > MAX_BYTES:
            raise InputError(f"{name} is past the limit of {MAX_IMAGES:,} images or 8 GB")
    if not found:
        raise InputError(f"{name} is empty")
    return found


def vocabulary(values: set[Any], names: Sequence[str] | None, what: str) -> dict[Any, str]:
    """Each value that occurs, in order, with its name."""
    if len({type(value) for value in values}) > 1:
        raise InputError(f"The {what}s are partly numbers and partly names")
    if names is not None and not values <= set(range(len(names))):
        stray = min(values - set(range(len(names))))
        raise InputError(f"The {what} {stray!r} has no name among the {len(names)} given")
    named = {value: str(value if names is None else names[value]) for value in sorted(values)}
    if len(set(named.values())) < len(named):
        raise InputError(f"Two {what}s have the same name")
    return named


def dataset_of(
    train: Any,
    val: Any,
    test: Any,
    *,
    id_test: Any = None,
    classes: Sequence[str] | None = None,
    attributes: Sequence[str] | None = None,
    name: str = "tensors",
    size: Size = None,
) -> data.Dataset:
    """Each image is read once, now. A `group` is the value of the spurious attribute."""
    sources = {"train": train, "val": val, "test": test, "id_test": id_test}
    known = [x.class_to_idx for x in sources.values() if hasattr(x, "class_to_idx")]
    if any(mapping != known[0] for mapping in known):
        raise InputError("The splits number their classes differently: see their .class_to_idx")
    parts = {split: read(x, split, size) for split, x in sources.items() if x is not None}
    first = parts["train"][0]
    for split, items in parts.items():
        for i, item in enumerate(items):
            if item[0].shape[1:] != first[0].shape[1:]:
                sizes = [tuple(x[0].shape[1:]) for x in (item, first)]
                raise InputError(f"{split}[{i}] is {sizes[0]} and train[0] {sizes[1]}: give size=")
            if len(item) != len(first):
                raise InputError(f"Of {split}[{i}] and train[0], only one has a group")
    every = [item for items in parts.values() for item in items]
    found = {item[1] for item in every}
    if classes is None and known and found <= set(known[0].values()):
        classes = sorted(known[0], key=known[0].get)  # torchvision's own names
    labels = vocabulary(found, classes, "label")
    groups = vocabulary({item[2] for item in every}, attributes, "group") if first[2:] else {}
    present = {
        (split, labels[item[1]], groups[item[2]] if groups else "")
        for split, items in parts.items()
        for item in items
    }
    class_names, group_names = list(labels.values()), list(groups.values())
    if groups and len({group for *_, group in present}) == len({x[1:] for x in present}) > len(
        labels
    ):
        raise InputError(
            "Each group occurs with one class only. Give the spurious attribute alone as the "
            "group, not its pairing with the class"
        )
    folders.check_splits(present, class_names, group_names, name)

    channels = max(len(item[0]) for item in every)
    in_bytes = all(item[0].dtype == torch.uint8 for item in every)

    def stacked(items: list[tuple[Any, ...]]) -> data.Split:
        pixels = [x if in_bytes or x.is_floating_point() else x / 255 for x, *_ in items]
        inputs = torch.stack([x.expand(channels, -1, -1) for x in pixels])
        columns = []
        for i, values in enumerate((labels, groups) if groups else (labels,), 1):
            numbers = {value: n for n, value in enumerate(values)}
            columns.append(torch.tensor([numbers[item[i]] for item in items]))
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        return data.Split(inputs, columns[0], columns[1] if groups else None)

    splits = {split: stacked(items) for split, items in parts.items()}
    dataset = folders.OwnDataset(
        f"{name} ({len(every):,} images in memory)",
        "",
        class_names,
        group_names,
        folders.suggested(splits["train"], len(labels), len(groups)),
        splits["train"],
        splits["val"],
        splits["test"],
        splits.get("id_test"),
    )
    dataset.digest = digest_of(dataset)
    dataset.warnings = folders.leaks(
        (hashlib.sha256(image.numpy().tobytes()).digest(), split, f"{split}[{i}]")
        for split in ("train", "val", "test")
        for i, image in enumerate(splits[split].inputs)
    )
    return dataset


def digest_of(dataset: data.Dataset) -> str:
    """Of what the splits hold now, whatever `dataset.digest` says."""
    digest = hashlib.sha256(store.text_digest([dataset.classes, dataset.attributes]).encode())
    for split in filter(None, (dataset.train, dataset.val, dataset.test, dataset.id_test)):
        parts = (split.inputs[start : start + 500] for start in range(0, len(split), 500))
        for part in itertools.chain(parts, (split.labels, split.spurious)):
            digest.update(b"" if part is None else part.detach().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
