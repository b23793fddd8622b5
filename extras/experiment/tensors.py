"""`Dataset.of`: PyTorch data sets as the experiment's data."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from diversevit import data

from . import folders, images
from .listing import NO_VALUE, Entry, check_count, tidy
from .terminal import note

MAX_BYTES = 8 * 10**9  # of one split
Item = tuple[Tensor, int | str, int | str]  # pixels, label, and attribute or ""


def pixels_of(image: Any, where: str, size: images.Size | None) -> Tensor:
    """One image as (channels, height, width), in bytes or as float32."""
    if isinstance(image, Image.Image):
        grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
        image, remark = images.flattened(image)
        if remark:
            note(f"{where} has {remark}")
        image = np.array(image).transpose(2, 0, 1)[: 1 if grey else 3]
    image = torch.from_numpy(image.copy()) if isinstance(image, np.ndarray) else image
    if not isinstance(image, Tensor):
        raise data.InputError(f"{where}: expected a tensor or a PIL image, not {type(image)}")
    image = image.detach().cpu().as_subclass(Tensor)
    image = image[None] if image.ndim == 2 else image
    expected = f"{where}: expected (channels, height, width), not {tuple(image.shape)}"
    if image.ndim != 3 or not image.numel():
        raise data.InputError(expected)
    last, others = image.shape[2], min(image.shape[:2])
    if len(image) not in (1, 3) and last < others and last <= max(4, others / 4):  # too narrow
        raise data.InputError(f"{expected}. Use .permute(2, 0, 1)")
    if image.dtype != torch.uint8:
        if not image.is_floating_point() and image.dtype != torch.bool:
            raise data.InputError(f"{where}: expected bytes or floats in 0 to 1, not {image.dtype}")
        image = image.float()
        if not (image.min() >= -1e-3 and image.max() <= 1 + 1e-3):
            raise data.InputError(
                f"{where}: pixels must lie in 0 to 1, and these run from {image.min():.3g} to "
                f"{image.max():.3g}. Leave out Normalize, or divide by 255"
            )
    if size is None:
        return image
    resized = F.interpolate(image[None].float(), size, mode="bilinear", antialias=True)[0]
    return resized.round().byte() if image.dtype == torch.uint8 else resized


def value_of(value: Any, what: str, where: str) -> int | str:
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    if value is None or tidy(str(value)) in NO_VALUE:
        raise data.InputError(f"{where} has no {what}: {value!r} is a missing value")
    if isinstance(value, str) or (isinstance(value, int | float) and float(value).is_integer()):
        return value if isinstance(value, str) else int(value)
    raise data.InputError(f"{where}: the {what} must be one whole number or a name: {value!r:.60}")


def read(source: Any, name: str, size: images.Size | None) -> list[Item]:
    if isinstance(source, DataLoader):
        raise data.InputError(f"{name} is a DataLoader: give its .dataset")
    indexed = hasattr(source, "__getitem__") and not isinstance(source, IterableDataset | Mapping)
    bare = any(map(torch.is_tensor, source if isinstance(source, tuple) else [source]))
    if bare or not (indexed or isinstance(source, Iterable)):
        raise data.InputError(f"{name} must yield (image, label), as a TensorDataset does")
    if indexed and hasattr(source, "__len__"):  # which need not raise IndexError at its end
        source = map(source.__getitem__, range(len(source)))
    found, held = list[Item](), 0
    for i, item in enumerate(source):
        where = f"{name}[{i}]"
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise data.InputError(f"{where}: expected (image, label) or (image, label, attribute)")
        pixels, label = pixels_of(item[0], where, size), value_of(item[1], "label", where)
        found.append((pixels, label, value_of(item[2], "attribute", where) if item[2:] else ""))
        check_count(name, len(found))
        if (held := held + pixels.nbytes) > MAX_BYTES:
            raise data.InputError(f"{name} is past the limit of 8 GB")
    if not found:
        raise data.InputError(f"{name} is empty")
    return found


def catalogue(source: Any) -> list[tuple[int, str]]:
    """Each item's class number and name as torchvision stores them, or nothing if unsure."""
    if isinstance(source, Subset):
        whole = catalogue(source.dataset)
        return [whole[i] for i in source.indices if whole]
    if isinstance(source, ConcatDataset):
        parts = [catalogue(part) for part in source.datasets]
        return sum(parts, []) if all(parts) else []
    names = {number: name for name, number in getattr(source, "class_to_idx", {}).items()}
    targets = np.ravel(getattr(source, "targets", [])).tolist() if names else []
    # Targets that do not use every class have been edited, perhaps to mean something else.
    return [(y, names[y]) for y in targets] if set(targets) == set(names) else []


