"""A sweep or a study, as a table and as a picture."""

import statistics
from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from diversevit import data

from ..runs.plan import TITLES
from ..runs.sweep import Record
from ..settings.config import Settings
from ..terminal import some
from .table import OURS, WAYS

PAPER = ("all", "head")
STYLES = {"erm": "C7o", "div": "C0s", "erm-tuned": "C2^", "erm-warmup": "C1v"}
STYLES |= {"placebo": "C4D"}
OTHER_STYLES = ["C3P", "C5X", "C6*", "C8p", "C9h"]


def title(method: str) -> str:
    return TITLES.get(method, method)


def varying(records: list[Record]) -> list[str]:
    """The settings in which the cells differ."""
    names = dict.fromkeys(name for record in records for name in record["settings"])
    values = {x: {repr(record["settings"].get(x)) for record in records} for x in names}
    return [name for name in names if len(values[name]) > 1]


def label(settings: Settings, names: Sequence[str]) -> str:
    given = [name for name in names if name in settings]
    return ", ".join(f"{name}={settings[name]}" for name in given)


def cells(
    records: list[Record], names: Sequence[str]
) -> dict[tuple[str, str], list[Record]]:
    """The seeds of each cell and method."""
    found: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        key = label(record["settings"], names), record["method"]
        found.setdefault(key, []).append(record)
    return found


def values(records: list[Record], figure: str) -> dict[int, float]:
    """By seed."""
    return {x["seed"]: x["figures"][figure] for x in records if figure in x["figures"]}


def difference(above: dict[int, float], below: dict[int, float]) -> list[str]:
    """Over the seeds that both have."""
    seeds = [seed for seed in above if seed in below]
    if not seeds:
        return ["", ""]
    return data.difference([above[x] for x in seeds], [below[x] for x in seeds])


def columns(records: list[Record]) -> dict[str, str]:
    """The figures that every model has. Without the attribute, none is OOD."""
    names = data.COLUMNS | {"test": "test accuracy", "val": "validation"}
    keys = [x for x in names if all(f"all.{x}" in own["figures"] for own in records)]
    if {"ood", "worst_group"} <= set(keys):
        return {key: names[key] for key in keys if key != "test"}
    return {key: names[key] for key in keys if key != "ood" or "test" not in keys}


def main_column(records: list[Record]) -> str:
    return next(key for key in ("ood", "test", "val") if key in columns(records))


def validation(records: list[Record], way: str) -> float:
    """The mean over seeds, on images that the choice of heads did not see."""
    found = values(records, f"{way}.held_out") or values(records, f"{way}.val")
    return statistics.fmean(found.values()) if found else np.nan


def best(records: list[Record], method: str, way: str) -> list[Record]:
    """The seeds of a method's best cell, by validation images alone."""
    own = [record for record in records if record["method"] == method]
    return max(cells(own, varying(own)).values(), key=lambda x: validation(x, way))


def table(records: list[Record], ways: Sequence[str] = PAPER) -> str:
    names, shown, main = varying(records), columns(records), main_column(records)
    shared = [name for name in names if name not in ("loss", "lam", "probe")]
    partners = cells(records, shared)  # ERM is the same whatever those three are
    gain = f"{shown[main]} - ERM's, by the same rule"
    lines = [["cell", "", "seeds", *shown.values(), gain, "seeds above 0"]]
    for (cell, method), own in cells(records, names).items():
        erm = partners.get((label(own[0]["settings"], shared), "erm"), [])
        if method == "erm":
            erm = []
        for way in ways:
            figures = [list(values(own, f"{way}.{key}").values()) for key in shown]
            if all(figures):
                pair = [values(x, f"{way}.{main}") for x in (own, erm)]
                name = row_name(method, way)
                spreads = map(data.spread, figures)
                lines.append([cell, name, str(len(own)), *spreads, *difference(*pair)])
                cell = ""
    made = "\n".join(sorted({record["made"] for record in records}))
    notes = "Accuracy in %, as mean ± standard deviation. * Ours, not the paper's."
    return f"{made}\n{notes}\n\n{data.aligned(lines)}"


