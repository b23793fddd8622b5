"""Train what some folders lack, side by side. A shared model is trained once."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NamedTuple

from tqdm import tqdm

from .. import edits
from ..terminal import note, progress, some
from . import devices, models, store, threads
from .folder import Folder
from .plan import Method
from .store import Run, find_run, model_file, partial_file
from .training import Training


class Job(NamedTuple):
    """One model, and the folders that lack it."""

    method: Method
    folders: list[Folder]

    @property
    def home(self) -> Folder:
        return self.folders[0]


@contextmanager
def opened(
    folders: list[Folder], reuse: bool, reuse_own: bool = False
) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(devices.exact(folders[0].config.device))
        for folder in folders:
            stack.enter_context(store.locked(folder.out))
        for folder in folders:
            folder.open(reuse, reuse_own)
        yield


def lacking(folders: list[Folder]) -> tuple[list[Job], int]:
    """The models to train, and how many others there are. Those are shared out."""
    wanted: dict[str, list[tuple[Folder, Method]]] = defaultdict(list)
    for folder in folders:
        for method in folder.jobs():
            wanted[method.identity()].append((folder, method))
    jobs = []
    for places in wanted.values():
        method = places[0][1]
        having = [folder for folder, _ in places if folder.finished(method)]
        without = [folder for folder, _ in places if not folder.finished(method)]
        if having:
            run = find_run(having[0].results, *method.key)
            for folder in without:
                folder.add(run, model_file(having[0].out, *method.key))
        else:
            jobs.append(Job(method, without))
    jobs.sort(key=lambda job: job.method.config.seed)  # a seed's jobs share their data
    return jobs, len(wanted) - len(jobs)


def train(folders: list[Folder]) -> None:
    """The folders must be `opened`. One whose loss turns NaN does not stop others."""
    jobs, reused = lacking(folders)
    print(f"Reusing {reused} stored runs, and training {len(jobs)}.", file=sys.stderr)
    if jobs and not all(folder.config.plain for folder in folders):
        say_what_is_plain(folders[0].device.type == "cuda")

    # A user's penalty may keep a state or draw random numbers, so it trains alone.
    # It also comes first, so that a faulty one fails at once.
    groups: dict[tuple[bool, int], list[Job]] = defaultdict(list)
    for job in jobs:
        cores = devices.threads_for(job.home.config, job.home.step_bytes)
        groups[job.method.own, cores].append(job)
    epochs = sum(job.method.config.epochs for job in jobs)
    with progress("Training", epochs, "epoch") as bar:
        for (own, cores), group in sorted(groups.items(), reverse=True):
            needed = max(job.home.step_bytes for job in group)
            at_a_time = devices.jobs_for(group[0].home.config, needed, len(group))
            counted: dict[int, int] = defaultdict(int)
            try:
                train_group(
                    group, 1 if own else at_a_time, cores, bar, counted, folders
                )
            except threads.Drawn:  # nothing of the epochs that drew has been kept
                note("training draws random numbers, so models train one at a time")
                train_group(group, 1, cores, bar, counted, folders)


def say_what_is_plain(on_cuda: bool) -> None:
    lost = [name for name in edits.ASSUMES if name not in edits.short_cuts()]
    lost = [name for name in lost if on_cuda or name != edits.GRAPHS]
    if lost:
        names = edits.edited([x for name in lost for x in edits.ASSUMES[name]])
        without = some(lost, 9, "; ")
        note(f"you edited {some(names)}, so the plain pass runs, without {without}")


def train_group(
    jobs: list[Job],
    at_a_time: int,
    cores: int,
    bar: tqdm,
    counted: dict[int, int],
    folders: list[Folder],
) -> None:
    """`counted` are the epochs of each job that the bar shows already."""

    def task(job: Job, stop_here: Callable[[], None]) -> tuple[Job, Run | str]:
        """With the model's record, or with why it has none."""

        def tick(epochs: int) -> None:
            stop_here()
            bar.update(epochs - counted[id(job)])
            counted[id(job)] = epochs

        method, home = job.method, job.home
        unfinished = partial_file(home.out, *method.key)
        training = Training(method, home.images, unfinished, alone=at_a_time == 1)
        try:
            run = training.finish(tick)
        except FloatingPointError:
            failed = f"Seed {method.config.seed}, {method.title}: the loss turned NaN"
            advice = f"Try a lower --lr than {method.config.lr:g}, or a lower --lam"
            return job, f"{failed}. {advice}"
        file = model_file(home.out, *method.key)
        models.save_model(file, training.model, method.config)
        bar.update(method.config.epochs - counted[id(job)])
        return job, run

    tasks = [partial(task, job) for job in jobs if not job.home.finished(job.method)]
    ended = threads.side_by_side(tasks, at_a_time, cores, jobs[0].home.device)
    with closing(ended):
        for job, run in ended:
            if isinstance(run, str):
                give_up(job, run, folders)
                continue
            for folder in job.folders:
                folder.add(run, model_file(job.home.out, *job.method.key))


def give_up(job: Job, why: str, folders: list[Folder]) -> None:
    """On a whole cell, since the mean of its other seeds would flatter it."""
    if all(x in job.folders or store.diverged(x.results) for x in folders):
        raise FloatingPointError(why)
    for folder in job.folders:
        if not store.diverged(folder.results):
            folder.results["warnings"].append(f"{store.DIVERGED}. {why}.")
            folder.save()
