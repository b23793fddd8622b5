"""The data set that a name stands for."""

import tarfile
import urllib.request
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from data import CACHE, Dataset, InputError, collages, downloading
from extras.experiment import folders, settings, store, tensors, terminal
from extras.experiment.settings import COLLAGES, Config

WATERBIRDS_URL = "https://nlp.stanford.edu/data/dro/waterbird_complete95_forest2water2.tar.gz"
WATERBIRDS_SHA256 = "56c51b77f7d17283ac97003d973e9107e8af9ceebffcb0c8be14d024f846f951"


def load(
    dataset: str | Path = "shapes",
    data: str | Path = CACHE,
    *,
    correlation: float = 0.9,
    seed: int = 0,
    image_size: int = 64,
    crop: bool = False,
    trunk: nn.Module | None = None,
) -> Dataset:
    """Build "shapes", "mnist-cifar", "waterbirds", or the images in the folder `dataset`.

    `data` is the cache. `correlation` and `seed` apply to the first two. The others are read
    as `load_image` does and, if a frozen `trunk` is given, stored as its tokens.
    """
    cache, folder = Path(data).expanduser(), Path(dataset).expanduser()
    if dataset in COLLAGES:
        return collages(str(dataset), cache, correlation, settings.checked("seed", seed))
    if dataset == "waterbirds":
        folder = waterbirds_folder(cache)
        if folder == cache:  # `data` is the images themselves, perhaps read-only
            cache = Path(CACHE).expanduser()
    size = settings.checked("image_size", image_size)
    return folders.image_folder(folder, cache, size, crop, trunk)


def load_for(config: Config, trunk: nn.Module | None = None) -> Dataset:
    """`load`, with the settings of an experiment."""
    chosen = {name: getattr(config, name) for name in ("correlation", "seed", "image_size", "crop")}
    return fit_for(config, load(config.dataset, config.data, trunk=trunk, **chosen))


def fit_for(config: Config, dataset: Dataset) -> Dataset:
    if config.select_by == "worst-group" and not dataset.attributes:
        raise InputError("--select-by worst-group needs the spurious attribute of each image")
    return dataset


def handed_over(config: Config, dataset: Dataset) -> tuple[Config, Dataset]:
    """A data set that was given to `run`, with a digest that can be trusted, and its settings."""
    if not isinstance(dataset, Dataset):
        raise InputError("dataset= takes a data.Dataset: use data.Dataset.of(train, val, test)")
    dataset = replace(dataset, digest=tensors.digest_of(dataset))
    return settings.for_own_data(config, dataset), fit_for(config, dataset)


def in_order(dataset: Dataset, classes: list[str]) -> Dataset:
    """The same data with its classes numbered as a stored model has them."""
    if dataset.classes == classes:
        return dataset
    if sorted(dataset.classes) != sorted(classes):
        theirs, ours = terminal.some(classes), terminal.some(dataset.classes)
        raise InputError(f"The model's classes are {theirs}, and the data's are {ours}")
    new = torch.tensor([classes.index(name) for name in dataset.classes])
    dataset = replace(dataset, classes=classes, suggests=new[dataset.suggests].tolist())
    for name in ("train", "val", "test", "id_test"):
        if split := getattr(dataset, name):
            setattr(dataset, name, replace(split, labels=new[split.labels]))
    return dataset


def waterbirds_folder(cache: Path) -> Path:
    """The unpacked images: `cache` itself, or a folder in it, downloaded if need be."""
    archive = cache / WATERBIRDS_URL.rsplit("/", 1)[1]
    unpacked = cache / archive.name.removesuffix(".tar.gz")
    for folder in (cache, unpacked):
        if (folder / "metadata.csv").exists():
            return folder
    advice = f"Put the file {WATERBIRDS_URL} in {cache}, or give the unpacked folder as --data"
    with downloading("Waterbirds", cache, advice) as scratch:
        fetched = archive if archive.exists() else scratch / archive.name
        if not fetched.exists():
            terminal.note(f"downloading {WATERBIRDS_URL} (490 MB)")
            line = terminal.Progress("Downloading Waterbirds")
            urllib.request.urlretrieve(
                WATERBIRDS_URL, fetched, lambda n, block, size: line.show(min(n * block / size, 1))
            )
            line.close()
        if store.file_digest(fetched) != WATERBIRDS_SHA256:
            raise InputError(f"{archive.name} has the wrong SHA-256")
        fetched.replace(archive)  # whatever fails from here on, it need not be fetched again
        with tarfile.open(archive) as tar:
            # Python has this filter from 3.11.4 on. Without it, the digest vouches for the content.
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(scratch)
        (scratch / unpacked.name).rename(unpacked)
    if fetched != archive:
        archive.unlink()
    return unpacked
