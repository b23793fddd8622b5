"""Tasks side by side in threads, and the random generators that all threads share."""

import random
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from ..methods.graphs import CAPTURE

T = TypeVar("T")
States = dict[str, Any]  # of the generators, in plain lists
LOCK = CAPTURE  # held by whoever uses the generators


class Drawn(Exception):
    """Training has drawn random numbers, as dropout does, while threads shared them."""


def states(device: torch.device) -> States:
    name, key, *rest = np.random.get_state()
    found = {"cpu": torch.get_rng_state().tolist(), "python": random.getstate()}
    found["numpy"] = (name, np.asarray(key).tolist(), *rest)
    if device.type != "cpu":
        state = torch.get_device_module(device).get_rng_state(device)
        found[device.type] = state.tolist()
    return found


def restore(saved: States, device: torch.device) -> None:
    torch.set_rng_state(torch.ByteTensor(saved["cpu"]))
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    if device.type != "cpu":
        state = torch.ByteTensor(saved[device.type])
        torch.get_device_module(device).set_rng_state(state, device)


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
    before = states(device)
    try:
        yield
    finally:
        restore(before, device)


def side_by_side(
    tasks: Sequence[Callable[[Callable[[], None]], T]],
    jobs: int,
    threads: int,
    device: torch.device,
) -> Generator[T, None, None]:
    """Yield each task's result as it ends. PyTorch computes outside Python's lock.

    A task calls its argument often. It is stopped there if another fails, or if the
    caller goes.
    """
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
