"""Which device trains, what it can hold, and how many models train on it side by side."""

import math
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from diversevit import ViT, ViTConfig, data

from .config import Config

T = TypeVar("T")
MAX_TOKENS = 16_384
MAX_WEIGHTS = 400_000_000
BIG_STEP = 150_000_000  # bytes. Below this, a second thread for one model gains little


def pick(name: str) -> torch.device:
    """The device of that name or, for "auto", the fastest that works."""
    present = []
    if torch.cuda.is_available():  # with too old a driver, device_count() is 1 all the same
        present += ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    present += ["mps"] * (torch.backends.mps.is_available() and torch.__version__ >= "2.6") + [
        "cpu"
    ]
    if name != "auto" and name not in present:
        needs = ", and needs torch 2.6" * (name == "mps")
        there = f"this machine has {', '.join(present)}"
        raise data.InputError(f"--device {name} is not available{needs}; {there}")
    return torch.device(present[0] if name == "auto" else name)


def placed(model: ViT, name: str) -> ViT:
    """On mps, batch norm crashes or errs on channels-last tensors (pytorch#175189, #181411)."""
    device = pick(name)
    for layer in model.modules() if device.type == "mps" else ():
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return model.to(device)


@contextmanager
def exact(name: str) -> Iterator[None]:
    """CUDA may multiply in TF32, with 10 bits, and convolve in an order that varies."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    wanted: list[tuple[Any, str, Any]] = [(cudnn, "deterministic", True)]
    if hasattr(cudnn, "conv"):  # from torch 2.9 on, allow_tf32 raises once these have been set
        wanted += [(x, "fp32_precision", "ieee") for x in (cudnn.conv, cudnn.rnn, matmul)]
    else:
        wanted += [(x, "allow_tf32", False) for x in (cudnn, matmul)]
    with ExitStack() as undo:
        for where, switch, value in wanted if pick(name).type == "cuda" else ():
            undo.callback(setattr, where, switch, getattr(where, switch))
            setattr(where, switch, value)
        yield


def memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 32 * 10**9  # Windows does not say


def step_bytes(shape: ViTConfig, config: Config, images: int) -> int:
    """Roughly what a training step holds. Refuses what is past the limits or the memory."""
    N = 1 + math.prod(math.ceil(side / shape.patch_size) for side in shape.image_size)
    D, H, wide = shape.dim, shape.heads, shape.heads * shape.head_dim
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
            f"The model would have about {weights:,} weights, and the limit is {MAX_WEIGHTS:,}: "
            "lower --dim, --depth, --heads or --head-dim"
        )
    B = min(config.batch_size, images)
    pixels = 0 if config.backbone else math.prod(shape.image_size)
    image = N * depth * (10 * D + 4 * wide) + pixels * (6 + 2 * D * shape.stem // shape.patch_size)
    needed = 4 * (4 * weights + B * image + min(config.div_batch, B) * 6 * H * N * D)
    if needed > (there := memory(pick(config.device))):
        raise data.InputError(
            f"A step would need about {needed / 1e9:,.0f} GB, and the device has "
            f"{there / 1e9:.0f}: lower --batch-size, --image-size or the model's size"
        )
    return needed


def plan(config: Config, needed: int, models: int) -> tuple[int, int]:
    """How many models at a time, and threads for each. A model's threads change its rounding, so
    they never depend on how many models there are.
    """
    cores, device = torch.get_num_threads(), pick(config.device)
    threads = config.threads or (max(cores // 2, 1) if needed > BIG_STEP else 1)
    places = max(cores // threads, 1)
    places += models % places > 0  # or cores would idle while the last few models train
    fitting = max(min(places, memory(device) // (3 * needed)), 1)
    # On mps, threads that share the device crash (pytorch#197805).
    return {"cpu": config.jobs or fitting, "cuda": config.jobs or 1, "mps": 1}[device.type], threads


def side_by_side(
    tasks: Sequence[Callable[[Callable[[], None]], T]], jobs: int, threads: int
) -> Generator[T, None, None]:
    """Yield each task's result as it ends. They run in threads: PyTorch computes outside Python's
    lock. A task calls its argument often, and is stopped there if another fails or the caller goes.
    """
    stop, before = threading.Event(), torch.get_num_threads()

    def tick() -> None:
        if stop.is_set():
            raise CancelledError

    pool = ThreadPoolExecutor(jobs, initializer=torch.set_num_threads, initargs=(threads,))
    try:
        pending = {pool.submit(task, tick) for task in tasks}
        while pending:  # with a timeout, since on Windows Ctrl-C does not end a wait
            done, pending = wait(pending, timeout=0.5, return_when=FIRST_COMPLETED)
            for future in sorted(done, key=lambda future: future.exception() is not None):
                yield future.result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)
