"""Which device trains, in which precision, and what it can hold."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

import diversevit as dv
from diversevit import ViT, ViTConfig, data

from .. import edits
from ..methods.judge import tokens_in
from ..settings.config import Config

MAX_TOKENS = 16_384
MAX_WEIGHTS = 400_000_000
BIG_STEP = 150_000_000  # bytes. Below this, a second thread for one model gains little
GPU_JOBS = 4  # small models leave most of a GPU idle

best_device = functools.cache(dv.best_device)  # which says once why a GPU is no use


def pick(name: str) -> torch.device:
    """The device of that name or, for "auto", the fastest that works."""
    present = []
    if name != "cpu" and torch.cuda.is_available() and best_device() == "cuda":
        present += ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        present.append("mps")
    present.append("cpu")
    if name == "auto":
        return torch.device(present[0])
    if name not in present:
        there = f"this machine has {', '.join(present)}"
        raise data.InputError(f"--device {name} is not available; {there}")
    return torch.device(name)


def is_plain(config: Config) -> bool:
    return config.plain or not edits.untouched()


def precision(config: Config) -> str:
    """bfloat16 only on a CPU that has instructions for it: on others it is slower."""
    wanted = config.bfloat16 and not is_plain(config) and not config.backbone
    on_cpu = pick(config.device).type == "cpu"
    if wanted and on_cpu and torch.cpu._is_avx512_bf16_supported():
        return "bfloat16"
    return "float32"


def contiguous(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """On mps, batch norm errs on channels-last tensors (pytorch#175189, #181411)."""
    return inputs[0].contiguous()


def with_gradient(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """On mps, layer norm errs if its input needs no gradient (pytorch#183825)."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in layer.parameters()):
        return inputs[0].requires_grad_()
    return inputs[0]


def placed(model: ViT, name: str) -> ViT:
    device = pick(name)
    if device.type == "mps":
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                layer.register_forward_pre_hook(contiguous)
            elif isinstance(layer, nn.LayerNorm):
                layer.register_forward_pre_hook(with_gradient)
    return model.to(device)


@contextmanager
def exact(name: str) -> Iterator[None]:
    """CUDA may multiply in TF32, with 10 bits, and convolve in an order that varies."""
    cudnn: Any = torch.backends.cudnn
    places = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul]
    with ExitStack() as undo:
        if pick(name).type == "cuda":
            for where in places:
                undo.callback(setattr, where, "fp32_precision", where.fp32_precision)
            undo.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
            # There are older switches too. Reading one raises if the two kinds differ.
            tf32 = cudnn.conv.fp32_precision == "tf32"
            undo.callback(setattr, cudnn, "allow_tf32", tf32)
            with suppress(RuntimeError):
                before = torch.get_float32_matmul_precision()
                undo.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
            cudnn.deterministic = True
            cudnn.allow_tf32 = False
            for where in places:
                where.fp32_precision = "ieee"
        yield


def memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 32 * 10**9  # Windows does not say


def step_bytes(shape: ViTConfig, config: Config, images: int) -> int:
    """Roughly what a training step holds. Refuses what is past a limit."""
    shape = shape.filled_in()
    N = tokens_in(shape)
    D, H = shape.dim, shape.heads
    wide = H * shape.head_dim
    depth = 1 if config.backbone else shape.depth
    weights = depth * D * (4 * wide + 2 * shape.mlp_dim) + N * D
    weights += 12 * D * D if shape.stem else shape.channels * shape.patch_size**2 * D
    if N - 1 > MAX_TOKENS:
        raise data.InputError(
            f"An image makes {N - 1:,} patches, and the limit is {MAX_TOKENS:,}: "
            "raise --patch-size, or lower --image-size"
        )
    if weights > MAX_WEIGHTS:
        raise data.InputError(
            f"The model would have about {weights:,} weights, and the limit is "
            f"{MAX_WEIGHTS:,}: lower --dim, --depth, --heads or --head-dim"
        )

    B = min(config.batch_size, images)
    pixels = 0 if config.backbone else math.prod(shape.image_size)
    per_image = N * depth * (10 * D + 4 * wide) + 6 * pixels
    if shape.stem:
        per_image += pixels * (2 * D // shape.patch_size)
    gradients = min(config.div_batch, B) * 6 * H * N * D
    needed = 4 * (4 * weights + B * per_image + gradients)
    there = memory(pick(config.device))
    if needed > there:
        raise data.InputError(
            f"A step would need about {needed / 1e9:,.0f} GB, and the device has "
            f"{there / 1e9:.0f}: lower --batch-size, --image-size or the model's size"
        )
    return needed


def threads_for(config: Config, shape: ViTConfig, needed: int) -> int:
    """They change a model's rounding, so they never depend on what runs beside it."""
    cores = torch.get_num_threads()
    if dv.is_small(shape, config):
        return 1
    if config.threads:
        return config.threads
    if is_plain(config):
        return cores  # as `table_1` has
    return max(cores // 2, 1) if needed > BIG_STEP else 1


def jobs_for(config: Config, threads: int, needed: int, models: int) -> int:
    """How many models train at a time."""
    device = pick(config.device)
    # Threads that share mps crash (pytorch#197805).
    if device.type == "mps" or not edits.untouched():
        return 1
    if config.jobs or config.plain:
        return config.jobs or 1
    places = GPU_JOBS
    if device.type == "cpu":
        places = max(torch.get_num_threads() // threads, 1)
        if models % places:  # or cores would idle while the last few models train
            places += 1
    return max(min(places, memory(device) // (3 * needed)), 1)
