"""A sweep or a study, as a table and as a picture."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from diversevit import data

from ..runs.folder import Folder
from ..runs.plan import TITLES
from ..runs.store import Results, diverged, every_run
from ..runs.sweep import Record, Sweep, record_of
from ..settings.config import Settings
from ..terminal import some
from .look import MORE
from .table import BEST, cautions, columns_of, mark, name_of, paired, shown_ways

STYLES = ["C7o", "C0s", "C1v", "C4D", "C2^", "C3P", "C5X", "C6*"]
MOST_ROWS = 12  # of the picture


def gathered(
    empty: Sweep, cells: dict[Folder, Results], given: dict[Folder, Settings]
) -> Sweep:
    """With these cells' models, but for those of a cell in which a loss turned NaN."""
    found = replace(empty, records=[], warnings=[], cells=[])
    said = {}
    for folder, results in cells.items():
        said[folder.out.name] = results["warnings"]
        if results["runs"] and not diverged(results):
            said[folder.out.name] = cautions(results)
            found.cells.append(results)
            for run in every_run(results):
                found.records.append(
                    record_of(results, run, given[folder], found.names)
                )
    for text in dict.fromkeys(text for own in said.values() for text in own):
        names = [name for name, own in said.items() if text in own]
        if not text.startswith(MORE):  # which is said once, of the whole sweep
            where = "" if names == list(said) else f"In {some(names)}: "
            found.warnings.append(where + text)
    return found


def label(settings: Settings, names: Sequence[str]) -> str:
    return ", ".join(f"{name}={settings[name]}" for name in names if name in settings)


def cells(
    records: list[Record], names: Sequence[str]
) -> dict[tuple[str, str], list[Record]]:
    """The seeds of each cell and method."""
    found: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        key = label(record["settings"], names), record["method"]
        found.setdefault(key, []).append(record)
    return found


def rows_of(records: list[Record], way: str) -> list[data.Row]:
    """One for each model. Its `score` is on images that its heads' choice never saw."""
    rows = []
    for record in records:
        figures = record["figures"].items()
        row = {x.split(".")[-1]: y for x, y in figures if x.startswith(f"{way}.")}
        if row:
            score = row.get("held_out", row.get("val", math.nan))
            rows.append(row | {"seed": record["seed"], "score": score})
    return rows


def mean(records: list[Record], way: str, key: str = "score") -> float:
    return statistics.fmean(data.column(rows_of(records, way), key) or [math.nan])


def ways_of(records: list[Record], rules: str = "") -> list[str]:
    names = [name for record in records for name in record["figures"]]
    ways = [x.split(".")[0] for x in names if x.endswith((".val", ".ood"))]
    watched = all(f"all{BEST}.val" in record["figures"] for record in records)
    return shown_ways(ways, rules, watched)


def columns(records: list[Record]) -> dict[str, str]:
    """The figures that every model has. Without the attribute, none is OOD."""
    keys = set.intersection(*map(set, rows_of(records, "all")))
    return columns_of(keys, {"ood", "worst_group"} <= keys) | {"score": "validation"}


def main_column(records: list[Record]) -> str:
    return next(key for key in ("ood", "test", "score") if key in columns(records))


def row_name(record: Record, way: str) -> str:
    """With the settings that the model had in place of its cell's."""
    method, had = record["method"], record.get("had")
    watched = f"all{BEST}.val" in record["figures"]
    name = name_of(TITLES.get(method, method), way, watched) + mark(method)
    return f"{name} ({label(had, list(had))})" if had else name