def own_names(sources: dict[str, Any], parts: dict[str, list[Item]]) -> dict[int, str] | None:
    """torchvision's class names, but only if every label came out as it was stored."""
    seen = set()  # of (label, stored number, stored name)
    for split, items in parts.items():
        if len(stored := catalogue(sources[split])) == len(items):
            seen |= {(item[1], *pair) for item, pair in zip(items, stored, strict=True)}
    names = {number: name for _, number, name in seen}
    kept, distinct = all(y == number for y, number, _ in seen), len({x[2] for x in seen})
    alike = len({x[1:] for x in seen}) == len(names) == distinct
    mended = not kept and len({(y, name) for y, _, name in seen}) == distinct  # by a transform
    if not alike and not mended:
        raise data.InputError("The splits number their classes differently: see their class_to_idx")
    return names if kept and all(x[1] in names for part in parts.values() for x in part) else None


def naming(values: set[Any], given: Any, what: str) -> dict[Any, str]:
    """Each value that occurs, in order, with its name."""
    if len(kinds := {type(value) for value in values}) > 1:
        raise data.InputError(f"The {what}s are partly numbers and partly names")
    if given is None:
        order = sorted(values, key=lambda value: folders.rank(tidy(str(value))))
        return {value: tidy(str(value)) for value in order}
    if isinstance(given, Mapping):
        backwards = not values <= given.keys() and all(isinstance(x, int) for x in given.values())
        pairs = [(y, x) if backwards else (x, y) for x, y in given.items()]
        pairs.sort(key=lambda pair: folders.rank(str(pair[0])))
    elif isinstance(given, Iterable) and not isinstance(given, str | set | frozenset):
        listed = given.tolist() if hasattr(given, "tolist") else given
        pairs = [(x if kinds == {str} else i, x) for i, x in enumerate(listed)]
    else:
        raise data.InputError(f"Give the {what}s' names in order, as a list, not {given!r:.60}")
    pairs = [(value, str(name)) for value, name in pairs if value in values]
    if stray := values - dict(pairs).keys():
        raise data.InputError(f"The {what} {min(stray)!r} has no name among those given")
    if not len(pairs) == len(values) == len({tidy(name) for _, name in pairs}):
        raise data.InputError(f"Each {what} needs one name, and two cannot have the same name")
    return dict(pairs)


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
    """Images are PIL's, or tensors in bytes or in 0 to 1, with any number of channels. Each is read
    once, now. `classes` and `attributes` give names to the numbers.
    """
    sources = {"train": train, "val": val, "test": test}
    sources |= {} if id_test is None else {"id_test": id_test}
    size = None if size is None else images.sides(size)
    parts = {split: read(source, split, size) for split, source in sources.items()}
    every = [(f"{s}[{i}]", s, *item) for s in parts for i, item in enumerate(parts[s])]
    first, channels = tuple(parts["train"][0][0].shape), {len(x) for _, _, x, _, _ in every}
    for where, _, x, _, _ in every:
        if x.shape[1:] != first[1:] or (len(x) != first[0] and channels != {1, 3}):
            advice = "give size=" if x.shape[1:] != first[1:] else "give all the same channels"
            raise data.InputError(f"{where} is {tuple(x.shape)} and train[0] {first}: {advice}")
    own = own_names(sources, parts)
    labels = naming({y for *_, y, _ in every}, own if classes is None else classes, "label")
    known = {a for *_, a in every} - {""}
    groups = naming(known, attributes, "attribute")
    entries = [  # names go to the checks as they were spelled
        Entry(
            where, y if isinstance(y, str) else labels[y], s, a if isinstance(a, str) else groups[a]
        )
        for where, s, _, y, a in every
    ]
    folders.checked(entries, name, "third item")
    class_names, group_names = (list(dict.fromkeys(x.values())) for x in (labels, groups))
    in_bytes = all(x.dtype == torch.uint8 for _, _, x, _, _ in every)

    def stacked(items: list[Item]) -> data.Split:
        pixels = [x if in_bytes or x.is_floating_point() else x / 255 for x, _, _ in items]
        inputs = torch.stack([x.expand(max(channels), -1, -1) for x in pixels])
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        ys = torch.tensor([class_names.index(labels[y]) for _, y, _ in items])
        spurious = [group_names.index(groups[a]) for _, _, a in items if groups]
        return data.Split(inputs, ys, torch.tensor(spurious) if groups else None)

    splits = {split: stacked(items) for split, items in parts.items()}
    digests = (
        hashlib.sha256(x.numpy().tobytes()).digest() for s in splits.values() for x in s.inputs
    )
    source, warnings = f"{name} ({len(every):,} images in memory)", folders.leaks(entries, digests)
    return folders.OwnDataset(source, class_names, group_names, **splits, warnings=warnings)
