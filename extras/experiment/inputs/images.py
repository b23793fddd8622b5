"""Image files, as a viewer shows them."""

import struct
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from diversevit import data

from ..files import reading
from ..terminal import note, progress, refuse, some

MAX_PIXELS = 64_000_000
OPEN_RANGE = ("I", "F")  # modes of 32 bits, which do not say what is white
Size = int | tuple[int, int]
BAD_FIELD = (
    AttributeError,
    LookupError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
)

# Our own limit is lower than Pillow's, and its warnings about EXIF name no file.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")


def sides(size: Size) -> tuple[int, int]:
    both = size if isinstance(size, tuple | list) else (size, size)
    if len(both) != 2 or not all(np.ndim(x) == 0 and x in range(1, 2049) for x in both):
        wanted = "An image's height and width must be from 1 to 2,048"
        raise data.InputError(f"{wanted}, not {size!r}")
    return int(both[0]), int(both[1])


def eight_bits(image: Image.Image) -> tuple[Image.Image, str]:
    """A deeper image in 8 bits, and a remark if its levels may have been misread."""
    levels = np.asarray(image)
    if image.mode not in OPEN_RANGE:  # 16 bits
        remark = ""
        if 0 < levels.max() < 4096:
            remark = "16 bits, of which at most 12 are used, so nearly black"
        return Image.fromarray(np.uint8(levels >> 8)), remark

    finite = levels[np.isfinite(levels)]
    black, white = 0.0, 0.0
    if finite.size:
        black, white = float(finite.min()), float(finite.max())
    remark = "32 bits, stretched from its lowest level to its highest"
    if black >= 0 and white <= 65535:
        black, white = 0, min(usual for usual in (1, 255, 65535) if white <= usual)
        remark = f"32 bits, read from 0 as black to {white} as white"
    known = np.nan_to_num(levels.astype(float), nan=black).clip(black, white)
    scaled = 255 * (known - black) / (white - black or 1)
    return Image.fromarray(scaled.round().astype(np.uint8)), remark


def flattened(image: Image.Image) -> tuple[Image.Image, str]:
    """In RGB, on white where it is transparent; and the remark of `eight_bits`."""
    remark = ""
    if image.mode[0] in OPEN_RANGE:
        image, remark = eight_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB"), remark


def decode(path: Path, size: Size, crop: bool) -> tuple[Tensor, str]:
    """`load_image` in bytes, and a remark on its levels."""
    target = sides(size)[::-1]  # Pillow has the width first
    with reading(path), Image.open(path) as stored:
        if stored.width * stored.height > MAX_PIXELS:
            limit = f"{MAX_PIXELS:,} pixels, which is the limit"
            raise data.InputError(f"{path} has more than {limit}")
        stored.draft(None, (2 * max(target),) * 2)  # a small JPEG decodes faster
        stored.load()
        # A mistyped field fails only once the picture has been turned.
        with suppress(*BAD_FIELD):
            ImageOps.exif_transpose(stored, in_place=True)
        image, remark = flattened(stored)
        if crop:
            image = ImageOps.fit(image, target, bleed=1 / 16)
        else:
            image = image.resize(target)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1), remark


def decoded(
    label: str, files: Sequence[Path], size: Size, crop: bool, problems: list[str]
) -> Iterator[dict[Path, Tensor]]:
    """A few files at a time, with their pixels in bytes. Bad ones join `problems`."""
    remarks = defaultdict(list)

    def one(file: Path) -> Tensor | None:
        try:
            pixels, remark = decode(file, size, crop)
        except data.InputError as error:
            problems.append(str(error))
            return None
        remarks[remark].append(file)
        return pixels

    threads = min(torch.get_num_threads(), 4)
    with (
        ThreadPoolExecutor(threads) as pool,
        progress(label, len(files), "image") as bar,
    ):
        for start in range(0, len(files), 8):
            chunk = files[start : start + 8]
            pairs = zip(chunk, pool.map(one, chunk), strict=True)
            yield {file: pixels for file, pixels in pairs if pixels is not None}
            bar.update(len(chunk))
    for remark in sorted(filter(None, remarks)):
        note(f"these images have {remark}: {some(sorted(remarks[remark]))}")


def sound(
    label: str, files: Sequence[Path], size: Size, crop: bool
) -> Iterator[Tensor]:
    """Batches of pixels, up to the first bad file. Then all bad ones are named."""
    problems: list[str] = []
    for chunk in decoded(label, files, size, crop, problems):
        if not problems:
            yield torch.stack(list(chunk.values()))
    refuse(f"{len(problems)} of the images cannot be used", sorted(problems))


def load_image(path: str | Path, size: Size, crop: bool = False) -> Tensor:
    """A picture as a viewer shows it, resized whole: (3, height, width) in 0 to 1.

    `crop` keeps its proportions and only its centre: 224 pixels of 256, as is usual.
    """
    pixels, remark = decode(Path(path), size, crop)
    if remark:
        note(f"{path} has {remark}")
    return pixels / 255
