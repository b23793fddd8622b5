"""The tool's public names. `diversevit` and its `data` hand them out."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from diversevit import data

from . import edits
from .inputs.datasets import load
from .inputs.images import load_image
from .inputs.pretrained import from_pretrained
from .inputs.tensors import dataset_of
from .methods.losses import Batch, Loss
from .runs import devices, given, store, threads
from .runs import sweep as grids
from .runs.folder import Folder
from .runs.models import load_model
from .runs.plan import Penalties
from .runs.run import opened, train
from .runs.store import Results
from .runs.sweep import Sweep
from .settings.config import Config
from .settings.presets import configure
from .terminal import command
from .views import look, plots, reports, sheets, sweeps
from .views import table as tables
from .views.diagram import draw_method
from .views.page import explore

__all__ = ["configure", "run", "sweep", "table", "main", "load_model", "explore"]
__all__ += ["Loss", "Batch", "draw_method", "exercises"]
__all__ += ["load", "load_image", "dataset_of", "from_pretrained"]


def run(
    config: Config,
    *,
    losses: Penalties | None = None,
    dataset: data.Dataset | None = None,
    resume: bool = False,
    reuse: bool = False,
) -> Results:
    """Train ERM and each loss for each seed. Old results are kept aside.

    `losses` maps names to penalties of your own. `dataset` stands in for
    `config.dataset`. `resume` takes the folder's runs as they are. `reuse` is the
    command's rule. With `config.keep`, nothing is trained or written.
    """
    with threads.kept_generators(devices.pick(config.device)):
        if config.keep:
            if config.retrain:
                raise data.InputError(
                    "--retrain puts aside the models that --keep needs"
                )
            return look.look(config, dataset)
        folder = Folder.of(config, losses or {}, dataset, resume)
        edits.refuse_skipped(folder.config.layers == "all")
        with opened([folder], reuse):
            train([folder])
            if not all((folder.out / name).exists() for name in store.REPORTS):
                reports.write_reports(
                    folder.out, folder.results, folder.config, folder.images
                )
            return as_asked(folder)


def as_asked(folder: Folder) -> Results:
    """The results, with heads chosen as this call asks. The stored ones stay."""
    scoring = look.needs_scoring(folder.results, folder.config)
    return look.shown(folder.results, folder.config, folder.images if scoring else None)


def sweep(
    config: Config,
    grid: grids.Grid,
    *,
    losses: Penalties | None = None,
    dataset: data.Dataset | None = None,
    resume: bool = False,
    reuse: bool = False,
) -> Sweep:
    """`run` for each cell of a grid, as in `sweep(config, {"lr": [1e-3, 1e-2]})`.

    It writes results.csv and sweep.png. `resume` goes on after a stop, and then takes
    the finished models of your own penalties too.
    """
    if config.keep:
        raise data.InputError("--keep is for one run: give a cell's folder as --out")
    with threads.kept_generators(devices.pick(config.device)):
        out, folders, cells = grids.folders_for(
            config, grid, losses or {}, dataset, resume
        )
        edits.refuse_skipped(any(x.config.layers == "all" for x in folders))
        with opened(folders, reuse, reuse_own=resume and grids.was_stopped(folders)):
            train(folders)
            found = Sweep(out, list(grid), [], [], [])
            said = {}
            for folder, settings in zip(folders, cells, strict=True):
                if store.diverged(folder.results):
                    said[folder.out.name] = folder.results["warnings"]
                    continue
                results = as_asked(folder)
                found.cells.append(results)
                found.records += grids.records_of(results, settings)
                said[folder.out.name] = tables.cautions(results)
    found.warnings = sweeps.cautions(said)
    grids.store_sweep(found)
    rows = [row for cell in found.cells for row in sheets.rows_of(cell, found.names)]
    sheets.write(out / "results.csv", rows)
    first, *others = found.names
    plots.write(out / "sweep.png", sweeps.draw(found.records, first, others))
    return found


def table(results: Results | Sweep | str | Path, rules: str = "") -> str:
    """All heads and Sel or, with `rules="all"`, every way to choose heads.

    `results` are those of `run` or `sweep`, or the folder that holds them.
    """
    if isinstance(results, dict):
        return tables.table(results, rules)
    if not isinstance(results, Sweep):
        out = Path(results).expanduser()
        if not (out / store.SWEEP).exists():
            return tables.table(store.read_results(out), rules)
        results = grids.stored_sweep(out)
    records, cells = results.records, results.cells
    ways = tables.shown_ways(cells[0] if cells else {"config": {}}, rules)
    parts = [sweeps.table(records, ways), sweeps.best_cells(records)]
    return "\n\n".join(parts + results.warnings)


def keep_runs(runs: dict[str, list[data.Run]], out: Path, **arguments: Any) -> None:
    """Store the runs of `table_1(**arguments)`, for the page and for --export."""
    with given.adopted(runs, out, **arguments) as folder:
        config = replace(folder.config, plain=False)
        reports.write_reports(out, folder.results, config, folder.images)
    print(f"To switch heads off yourself: {out / 'report.html'}")
    print(how_to_export(out))


def how_to_export(out: str | Path, *flags: object) -> str:
    name, number = "pruned.pt", 1
    while Path(name).exists():
        number += 1
        name = f"pruned-{number}.pt"
    words = command("--out", out, *flags, "--export", name)
    return f"To take the best model away: {words}"


def main(argv: Sequence[str] | None = None) -> None:
    """The command. `argv` is a list of flags, such as ["--seeds", "3"]."""
    importlib.import_module(".cli", __package__).main(argv)


def samples(argv: Sequence[str] | None = None) -> None:
    importlib.import_module(".cli", __package__).samples(argv)


def exercises() -> ModuleType:
    """The exercises' checks, under one name in a clone and when installed."""
    return importlib.import_module("..exercises.checks", __package__)