def row_name(method: str, way: str) -> str:
    suffix = WAYS[way][0] if way in WAYS else f" + {way}"
    return title(method) + suffix + (" *" if method in OURS else "")


def best_cells(records: list[Record]) -> str:
    names, main = varying(records), main_column(records)
    lines = [
        ["", "best cell on validation images", "validation", columns(records)[main]]
    ]
    ranked = []
    for method in dict.fromkeys(
        x["method"] for x in records if x["method"] != "ceiling"
    ):
        for way in PAPER:
            own = best(records, method, way)
            score = validation(own, way)
            cell = label(own[0]["settings"], names)
            test = data.spread(list(values(own, f"{way}.{main}").values()))
            same = [x["figures"] for x in records if x["method"] == method]
            if all(figures in [x["figures"] for x in own] for figures in same):
                cell = "every cell"  # since they share its models
            lines.append([row_name(method, way), cell, f"{score:.1f}", test])
            ranked.append((score, f"{row_name(method, way)}, in {cell}"))
    _, winner = max(ranked, key=lambda pair: pair[0])
    return f"{data.aligned(lines)}\nThe best on validation images: {winner}."


def cautions(of_cells: dict[str, list[str]]) -> list[str]:
    """Each once, and with the names of its cells unless they all have it."""
    found = []
    for text in dict.fromkeys(text for own in of_cells.values() for text in own):
        names = [name for name, own in of_cells.items() if text in own]
        found.append(text if names == list(of_cells) else f"In {some(names)}: {text}")
    return found


def draw(records: list[Record], along: str, rows: Sequence[str] = ()) -> Figure:
    """Accuracy against one setting. Each value of the settings `rows` gets a row."""
    parts: dict[str, list[Record]] = {}
    for record in records:
        parts.setdefault(label(record["settings"], rows), []).append(record)
    shown = list(parts.items())[:12]
    main = main_column(records)
    figure = Figure(figsize=(10, 0.6 + 3.2 * len(shown)), layout="constrained")
    grid = figure.subplots(len(shown), 2, sharey=True, squeeze=False)
    for axes, (name, own) in zip(grid, shown, strict=True):
        for axis, way, heads in zip(axes, PAPER, ["all heads", "Sel"], strict=True):
            draw_lines(axis, own, along, f"{way}.{main}")
            axis.set_title(f"{name}: {heads}" if name else heads)
        axes[0].set_ylabel(f"{columns(records)[main].split(' acc')[0]} accuracy, %")
    handles: dict[str, Artist] = {}
    for axis in figure.axes:
        lines, names = axis.get_legend_handles_labels()
        handles |= dict(zip(names, lines, strict=True))
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5)
    note = "Each dot is a seed, and each line their mean"
    if len(parts) > len(shown):
        note += f". These are the first {len(shown)} rows of {len(parts)}"
    figure.suptitle(note, fontsize=10)
    return figure


def draw_lines(axis: Axes, records: list[Record], along: str, figure: str) -> None:
    """The setting's values stand at equal distances, whatever they are."""
    steps = list(dict.fromkeys(record["settings"][along] for record in records))
    if not isinstance(steps[0], str):
        steps.sort()
    methods = list(dict.fromkeys(record["method"] for record in records))
    others = [method for method in methods if method not in STYLES]
    for i, method in enumerate(methods):
        if method in STYLES:
            style = STYLES[method]
        else:
            style = OTHER_STYLES[others.index(method) % len(OTHER_STYLES)]
        places, means = [], []
        for place, step in enumerate(steps):
            own = [x for x in records if x["settings"][along] == step]
            seeds = values([x for x in own if x["method"] == method], figure).values()
            if seeds:
                places.append(place + 0.3 * ((i + 0.5) / len(methods) - 0.5))
                means.append(statistics.fmean(seeds))
                dots = [places[-1]] * len(seeds), list(seeds)
                axis.plot(*dots, f"{style[:2]}.", alpha=0.4, markersize=5)
        name = title(method) + (" (ours)" if method in OURS else "")
        axis.plot(places, means, f"{style}-", label=name, markersize=5)
    axis.set_xticks(range(len(steps)), [str(step) for step in steps])
    axis.set_xlabel("learning rate" if along == "lr" else along)
