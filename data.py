"""The data of DiverseViT, and every file that it reads or writes.

    1. Splits        what a data set looks like to the experiment
    2. Collages      `shapes` (synthetic) and MNIST-CIFAR: an easy cue above the real one
    3. Folders       Waterbirds and your own images
    4. Stored files  checkpoints, results and pretrained weights
    5. Terminal      flags, progress, tables and errors
    6. Command       `python data.py` builds the cache and draws each group (Figure 3)

A *group* is a class together with a value of the spurious attribute: "truck under a 0".
"""

from __future__ import annotations

import argparse
import csv
import hashlib
import io
import json
import math
import os
import re
import shutil
import socket
import statistics
import sys
import tarfile
import tempfile
import time
import unicodedata
import urllib.request
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Dataset", "InputError", "Split", "draw_groups", "load", "load_image"]

CACHE = "~/.cache/diversevit"
COLLAGES = ("shapes", "mnist-cifar")
FORMAT_VERSION = 1  # of checkpoints, results.json, mnist-cifar.npz and the image caches
MAX_IMAGES = 100_000
MAX_PIXELS = 64_000_000
MAX_VALUES = 200  # of the label, and of the spurious attribute


class InputError(ValueError):
    """A setting or a file that cannot be used. The commands print it without a traceback."""


# 1. Splits ----------------------------------------------------------------------------------------


@dataclass
class Split:
    """Images with their labels and, where it is known, their spurious attribute."""

    inputs: Tensor | DiskRows  # uint8 images (n, C, height, width), or a frozen trunk's tokens
    labels: Tensor  # (n,)
    spurious: Tensor | None = None  # (n,)
    files: Sequence[Path] = ()  # for a folder: where each image came from
    crop: bool = False  # and whether only its centre was kept

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, index: Tensor | slice, augment: torch.Generator | None = None) -> Tensor:
        """Some inputs as float32, pixels in 0 to 1. With a generator, they are `augmented`."""
        rows = self.inputs[index]
        rows = rows if augment is None else augmented(rows, augment)
        return rows.float().div_(255) if rows.dtype == torch.uint8 else rows.float()

    def to(self, device: torch.device) -> Split:
        """The same split with its images, if they are in memory, on a device."""
        if isinstance(self.inputs, DiskRows):
            return self
        return replace(self, inputs=self.inputs.to(device))

    def sample(self, n: int) -> Split:
        """At most n of the images, evenly spaced."""
        step = slice(None, None, math.ceil(len(self) / n))
        rows = self.inputs
        inputs = replace(rows, index=rows.index[step]) if isinstance(rows, DiskRows) else rows[step]
        spurious = None if self.spurious is None else self.spurious[step]
        return Split(inputs, self.labels[step], spurious, self.files[step], self.crop)

    def accuracy(self, logits: Tensor, by: str = "mean") -> float:
        """In percent: of all images ("mean"), of the "worst-group", or of groups ("balanced")."""
        right = logits.argmax(dim=1) == self.labels
        if by == "mean":
            return 100 * int(right.sum()) / len(self)
        shares = self.group_means(right)
        return 100 * (shares.min() if by == "worst-group" else shares.mean()).item()

    def group_means(self, values: Tensor) -> Tensor:
        """The mean in each group, in the order of `groups`."""
        group = self.labels * MAX_VALUES + (0 if self.spurious is None else self.spurious)
        sizes = group.bincount()
        return (group.bincount(values.double()) / sizes)[sizes > 0]

    def picture(self, i: int) -> np.ndarray:
        """Image i for `imshow`."""
        if self.files:
            image = load_image(self.files[i], 224, self.crop)
        else:
            image = self.batch(slice(i, i + 1))[0]
        return image.permute(1, 2, 0).cpu().numpy()

    def groups(self) -> dict[tuple[int, int], Tensor]:
        """The indices of each (class, attribute) that occurs. An unknown attribute counts as 0."""
        spurious = torch.zeros_like(self.labels) if self.spurious is None else self.spurious
        members: dict[tuple[int, int], list[int]] = {}
        for i, group in enumerate(zip(self.labels.tolist(), spurious.tolist(), strict=True)):
            members.setdefault(group, []).append(i)
        return {group: torch.tensor(members[group]) for group in sorted(members)}


@dataclass
class Dataset:
    """The shortcut holds in `train` and `id_test`; `val` and `test` are out of distribution."""

    source: str  # where the images came from, in words
    digest: str  # changes when the source images or their labels do
    classes: list[str]
    attributes: list[str]  # the values of the spurious attribute; empty if it is unknown
    suggests: list[int]  # for each of these values, the class that it goes with in training
    train: Split
    val: Split
    test: Split
    id_test: Split | None = None  # without it, ID accuracy is `test` with its groups reweighted

    def group_name(self, label: int, attribute: int) -> str:
        if not self.attributes:
            return self.classes[label]
        return f"{self.classes[label]}, {self.attributes[attribute]}"

    def scores(self, val: Tensor, test: Tensor, id_test: Tensor) -> dict[str, float]:
        """A row of the table, from each split's logits. What needs groups is left out without."""
        row = {"ood": self.test.accuracy(test), "val": self.val.accuracy(val)}
        if not self.attributes:
            return row
        row["worst_group"] = self.test.accuracy(test, "worst-group")
        row["val_worst_group"] = self.val.accuracy(val, "worst-group")
        if self.id_test:
            return row | {"id": self.id_test.accuracy(id_test)}
        sizes = self.train.groups()
        weights = torch.tensor([len(sizes.get(group, ())) for group in self.test.groups()])
        shares = self.test.group_means(test.argmax(dim=1) == self.test.labels)
        if weights.any():  # or no test group was trained on, and nothing is in distribution
            row["id"] = 100 * ((shares * weights).sum() / weights.sum()).item()
        return row

    def cues(self, val: Tensor, test: Tensor) -> dict[str, float]:
        """How often logits name the class, and the one the attribute suggests. By group."""
        found = {}
        for prefix, split, logits in (("", self.test, test), ("val_", self.val, val)):
            found[prefix + "robust"] = split.accuracy(logits, "balanced")
            if split.spurious is not None:
                follows = logits.argmax(dim=1) == torch.tensor(self.suggests)[split.spurious]
                found[prefix + "spurious"] = 100 * split.group_means(follows).mean().item()
        return found