def table(found: Sweep, rules: str) -> str:
    """A study has no recipe, and its cells do not compete."""
    records, names = found.records, found.names
    if not records:
        raise data.InputError(f"{found.out} is unfinished: repeat its command")
    shown, main, ways = columns(records), main_column(records), ways_of(records, rules)
    shared = [name for name in names if name not in ("loss", "lam", "probe")]
    partners = cells(records, shared)  # ERM is the same whatever those three are
    every = cells(records, names)
    gain = f"lead over ERM in {shown[main]}"
    lines = [["cell", "", "seeds", *shown.values(), gain, "seeds above 0"]]
    best: dict[tuple[str, str], tuple[float, str]] = {}
    for ((cell, method), own), way in itertools.product(every.items(), ways):
        rows, name = rows_of(own, way), row_name(own[0], way)
        if not rows:
            continue
        erm = partners.get((label(own[0]["settings"], shared), "erm"), [])
        lead = paired(rows, rows_of(erm, way), main) if method != "erm" else []
        line = [
            name,
            str(len(rows)),
            *(data.spread(data.column(rows, x)) for x in shown),
        ]
        line += lead or ["", ""]
        if not (own[0].get("had") and line in [other[1:] for other in lines]):
            lines.append([cell, *line])
        if mean(own, way) > best.get((method, way), (-1,))[0] and method != "ceiling":
            best[method, way] = mean(own, way), f"- {name}, in {cell}"

    made = "\n".join(sorted({record["made"] for record in records}))
    notes = "Accuracy in %, as mean +/- standard deviation. A * marks what is ours."
    parts = [f"{made}\n{notes}", data.markdown(lines)]
    if found.recipe:
        ranked = sorted(best.values(), key=lambda pair: -pair[0])
        heading = (
            "Each row's best cell by validation images, with the best of all first:"
        )
        parts.append("\n".join([heading, *(text for _, text in ranked)]))
    return "\n\n".join(parts + found.warnings)


def draw(records: list[Record], along: str, rows: Sequence[str] = ()) -> Figure:
    """Accuracy against one setting. Each value of the settings `rows` gets a row."""
    parts = list(dict.fromkeys(label(x["settings"], rows) for x in records))
    shown = parts[:MOST_ROWS]
    main, ways = main_column(records), ways_of(records)[:2]
    methods = list(dict.fromkeys(record["method"] for record in records))
    figure = data.Picture(figsize=(10, 0.6 + 3.2 * len(shown)), layout="constrained")
    grid = figure.subplots(len(shown), 2, sharey=True, squeeze=False)
    for axes, name in zip(grid, shown, strict=True):
        own = [x for x in records if label(x["settings"], rows) == name]
        for axis, way, heads in zip(axes, ways, ["all heads", "Sel"], strict=True):
            draw_lines(axis, cells(own, [along]), methods, way, main)
            axis.set_title(f"{name}: {heads}" if name else heads)
            axis.set_xlabel("learning rate" if along == "lr" else along)
        axes[0].set_ylabel(f"{columns(records)[main].split(' acc')[0]} accuracy, %")
    figure.legend(
        *axis.get_legend_handles_labels(), loc="outside lower center", ncols=5
    )
    note = "Each dot is a seed, and each line their mean"
    if ways[0].endswith(BEST):
        note += ", at the best epoch"
    if shown != parts:
        note += f". These are the first {len(shown)} rows of {len(parts)}"
    figure.suptitle(note, fontsize=10)
    return figure


def draw_lines(
    axis: Axes,
    found: dict[tuple[str, str], list[Record]],
    methods: list[str],
    way: str,
    key: str,
) -> None:
    """The setting's values stand at equal distances, whatever they are."""
    steps = list(dict.fromkeys(cell for cell, _ in found))
    for i, (method, style) in enumerate(zip(methods, itertools.cycle(STYLES))):
        places = [x + 0.3 * ((i + 0.5) / len(methods) - 0.5) for x in range(len(steps))]
        own = [found.get((step, method), []) for step in steps]
        for place, seeds in zip(places, own, strict=True):
            dots = data.column(rows_of(seeds, way), key)
            axis.plot([place] * len(dots), dots, f"{style[:2]}.", alpha=0.4, ms=5)
        name = TITLES.get(method, method) + (" (ours)" if mark(method) else "")
        axis.plot(
            places, [mean(x, way, key) for x in own], f"{style}-", label=name, ms=5
        )
    axis.set_xticks(range(len(steps)), [step.partition("=")[2] for step in steps])
