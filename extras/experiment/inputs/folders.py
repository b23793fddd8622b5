"""A folder of labelled images as a `Dataset`, cached on disk."""

import itertools
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import filelock
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import diversevit as dv
from diversevit import data

from ..files import file_digest, reading, text_digest, weights_digest
from . import images
from .labels import OwnDataset, checked, leaks
from .listing import SPLITS, list_images, tidy

VERSION = 1  # of the caches


@dataclass
class DiskRows:
    """Rows of an array on disk, read a batch at a time to spare memory."""

    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]  # of the whole array
    index: Tensor

    def __getitem__(self, which: Tensor | slice) -> Tensor:
        stored = np.memmap(self.path, self.dtype, "r", shape=self.shape)
        rows = self.index[which.cpu() if isinstance(which, Tensor) else which]
        return torch.from_numpy(stored[rows.numpy()])


@dataclass(kw_only=True)
class FolderSplit(data.Split):
    inputs: DiskRows  # type: ignore[assignment]
    files: list[Path] = field(repr=False)
    contents: dict[Path, str] = field(repr=False)  # each file's digest
    crop: bool

    def picture(self, i: int) -> np.ndarray:
        pixels, _ = images.decode(self.files[i], 224, self.crop)
        return pixels.permute(1, 2, 0).numpy() / 255

    def to(self, device: torch.device) -> "FolderSplit":
        return self


def content(file: Path) -> str:
    """Its digest. A 32-bit image's is marked: older caches hold it at other levels."""
    try:
        with reading(file), Image.open(file) as stored:
            mark = "+levels" if stored.mode in images.OPEN_RANGE else ""
        return file_digest(file) + mark
    except data.InputError:
        return "unreadable"  # decoding will say why


def cache_key(
    contents: list[str], size: tuple[int, int], crop: bool, trunk: nn.Module | None
) -> str:
    """A digest of all that the rows depend on, but for the trunk's code."""
    side = size[0] if size[0] == size[1] else size
    config = getattr(trunk, "config", None)
    settings = [getattr(config, name, None) for name in ("heads", "eps")]
    return text_digest([contents, side, crop, weights_digest(trunk), settings])


@torch.no_grad()
def cached_rows(
    contents: dict[Path, str],
    cache: Path,
    size: tuple[int, int],
    crop: bool,
    trunk: nn.Module | None,
) -> tuple[Path, np.dtype, tuple[int, ...]]:
    """The file is bare rows, so its length says where an interrupted run goes on."""

    def encode(pixels: Tensor) -> np.ndarray:
        if trunk is None:
            return pixels.numpy()
        device = next(trunk.parameters(), pixels).device
        with dv.evaluating(trunk):  # in float32: bfloat16 moves the tokens too far
            return trunk(pixels.to(device) / 255).half().cpu().numpy()

    def finished() -> int:
        return path.stat().st_size // row.nbytes if path.exists() else 0

    def holds() -> bool:
        """An edit to the trunk changes its tokens, and a comment does not."""
        if trunk is None or not finished():
            return True
        first = files[: min(finished(), 2)]
        fresh = encode(torch.stack([images.decode(x, size, crop)[0] for x in first]))
        stored = np.fromfile(path, row.dtype, fresh.size)
        return np.allclose(stored, fresh.ravel(), rtol=2e-3, atol=2e-3)

    files = list(contents)
    row = encode(torch.zeros(1, 3, *size, dtype=torch.uint8))
    key = cache_key(list(contents.values()), size, crop, trunk)
    path = cache / f"rows-v{VERSION}-{key}.{row.dtype}"
    numbers = itertools.count(1)
    while not holds():
        path = cache / f"rows-v{VERSION}-{key}-{next(numbers)}.{row.dtype}"
    if finished() < len(files):
        cache.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache / f".{key}.lock"):
            done = finished()  # another command may have done some meanwhile
            needed = (len(files) - done) * row.nbytes
            if needed > shutil.disk_usage(cache).free:
                room = f"{needed / 1e9:.1f} GB free"
                raise data.InputError(f"The cache in {cache} needs {room}")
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
            crop=crop,
        )

    source = f"{root.resolve().name} (a folder of {len(entries):,} images)"
    warnings = leaks(entries, [contents[entry.file] for entry in entries])
    train, val, test = map(split, SPLITS)
    return OwnDataset(source, classes, attributes, train, val, test, warnings=warnings)
