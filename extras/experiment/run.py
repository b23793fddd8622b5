"""The experiment, seeds by methods: reuse what is stored, train what is missing, and report."""

import functools
import random
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import data
from data import InputError
from diversevit import HeadOutputs
from extras.experiment import (
    datasets,
    devices,
    digests,
    fast,
    models,
    report,
    selection,
    settings,
    store,
    training,
    workers,
)
from extras.experiment.methods import BUILT_IN, Method, OwnLosses, methods
from extras.experiment.records import Digests, Results, Run, Selection, find_run
from extras.experiment.results import (
    RETRAIN,
    described,
    locked,
    model_file,
    set_aside,
    stored_results,
)
from extras.experiment.settings import Config
from extras.experiment.terminal import note, some


class Job(NamedTuple):
    """One method at one seed."""

    method: Method
    digests: Digests

    @property
    def key(self) -> tuple[int, str]:
        return self.method.config.seed, self.method.name


@dataclass
class Experiment:
    config: Config
    out: Path
    results: Results
    jobs: list[Job]
    images: Callable[[Config], data.Dataset]  # a job's own, since a collage moves with its seed

    def record(self, job: Job) -> Run:
        return find_run(self.results, *job.key)

    def file(self, job: Job, partial: bool = False) -> Path:
        return model_file(self.out, *job.key, partial)

    def runs_like(self, job: Job) -> list[Run]:
        return self.results["ceilings"] if job.method.name == "ceiling" else self.results["runs"]


def run(
    config: Config, *, losses: OwnLosses | None = None, dataset: data.Dataset | None = None
) -> Results:
    """Train ERM and each loss for each seed that `config.out` lacks. Returns its results.

    `losses` maps names to penalties of your own. `dataset` stands in for `config.dataset`.
    """
    if config.keep and config.retrain:
        raise InputError("--keep scores saved models, and --retrain would put them aside")
    built = dataset is None
    if dataset is not None:
        config, dataset = datasets.handed_over(config, dataset)
    methods(config, losses or {})  # so that a bad one is refused before any work
    backbone = models.placed(models.backbone(config), config) if config.backbone else None
    if dataset is None:
        if config.dataset not in settings.COLLAGES:  # before the folder is read, which is slow
            square = models.shape_for(config, (3, config.image_size, config.image_size), 2)
            devices.check_size(backbone.config if backbone else square, config, images=8)
        dataset = datasets.load_for(config, backbone.trunk if backbone else None)
    config = settings.enough_steps(config, len(dataset.train))
    image = dataset.train.batch(slice(1)).shape[1:]
    shape = backbone.config if backbone else models.shape_for(config, image, len(dataset.classes))
    step_bytes = devices.check_size(shape, config, len(dataset.train))
    weights = store.weights_digest(backbone) if backbone else ""

    out = Path(config.out).expanduser()
    with locked(out), devices.exact_convolutions():
        stored, config = stored_results(out, config, dataset.digest)
        if stored:
            dataset = datasets.in_order(dataset, stored["data"]["classes"])
        compared = methods(config, losses or {})
        shared = digests.shared(config, dataset, built, weights)
        made_with = {method.name: shared | digests.of_loss(method) for method in compared}
        jobs = [
            Job(method._replace(config=replace(method.config, seed=seed)), made_with[method.name])
            for seed in range(config.seed, config.seed + config.seeds)
            for method in compared
        ]
        results: Results = stored or {"runs": [], "ceilings": []}
        experiment = Experiment(config, out, results, jobs, images_of(config, dataset, built))
        todo, warnings = review(experiment)

        shown: Results = described(config, dataset, built)
        shown["methods"] = [method.name for method in compared if method.name != "ceiling"]
        shown["warnings"] = warnings + getattr(dataset, "warnings", [])
        if config.keep:  # a look at the saved models: the folder goes on describing its last run
            choose_again(experiment)
            store.write_results(out, results)
            return results | shown
        results |= shown
        if todo:
            train(experiment, todo, *workers.plan(config, step_bytes))
        choose_again(experiment)
        results["runs"].sort(key=lambda run: (run["seed"], place(run["method"], results)))
        results["ceilings"].sort(key=lambda run: run["seed"])
        store.write_results(out, results)
        files = [model_file(out, config.seed, name) for name in results["methods"]]
        report.write(out, results, [models.load_model(file) for file in files], dataset)
    return results


def place(method: str, results: Results) -> int:
    return [*results["methods"], method].index(method)


def images_of(config: Config, first: data.Dataset, built: bool) -> Callable[[Config], data.Dataset]:
    """Each seed's collages are built once, for all of its methods."""
    lock = threading.Lock()

    @functools.lru_cache(maxsize=2)
    def build(seed: int, correlation: float) -> data.Dataset:
        return data.collages(config.dataset, config.data, correlation, seed)

    def images(job: Config) -> data.Dataset:
        same = (job.seed, job.correlation) == (config.seed, config.correlation)
        if same or not built or config.dataset not in settings.COLLAGES:
            return first
        with lock:
            return build(job.seed, job.correlation)

    return images


def needs_choice(experiment: Experiment, job: Job, present: Selection) -> bool:
    return bool(experiment.config.keep) or present != present | experiment.record(job)["selection"]


