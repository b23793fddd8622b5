"""Which device trains, what it can hold, and what must be kept from it."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from data import InputError
from diversevit import ViTConfig
from extras.experiment.settings import Config

MAX_TOKENS = 16_384
MAX_WEIGHTS = 400_000_000


def pick_device(name: str) -> torch.device:
    """The device of that name or, for "auto", the fastest that there is."""
    present = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    present = ["cuda"] * torch.cuda.is_available() + present
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name != "auto" and name not in present:
        raise InputError(f"--device {name} is not available; this machine has {', '.join(present)}")
    return torch.device(present[0] if name == "auto" else name)


def channels_first(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous()


def suit(model: nn.Module, device: torch.device) -> None:
    """On mps, batch norm crashes or errs on channels-last tensors (pytorch#175189, #181411)."""
    if device.type == "mps":
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                layer.register_forward_pre_hook(channels_first)


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """By default CUDA convolves in TF32, with 10 bits, and in an order that varies."""
    cudnn = torch.backends.cudnn
    with cudnn.flags(enabled=cudnn.enabled, deterministic=True, allow_tf32=False):
        yield


def memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 32 * 10**9  # Windows does not say


def step_bytes(shape: ViTConfig, config: Config, images: int) -> int:
    """Roughly what a training step holds. Refuses a model that is past the limits."""
    N = 1 + math.prod(math.ceil(side / shape.patch_size) for side in shape.image_size)
    D, H, wide = shape.dim, shape.heads, shape.heads * shape.head_dim
    depth = 1 if config.backbone else shape.depth
    weights = depth * D * (4 * wide + 2 * shape.mlp_dim) + N * D
    weights += 12 * D * D if shape.stem else shape.channels * shape.patch_size**2 * D
    if N - 1 > MAX_TOKENS:
        raise InputError(
            f"An image makes {N - 1:,} patches, and the limit is {MAX_TOKENS:,}: "
            "raise --patch-size, or lower --image-size"
        )
    if weights > MAX_WEIGHTS:
        raise InputError(
            f"The model would have about {weights:,} weights, and the limit is {MAX_WEIGHTS:,}: "
            "lower --dim, --depth, --heads or --head-dim"
        )
    B = min(config.batch_size, images)
    pixels = 0 if config.backbone else math.prod(shape.image_size)
    image = N * depth * (10 * D + 4 * wide) + pixels * (6 + 2 * D * shape.stem // shape.patch_size)
    return 4 * (4 * weights + B * image + min(config.div_batch, B) * 6 * H * N * D)


def check_size(shape: ViTConfig, config: Config, images: int) -> int:
    """`step_bytes`, if the device has that many."""
    needed, there = step_bytes(shape, config, images), memory(pick_device(config.device))
    if needed > there:
        raise InputError(
            f"A step would need about {needed / 1e9:,.0f} GB, and the device has "
            f"{there / 1e9:.0f}: lower --batch-size, --image-size or the model's size"
        )
    return needed
