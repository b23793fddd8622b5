"""The data of DiverseViT: images in which an easy cue, the shortcut, stands above the real one.

    1. Splits     what a data set looks like to the method
    2. Collages   `shapes` (synthetic) and MNIST-CIFAR
    3. Figure 3   samples of each group: `python data.py`
    4. The door   files, and the way to the tool in extras/. Not part of the paper

A *group* is a class together with a value of the spurious attribute: "truck under a 0".
"""

from __future__ import annotations

import hashlib
import importlib
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CACHE = "~/.cache/diversevit"

# 1. Splits ----------------------------------------------------------------------------------------


@dataclass
class Split:
    """Images with their labels and, where it is known, their spurious attribute."""

    inputs: Tensor  # (n, C, height, width), in bytes
    labels: Tensor  # (n,)
    spurious: Tensor | None = None  # (n,)
    files: Sequence[Path] = ()  # for photos: where each came from
    crop: bool = False  # and whether only its centre was kept

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, index: Tensor | slice, augment: torch.Generator | None = None) -> Tensor:
        """Some inputs as float32, pixels in 0 to 1. With a generator, they are `augmented`."""
        rows = self.inputs[index]
        rows = rows if augment is None else augmented(rows, augment)
        return rows.float().div_(255) if rows.dtype == torch.uint8 else rows.float()

    def picture(self, i: int) -> np.ndarray:
        """Image i for `imshow`."""
        return self.batch(slice(i, i + 1))[0].expand(3, -1, -1).permute(1, 2, 0).cpu().numpy()

    def to(self, device: torch.device) -> Split:
        return replace(self, inputs=self.inputs.to(device))

    def subset(self, index: Tensor) -> Split:
        spurious = None if self.spurious is None else self.spurious[index]
        return Split(self.inputs[index], self.labels[index], spurious)

    def sample(self, n: int, seed: int = 0) -> Split:
        """At most n of the images, drawn at random."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return self.subset(order[:n].sort().values)

    def accuracy(self, logits: Tensor, by: str = "mean") -> float:
        """In percent: of all images ("mean"), of the "worst-group", or of groups ("balanced")."""
        right = logits.argmax(dim=1) == self.labels
        if by == "mean":
            return 100 * int(right.sum()) / len(self)
        shares = self.group_means(right)
        return 100 * (shares.min() if by == "worst-group" else shares.mean()).item()

    def group_means(self, values: Tensor) -> Tensor:
        """The mean in each group, in the order of `groups`."""
        spurious = torch.zeros_like(self.labels) if self.spurious is None else self.spurious
        group = self.labels * (spurious.max() + 1) + spurious
        sizes = group.bincount()
        return (group.bincount(values.double()) / sizes)[sizes > 0]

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

    @staticmethod
    def of(train: Any, val: Any, test: Any, **options: Any) -> Dataset:
        """From PyTorch data sets that yield (image, label) or (image, label, group)."""
        return tool("tensors").dataset_of(train, val, test, **options)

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
    """A shuffled batch shifted by up to 2 pixels each way over black, every other one mirrored."""
    down, right = torch.randint(-2, 3, (2,), generator=generator).tolist()
    pixels = images.permute(0, 2, 3, 1)  # channels last, as the stem likes
    pixels = F.pad(pixels, (0, 0, right, -right, down, -down))  # a negative width cuts
    pixels[::2] = pixels[::2].flip(2)
    return pixels.permute(0, 3, 1, 2)


# 2. Collages --------------------------------------------------------------------------------------


def collages(name: str, cache: str | Path, correlation: float, seed: int) -> Dataset:
    """Either set. In a share `correlation` of its training images, the easy cue gives the label."""
    if not 0 <= correlation <= 1:
        raise InputError(f"The correlation must be between 0 and 1, not {correlation}")
    if name == "shapes":
        return shapes(correlation, seed)
    if name == "mnist-cifar":
        return mnist_cifar(Path(cache).expanduser(), correlation, seed)
    raise InputError(f"The collages are 'shapes' and 'mnist-cifar', not {name!r}")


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
    from torchvision.datasets import CIFAR10, MNIST, utils  # slow to import, and needed once

    archives = {Path("MNIST/raw", name): md5 for name, md5 in MNIST.resources}
    archives[Path(CIFAR10.filename)] = CIFAR10.tgz_md5
    names = ", ".join(archive.name for archive in archives)
    advice = f"Put {path.name} from another machine, or {names}, in {path.parent}"
    arrays: dict[str, Any] = {"version": 1, "source": "lossless, through torchvision"}
    with downloading("MNIST and CIFAR-10", path.parent, advice) as scratch:
        (scratch / "MNIST/raw").mkdir(parents=True)
        for archive in archives:
            if (path.parent / archive.name).exists():
                shutil.copy(path.parent / archive.name, scratch / archive)
        try:
            for part in ("train", "test"):
                for name, kind, wanted in (("digit", MNIST, (0, 1)), ("vehicle", CIFAR10, (1, 9))):
                    full = kind(scratch, train=part == "train", download=True)
                    members = [np.flatnonzero(np.asarray(full.targets) == c) for c in wanted]
                    arrays[f"{part}_{name}s"] = np.asarray(full.data)[np.concatenate(members)]
                    sizes = [len(indices) for indices in members]
                    arrays[f"{part}_{name}_labels"] = np.repeat([0, 1], sizes).astype(np.uint8)
        except BaseException:
            for archive, md5 in archives.items():  # the finished ones serve the next try
                if utils.check_integrity(scratch / archive, md5):
                    (scratch / archive).replace(path.parent / archive.name)
            raise
        np.savez_compressed(scratch / path.name, **arrays)
        (scratch / path.name).replace(path)


# 3. Figure 3 --------------------------------------------------------------------------------------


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


# 4. The door --------------------------------------------------------------------------------------


class InputError(ValueError):
    """A setting or a file that cannot be used. The commands print it without a traceback."""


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


def check_version(path: Path, version: int, newest: int = 1) -> None:
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, newer than this program's {newest}: "
            "upgrade DiverseViT"
        )


TOOL = Path(__file__).parent / "extras" / "experiment"
INSTALL = "needs the rest of DiverseViT: pip install its clone, and use that in place of this copy"


def tool(module: str) -> Any:
    if not TOOL.exists():
        raise InputError(f"This {INSTALL}")
    return importlib.import_module(f"extras.experiment.{module}")


def from_tool(module: str, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    if not TOOL.exists():
        raise AttributeError(f"{name} is not in the two files. If it is the tool's, it {INSTALL}")
    return getattr(tool(module), name)


__all__ = ["Dataset", "InputError", "Split", "draw_groups"]
__all__ += ["load", "load_image"]  # the tool's

if TYPE_CHECKING:
    from extras.experiment.data_door import *


def __getattr__(name: str) -> Any:
    """The tool's names, such as `load`, are fetched on first use."""
    return from_tool("data_door", name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if __name__ == "__main__":
    if TOOL.exists():
        tool("samples").main()
    elif sys.argv[1:]:
        sys.exit(f"Error: a flag {INSTALL}")
    else:
        draw_groups(shapes(0.9, 0)).savefig("samples.png")
        print("Wrote samples.png")