def review(experiment: Experiment) -> tuple[list[Job], list[str]]:
    """The jobs to train, and warnings about those that are reused. Says how many they are."""
    config, out, results, jobs = (
        experiment.config,
        experiment.out,
        experiment.results,
        experiment.jobs,
    )

    def changes(job: Job) -> list[str]:
        return digests.changes(experiment.record(job).get("digests", {}), job.digests)

    # A penalty of one's own is meant to be edited, so it is trained again unasked.
    edited = {job.method.name for job in jobs if job.method.name not in BUILT_IN and changes(job)}
    present = digests.of_selection(config)
    gone = [
        job
        for job in jobs
        if experiment.record(job)
        and not experiment.file(job).exists()
        and (job.key[0] == config.seed or needs_choice(experiment, job, present))
    ]
    again = {job.key for job in gone} | {job.key for job in jobs if job.method.name in edited}
    todo = [job for job in jobs if not experiment.record(job) or job.key in again]
    reused = [job for job in jobs if experiment.record(job) and job.key not in again]
    if config.keep and todo:
        raise InputError(f"{experiment.file(todo[0])} is not trained yet: run without --keep first")

    warnings = []
    if stale := [job for job in reused if changes(job)]:
        what = " and ".join(dict.fromkeys(change for job in stale for change in changes(job)))
        warning = f"{what} changed since {len(stale)} of the runs in {out} were trained"
        if todo:
            raise InputError(f"New runs cannot join old ones: {warning}. {RETRAIN}")
        warnings.append(f"OUT OF DATE: {warning}, so these are the old figures. {RETRAIN}.")
    if undated := sum("digests" not in experiment.record(job) for job in reused):
        note(
            f"{undated} stored runs have no digest, so a change of code, weights or precision "
            f"since then cannot be seen. {RETRAIN}"
        )
    if edited:
        note(f"{some(sorted(edited))} changed since the stored runs, and will be trained again")
        set_aside(out, results, sorted(edited))
    for job in gone:
        note(f"{experiment.file(job)} is missing, and will be trained again")
    print(f"Reusing {len(reused)} stored runs, and training {len(todo)}.", file=sys.stderr)
    for warning in warnings:
        note(warning)
    return todo, warnings


def shares_state(experiment: Experiment, job: Job) -> bool:
    """Try a step. Does it draw random numbers, or remember anything? Then runs must take turns."""

    def state() -> str:
        generators = (torch.get_rng_state(), np.random.get_state(), random.getstate())
        return digests.fingerprint(*generators, job.method.loss)

    split = experiment.images(experiment.config).train.sample(8)
    model = models.build_model(job.method.config, experiment.images(experiment.config))
    batch = split.batch(slice(None)).to(model.device), split.labels.to(model.device)
    before = state()
    job.method.objective()(model, *batch, job.method.config)
    return state() != before


def train(experiment: Experiment, todo: list[Job], jobs: int, threads: int) -> None:
    out, results = experiment.out, experiment.results
    samples = {job.method.name: job for job in todo}.values()
    jobs = 1 if any([shares_state(experiment, job) for job in samples]) else jobs
    unfinished = results.setdefault("unfinished", {})
    for job in todo:
        partial = experiment.file(job, partial=True)
        changed = digests.changes(unfinished.get(partial.name, {}), job.digests)
        if changed and partial.exists():
            note(f"{' and '.join(changed)} changed since {partial} was begun, so it starts anew")
            partial.unlink()
        unfinished[partial.name] = job.digests
    results.pop("diverged", None)
    store.write_results(out, results)  # so that an unfinished run meets no other settings
    chosen_with = digests.of_selection(experiment.config)

    def task(job: Job, tick: workers.Tick) -> tuple[Job, Run]:
        config, partial = job.method.config, experiment.file(job, partial=True)
        images = experiment.images(config)
        model, record = training.fit(config, images, job.method, resume=partial, tick=tick)
        models.save_model(experiment.file(job), model, config)
        about: Run = {"digests": job.digests, "selection": chosen_with}
        return job, {"method": job.method.name, **record, **about}

    tasks = [functools.partial(task, job) for job in todo]
    try:
        with closing(workers.side_by_side(tasks, jobs, threads)) as finished:
            for job, record in finished:
                runs, partial = experiment.runs_like(job), experiment.file(job, partial=True)
                runs[:] = [run for run in runs if run is not experiment.record(job)] + [record]
                del unfinished[partial.name]
                store.write_results(out, results)
                partial.unlink(missing_ok=True)
    except FloatingPointError:
        results["diverged"] = True
        store.write_results(out, results)
        raise


def choose_again(experiment: Experiment) -> None:
    """Score `--keep`, or a changed way to choose heads, on the saved models."""
    present = digests.of_selection(experiment.config)
    for job in experiment.jobs:
        if not needs_choice(experiment, job, present):
            continue
        config, record = job.method.config, experiment.record(job)
        model = models.placed(models.load_model(experiment.file(job)), config)
        dataset = experiment.images(config)
        with fast.accelerated(model, config):
            choices = {"chosen": config.chosen} if config.keep else {}
            if present != present | record["selection"]:
                outputs = HeadOutputs(model, dataset.val)
                choices |= selection.on_validation(outputs, dataset.val, config)
                record["selection"] = present
            record["rows"] |= training.evaluate(model, dataset, choices)["rows"]
