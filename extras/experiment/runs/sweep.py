"""A sweep: one recipe, a run for each cell of a grid, and one file of all models."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from diversevit import data

from .. import files
from ..inputs.labels import rank
from ..settings.config import (
    FREE,
    LAMBDAS,
    MACHINE,
    OPTIONS,
    Config,
    Settings,
    choice_of,
    flag,
    from_stored,
)
from ..settings.presets import configure, word
from . import store, upgrades
from .describe import described
from .folder import Folder, with_data
from .plan import TITLES, Images, Penalties
from .store import Results

VERSION = 3
MAX_CELLS = 200
FILES = [store.SWEEP, "results.csv", "sweep.png"]
INSTEAD = {"loss": "--loss eq6,placebo", "seed": "--seeds 5", "seeds": "--seeds 5"}
IDLE = MACHINE | {"resume", "retrain", "rules"}  # no part of a recipe
Grid = Mapping[str, Iterable[Any]]


class Record(TypedDict):
    """One model of one cell."""

    settings: Settings  # those that its cell was given
    had: Settings  # those of the grid that the model had otherwise, as ERM has lam=0
    method: str
    seed: int
    made: str  # the data, the device and the precision
    figures: dict[str, Any]  # such as "head.ood", and lists by epoch or by head


@dataclass
class Sweep:
    out: Path
    names: list[str] = field(default_factory=list)  # the settings that vary
    recipe: Settings = field(default_factory=dict)  # the others that were given
    records: list[Record] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    cells: list[Results] = field(default_factory=list)  # which its file does not hold


def combinations(grid: Grid) -> list[Settings]:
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

    chosen = itertools.product(*values.values())
    return [dict(zip(grid, own, strict=True)) for own in chosen]


def folder_name(config: Config, grid: Grid) -> str:
    name = "-".join(word(x, getattr(config, x)) for x in grid)
    return re.sub(r"[^\w.+-]", "_", name)


def held_cells(out: Path, grid: Grid) -> dict[str, Settings]:
    """Those of the same settings that the folder has, by their own folders' names."""
    found = {}
    for file in out.glob(f"{next(iter(grid))}*/{store.RESULTS}"):
        config = from_stored(store.read_results(file.parent)["config"])
        if file.parent.name == folder_name(config, grid):
            found[file.parent.name] = {x: getattr(config, x) for x in grid}
    return found


def folders_for(
    config: Config,
    grid: Grid,
    own: Penalties,
    dataset: data.Dataset | None,
    resume: bool,
) -> tuple[Sweep, dict[Folder, Settings]]:
    """A folder for each cell, asked for or held, and what that cell is given."""
    wanted = combinations(grid)
    config = with_data(config, dataset)
    asked = config.asked()
    out = Path(asked.get("out", "-".join([config.out, "sweep", *grid]))).expanduser()
    if (out / store.SWEEP).exists():
        recipe = read(out / store.SWEEP).recipe  # which refuses another program's
        if resume or config.resume:
            asked = recipe | asked
    elif store.stored(out):
        raise data.InputError(f"{out} holds a single run: give another --out")
    else:
        store.refuse_others(out, FILES, own=[])

    if "preset" in grid:  # which would otherwise choose it for each cell
        asked.setdefault("dataset", config.dataset)
    cells: dict[str, Settings] = {}
    for values in wanted:
        name = folder_name(configure(**asked | values), grid)
        if name in cells:
            raise data.InputError(f"The sweep has the cell {name} twice")
        cells[name] = values
    known: dict[str, Images] = {}
    folders = {}
    every = (held_cells(out, grid) | cells).items()
    for name, values in sorted(
        every, key=lambda x: [rank(str(y)) for y in x[1].values()]
    ):
        cell = configure(**asked | values | {"out": out / name})
        folder = Folder.of(cell, own, dataset, resume, known)
        folder.wanted = name in cells
        unsaid = IDLE | {"seed", "seeds"}
        folders[folder] = {x: y for x, y in cell.asked().items() if x not in unsaid}

    first = next(iter(folders))
    if not {"preset", "dataset", "backbone"} & {*grid}:  # which bring other settings
        for name in OPTIONS.keys() - FREE - {*grid, *LAMBDAS.values()}:
            if len({getattr(folder.config, name) for folder in folders}) > 1:
                problem = f"The cells of {out} would also differ in {name}"
                raise data.InputError(f"{problem}: give {flag(name)}, or another --out")
    given = asked | described(first.config, first.images)["paths"]
    recipe = {x: y for x, y in given.items() if x not in {*grid, *IDLE - {"data"}}}
    return Sweep(out, list(grid), recipe), folders


