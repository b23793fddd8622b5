"""Tasks side by side in threads, and the random generators that all threads share."""

import random
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from diversevit import data

from .. import edits
from ..methods.graphs import CAPTURE

T = TypeVar("T")
LOCK = CAPTURE  # held by whoever uses the generators


def seed_all(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def kept_generators(device: torch.device) -> Iterator[None]:
    """Afterwards, the caller's random numbers go on as if nothing had happened."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@data.kept_threads()
@torch.inference_mode(False)
def here(task: Callable[[Callable[[], None]], T], threads: int) -> T:
    """In the caller's own thread, where Ctrl-C stops any code at once."""
    torch.set_num_threads(threads)
    return task(lambda: None)


def side_by_side(
    tasks: Sequence[Callable[[Callable[[], None]], T]],
    jobs: int,
    threads: int,
    device: torch.device,
) -> Generator[T, None, None]:
    """Yield each task's result as it ends. PyTorch computes outside Python's lock.

    A task calls its argument often. It is stopped there if another fails, or if the
    caller goes. Edited files need not call it, so they run one task after another.
    """
    if not edits.untouched():
        yield from (here(task, threads) for task in tasks)
        return
    stop = threading.Event()
    before = torch.get_num_threads()

    def begin() -> None:
        torch.set_num_threads(threads)
        if device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream(device))

    def tick() -> None:
        if stop.is_set():
            raise futures.CancelledError

    pool = futures.ThreadPoolExecutor(jobs, initializer=begin)
    try:
        pending = {pool.submit(task, tick) for task in tasks}
        while pending:  # with a timeout, since on Windows Ctrl-C does not end a wait
            done, pending = futures.wait(pending, 0.5, futures.FIRST_COMPLETED)
            for future in sorted(done, key=lambda x: x.exception() is not None):
                yield future.result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)
