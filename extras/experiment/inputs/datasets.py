"""The data set that a name stands for, and what the tool asks of any data set."""

import hashlib
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from diversevit import CORRELATION, data

from ..files import kind_of, reading, text_digest
from ..terminal import some
from . import downloads, folders, images

# In `load`, a parameter hides the module `data`.
CACHE, COLLAGES, InputError = data.CACHE, data.COLLAGES, data.InputError


@dataclass
class Collage(data.Dataset):
    meant: list[str] = field(default_factory=list)  # the class that each cue suggests


def load(
    dataset: str | Path = "shapes",
    data: str | Path = CACHE,
    *,
    correlation: float = CORRELATION,
    seed: int = 0,
    image_size: images.Size = 64,
    crop: bool = False,
    trunk: nn.Module | None = None,
) -> data.Dataset:
    """Build "shapes", "mnist-cifar", "waterbirds", or the images of a folder.

    `data` is the cache. `correlation` and `seed` apply to the first two. The others
    are read as `load_image` does or, if a frozen `trunk` is given, as its tokens.
    """
    cache = Path(data).expanduser()
    size = images.sides(image_size)
    if isinstance(dataset, str) and dataset in COLLAGES:
        return collage(dataset, cache, correlation, seed)
    folder = Path(str(dataset)).expanduser()
    if dataset == "waterbirds":
        folder = downloads.waterbirds_folder(cache)
    if not folder.is_dir():
        text = f"--dataset {folder} is not {some(COLLAGES)}, waterbirds or a folder"
        kind = kind_of(folder)
        raise InputError(f"{text}. It is {kind}" if kind else text)
    cache = cache_for(dataset, cache)
    return folders.image_folder(folder, cache, size, bool(crop), trunk)


def cache_for(dataset: str | Path, given: str | Path) -> Path:
    """The folder that is given, unless that holds a user's own copy of Waterbirds."""
    cache = Path(given).expanduser()
    if dataset == "waterbirds" and (cache / "metadata.csv").exists():
        return Path(CACHE).expanduser()
    return cache


def at_hand(dataset: str, given: str) -> bool:
    """Whether its images are there, with no download."""
    cache = Path(given).expanduser()
    if dataset == "mnist-cifar":
        return (cache / "mnist-cifar.npz").exists()
    if dataset == "waterbirds":
        return downloads.unpacked_waterbirds(cache) is not None
    return dataset in COLLAGES or Path(dataset).expanduser().is_dir()


def collage(name: str, cache: Path, correlation: float, seed: int) -> data.Dataset:
    data.check_whole(0, {"seed": seed}, "seed")
    # `make` checks this too, but only after the download.
    data.check_up_to(1, {"correlation": correlation}, "correlation")
    stored = name == "mnist-cifar"
    with reading(downloads.mnist_cifar_file(cache)) if stored else nullcontext():
        return as_collage(data.make(name, correlation, seed, cache))


def as_collage(made: data.Dataset) -> data.Dataset:
    if type(made) is data.Dataset and len(made.classes) == len(made.attributes):
        return Collage(**vars(made), meant=made.classes)
    return made


def splits_of(dataset: data.Dataset) -> dict[str, data.Split]:
    return {name: x for name, x in vars(dataset).items() if isinstance(x, data.Split)}


def digest(dataset: data.Dataset) -> str:
    """Of the images, labels and names. A folder's images count as their files."""
    splits = splits_of(dataset)
    on_disk = {k: x for k, x in splits.items() if isinstance(x, folders.FolderSplit)}
    if len(on_disk) == len(splits):
        attributes = dataset.attributes or [""]
        rows = {}
        for name, files in on_disk.items():
            for (y, a), members in files.groups().items():
                for i in members.tolist():
                    rows[files.files[i]] = dataset.classes[y], name, attributes[a]
        contents = on_disk["train"].contents
        order = sorted(rows)
        return text_digest([[contents[x] for x in order], [rows[x] for x in order]])

    found = hashlib.sha256(text_digest([dataset.classes, dataset.attributes]).encode())
    for split in splits.values():
        for start in range(0, len(split), 500):
            found.update(split.inputs[start : start + 500].numpy(force=True).tobytes())
        for column in (split.labels, split.spurious):
            if column is not None:
                found.update(column.numpy(force=True).tobytes())
    return found.hexdigest()[:16]


def subset(split: data.Split, index: Tensor) -> data.Split:
    spurious = None if split.spurious is None else split.spurious[index]
    split = replace(split, labels=split.labels[index], spurious=spurious)
    if not isinstance(split, folders.FolderSplit):
        return replace(split, inputs=split.inputs[index])
    rows = replace(split.inputs, index=split.inputs.index[index])
    return replace(split, inputs=rows, files=[split.files[i] for i in index.tolist()])


def sample(split: data.Split, n: int, seed: int = 0) -> data.Split:
    """At most n of the images, drawn at random."""
    order = torch.randperm(len(split), generator=torch.Generator().manual_seed(seed))
    return subset(split, order[:n].sort().values)


def suggests(dataset: data.Dataset) -> list[int]:
    """For each value of the attribute, the class that shows it most for its size."""
    if isinstance(dataset, Collage):
        return [dataset.classes.index(name) for name in dataset.meant]
    counts = torch.zeros(len(dataset.classes), max(len(dataset.attributes), 1))
    for group, members in dataset.train.groups().items():
        counts[group] = len(members)
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    return shares.argmax(0).tolist()[: len(dataset.attributes)]


def in_order(dataset: data.Dataset, classes: list[str]) -> data.Dataset:
    """The same data with its classes numbered as a stored model has them."""
    if sorted(dataset.classes) != sorted(classes):
        theirs, ours = some(classes), some(dataset.classes)
        raise InputError(f"The model's classes are {theirs}, and the data's are {ours}")
    new = torch.tensor([classes.index(name) for name in dataset.classes])
    dataset = replace(dataset, classes=classes)
    for name, split in splits_of(dataset).items():
        setattr(dataset, name, replace(split, labels=new[split.labels]))
    return dataset