def augmented(images: Tensor, generator: torch.Generator) -> Tensor:
    """A shuffled batch shifted by up to 2 pixels each way, with every other image mirrored."""
    shift = torch.randint(-2, 3, (2,), generator=generator).tolist()
    pixels = images.permute(0, 2, 3, 1).roll(shift, dims=(1, 2))  # channels last, as the stem likes
    pixels[::2] = pixels[::2].flip(2)
    return pixels.permute(0, 3, 1, 2)


def load(
    dataset: str = "shapes",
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
    cache = Path(data).expanduser()
    if not 0 <= correlation <= 1:
        raise InputError(f"--correlation must be between 0 and 1, not {correlation}")
    if dataset == "shapes":
        return shapes(correlation, seed)
    if dataset == "mnist-cifar":
        return mnist_cifar(cache, correlation, seed)
    if dataset == "waterbirds":
        folder = waterbirds_folder(cache)
        if folder == cache:  # `data` is the images themselves, perhaps read-only
            cache = Path(CACHE).expanduser()
    else:
        folder = Path(dataset).expanduser()
    return image_folder(folder, cache, image_size, crop, trunk)


def load_for(config: Any, trunk: nn.Module | None = None) -> Dataset:
    """`load`, with the settings of an experiment."""
    names = ("correlation", "seed", "image_size", "crop")
    settings = {name: getattr(config, name) for name in names}
    dataset = load(config.dataset, config.data, trunk=trunk, **settings)
    if config.select_by == "worst-group" and not dataset.attributes:
        raise InputError("--select-by worst-group needs the spurious attribute in metadata.csv")
    return dataset


# 2. Collages --------------------------------------------------------------------------------------


def cues_for(labels: np.ndarray, correlation: float, rng: np.random.Generator) -> np.ndarray:
    """A 0 or 1 for each label, equal to it in exactly that share of each class."""
    cues = 1 - labels
    for label in (0, 1):
        members = rng.permutation(np.flatnonzero(labels == label))
        cues[members[: round(correlation * len(members))]] = label
    return cues


def collage(top: np.ndarray, bottom: np.ndarray, labels: np.ndarray, cues: np.ndarray) -> Split:
    """Stack grey images (n, h, w) above colour images (n, h, w, 3)."""
    images = np.concatenate([top[..., None].repeat(3, axis=3), bottom], axis=1)
    inputs = torch.from_numpy(images).permute(0, 3, 1, 2)  # stays channels-last in memory
    return Split(inputs, torch.from_numpy(labels).long(), torch.from_numpy(cues).long())


def placed_grid(
    n: int, side: int, angles: np.ndarray, shift: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Pixel coordinates (n, side, side) from about -1 to 1, turned and shifted for each image."""
    steps = np.linspace(-1, 1, side, dtype=np.float32)
    dx, dy = rng.uniform(-shift, shift, (2, n, 1, 1)).astype(np.float32)
    x, y = steps[None, None, :] - dx, steps[None, :, None] - dy
    cos, sin = (f(angles).astype(np.float32).reshape(n, 1, 1) for f in (np.cos, np.sin))
    return x * cos + y * sin, y * cos - x * sin


def draw_bars(kinds: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    """The easy cue: a white bar on black, lying (0) or standing (1)."""
    angles = kinds * np.pi / 2 + rng.uniform(-0.2, 0.2, len(kinds))
    x, y = placed_grid(len(kinds), side, angles, 0.15, rng)
    return (((abs(x) < 0.7) & (abs(y) < 0.18)) * 255).astype(np.uint8)


def draw_figures(kinds: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    """The real cue: a ring (0) or a cross (1) of any size and angle, over a ghost of the other."""
    n = len(kinds)
    x, y = placed_grid(n, side, rng.uniform(0, np.pi, n), 0.3, rng)
    radius = rng.uniform(0.4, 0.7, (n, 1, 1))
    ring = abs(np.hypot(x, y) - radius) < 0.11
    cross = (np.minimum(abs(x), abs(y)) < 0.13) & (np.hypot(x, y) < 1.3 * radius)
    own = kinds.reshape(n, 1, 1) == 0
    share = rng.normal(0.735, 0.2, (n, 1, 1)).clip(0, 1).astype(np.float32)  # the ghost may win
    figure = share * np.where(own, ring, cross) + (1 - share) * np.where(own, cross, ring)
    ground = rng.uniform(0.1, 0.35, (n, 1, 1, 3)).astype(np.float32)
    noise = 0.06 * rng.standard_normal((n, side, side, 3), dtype=np.float32)
    return ((ground + 0.6 * figure[..., None] + noise).clip(0, 1) * 255).astype(np.uint8)


def shapes(correlation: float, seed: int) -> Dataset:
    """Synthetic 48 × 24 collages. Every image is drawn anew, so no split shares one."""

    def split(stream: int, n: int, agreement: float) -> Split:
        rng = np.random.default_rng([seed, stream])
        labels = rng.permutation(np.arange(n) % 2)
        figures = draw_figures(labels, 24, rng)
        cues = cues_for(labels, agreement, rng)
        return collage(draw_bars(cues, 24, rng), figures, labels, cues)

    return Dataset(
        source="shapes (synthetic, generated from the seed)",
        digest="shapes-1",
        classes=["ring", "cross"],
        attributes=["lying bar", "standing bar"],
        suggests=[0, 1],
        train=split(0, 4000, correlation),
        val=split(1, 400, 0.5),
        test=split(2, 1600, 0.5),
        id_test=split(2, 1600, correlation),  # the same figures under other bars
    )


def mnist_cifar(cache: Path, correlation: float, seed: int) -> Dataset:
    """A digit 0 or 1 above a car or a truck, 64 × 32. The label is the vehicle."""
    path = cache / "mnist-cifar.npz"
    if not path.exists():
        download_mnist_cifar(path)
    with reading(path), path.open("rb") as file, np.load(file) as stored:
        check_version(path, int(stored.get("version", 1)))
        source = str(stored.get("source", "a file of unrecorded origin"))
        digits, digit_labels, vehicles, labels = (
            np.concatenate([stored[f"train_{name}"], stored[f"test_{name}"]])
            for name in ("digits", "digit_labels", "vehicles", "vehicle_labels")
        )
        test_digit = np.arange(len(digits)) >= len(stored["train_digit_labels"])
        test_vehicle = np.arange(len(labels)) >= len(stored["train_vehicle_labels"])
        digits = np.pad(digits, ((0, 0), (2, 2), (2, 2)))
    digest = hashlib.sha256(vehicles.tobytes() + labels.tobytes()).hexdigest()[:16]
    if digest == JPEG_COPY:
        source = "a copy whose vehicles went through JPEG"

    # Every fifth test vehicle of each class validates. No seed moves this line, so that tuning
    # on some seeds never sees the test images of others.
    val_vehicle = np.zeros_like(test_vehicle)
    for label in (0, 1):
        val_vehicle[np.flatnonzero(test_vehicle & (labels == label))[::5]] = True
    rng = np.random.default_rng(seed)

    def deck(among: np.ndarray) -> list[list[int]]:
        return [
            rng.permutation(np.flatnonzero(among & (digit_labels == d))).tolist() for d in (0, 1)
        ]

    def split(among: np.ndarray, unused: list[list[int]], agreement: float) -> Split:
        cues = cues_for(labels[among].astype(np.int64), agreement, rng)
        if any((cues == d).sum() > len(unused[d]) for d in (0, 1)):
            raise InputError(f"{path} has too few digits to give each vehicle its own")
        dealt = [unused[cue].pop() for cue in cues]
        return collage(digits[dealt], vehicles[among], labels[among], cues)

    # MNIST's test set has too few zeros for both, so validation takes spare training digits.
    train_digits = deck(~test_digit)
    return Dataset(
        source=f"MNIST-CIFAR ({source})",
        digest=digest,
        classes=["car", "truck"],
        attributes=["digit 0", "digit 1"],
        suggests=[0, 1],
        train=split(~test_vehicle, train_digits, correlation),
        val=split(val_vehicle, train_digits, 0.5),
        test=split(test_vehicle & ~val_vehicle, deck(test_digit), 0.5),
        id_test=split(test_vehicle & ~val_vehicle, deck(test_digit), correlation),
    )


JPEG_COPY = "762a0cdc42a078df"  # the digest of the file behind this project's published figures


def download_mnist_cifar(path: Path) -> None:
    """Fetch both data sets through torchvision, and keep the classes that the collages use."""
    from torchvision.datasets import CIFAR10, MNIST  # slow to import, and needed once

    archives = {name: "MNIST/raw" for name, _ in MNIST.resources} | {CIFAR10.filename: "."}
    advice = f"Put {path.name} from another machine, or {', '.join(archives)}, in {path.parent}"
    arrays: dict[str, Any] = {"version": FORMAT_VERSION, "source": "lossless, through torchvision"}
    with downloading("MNIST and CIFAR-10", path.parent, advice) as scratch:
        (scratch / "MNIST/raw").mkdir(parents=True)
        for name, place in archives.items():
            if (path.parent / name).exists():
                shutil.copy(path.parent / name, scratch / place)
        for part in ("train", "test"):
            for name, source, wanted in (("digit", MNIST, (0, 1)), ("vehicle", CIFAR10, (1, 9))):
                full = source(scratch, train=part == "train", download=True)
                members = [np.flatnonzero(np.asarray(full.targets) == c) for c in wanted]
                arrays[f"{part}_{name}s"] = np.asarray(full.data)[np.concatenate(members)]
                sizes = [len(indices) for indices in members]
                arrays[f"{part}_{name}_labels"] = np.repeat([0, 1], sizes).astype(np.uint8)
    with writing(path) as file:
        np.savez_compressed(file, **arrays)


# 3. Folders ---------------------------------------------------------------------------------------

WATERBIRDS_URL = "https://nlp.stanford.edu/data/dro/waterbird_complete95_forest2water2.tar.gz"
WATERBIRDS_SHA256 = "56c51b77f7d17283ac97003d973e9107e8af9ceebffcb0c8be14d024f846f951"
COLUMNS = {
    "file": ("file", "filename", "img_filename", "path", "image"),
    "label": ("label", "y", "class"),
    "split": ("split",),
    "attribute": ("attribute", "spurious", "place"),
}
SPLITS = {
    "train": ("train", "training", "0"),
    "val": ("val", "valid", "validation", "1"),
    "test": ("test", "testing", "2"),
}
SPLIT_NAMES = {name: split for split, names in SPLITS.items() for name in names}
NO_VALUE = ("", "NaN", "n/a", "N/A", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?")
NOT_IMAGES = (".db", ".ini", ".txt", ".md", ".csv", ".json", ".xml")


class Entry(NamedTuple):
    file: Path
    label: str
    split: str
    attribute: str = ""


def waterbirds_folder(cache: Path) -> Path:
    """The unpacked images: `cache` itself, or a folder in it, downloaded if need be."""
    archive = cache / WATERBIRDS_URL.rsplit("/", 1)[1]
    unpacked = cache / archive.name.removesuffix(".tar.gz")
    for folder in (cache, unpacked):
        if (folder / "metadata.csv").exists():
            return folder
    advice = f"Put the file {WATERBIRDS_URL} in {cache}, or give the unpacked folder as --data"
    with downloading("Waterbirds", cache, advice) as scratch:
        if not archive.exists():
            print(f"Downloading {WATERBIRDS_URL} (490 MB)", file=sys.stderr)
            archive = scratch / archive.name
            urllib.request.urlretrieve(WATERBIRDS_URL, archive)
        if file_digest(archive) != WATERBIRDS_SHA256:
            raise InputError(f"{archive.name} has the wrong SHA-256")
        with tarfile.open(archive) as tar:
            tar.extractall(scratch, filter="data")
        (scratch / unpacked.name).rename(unpacked)
    return unpacked


def tidy(cell: str) -> str:
    """One spelling for what a spreadsheet shows alike: " 1.0" is "1"."""
    cell = unicodedata.normalize("NFKC", " ".join(cell.replace("\0", "").split()))
    whole, _, decimals = cell.replace(",", ".").partition(".")
    return whole if whole.isdecimal() and decimals in ("", "0", "00") else cell


def find_header(path: Path) -> tuple[dict[str, int], int, Any]:
    """Each column's position, the header's width, and a reader of the rows below the header."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text: save it as "CSV UTF-8"') from None
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for _, row in zip(range(20), rows, strict=False):  # a title may stand above the header
            names = [tidy(cell).lower().replace(" ", "_") for cell in row]
            found = {
                column: [i for i, name in enumerate(names) if name in spellings]
                for column, spellings in COLUMNS.items()
            }
            if found["file"] and found["label"] and found["split"]:
                for column, places in found.items():
                    if len(places) > 1:
                        both = " and ".join(repr(row[i]) for i in places)
                        raise InputError(f"{path}: {both} could each be the {column}; rename one")
                return {c: places[0] for c, places in found.items() if places}, len(row), rows
    wanted = "; ".join(" or ".join(COLUMNS[column]) for column in ("file", "label", "split"))
    raise InputError(
        f"{path} needs a header with three columns, separated by commas, semicolons or tabs: "
        + wanted
    )


def read_metadata(path: Path) -> list[Entry]:
    entries, problems = [], []
    lines: dict[Path, int] = {}
    with reading(path):
        columns, width, rows = find_header(path)
        for row in rows:
            if not "".join(row).strip():
                continue
            row += [""] * (width - len(row))
            cells = {column: tidy(row[i]) for column, i in columns.items()}
            file = path.parent / row[columns["file"]].strip().replace("\\", "/")
            split = SPLIT_NAMES.get(cells["split"].lower())
            empty = [column for column, cell in cells.items() if cell in NO_VALUE]
            if "".join(row[width:]).strip():
                problems.append(f"line {rows.line_num} has more cells than the header")
            elif empty:
                problems.append(f"line {rows.line_num} has no {' and no '.join(empty)}")
            elif split is None:
                problems.append(
                    f"line {rows.line_num}: {cells['split']!r} is not train, val or test"
                )
            elif lines.setdefault(file, rows.line_num) != rows.line_num:
                problems.append(f"line {rows.line_num} repeats the file of line {lines[file]}")
            else:
                entries.append(Entry(file, cells["label"], split, cells.get("attribute", "")))
            check_count(path, len(entries))
    refuse(f"{path} cannot be used", problems)
    return entries


def visible(folder: Path) -> list[Path]:
    """A folder's content, without what operating systems and editors leave behind."""
    return [
        path
        for path in sorted(folder.iterdir())
        if not path.name.startswith((".", "__MACOSX", "Icon\r"))
        and (path.is_dir() or path.suffix.lower() not in NOT_IMAGES)
    ]


def files_below(folder: Path) -> Iterator[Path]:
    for path in visible(folder):
        yield from files_below(path) if path.is_dir() else [path]


def read_class_folders(root: Path) -> list[Entry]:
    parts = [path for path in visible(root) if path.is_dir() and path.name.lower() in SPLIT_NAMES]
    if not parts:
        raise InputError(f"{root} holds neither metadata.csv nor train/, val/ and test/ folders")
    entries, problems = [], []
    for part in parts:
        for file in files_below(part):
            if file.parent == part:
                problems.append(f"{file} is in no class folder")
            label = tidy(file.relative_to(part).parts[0])
            entries.append(Entry(file, label, SPLIT_NAMES[part.name.lower()]))
            check_count(root, len(entries))
    refuse(f"{root} cannot be used", problems)
    return entries


def check_count(path: Path, count: int) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"{path} has more than {MAX_IMAGES:,} images, which is the limit")


def refuse(headline: str, problems: list[str]) -> None:
    if problems:
        more = [f"and {len(problems) - 100} more"] if len(problems) > 100 else []
        raise InputError("\n  ".join([f"{headline}:", *problems[:100], *more]))


def vocabulary(what: str, cells: Iterable[str]) -> list[str]:
    """The distinct values in order, numbers by their size."""
    values = sorted(set(cells) - {""}, key=lambda v: (len(v) if v.isdecimal() else math.inf, v))
    if len(values) > MAX_VALUES:
        raise InputError(
            f"The {what} has {len(values)} different values; the limit is {MAX_VALUES}"
        )
    spellings: dict[str, str] = {}
    for value in values:
        if (first := spellings.setdefault(value.casefold(), value)) != value:
            raise InputError(f"The {what} is spelled both {first!r} and {value!r}: keep one")
    return values


def check_splits(entries: list[Entry], classes: list[str], attributes: list[str]) -> None:
    """Refuse what cannot be trained or scored, and name what would make a figure misleading."""
    present = {(entry.split, entry.label, entry.attribute) for entry in entries}
    labels = {split: {label for s, label, _ in present if s == split} for split in SPLITS}
    if len(classes) < 2:
        raise InputError(
            f"At least two classes are needed, and the images have {classes or 'none'}"
        )
    if not labels["val"]:
        raise InputError(
            "There is no validation split. Sel chooses heads on labelled images in which the "
            "shortcut does not hold: put some in val/, or give them the split 'val' in metadata.csv"
        )
    if not labels["test"]:
        raise InputError("There is no test split: add test/, or the split 'test' in metadata.csv")
    untrained = [repr(label) for label in classes if label not in labels["train"]]
    refuse("These classes have no training image", untrained)
    for split in SPLITS:
        missing = [
            f"class {label!r}" + (f" with attribute {attribute!r}" if attribute else "")
            for label in classes
            for attribute in attributes or [""]
            if (split, label, attribute) not in present
        ]
        if missing:
            more = f" and {len(missing) - 10} more" if len(missing) > 10 else ""
            print(f"Note: {split} has no image of {'; '.join(missing[:10])}{more}", file=sys.stderr)


def image_folder(
    root: Path, cache: Path, size: int, crop: bool, trunk: nn.Module | None
) -> Dataset:
    """Read a folder that has a metadata.csv, or train/, val/ and test/ folders of class folders."""
    if not root.is_dir():
        raise InputError(f"--dataset {root} is not shapes, mnist-cifar, waterbirds or a folder")
    metadata = root / "metadata.csv"
    entries = read_metadata(metadata) if metadata.exists() else read_class_folders(root)
    entries.sort()
    classes = vocabulary("label", (entry.label for entry in entries))
    attributes = vocabulary("attribute", (entry.attribute for entry in entries))
    check_splits(entries, classes, attributes)
    if metadata.exists() and not attributes:
        names = " or ".join(COLUMNS["attribute"])
        print(f"Note: {metadata} has no column {names}, so groups are unknown", file=sys.stderr)

    files = [entry.file for entry in entries]
    contents = [file_digest(file) if file.is_file() else "missing" for file in files]
    rows = cached_rows(files, contents, cache, size, crop, trunk)
    labels = torch.tensor([classes.index(entry.label) for entry in entries])
    spurious = torch.tensor([(attributes or [""]).index(entry.attribute) for entry in entries])
    splits = {}
    for name in SPLITS:
        index = torch.tensor([i for i, entry in enumerate(entries) if entry.split == name])
        known = spurious[index] if attributes else None
        splits[name] = Split(
            replace(rows, index=index), labels[index], known, [files[i] for i in index], crop
        )

    # A value suggests the class that shows it most often for its size.
    counts = torch.zeros(len(classes), max(len(attributes), 1))
    for group, members in splits["train"].groups().items():
        counts[group] = len(members)
    suggests = (counts / counts.sum(1, keepdim=True)).argmax(0).tolist()[: len(attributes)]
    source = f"{root.resolve().name} (a folder of {len(files):,} images)"
    digest = text_digest([contents, [entry[1:] for entry in entries]])
    return Dataset(source, digest, classes, attributes, suggests, **splits)


def load_image(path: str | Path, size: int | tuple[int, int], crop: bool = False) -> Tensor:
    """A picture as a viewer shows it, resized whole to `size`: (3, height, width) in 0 to 1.

    `crop` keeps its proportions and only its centre, as is usual: 224 pixels out of 256.
    """
    height, width = (size, size) if isinstance(size, int) else size
    quiet = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
    with reading(Path(path)), quiet, Image.open(path) as stored:
        if stored.width * stored.height > MAX_PIXELS:
            raise InputError(f"{path} has more than {MAX_PIXELS:,} pixels, which is the limit")
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image, target = image.convert("RGB"), (width, height)
        image = ImageOps.fit(image, target, bleed=1 / 16) if crop else image.resize(target)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


@dataclass
class DiskRows:
    """Rows of an array on disk, read a batch at a time, so that memory does not grow with it."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    index: Tensor

    def __getitem__(self, which: Tensor | slice) -> Tensor:
        stored = np.memmap(self.path, self.dtype, "r", shape=self.shape)
        rows = self.index[which.cpu() if isinstance(which, Tensor) else which]
        return torch.from_numpy(stored[rows.numpy()])


@torch.no_grad()
def cached_rows(
    files: list[Path],
    contents: list[str],
    cache: Path,
    size: int,
    crop: bool,
    trunk: nn.Module | None,
) -> DiskRows:
    """Each image's pixels, or a frozen trunk's tokens for it, computed once and kept on disk.

    The file is bare rows, so its length says where an interrupted run goes on. Its name is a
    digest of all that the rows depend on, so it is never taken for other images or weights.
    """

    def encode(images: Tensor) -> np.ndarray:
        if trunk is None:
            return (images * 255).round().byte().numpy()
        return trunk(images.to(next(trunk.parameters()).device)).half().cpu().numpy()

    # One row shows the type and shape of all.
    sample = encode(torch.zeros(1, 3, size, size))
    weights = hashlib.sha256()
    for tensor in trunk.state_dict().values() if trunk else ():
        weights.update(tensor.cpu().numpy().tobytes())
    settings = [getattr(getattr(trunk, "config", None), name, None) for name in ("heads", "eps")]
    key = text_digest([contents, size, crop, weights.hexdigest(), settings])
    path = cache / f"rows-v{FORMAT_VERSION}-{key}.{sample.dtype}"
    done = path.stat().st_size // sample.nbytes if path.exists() else 0

    if done < len(files):
        cache.mkdir(parents=True, exist_ok=True)
        needed = (len(files) - done) * sample.nbytes
        if needed > shutil.disk_usage(cache).free:
            raise InputError(f"The cache in {cache} needs {needed / 1e9:.1f} GB free")
        check_images(files[done:])
        path.touch()
        with path.open("r+b") as file:
            file.seek(done * sample.nbytes)
            for start in progress("Caching images", range(done, len(files), 8)):
                images = torch.stack([load_image(f, size, crop) for f in files[start : start + 8]])
                file.write(encode(images).tobytes())
    shape = (len(files), *sample.shape[1:])
    return DiskRows(path, str(sample.dtype), shape, torch.arange(len(files)))


def check_images(files: list[Path]) -> None:
    """Decode every file, and name the bad ones together."""
    problems = []
    for file in progress("Checking images", files):
        try:
            load_image(file, 8)
        except InputError as error:
            problems.append(str(error))
    refuse(f"{len(problems)} of the images cannot be used", problems)


# 4. Stored files ----------------------------------------------------------------------------------


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def text_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a library raises on a bad file into a message that names the file."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
        raise InputError(f"{path} is truncated, damaged or of another kind ({cause})") from error


@contextmanager
def writing(path: Path) -> Iterator[io.BytesIO]:
    """Write a file whole or not at all: a kill or a full disk leaves the old one in place."""
    content = io.BytesIO()
    yield content
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        temporary.write_bytes(content.getbuffer())
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(f"Could not write {path}: {error.strerror}") from error
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def downloading(what: str, cache: Path, advice: str) -> Iterator[Path]:
    """A scratch folder that vanishes with any failure, which becomes one message."""
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(30)  # or a dead host would be awaited for ever
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache, prefix=".download-") as scratch:
            yield Path(scratch)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise InputError(f"Could not get {what}: {cause}. {advice}.") from error
    finally:
        socket.setdefaulttimeout(timeout)


def check_version(path: Path, version: int, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, newer than this program's {newest}: "
            "upgrade DiverseViT"
        )


def write_checkpoint(path: Path, **content: Any) -> None:
    with writing(path) as file:
        torch.save({"version": FORMAT_VERSION, **content}, file)


def read_checkpoint(path: Path) -> dict[str, Any]:
    with reading(path):
        content = torch.load(path, map_location="cpu", weights_only=True)
        check_version(path, content["version"])
    return content


def write_results(out: Path, results: dict[str, Any]) -> None:
    with writing(out / "results.json") as file:
        file.write(json.dumps(results, indent=1, allow_nan=False).encode())


def read_results(out: Path) -> dict[str, Any]:
    path = out / "results.json"
    with reading(path):
        results = json.loads(path.read_bytes())
        check_version(path, results["version"])
        lists = ("runs", "ceilings")
        return {
            **results,
            "config": dict(results["config"]),
            **{k: list(results[k]) for k in lists},
        }


# These change which runs are made, or where, and not what a run gives.
FREE_SETTINGS = ("dataset", "data", "out", "seed", "seeds", "device", "keep", "ceiling")


def default_out(dataset: str, preset: str, given: dict[str, Any]) -> str:
    """A folder of its own for each recipe: runs/shapes-quick, runs/shapes-quick-lam3.0."""
    flags = []
    for name in sorted(given.keys() - {"preset", *FREE_SETTINGS}):
        if isinstance(given[name], bool):
            flags.append(name if given[name] else f"no-{name}")
        else:
            flags.append(f"{name}{Path(str(given[name])).name}")
    return "runs/" + "-".join([Path(dataset).resolve().name, preset, *flags])


def open_results(out: Path, config: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """The results in `out` if they are of these settings and images, or new and empty ones."""
    about = {name: getattr(dataset, name) for name in ("source", "digest", "classes", "attributes")}
    about["val_size"] = len(dataset.val)
    about["id"] = "fresh images" if dataset.id_test else "reweighted"
    new = {"version": FORMAT_VERSION, "config": config, "data": about, "runs": [], "ceilings": []}
    trained = any(out.glob("seed*.pt"))
    if not (out / "results.json").exists():
        if trained:
            raise InputError(f"{out} holds checkpoints but no results.json: give another --out")
        return new
    results = read_results(out)
    if not (trained or results["runs"]):  # a start that came to nothing
        return new
    changes = [
        f"{flag(name)} {saved} there, {config.get(name)} now"
        for name, saved in results["config"].items()
        if name not in FREE_SETTINGS and saved != config.get(name)
    ]
    if results.get("data", {}).get("digest") != dataset.digest:
        changes.append("other images or labels")
    if changes:
        raise InputError(f"{out} holds other results ({'; '.join(changes)}): give another --out")
    return {**results, "config": config}


def saved_settings(out: str) -> dict[str, Any]:
    """The settings in `out`, for the one seed that its report shows."""
    folder = Path(out).expanduser()
    if not (folder / "results.json").exists():
        raise InputError(f"{out} holds no run: train first, then repeat its flags or its --out")
    return read_results(folder)["config"] | {"out": out, "device": "auto", "seeds": 1}


def find_run(results: dict[str, Any], seed: int, method: str) -> dict[str, Any]:
    """The record of a finished run, or an empty one."""
    runs = results["runs"] + results["ceilings"]
    return next((run for run in runs if (run["seed"], run["method"]) == (seed, method)), {})


def write_figure(path: Path, figure: Figure) -> None:
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a class may be named "$5_off"
    with writing(path) as file:
        figure.savefig(file, format="png", dpi=100)


# Hugging Face's names for the weights, and ours.
RENAMES = {
    "embeddings.cls_token": "trunk.cls",
    "embeddings.position_embeddings": "trunk.position",
    "embeddings.patch_embeddings.projection": "trunk.embed.0",
    "encoder.layer": "trunk.blocks",
    "attention.attention.query": "q",
    "attention.attention.key": "k",
    "attention.attention.value": "v",
    "attention.output.dense": "out",
    "intermediate.dense|mlp.fc1": "mlp.0",
    "output.dense|mlp.fc2": "mlp.2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
}


def read_pretrained(name: str, size: tuple[int, int]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The `ViTConfig` fields of a Hugging Face ViT or DINOv2, and its weights by our names."""
    try:
        from huggingface_hub import snapshot_download
        from safetensors.torch import load_file
    except ImportError:
        raise InputError(
            "A backbone needs the extra [pretrained]: pip install huggingface_hub safetensors"
        ) from None
    folder = Path(name).expanduser()
    names = ["config.json", "preprocessor_config.json", "model.safetensors"]
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(name, allow_patterns=names))
        except Exception as error:
            raise InputError(
                f"Could not get the model {name}: {' '.join(str(error).split())} "
                f"Put its {', '.join(names)} in a folder, and give that as --backbone."
            ) from error
    with reading(folder / names[0]):
        stored = json.loads((folder / names[0]).read_bytes())
        kind = stored["model_type"], stored["hidden_act"], stored.get("use_swiglu_ffn", False)
        if kind not in (("vit", "gelu", False), ("dinov2", "gelu", False)):
            raise InputError(f"{name} is neither a ViT nor a DINOv2 with a plain GELU MLP")
        dim, heads = stored["hidden_size"], stored["num_attention_heads"]
        shape = {
            "patch_size": stored["patch_size"],
            "dim": dim,
            "depth": stored["num_hidden_layers"],
            "heads": heads,
            "head_dim": dim // heads,
            "mlp_dim": dim * stored["mlp_ratio"]
            if "mlp_ratio" in stored
            else stored["intermediate_size"],
            "qkv_bias": stored.get("qkv_bias", True),
            "eps": stored["layer_norm_eps"],
        }
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    if stored["model_type"] == "dinov2":
        pixels = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    if (folder / names[1]).exists():  # a model saved without it has its family's usual values
        with reading(folder / names[1]):
            pixels |= json.loads((folder / names[1]).read_bytes())
    shape |= {"mean": tuple(pixels["image_mean"]), "std": tuple(pixels["image_std"])}
    with reading(folder / names[2]):
        weights = adapted(load_file(folder / names[2]), size, shape["patch_size"])
    return shape | {"image_size": size}, {renamed(key): weights[key] for key in weights}


