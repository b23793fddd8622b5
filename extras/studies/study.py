"""What a study is, how it is trained, and how a cell is picked from its runs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from diversevit import ViT, data

from ..experiment import api
from ..experiment.runs import models, store, sweep
from ..experiment.runs.given import images_for
from ..experiment.runs.sweep import Record
from ..experiment.settings.config import Settings, from_stored
from ..experiment.views import sweeps
from ..experiment.views.table import paired

FIRST_TUNING_SEED = 100
Probe = Callable[[ViT, data.Dataset, int], data.Rows]


class Part(NamedTuple):
    """One sweep. Without a grid, it has a single cell."""

    settings: Settings
    seeds: range
    grid: dict[str, list[Any]] | None = None


def recipe(settings: Settings) -> Settings:
    """Which other losses were trained beside a model makes no difference to it."""
    return {name: value for name, value in settings.items() if name != "loss"}


class Cell(NamedTuple):
    settings: Settings
    method: str
    way: str = "all"  # to choose heads

    def among(self, records: list[Record]) -> list[Record]:
        wanted = recipe(self.settings), self.method
        return [x for x in records if (recipe(x["settings"]), x["method"]) == wanted]

    def rows(self, records: list[Record]) -> list[data.Row]:
        return sweeps.rows_of(self.among(records), self.way)

    def values(self, records: list[Record], figure: str = "ood") -> dict[int, float]:
        return {row["seed"]: row[figure] for row in self.rows(records)}


class Study(NamedTuple):
    parts: list[Part]
    pairs: tuple[tuple[str, Cell, Cell], ...] = ()  # differences beside ERM's
    probe: Probe | None = None  # more rows, from a trained model
    # What is stored beside the accuracies of all heads and Sel, by how its name begins.
    also: tuple[str, ...] = ()


def train(
    study: Study, out: Path, machine: Settings, seeds: range | None
) -> list[Record]:
    """`seeds` stand in for each part's own. It goes on after a stop."""
    records: list[Record] = []
    for number, part in enumerate(study.parts, start=1):
        own = seeds or part.seeds
        settings = part.settings | machine | {"seed": own[0], "seeds": len(own)}
        config = api.configure(**settings, out=out / f"part-{number}")
        grid = part.grid or {"dataset": [config.dataset]}
        found = api.sweep(config, grid, reuse=True)
        for record in found.records:
            if study.probe:
                record["figures"] |= probed(study.probe, found, record)
            records.append(trimmed(record, study))
    return records


def probed(probe: Probe, found: sweep.Sweep, record: Record) -> dict[str, Any]:
    given = record["settings"].items()
    swept = {name: value for name, value in given if name in found.names}
    (cell,) = [x for x in found.cells if swept.items() <= x["config"].items()]
    config = replace(from_stored(cell["config"]), seed=record["seed"])
    file = store.model_file(Path(config.out), config.seed, record["method"])
    model = models.load_for_tool(file, config)
    rows = probe(model, images_for(model, config).first, config.seed)
    return sweep.figures_of(rows)


def trimmed(record: Record, study: Study) -> Record:
    """Tuning seeds keep no test figure, so that none can sway a choice."""
    figures = record["figures"]
    kept = ("all.", "head.", *study.also)
    names = [name for name in figures if name.startswith(kept)]
    if record["seed"] >= FIRST_TUNING_SEED:
        names = [x for x in names if x.split(".")[-1].startswith(("val", "held_out"))]
    record["figures"] = {name: figures[name] for name in names}
    return record


def varying(records: list[Record]) -> list[str]:
    """The settings in which the cells differ."""
    names = dict.fromkeys(name for record in records for name in record["settings"])
    values = {x: {repr(record["settings"].get(x)) for record in records} for x in names}
    return [name for name in names if len(values[name]) > 1]


def table(study: Study, records: list[Record]) -> str:
    text = sweeps.table(sweep.Sweep(Path(), varying(records), {}, records), "all")
    main = sweeps.main_column(records)
    lines = [["difference", "mean", "seeds above 0"]]
    for label, above, below in study.pairs:
        gain = paired(above.rows(records), below.rows(records), main)
        lines.append([label, *(gain or ["", ""])])
    return f"{text}\n\n{data.markdown(lines)}" if study.pairs else text
