"""The checks that all labelled images pass, and a folder of them as a `Dataset` cached on disk."""

import hashlib
import math
import shutil
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import filelock
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from diversevit import data

from . import images, store
from .listing import SPLITS, Entry, list_images, tidy
from .terminal import note, refuse, some

MAX_VALUES = 200  # of the label, and of the spurious attribute


@dataclass
class OwnDataset(data.Dataset):
    warnings: list[str] = field(default_factory=list)  # for below the table


def rank(value: str) -> tuple[float, str]:
    """Numbers sort by their size, and words after them."""
    with suppress(ValueError):
        return float(value) if any(map(str.isdigit, value)) else math.inf, value
    return math.inf, value


def vocabulary(what: str, cells: set[str], where: object) -> list[str]:
    """The distinct values, in order."""
    spellings = defaultdict(set)
    for cell in cells - {""}:
        spellings[tidy(cell)].add(cell.strip())
    values, firsts = sorted(spellings, key=rank), dict[object, str]()
    if len(values) > MAX_VALUES:
        count = f"{len(values)} different values; the limit is {MAX_VALUES}"
        raise data.InputError(f"{where}: the {what} has {count}")
    for value in values:
        if (first := firsts.setdefault(value.casefold(), value)) != value:
            raise data.InputError(f"{where}: the {what} is both {first!r} and {value!r}: keep one")
        if (size := rank(value)[0]) < math.inf and firsts.setdefault(size, value) != value:
            note(f"{firsts[size]!r} and {value!r} are read as two values of the {what}")
        if len(spellings[value]) > 1:
            note(f"{some(map(repr, sorted(spellings[value])))} are read as one {what}, {value!r}")
    return values


def checked(entries: list[Entry], where: object, third: str) -> tuple[list[str], list[str]]:
    """The classes and attribute values, unless these images cannot be trained on and scored."""
    trained = [e.attribute for e in entries if e.split == "train" and e.attribute]
    distinct = len(set(trained))
    if 1 < distinct == len(trained) or (distinct > 10 and 2 * distinct >= len(trained)):
        raise data.InputError(
            f"{where}: the {third} is no attribute, but has {distinct} values in {len(trained)} "
            "training images, as an index or a file's name would. Leave it out"
        )
    classes = vocabulary("label", {e.label for e in entries}, where)
    attributes = vocabulary("attribute", {e.attribute for e in entries}, where)
    present = {(e.split, tidy(e.label), tidy(e.attribute)) for e in entries}
    if attributes and (lacking := [e.file for e in entries if not e.attribute]):
        raise data.InputError(f"Some images have an attribute, but not {some(lacking)}")
    if len(classes) < 2:
        raise data.InputError(f"At least two classes are needed, and {where} has {classes}")
    if len({group[1:] for group in present}) == len(attributes) > len(classes):
        raise data.InputError(
            f"{where}: each value of the {third} occurs with one class only. Give the spurious "
            "attribute alone, not its pairing with the class"
        )
    for split, use in (("val", "Sel chooses heads"), ("test", "Models are scored")):
        if all(e.split != split for e in entries):
            raise data.InputError(
                f"{where} has no {split} split. {use} on labelled images that were not trained "
                f"on: put some in {split}/, or give them the split '{split}' in metadata.csv"
            )
    untrained = set(classes) - {label for split, label, _ in present if split == "train"}
    refuse(f"In {where}, these classes have no training image", sorted(map(repr, untrained)))
    for split in SPLITS:
        absent = [
            (y, a) for y in classes for a in attributes or [""] if (split, y, a) not in present
        ]
        if names := [f"class {y!r}" + f" with attribute {a!r}" * bool(a) for y, a in absent]:
            note(f"{split} has no image of {some(names, 10, '; ')}")
    return classes, attributes


def leaks(entries: list[Entry], contents: Iterable[object]) -> list[str]:
    """A warning if one image, known by the digest of its content, is in two splits."""
    places: dict[object, dict[str, str]] = defaultdict(dict)
    for entry, content in zip(entries, contents, strict=True):
        places[content].setdefault(entry.split, str(entry.file))
    shared = some((" = ".join(x.values()) for x in places.values() if len(x) > 1), 5, "; ")
    if shared:
        note(warning := f"The same image is in two splits, which flatters the scores: {shared}.")
    return [warning] if shared else []


class Tokens(Tensor):
    """A trunk's output, marked as such, so that a pretrained model can take it for its images."""


