"""Train what some folders lack, side by side. A shared model is trained once."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tqdm import tqdm

from .. import edits
from ..terminal import note, progress
from . import devices, models, store, threads
from .folder import Folder
from .plan import Method
from .store import Run, find_run, model_file, partial_file
from .training import Training

EDITED = (
    "the two files are edited, so each model is a plain call of your `fit`. "
    "Flags call `methods`, `fit` and `data.make`, but not `table_1`"
)


class Job(NamedTuple):
    """One model, and the folders that lack it."""

    method: Method
    folders: list[Folder]

    @property
    def home(self) -> Folder:
        return self.folders[0]


@contextmanager
def opened(folders: list[Folder], reuse: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(devices.exact(folders[0].config.device))
        for folder in folders:
            stack.enter_context(store.locked(folder.out))
        for folder in folders:
            folder.open(reuse)
        yield


def lacking(folders: list[Folder]) -> tuple[list[Job], int]:
    """The models to train, and how many others there are. Those are shared out."""
    wanted: dict[str, Job] = {}
    for folder in folders:
        for method in folder.jobs():
            wanted.setdefault(method.identity(), Job(method, [])).folders.append(folder)
    jobs = []
    reused = 0
    for method, places in wanted.values():
        having = [x for x in places if x.finished(method)]
        without = [x for x in places if x.wanted and x not in having]
        if having:
            reused += 1
            run = find_run(having[0].results, *method.key)
            for folder in without:
                folder.add(run, model_file(having[0].out, *method.key))
        elif without:
            jobs.append(Job(method, without))
    jobs.sort(key=lambda job: job.method.config.seed)  # a seed's jobs share their data
    return jobs, reused


def train(folders: list[Folder]) -> None:
    """The folders must be `opened`. One whose loss turns NaN does not stop others."""
    jobs, reused = lacking(folders)
    config = folders[0].config
    if not folders[0].fitted:
        print(
            f"Reusing {reused} stored runs, and training {len(jobs)}.", file=sys.stderr
        )
        if jobs and not edits.untouched():
            note(EDITED)
    if config.erm_lr and config.asked().keys() & {"lr", "erm_lr"} == {"lr"}:
        note(f"--lr leaves ERM's rate at {config.erm_lr:g}. --erm-lr sets that")

    # A user's penalty may keep a state or draw random numbers, so it trains alone.
    # It also comes first, so that a faulty one fails at once.
    groups: dict[tuple[bool, int], list[Job]] = defaultdict(list)
    for job in jobs:
        shape = job.home.images.shape(job.home.config)
        cores = devices.threads_for(job.home.config, shape, job.home.step_bytes)
        groups[job.method.own, cores].append(job)
    epochs = sum(job.method.config.epochs for job in jobs)
    with progress("Training", epochs, "epoch") as bar:
        for (own, cores), group in sorted(groups.items(), reverse=True):
            needed = max(job.home.step_bytes for job in group)
            at_a_time = (
                1 if own else devices.jobs_for(config, cores, needed, len(group))
            )
            tasks = [partial(trained, job, bar) for job in group]
            device = devices.pick(config.device)
            ended = threads.side_by_side(tasks, at_a_time, cores, device)
            with closing(ended):
                for job, run in ended:
                    if isinstance(run, str):
                        give_up(job, run, folders)
                        continue
                    for folder in job.folders:
                        folder.add(run, model_file(job.home.out, *job.method.key))


def trained(
    job: Job, bar: tqdm, stop_here: Callable[[], None]
) -> tuple[Job, Run | str]:
    """With the model's record, or with why it has none."""
    method, home = job.method, job.home
    training = Training(method, home.images, partial_file(home.out, *method.key))
    file = model_file(home.out, *method.key)
    run: Any = home.fitted.get((method.config.seed, method.title))
    if run:  # the short cuts are for the rows that the tool adds
        models.for_tool(run.model, replace(method.config, plain=False))
    try:
        return job, training.record(run or training.fit(bar, stop_here), file)
    except FloatingPointError:
        failed = f"Seed {method.config.seed}, {method.title}: the loss turned NaN"
        advice = f"Try a lower --lr than {method.config.lr:g}, or a lower --lam"
        return job, f"{failed}. {advice}"


def give_up(job: Job, why: str, folders: list[Folder]) -> None:
    """On a whole cell, since the mean of its other seeds would flatter it."""
    others = [x for x in folders if x.wanted and x not in job.folders]
    if all(store.diverged(x.results) for x in others):
        raise FloatingPointError(why)
    for folder in job.folders:
        if not store.diverged(folder.results):
            folder.results["warnings"].append(f"{store.DIVERGED}. {why}.")
            folder.save()
