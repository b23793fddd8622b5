"""Train each of many settings at each of many seeds, and keep every finished run in a file."""

import json
import multiprocessing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import diversevit
from diversevit import Record, data
from extras.studies import losses, probes

VERSION = 1
FIRST_TUNING_SEED = 100


def measure(settings: Record, seed: int, machine: Record) -> Record:
    """One run. `settings` are flags of the main command, and perhaps a `loss` or a `probe`."""
    flags = {"dataset": "mnist-cifar"} | settings
    loss, probe = flags.pop("loss", "eq6"), flags.pop("probe", "")
    config = diversevit.configure(seed=seed, **flags, **machine)
    device = data.pick_device(config.device)
    trunk = diversevit.backbone(config).trunk.to(device) if config.backbone else None
    dataset = data.load_for(config, trunk)
    steps = config.epochs * (len(dataset.train) // config.batch_size)
    watch = [lambda model, _: probes.epoch_scores(model, dataset)] if probe == "epochs" else []
    options = {"loss": losses.variant(loss, steps), "watch": watch}
    model, run = diversevit.fit(config, dataset, **options)

    rows = run["rows"]
    if probe == "epochs":
        for way in ("all", "head"):
            stages = [epoch["rows"][way] for epoch in run["history"]]
            rows[f"{way}_best_epoch"] = max(stages, key=lambda row: row["val"])
    if probe in ("labels", "groups"):
        rows |= probes.with_groups(model, dataset)
    # Tuning seeds keep no test figure, so that none can sway a choice.
    tuning = seed >= FIRST_TUNING_SEED
    columns = ["val", "val_worst_group"] if tuning else ["id", "ood", "worst_group"]
    figures = {f"{way}.{column}": row[column] for way, row in rows.items() for column in columns}
    figures |= {"mixing": probes.mixing(run["heads"])} | probes.separation(model, dataset.val)
    if probe == "labels" and not tuning:
        figures |= probes.label_curve(model, dataset)
    if probe == "groups":
        for i, head in enumerate(run["heads"]):
            figures |= {f"{cue}.{i}": head[cue] for cue in ("val_robust", "val_spurious")}
    return {
        "settings": settings,
        "seed": seed,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "data": dataset.source,
        "figures": {name: float(f"{value:.4g}") for name, value in figures.items()},
    }


def read(path: Path) -> list[Record]:
    if not path.exists():
        return []
    with data.reading(path):
        stored = json.loads(path.read_bytes())
        data.check_version(path, stored["version"], VERSION)
        return list(stored["runs"])


def write(path: Path, runs: Iterable[Record]) -> None:
    lines = sorted(json.dumps(run, separators=(",", ":")) for run in runs)  # one run on each
    with data.writing(path) as file:
        file.write((f'{{"version":{VERSION},"runs":[\n' + ",\n".join(lines) + "\n]}\n").encode())


def missing(runs: list[Record], grid: list[Record], seeds: range) -> list[tuple[Record, int]]:
    """Seed by seed, so that a sweep that is stopped has whole pairs."""
    done = [(run["settings"], run["seed"]) for run in runs]
    return [(settings, seed) for seed in seeds for settings in grid if (settings, seed) not in done]


def work(job: tuple[Any, ...]) -> Record:
    return measure(*job)


def complete(path: Path, grid: list[Record], seeds: range, machine: Record, jobs: int) -> None:
    """Train what `path` lacks, `jobs` runs at a time on one thread each."""
    runs = read(path)
    todo = [(*job, machine) for job in missing(runs, grid, seeds)]
    if not todo:
        return
    print(f"Training {len(todo)} runs for {path}", flush=True)
    with multiprocessing.get_context("spawn").Pool(jobs, torch.set_num_threads, (1,)) as pool:
        for done, run in enumerate(pool.imap_unordered(work, todo), 1):
            runs.append(run)
            write(path, runs)
            print(f"Finished {done} of {len(todo)} runs", flush=True)
