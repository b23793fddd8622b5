"""A folder's pixels, or a frozen trunk's tokens for them: computed once, and kept on disk."""

from __future__ import annotations

import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import filelock
import numpy as np
import torch
from torch import Tensor, nn

import data
from diversevit import Trunk
from extras.experiment import fast, images, store
from extras.experiment.terminal import note, progress, refuse, some

CHUNK = 8


class Tokens(Tensor):
    """A trunk's output, marked as such, so that a pretrained model can take it for its images."""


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
        found = torch.from_numpy(stored[rows.numpy()])
        return found if self.dtype == "uint8" else found.as_subclass(Tokens)


@dataclass
class FolderSplit(data.Split):
    inputs: DiskRows  # type: ignore[assignment]

    def picture(self, i: int) -> np.ndarray:
        return images.decode(self.files[i], 224, self.crop)[0].permute(1, 2, 0).numpy() / 255

    def to(self, device: torch.device) -> FolderSplit:
        return self

    def subset(self, index: Tensor) -> FolderSplit:
        rows = replace(self.inputs, index=self.inputs.index[index])
        spurious = None if self.spurious is None else self.spurious[index]
        files = [self.files[i] for i in index.tolist()]
        return FolderSplit(rows, self.labels[index], spurious, files, self.crop)


def decoded(
    label: str, files: Sequence[Path], size: int | tuple[int, int], crop: bool
) -> Iterator[list[Tensor | data.InputError]]:
    """The files a few at a time: each one's pixels in bytes, or what is wrong with it."""
    remarks = defaultdict(list)

    def decode(file: Path) -> Tensor | data.InputError:
        try:
            pixels, remark = images.decode(file, size, crop)
        except data.InputError as error:
            return error
        remarks[remark].append(file)
        return pixels

    with ThreadPoolExecutor(min(torch.get_num_threads(), 4)) as pool:
        for start in progress(label, range(0, len(files), CHUNK)):
            yield list(pool.map(decode, files[start : start + CHUNK]))
    for remark in sorted(filter(None, remarks)):
        note(f"these images have {remark}: {some(sorted(remarks[remark]))}")


def sound(label: str, files: Sequence[Path], size: int, crop: bool) -> Iterator[Tensor]:
    """Batches of pixels, up to the first bad file. Then all the bad ones are named together."""
    problems: list[str] = []
    for chunk in decoded(label, files, size, crop):
        problems += [str(found) for found in chunk if not isinstance(found, Tensor)]
        if not problems:
            yield torch.stack([found for found in chunk if isinstance(found, Tensor)])
    refuse(f"{len(problems)} of the images cannot be used", problems)


@torch.no_grad()
def cached_rows(
    files: list[Path],
    contents: list[str],
    cache: Path,
    size: int,
    crop: bool,
    trunk: nn.Module | None,
) -> DiskRows:
    """The file is bare rows, so its length says where an interrupted run goes on. Its name is a
    digest of all that the rows depend on, so it is never taken for other images or weights.
    """

    def encode(pixels: Tensor) -> np.ndarray:
        if trunk is None:
            return pixels.numpy()
        return trunk(pixels.to(next(trunk.parameters()).device) / 255).half().cpu().numpy()

    sample = encode(torch.zeros(1, 3, size, size, dtype=torch.uint8))  # the type and shape of all
    settings = [getattr(getattr(trunk, "config", None), name, None) for name in ("heads", "eps")]
    key = store.text_digest([contents, size, crop, store.weights_digest(trunk), settings])
    path = cache / f"rows-v{store.FORMAT_VERSION}-{key}.{sample.dtype}"

    def finished() -> int:
        return path.stat().st_size // sample.nbytes if path.exists() else 0

    if finished() < len(files):
        cache.mkdir(parents=True, exist_ok=True)
        forms = fast.trunk_forms(trunk) if isinstance(trunk, Trunk) else []
        with filelock.FileLock(cache / f".{key}.lock"), fast.swapped(forms):
            done = finished()  # another command may have done some while this one waited
            needed = (len(files) - done) * sample.nbytes
            if needed > shutil.disk_usage(cache).free:
                raise data.InputError(f"The cache in {cache} needs {needed / 1e9:.1f} GB free")
            if trunk is not None:  # which is slow, so find the bad files first
                for _ in sound("Checking images", files[done:], 8, False):
                    pass
            path.touch()
            with path.open("r+b") as file:
                file.seek(done * sample.nbytes)
                for pixels in sound("Caching images", files[done:], size, crop):
                    file.write(encode(pixels).tobytes())
    shape = (len(files), *sample.shape[1:])
    return DiskRows(path, str(sample.dtype), shape, torch.arange(len(files)))
