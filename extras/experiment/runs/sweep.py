"""A sweep: a run for each cell of a grid of settings, and one file of all models."""

import itertools
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from diversevit import data

from .. import files
from ..settings.config import FREE, MACHINE, Config, Settings
from ..settings.presets import configure, word
from . import store, upgrades
from .folder import Folder, with_data
from .plan import TITLES, Images, Penalties
from .store import Results

VERSION = 2
MAX_CELLS = 200
FILES = [store.SWEEP, "results.csv", "sweep.png"]
INSTEAD = {"loss": "--loss eq6,placebo", "seed": "--seeds 5", "seeds": "--seeds 5"}
Grid = Mapping[str, Iterable[Any]]


class Record(TypedDict):
    """One model of one cell."""

    settings: Settings  # those that were given
    method: str
    seed: int
    made: str  # the data, the device and the precision
    figures: dict[str, Any]  # such as "head.ood", and lists by epoch or by head


@dataclass
class Sweep:
    out: Path
    names: list[str]  # the settings that vary
    cells: list[Results]  # but those in which a loss turned NaN
    records: list[Record]
    warnings: list[str]


def folders_for(
    config: Config,
    grid: Grid,
    own: Penalties,
    dataset: data.Dataset | None,
    resume: bool,
) -> tuple[Path, list[Folder], list[Settings]]:
    """The sweep's folder, one in it for each cell, and what each cell was given."""
    if not grid or not isinstance(grid, Mapping):
        raise data.InputError('A sweep needs a grid, such as {"lr": [1e-3, 1e-2]}')
    values = {}
    for name, given in grid.items():
        if name in INSTEAD:
            raise data.InputError(f"{name} cannot be swept: give {INSTEAD[name]}")
        if name in FREE - {"dataset"}:
            raise data.InputError(f"{name} changes no model, so it cannot be swept")
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise data.InputError(f"Give a list of values for {name}, not {given!r}")
        values[name] = list(given)
    count = math.prod(map(len, values.values()))
    if not 0 < count <= MAX_CELLS:
        raise data.InputError(f"A sweep has 1 to {MAX_CELLS} cells, not {count:,}")

    config = with_data(config, dataset)
    asked = config.asked()
    out = Path(asked.get("out", "-".join([config.out, "sweep", *grid]))).expanduser()
    known: dict[str, Images] = {}
    folders: list[Folder] = []
    cells = []
    for chosen in itertools.product(*values.values()):
        cell = configure(**asked | dict(zip(grid, chosen, strict=True))).asked()
        name = "-".join(word(x, cell[x]) for x in grid)
        cell["out"] = out / re.sub(r"[^\w.+-]", "_", name)
        if cell["out"] in [folder.out for folder in folders]:
            raise data.InputError(f"The sweep has the cell {name} twice")
        folders.append(Folder.of(configure(**cell), own, dataset, resume, known))
        idle = MACHINE | {"seed", "seeds", "resume", "retrain", "rules"}
        cells.append({x: cell[x] for x in cell if x not in idle})

    if (out / store.SWEEP).exists():
        read(out / store.SWEEP)  # which refuses another program's
    elif store.stored(out):
        raise data.InputError(f"{out} holds a single run: give another --out")
    else:
        store.refuse_others(out, FILES, own=[])
    models = {job.identity() for folder in folders for job in folder.jobs()}
    print(f"The sweep has {count} cells and {len(models)} models.", file=sys.stderr)
    return out, folders, cells


def was_stopped(folders: list[Folder]) -> bool:
    """Whether a cell was begun, and lacks a model of its last command."""
    for folder in folders:
        results = store.stored(folder.out)
        for method in [] if store.diverged(results) else results.get("methods", []):
            seeds = store.seeds_of(results)
            if not all(store.find_run(results, seed, method) for seed in seeds):
                return True
    return False


def figures_of(rows: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The single numbers of some rows, under names such as "head.ood"."""
    return {
        f"{way}.{name}": round(value, 4)
        for way, row in rows.items()
        for name, value in row.items()
        if not isinstance(value, list)
    }


def record_of(run: Any, settings: Settings, source: str) -> Record:
    figures = figures_of(run["rows"])
    for name in ("l_erm", "l_div", "val", "rank"):
        figures[name] = [round(x[name], 4) for x in run["history"] if name in x]
    for cue in run["heads"][0]:
        figures[f"heads.{cue}"] = [round(head[cue], 2) for head in run["heads"]]
    precision = run.get("made_with", {}).get("the precision", "an unknown precision")
    return {
        "settings": settings,
        "method": run["method"],
        "seed": run["seed"],
        "made": f"{source} on {run['device']}, {precision}",
        "figures": figures,
    }


def records_of(results: Results, settings: Settings) -> list[Record]:
    methods = [*results["methods"], "ceiling"]
    seeds = store.seeds_of(results)
    runs = [store.find_run(results, seed, name) for seed in seeds for name in methods]
    records = [record_of(x, settings, results["data"]["source"]) for x in runs if x]
    for record in records:
        if record["method"] not in TITLES:
            record["method"] = results["titles"][record["method"]]
    return records


def read(path: Path) -> list[Record]:
    """A sweep's file, which is also a study's."""
    with files.reading(path):
        stored = json.loads(path.read_bytes())
        data.check_version(path, stored["version"], VERSION)
        if stored["version"] == 1:
            upgrades.study_1_to_2(stored)
        return stored["runs"]


def write(path: Path, records: Iterable[Record], warnings: Iterable[str] = ()) -> None:
    head = f'"version":{VERSION},"warnings":{json.dumps(list(warnings))}'
    lines = ",\n".join(json.dumps(x, separators=(",", ":")) for x in records)
    files.write(path, f'{{{head},"runs":[\n{lines}\n]}}\n'.encode())


def stored_sweep(out: Path) -> Sweep:
    records = read(out / store.SWEEP)
    warnings = json.loads((out / store.SWEEP).read_bytes()).get("warnings", [])
    return Sweep(out, [], [], records, warnings)


def store_sweep(found: Sweep) -> None:
    """An earlier sweep's files go aside, unless this one has all of its models."""
    file = found.out / store.SWEEP
    records = json.loads(json.dumps(found.records))
    if file.exists() and any(record not in records for record in read(file)):
        store.set_aside(found.out, {"files": FILES}, "The folder held another sweep")
    write(file, found.records, found.warnings)