@dataclass
class DiskRows:
    """Rows of an array on disk, read a batch at a time, so that memory does not grow with it."""

    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]  # of the whole array
    index: Tensor

    def __getitem__(self, which: Tensor | slice) -> Tensor:
        stored = np.memmap(self.path, self.dtype, "r", shape=self.shape)
        rows = self.index[which.cpu() if isinstance(which, Tensor) else which]
        found = torch.from_numpy(stored[rows.numpy()])
        return found if self.dtype == np.uint8 else found.as_subclass(Tokens)


@dataclass(kw_only=True)
class FolderSplit(data.Split):
    inputs: DiskRows  # type: ignore[assignment]
    files: list[Path] = field(repr=False)
    contents: dict[Path, str] = field(repr=False)  # each file's digest
    size: tuple[int, int]
    crop: bool

    def picture(self, i: int) -> np.ndarray:
        return images.decode(self.files[i], 224, self.crop)[0].permute(1, 2, 0).numpy() / 255

    def pixels(self, index: slice) -> Tensor:
        """Some images from their files, as float32 in 0 to 1, whatever the cache holds."""
        found = [images.decode(file, self.size, self.crop)[0] for file in self.files[index]]
        return torch.stack(found) / 255

    def to(self, device: torch.device) -> "FolderSplit":
        return self


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with store.reading(path), path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def content(file: Path) -> str:
    """Its digest. That of a 32-bit image is marked: older caches hold those at other levels."""
    with suppress(Exception), Image.open(file) as stored:
        return file_digest(file) + "+levels" * (stored.mode in images.OPEN_RANGE)
    return "unreadable"  # decoding will say why


@torch.no_grad()
def cached_rows(
    contents: dict[Path, str],
    cache: Path,
    size: tuple[int, int],
    crop: bool,
    trunk: nn.Module | None,
) -> tuple[Path, np.dtype, tuple[int, ...]]:
    """The file is bare rows, so its length says where an interrupted run goes on. Its name is a
    digest of all that the rows depend on, so it is never taken for other images or weights.
    """

    def encode(pixels: Tensor) -> np.ndarray:  # in float32: bfloat16 moves the tokens too far
        if trunk is None:
            return pixels.numpy()
        return trunk(pixels.to(next(trunk.parameters(), pixels).device) / 255).half().cpu().numpy()

    def finished() -> int:
        return path.stat().st_size // row.nbytes if path.exists() else 0

    files, row = list(contents), encode(torch.zeros(1, 3, *size, dtype=torch.uint8))
    side, weights = size[0] if size[0] == size[1] else size, store.weights_digest(trunk)
    settings = [getattr(getattr(trunk, "config", None), name, None) for name in ("heads", "eps")]
    key = store.text_digest([list(contents.values()), side, crop, weights, settings])
    path = cache / f"rows-v{store.VERSION}-{key}.{row.dtype}"
    if finished() < len(files):
        cache.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache / f".{key}.lock"):
            done = finished()  # another command may have done some while this one waited
            if (needed := (len(files) - done) * row.nbytes) > shutil.disk_usage(cache).free:
                raise data.InputError(f"The cache in {cache} needs {needed / 1e9:.1f} GB free")
            if trunk is not None:  # which is slow, so find the bad files first
                list(images.sound("Checking images", files[done:], 8, False))
            path.touch()
            with path.open("r+b") as file:
                file.seek(done * row.nbytes)
                for pixels in images.sound("Caching images", files[done:], size, crop):
                    file.write(encode(pixels).tobytes())
    return path, row.dtype, (len(files), *row.shape[1:])


def image_folder(
    root: Path, cache: Path, size: tuple[int, int], crop: bool, trunk: nn.Module | None
) -> data.Dataset:
    entries = sorted(list_images(root))
    classes, attributes = checked(entries, root, "attribute column")
    contents = {entry.file: content(entry.file) for entry in entries}
    array = cached_rows(contents, cache, size, crop, trunk)
    rows = {file: i for i, file in enumerate(contents)}

    def split(name: str) -> FolderSplit:
        own = [entry for entry in entries if entry.split == name]
        known = [attributes.index(tidy(e.attribute)) for e in own if attributes]
        return FolderSplit(
            inputs=DiskRows(*array, torch.tensor([rows[e.file] for e in own])),
            labels=torch.tensor([classes.index(tidy(e.label)) for e in own]),
            spurious=torch.tensor(known) if known else None,
            files=[e.file for e in own],
            contents=contents,
            size=size,
            crop=crop,
        )

    source = f"{root.resolve().name} (a folder of {len(entries):,} images)"
    warnings = leaks(entries, [contents[entry.file] for entry in entries])
    train, val, test = map(split, SPLITS)
    return OwnDataset(source, classes, attributes, train, val, test, warnings=warnings)
