"""Image files, as a viewer shows them."""

import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from data import InputError, reading
from extras.experiment.terminal import note

MAX_PIXELS = 64_000_000
OPEN_RANGE = ("I", "F")  # modes of 32 bits, which do not say what is white
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Our own limit is lower than Pillow's, and its warnings about EXIF fields do not name the file.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")


def eight_bits(image: Image.Image) -> tuple[Image.Image, str]:
    """A deeper image in 8 bits, and a remark if its levels may not be what its maker meant."""
    levels = np.asarray(image)
    if image.mode not in OPEN_RANGE:  # 16 bits
        dark = 0 < levels.max() < 4096
        remark = "16 bits, of which at most 12 are used, so nearly black" if dark else ""
        return Image.fromarray((levels >> 8).astype(np.uint8)), remark
    finite = levels[np.isfinite(levels)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    whites = [white for white in (1, 255, 65535) if low >= 0 and high <= white]
    black, white = (0, whites[0]) if whites else (low, max(high, low + 1e-30))
    remark = f"32 bits, read from 0 as black to {white} as white"
    remark = remark if whites else "32 bits, stretched from its lowest level to its highest"
    scaled = (np.nan_to_num(levels.astype(float), nan=black) - black).clip(0, white - black)
    return Image.fromarray((scaled / (white - black or 1) * 255).round().astype(np.uint8)), remark


def flattened(image: Image.Image) -> tuple[Image.Image, str]:
    """In RGB, on white where it is transparent; and the remark of `eight_bits`."""
    image, remark = eight_bits(image) if image.mode[0] in OPEN_RANGE else (image, "")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB"), remark


def decode(path: Path, size: int | tuple[int, int], crop: bool) -> tuple[Tensor, str]:
    """`load_image` in bytes, and a remark on its levels."""
    height, width = (size, size) if isinstance(size, int) else size
    with reading(path), Image.open(path) as stored:
        if stored.width * stored.height > MAX_PIXELS:
            raise InputError(f"{path} has more than {MAX_PIXELS:,} pixels, which is the limit")
        # A JPEG can be decoded at a half to an eighth of its size, many times faster.
        stored.draft(None, (2 * max(height, width),) * 2)
        stored.load()
        try:  # one field only: ImageOps.exif_transpose rewrites all, and fails on a mistyped one
            turn = TURNS.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
        except Exception:  # a viewer shows such a picture as it is stored
            turn = None
        image, remark = flattened(stored if turn is None else stored.transpose(turn))
        target = (width, height)
        image = ImageOps.fit(image, target, bleed=1 / 16) if crop else image.resize(target)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1), remark


def load_image(path: str | Path, size: int | tuple[int, int], crop: bool = False) -> Tensor:
    """A picture as a viewer shows it, resized whole to `size`: (3, height, width) in 0 to 1.

    `crop` keeps its proportions and only its centre, as is usual: 224 pixels out of 256.
    """
    pixels, remark = decode(Path(path), size, crop)
    if remark:
        note(f"{path} has {remark}")
    return pixels / 255


def has_open_range(path: Path) -> bool:
    try:
        with Image.open(path) as stored:
            return stored.mode in OPEN_RANGE
    except Exception:  # `decode` will say what is wrong with it
        return False