def figures_of(rows: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The single numbers of some rows, under names such as "head.ood"."""
    return {
        f"{way}.{name}": round(value, 4)
        for way, row in rows.items()
        for name, value in row.items()
        if isinstance(value, int | float)
    }


def record_of(
    results: Results, run: Any, settings: Settings, grid: list[str]
) -> Record:
    figures = figures_of(run["rows"])
    for name in ("l_erm", "l_div", "val", "rank"):
        figures[name] = [round(x[name], 4) for x in run["history"] if name in x]
    for cue in run["heads"][0]:
        figures[f"heads.{cue}"] = [round(head[cue], 2) for head in run["heads"]]
    precision = run.get("made_with", {}).get("the precision", "an unknown precision")
    had = {x: y for x, y in run["settings"].items() if x in grid and y != settings[x]}
    method = run["method"]
    return {
        "settings": settings,
        "had": had,
        "method": method if method in TITLES else results["titles"][method],
        "seed": run["seed"],
        "made": f"{results['data']['source']} on {run['device']}, {precision}",
        "figures": figures,
    }


def read(path: Path) -> Sweep:
    """A sweep's file, which is also a study's."""
    with files.reading(path):
        stored = json.loads(path.read_bytes())
        data.check_version(path, stored["version"], VERSION)
        if stored["version"] == 1:
            upgrades.study_1_to_2(stored)
        if stored["version"] == 2:
            upgrades.sweep_2_to_3(stored)
        parts = [stored[name] for name in ("names", "recipe", "runs", "warnings")]
    return Sweep(path.parent, *parts)


def write(path: Path, found: Sweep) -> None:
    """Each model has a line of its own."""
    about = {x: getattr(found, x) for x in ("names", "recipe", "warnings")}
    head = json.dumps({"version": VERSION} | about).removesuffix("}")
    lines = ",\n".join(json.dumps(x, separators=(",", ":")) for x in found.records)
    files.write(path, f'{head}, "runs": [\n{lines}\n]}}\n'.encode())


def store_sweep(found: Sweep) -> None:
    """An earlier sweep's files go aside, unless this one has all of its models."""
    file = found.out / store.SWEEP
    figures = [record["figures"] for record in found.records]
    if file.exists() and any(x["figures"] not in figures for x in read(file).records):
        store.set_aside(found.out, {"files": FILES}, "The folder held another sweep")
    write(file, found)


def begin(found: Sweep, folders: list[Folder]) -> None:
    """Store the recipe before any training, so that it outlives a stop.

    Every cell chooses heads as one that has models did.
    """
    trained = max(folders, key=lambda folder: len(folder.results["runs"]))
    choice = choice_of(trained.results["config"])
    for folder in folders:
        folder.results["config"] |= choice
    found.recipe |= choice

    def fixed(sweep: Sweep) -> str:
        recipe = {x: y for x, y in sweep.recipe.items() if x not in FREE - {"dataset"}}
        return json.dumps([sweep.names, recipe], sort_keys=True)

    file = found.out / store.SWEEP
    if not file.exists() or fixed(read(file)) != fixed(found):
        store_sweep(found)
