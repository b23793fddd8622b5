"""Train several models side by side, in threads: PyTorch computes outside Python's lock.

Threads start at once, share the images, take any function, and cannot outlive the program.
"""

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

import torch

from extras.experiment import devices, terminal
from extras.experiment.settings import Config

T = TypeVar("T")
Tick = Callable[[float], None]
BIG_STEP = 150_000_000  # bytes. Below this, a second thread for one model gains little


def plan(config: Config, step_bytes: int) -> tuple[int, int]:
    """How many workers, and threads in each. A model's threads change its rounding, so they never
    depend on how many models there are.
    """
    cores, device = torch.get_num_threads(), devices.pick_device(config.device)
    threads = config.threads or (max(cores // 2, 1) if step_bytes > BIG_STEP else 1)
    fitting = min(cores // threads, devices.memory(device) // (3 * step_bytes))
    return config.jobs or (max(fitting, 1) if device.type == "cpu" else 1), threads


def side_by_side(
    tasks: Sequence[Callable[[Tick], T]], jobs: int, threads: int
) -> Generator[T, None, None]:
    """Yield each task's result as it ends. A task reports its share done, and is stopped there if
    another fails or the caller leaves.
    """
    stop, shares = threading.Event(), [0.0] * len(tasks)
    jobs, before = min(jobs, len(tasks)), torch.get_num_threads()
    line = terminal.Progress(f"Training {len(tasks)} models, {jobs} at a time")

    def tick(i: int, share: float) -> None:
        if stop.is_set():
            raise CancelledError
        shares[i] = share
        line.show(sum(shares) / len(shares))

    def work(i: int) -> T:
        torch.set_num_threads(threads)
        return tasks[i](partial(tick, i))

    pool = ThreadPoolExecutor(jobs)
    try:
        pending = {pool.submit(work, i) for i in range(len(tasks))}
        while pending:  # with a timeout, since on Windows Ctrl-C does not end a wait
            done, pending = wait(pending, timeout=0.5, return_when=FIRST_COMPLETED)
            for future in sorted(done, key=lambda future: future.exception() is not None):
                yield future.result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)
        line.close()
