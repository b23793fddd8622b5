"""Train each of many settings at each of many seeds, and keep every finished run in a file."""

import json
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

import data
from extras.experiment import datasets, devices, digests, methods, models, store, training, workers
from extras.experiment.settings import configure
from extras.studies import Record, collages, losses, probes

VERSION = 1
FIRST_TUNING_SEED = 100


def measure(
    settings: Record,
    seed: int,
    machine: Record,
    tick: workers.Tick | None = None,
    folder: Path | None = None,
) -> Record:
    """One run. `settings` are flags of the main command, and perhaps a `collage` or a `probe`.

    ERM is `lam` 0. A `loss` is one of the command's, or a variant of Eq. 6. Until the run
    ends, `folder` holds its last finished epoch, to go on from after a stop.
    """
    flags = {"dataset": "mnist-cifar"} | settings
    loss, probe, collage = (
        flags.pop("loss", "eq6"),
        flags.pop("probe", ""),
        flags.pop("collage", ""),
    )
    flags |= {"best_epoch": probe == "epochs"}
    name = "eq6" if loss in losses.VARIANTS else loss
    config = configure(seed=seed, loss=name, **flags, **machine)
    with models.SEEDING:  # a backbone's new classifier draws from the one generator too
        backbone = models.placed(models.backbone(config), config) if config.backbone else None
    dataset = datasets.load_for(config, backbone.trunk if backbone else None)
    dataset = collages.variant(collage, dataset, seed) if collage else dataset
    method, resume, options = methods.method(name, config), None, {}
    if folder:
        weights = store.weights_digest(backbone) if backbone else ""
        made_with = [digests.shared(config, dataset, True, weights), digests.of_loss(method)]
        if loss in losses.VARIANTS:
            made_with.append({"the variant's code": digests.fingerprint(losses.variant)})
        resume = folder / f"{store.text_digest([settings, seed, *made_with])}.partial.pt"
    if loss in losses.VARIANTS:
        past = store.read_checkpoint(resume)["history"] if resume and resume.exists() else []
        steps = len(dataset.train) // config.batch_size
        options["loss"] = losses.variant(loss, config.epochs * steps, len(past) * steps)
    model, run = training.fit(config, dataset, method, tick=tick, resume=resume, **options)

    rows: Record = run["rows"]
    if probe in ("labels", "groups"):
        rows |= probes.with_groups(model, dataset)
    # Tuning seeds keep no test figure, so that none can sway a choice.
    tuning = seed >= FIRST_TUNING_SEED
    columns = ["val", "val_worst_group"] if tuning else ["id", "ood", "worst_group"]
    figures = {f"{way}.{column}": row[column] for way, row in rows.items() for column in columns}
    figures |= {"mixing": probes.mixing(run["heads"])} | probes.separation(model, dataset.val)
    if not config.backbone:
        figures |= probes.directions(model, dataset.val)
    if probe == "labels" and not tuning:
        figures |= probes.label_curve(model, dataset)
    if probe == "groups":
        for i, head in enumerate(run["heads"]):
            figures |= {f"{cue}.{i}": head[cue] for cue in ("val_robust", "val_spurious")}
    if resume:
        resume.unlink()
    device = model.device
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
    with store.writing(path) as file:
        file.write((f'{{"version":{VERSION},"runs":[\n' + ",\n".join(lines) + "\n]}\n").encode())


def missing(runs: list[Record], grid: list[Record], seeds: range) -> list[tuple[Record, int]]:
    """Seed by seed, so that a sweep that is stopped has whole pairs."""
    done = [(run["settings"], run["seed"]) for run in runs]
    return [(settings, seed) for seed in seeds for settings in grid if (settings, seed) not in done]


def complete(path: Path, grid: list[Record], seeds: range, machine: Record, jobs: int) -> None:
    """Train what `path` lacks, `jobs` runs at a time on one thread each."""
    runs = read(path)
    todo: list[Callable[[workers.Tick], Record]] = [
        partial(measure, settings, seed, machine, folder=path.parent)
        for settings, seed in missing(runs, grid, seeds)
    ]
    if reused := len(grid) * len(seeds) - len(todo):
        print(
            f"Reprinting {reused} runs from {path}, made with the code of their day. "
            "To try the present code, give --out an empty folder."
        )
    print(f"Training {len(todo)} runs.", flush=True)
    if todo:
        with devices.exact_convolutions(), closing(workers.side_by_side(todo, jobs, 1)) as finished:
            for run in finished:
                runs.append(run)
                write(path, runs)