def renamed(key: str) -> str:
    for theirs, ours in RENAMES.items():
        key = re.sub(theirs, ours, key)
    return key


def adapted(stored: dict[str, Tensor], size: tuple[int, int], patch: int) -> dict[str, Tensor]:
    """Weights for images of this size, in a ViT that has no layer scale."""
    if size[0] % patch or size[1] % patch:
        raise InputError(f"--image-size must be a multiple of this model's patch size, {patch}")
    weights = {k.removeprefix("vit.").removeprefix("dinov2."): v.float() for k, v in stored.items()}
    # Positions were learnt on a square grid, which is resized as a picture would be.
    cls, grid = weights["embeddings.position_embeddings"].tensor_split([1], dim=1)
    grid = grid.mT.unflatten(2, (math.isqrt(grid.shape[1]), -1))
    grid = nn.functional.interpolate(grid, [side // patch for side in size], mode="bicubic")
    weights["embeddings.position_embeddings"] = torch.cat([cls, grid.flatten(2).mT], dim=1)
    # DINOv2 scales each channel after these two linear maps, which can do that themselves.
    for linear, scale in (("attention.output.dense", "layer_scale1"), ("mlp.fc2", "layer_scale2")):
        for key in weights:
            block, _, kind = key.partition(linear)
            if kind and (factor := weights.get(f"{block}{scale}.lambda1")) is not None:
                weights[key] = (weights[key].t() * factor).t()
    return weights


# 5. Terminal --------------------------------------------------------------------------------------

MODEL_SETTINGS = ("patch_size", "stem", "dim", "depth", "heads", "head_dim")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_flags(kind: Any, configure: Any, argv: Sequence[str] | None) -> dict[str, Any]:
    """One flag for each field of the dataclass `kind`. Returns those that were given."""
    parser = argparse.ArgumentParser(
        description="Train a ViT with and without L_Div on data with a shortcut, and prune it.",
        argument_default=argparse.SUPPRESS,
    )
    recipes = {name: configure(dataset=name) for name in (*COLLAGES, "waterbirds")}
    for field in fields(kind):
        defaults = [str(field.default or "none") if field.type == "str" else str(field.default)]
        defaults += [
            f"{getattr(recipe, field.name)} for {name}"
            for name, recipe in recipes.items()
            if getattr(recipe, field.name) != field.default and field.name not in ("dataset", "out")
        ]
        how: dict[str, Any] = {"type": type(field.default), "choices": field.metadata["among"]}
        if isinstance(field.default, bool):
            how = {"action": argparse.BooleanOptionalAction}
        meaning = f"{field.metadata['help']} (default: {', '.join(defaults)})"
        parser.add_argument(flag(field.name), help=meaning, **how)
    return vars(parser.parse_args(argv))


def check_settings(config: Any) -> None:
    """Hold each field of a dataclass to the `least` or `among` of its metadata."""
    for field in fields(config):
        value, least, among = (
            getattr(config, field.name),
            *map(field.metadata.get, ("least", "among")),
        )
        if least is not None and not least <= value < 2**31:
            raise InputError(f"{flag(field.name)} must be from {least} to {2**31 - 1}, not {value}")
        if among and value not in among:
            raise InputError(f"{flag(field.name)} must be one of {', '.join(among)}, not {value}")


def refuse_unused(recipe: dict[str, Any], given: dict[str, Any]) -> None:
    """A setting that would change nothing is a misunderstanding, and its results would mislead."""
    if recipe.get("dataset", "shapes") in COLLAGES:
        unused, reason = (
            ["backbone", "image_size", "crop"],
            "to folders of images and to waterbirds",
        )
    else:
        unused, reason = ["correlation", "ceiling"], "to shapes and mnist-cifar"
    if recipe.get("backbone") and not any(given.get(name) for name in unused):
        unused, reason = [*MODEL_SETTINGS, "augment"], "without a backbone"
        given = given | {"augment": recipe["augment"]}
    if recipe.get("backbone") and (preset := given.get("preset", "quick")) != "quick":
        raise InputError(f"--preset {preset} trains from scratch, and is no recipe for a backbone")
    for name in unused:
        if given.get(name):
            raise InputError(f"{flag(name)} applies only {reason}")


def pick_device(name: str) -> torch.device:
    """The device of that name or, for "auto", the fastest that there is."""
    present = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    present = ["cuda"] * torch.cuda.is_available() + present
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name != "auto" and name not in present:
        raise InputError(f"--device {name} is not available; this machine has {', '.join(present)}")
    return torch.device(present[0] if name == "auto" else name)


def chosen_heads(text: str) -> tuple[int, ...]:
    """The heads that a person typed: "0,2" or "2 0"."""
    words = text.strip("[] ").replace(",", " ").split()
    if not words or not all(word.isdecimal() for word in words):
        raise InputError(f"--keep takes head numbers such as 0,2, not {text!r}")
    return tuple(sorted({int(word) for word in words}))


def spread(values: Sequence[float]) -> str:
    """The mean and, of several values, their sample standard deviation."""
    mean = f"{statistics.fmean(values):.1f}"
    return f"{mean} ± {statistics.stdev(values):.1f}" if len(values) > 1 else mean


def interval(differences: Sequence[float]) -> str:
    """The mean of paired differences and, of several, its 95% interval by Student's t."""
    n, mean = len(differences), statistics.fmean(differences)
    if n == 1:
        return f"{mean:+.1f}"
    t = torch.arange(0.00005, 13, 0.0001, dtype=torch.float64)
    area = torch.distributions.StudentT(n - 1).log_prob(t).exp().cumsum(0) * 0.0001
    half = t[area < 0.475][-1].item() * statistics.stdev(differences) / math.sqrt(n)
    return f"{mean:+.1f} [{mean - half:+.1f}, {mean + half:+.1f}]"


def format_table(results: dict[str, Any], lines: list[Any]) -> str:
    """Lay out lines of (name, each seed's row, each seed's Div − ERM, what the selection saw)."""
    config, first = results["config"], lines[0][1]
    titles = {"id": "ID", "ood": "OOD", "worst_group": "worst group"}
    columns = [key for key in titles if key in first[0]]
    one = len(first) == 1
    cells = [["", *(titles[key] for key in columns), "Div - ERM", "heads", "selection saw"]]
    for name, rows, gains, saw in lines:
        figures = [spread([row[key] for row in rows]) for key in columns]
        if name == "Ceiling":
            figures[0] = ""  # its ID is at another correlation
        mean_kept = f"{statistics.fmean(len(row['keep']) for row in rows):.1f}"
        kept = ",".join(map(str, rows[0]["keep"])) if one else mean_kept
        cells.append([name, *figures, interval(gains) if gains else "", kept, saw])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    text.insert(5, "")  # below the paper's four rows

    seeds = f"seeds {config['seed']} to {config['seed'] + len(first) - 1}"
    seeds = f"seed {config['seed']}" if one else f"{seeds}, mean ± standard deviation"
    notes = ["OOD: the plain mean over the test images."]
    if "id" in columns and results["data"]["id"] == "reweighted":
        notes += ["ID: the test groups' accuracies, weighted by their sizes in training."]
    elif "id" in columns:
        notes += [f"ID: the same with the shortcut, at correlation {config['correlation']}."]
    by = "worst-group" if config["select_by"] != "mean" else "plain"
    notes += [f"Sel (one head) and subset: the best {by} accuracy on the validation split."]
    if one:
        notes += ["Div - ERM: in OOD accuracy. One seed is mostly noise: try --seeds 10."]
    else:
        notes += ["Div - ERM: in OOD accuracy, paired by seed, with its 95% interval."]
    if lines[-1][0] == "Ceiling":
        notes += ["Ceiling: ERM, all heads, trained without the shortcut (correlation 0.5)."]
    heading = f"{results['data']['source']}\nTest accuracy in %, {seeds}"
    return "\n".join([heading, "", *text, "", *notes])


def progress(label: str, items: Sequence[Any]) -> Iterator[Any]:
    """Yield the items, with a line on stderr that shows the share done and the time left."""
    live = sys.stderr.isatty()  # a log gets a line now and then, a terminal one that moves
    start = shown = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - shown > (0.2 if live else 5):
            minutes, seconds = divmod(round((now - start) / done * (len(items) - done)), 60)
            line = f"{label}: {done / len(items):.0%}, {minutes}:{seconds:02} left"
            print(f"{line:<60}", end="\r" if live else "\n", file=sys.stderr, flush=True)
            shown = now
    if live:
        print(" " * 60, end="\r", file=sys.stderr)


@contextmanager
def plain_errors() -> Iterator[None]:
    """For commands: end with the message alone when the fault is not the program's."""
    try:
        yield
    except (InputError, OSError, FloatingPointError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from what was finished.", file=sys.stderr)
        sys.exit(130)


# 6. Command ---------------------------------------------------------------------------------------


def draw_groups(dataset: Dataset) -> Figure:
    """Figure 3: training samples of each group (the first 12), with its size in each split."""
    from matplotlib.figure import Figure

    groups = list(dataset.train.groups().items())[:12]
    others = {"val": dataset.val.groups(), "test": dataset.test.groups()}
    figure = Figure(figsize=(8, 0.5 + 1.4 * len(groups)), layout="constrained")
    figure.suptitle(dataset.source, parse_math=False)
    rows = figure.subplots(len(groups), 9, squeeze=False, width_ratios=[3] + [1] * 8)
    for (group, members), axes in zip(groups, rows, strict=True):
        lines = [dataset.group_name(*group), f"train: {len(members):,}"]
        lines += [f"{name}: {len(sizes.get(group, ())):,}" for name, sizes in others.items()]
        axes[0].text(0, 0.5, "\n".join(lines), va="center", parse_math=False)
        for axis, i in zip(axes[1:], members.tolist(), strict=False):
            axis.imshow(dataset.train.picture(i))
        for axis in axes:
            axis.axis("off")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description="Build a data set's cache, and draw samples of each group with their counts.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add: Callable[..., object] = parser.add_argument
    add("--dataset", default="shapes", help="shapes (synthetic), mnist-cifar, waterbirds, a folder")
    add("--data", default=CACHE, help="the folder for downloads and caches")
    add("--correlation", type=float, default=0.9, help="how often the easy cue agrees in training")
    add("--seed", type=int, default=0, help="the seed of the collages")
    add("--out", default="runs", help="the folder for samples.png")
    args = parser.parse_args(argv)
    with plain_errors():
        if args.seed < 0:
            raise InputError("--seed must be at least 0")
        dataset = load(args.dataset, args.data, correlation=args.correlation, seed=args.seed)
        print(dataset.source)
        for name in SPLITS:
            for group, members in getattr(dataset, name).groups().items():
                print(f"{name:<6}{len(members):>7,}  {dataset.group_name(*group)}")
        path = Path(args.out).expanduser() / "samples.png"
        write_figure(path, draw_groups(dataset))
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
