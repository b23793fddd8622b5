"""A study's file, with one line for each trained model, and its table."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from ..experiment import store
from ..experiment.config import Settings
from ..experiment.table import interval, spread, title

VERSION = 2
FIRST_TUNING_SEED = 100
Cell = tuple[Settings, str, str]  # settings, a method, and a way to choose heads


class Record(TypedDict):
    settings: Settings
    method: str
    seed: int
    made: str  # the data, the device and the precision
    figures: dict[str, Any]  # such as "head.ood", and curves such as "rank"


class Study(NamedTuple):
    grid: list[Settings]  # flags for the command
    seeds: range
    hours: float  # for all of it, on one core without bfloat16
    pairs: tuple[tuple[str, Cell, Cell], ...] = ()  # differences beside those from ERM
    probe: Callable[..., dict[str, store.Row]] | None = None  # more rows, from a trained model
    draw: Callable[[list[Record]], Any] | None = None


def recipe(settings: Settings) -> Settings:
    """What the methods of one comparison share."""
    return {name: x for name, x in settings.items() if name not in ("loss", "lam", "probe")}


def read(path: Path) -> list[Record]:
    with store.reading(path):
        stored = json.loads(path.read_bytes())
        store.check_version(path, stored["version"], VERSION)
        for run in stored["runs"] if stored["version"] == 1 else ():  # it had no `method`
            settings = run["settings"] = {"dataset": "mnist-cifar"} | run["settings"]
            loss = settings.get("loss", "eq6").replace("eq6", "div")
            run["method"] = "erm" if settings.get("lam") == 0 else loss
            run["made"] = f"{run.pop('data')} on {run.pop('device')}"
        return stored["runs"]


def write(path: Path, records: Iterable[Record]) -> None:
    lines = ",\n".join(json.dumps(record, separators=(",", ":")) for record in records)
    with store.writing(path) as file:
        file.write(f'{{"version":{VERSION},"runs":[\n{lines}\n]}}\n'.encode())


def values(records: list[Record], cell: Cell, figure: str) -> dict[int, float]:
    """One figure of one cell, by seed."""
    own = [x for x in records if (recipe(x["settings"]), x["method"]) == (recipe(cell[0]), cell[1])]
    name = f"{cell[2]}.{figure}"
    return {x["seed"]: x["figures"][name] for x in own if name in x["figures"]}


def difference(records: list[Record], above: Cell, below: Cell, figure: str) -> str:
    a, b = values(records, above, figure), values(records, below, figure)
    paired = [a[seed] - b[seed] for seed in a if seed in b]
    return interval(paired) if paired and above != below else ""


def table(records: list[Record], pairs: Iterable[tuple[str, Cell, Cell]] = ()) -> str:
    """Markdown, of test figures or, for tuning seeds, of validation figures."""
    tuning = all(record["seed"] >= FIRST_TUNING_SEED for record in records)
    main, columns = ("val", ["val"]) if tuning else ("ood", ["id", "ood", "worst_group"])
    lines = [["settings", "method", "heads", "seeds", *columns, f"{main} over ERM"]]
    lines.append(["---"] * len(lines[0]))
    groups: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        name = ", ".join(f"{key} {value}" for key, value in record["settings"].items())
        groups.setdefault((name, record["method"]), []).append(record)
    for (name, method), own in groups.items():
        settings, erm = own[0]["settings"], [x for x in records if x["method"] == "erm"]
        for way in (
            x.removesuffix(f".{main}") for x in own[0]["figures"] if x.endswith(f".{main}")
        ):
            found = [[*values(own, (settings, method, way), x).values()] for x in columns]
            gain = difference(own + erm, (settings, method, way), (settings, "erm", way), main)
            lines.append([name, title(method), way, str(len(own)), *map(spread, found), gain])
            name = ""
    notes = [f"{label}: {difference(records, a, b, main) or 'not run'}" for label, a, b in pairs]
    made = sorted({record["made"] for record in records})
    return "\n".join([*made, "", *(f"| {' | '.join(line)} |" for line in lines), "", *notes])
