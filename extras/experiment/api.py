"""The tool's public names. `diversevit` and its `data` hand them out."""

import importlib
from collections.abc import Sequence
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
from .settings.config import Config, Settings
from .settings.presets import configure
from .terminal import command, note
from .views import advice, look, plots, reports, sheets, sweeps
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
        return completed(folder, config.asked(), reuse)


def completed(folder: Folder, asked: Settings, reuse: bool) -> Results:
    with opened([folder], reuse):
        train([folder])
        if not all((folder.out / name).exists() for name in store.REPORTS):
            reports.write_reports(folder.results, folder.config, folder.images)
        return as_asked(folder, asked)


def as_asked(folder: Folder, asked: Settings) -> Results:
    """The models and the choice of heads that this call asks for. The stored stay."""
    results, config = folder.results, folder.config
    seeds, methods = list(config.each_seed), [job.name for job in folder.jobs()]
    if folder.resume and not asked.keys() & {"seed", "seeds"}:
        seeds = store.seeds_of(results)
    if folder.resume and "loss" not in asked:
        methods += store.methods_of(results)
    results = look.narrowed(results, seeds, methods)
    scoring = look.needs_scoring(results, config)
    look.rescore(results, config, folder.images if scoring else None)
    return results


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

    It writes results.csv and sweep.png, of all the cells that its folder holds.
    `resume` takes the folder's recipe and its runs as they are.
    """
    if config.keep:
        raise data.InputError("--keep is for one run: give a cell's folder as --out")
    with threads.kept_generators(devices.pick(config.device)):
        empty, given = grids.folders_for(config, grid, losses or {}, dataset, resume)
        with opened(list(given), reuse):
            folders = [folder for folder in given if "config" in folder.results]
            grids.begin(empty, folders)
            train(folders)
            held = {folder: folder.results for folder in folders}
            whole = sweeps.gathered(empty, held, given)
            grids.store_sweep(whole)
            sheets.write(whole.out / "results.csv", sheets.rows_of_sweep(whole))
            figure = sweeps.draw(whole.records, whole.names[0], whole.names[1:])
            plots.write(whole.out / "sweep.png", figure)

            asked = {x: results for x, results in held.items() if x.wanted}
            for folder in (x for x in asked if not store.diverged(x.results)):
                asked[folder] = as_asked(folder, config.asked())
    found = sweeps.gathered(empty, asked, given)
    if len(found.records) < len(whole.records):
        everything = command("--out", found.out)
        found.warnings.append(f"The sweep holds more. To print all: {everything}")
    return found


def table(results: Results | Sweep | str | Path, rules: str = "") -> str:
    """All heads and Sel or, with `rules="all"`, every way to choose heads.

    `results` are those of `run` or `sweep`, or the folder that holds them.
    """
    if isinstance(results, str | Path):
        file = Path(results, store.SWEEP).expanduser()
        results = grids.read(file) if file.exists() else store.read_results(file.parent)
    if isinstance(results, Sweep):
        return sweeps.table(results, rules)
    return tables.table(results, rules)


def keep_runs(
    runs: dict[str, list[data.Run]], out: Path, text: str, **arguments: Any
) -> None:
    """Store the runs of `table_1(**arguments)` in that `text` of diversevit.py."""
    try:
        edits.refuse_stale(text)
        results = completed(given.adopted(runs, out, **arguments), {}, reuse=False)
    except data.InputError as error:
        note(f"these runs get no page. {error}")
        return
    print(f"\nTo switch heads off yourself: {out / 'report.html'}")
    print(how_to_export(results, out))


def how_to_export(results: Results, out: str | Path, *flags: object) -> str:
    found = advice.recommended(results, store.seeds_of(results)[0])
    if not found.usable:
        return found.doubts[0]
    name, number = "pruned.pt", 1
    while Path(name).exists():
        number += 1
        name = f"pruned-{number}.pt"
    words = command("--out", out, *flags, "--export", name)
    return f"To take the best model away: {words}"


def main(argv: Sequence[str] | None = None, text: str | None = None) -> None:
    """The command. `argv` is a list of flags, such as ["--seeds", "3"].

    `text` is that of diversevit.py, when that file is run as a script.
    """
    importlib.import_module(".cli", __package__).main(argv, text)


def samples(argv: Sequence[str] | None = None) -> None:
    importlib.import_module(".cli", __package__).samples(argv)


def exercises() -> ModuleType:
    """The exercises' checks, under one name in a clone and when installed."""
    return importlib.import_module("..exercises.checks", __package__)
