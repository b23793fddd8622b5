"""Each study's figure, from its stored runs. Points are means, and bars one standard deviation."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from extras.experiment.report import COLOURS as METHOD_COLOURS
from extras.experiment.report import draw_heads, marked
from extras.experiment.settings import Config
from extras.studies import Record, grids, probes
from extras.studies.summary import WAYS, gains, method_of, values

Runs = list[Record]
COLOURS = {"all": "C7", "head": "C0", "subset": "C2", "blind": "C3"}


def canvas(panels: int, title: str, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(3 + 3 * panels, 3.4), layout="constrained")
    figure.suptitle(title)
    return figure, figure.subplots(1, panels, **options)


def curve(axis: Axes, samples: Sequence[dict[int, float]], **style: Any) -> None:
    means = [statistics.fmean(sample.values()) for sample in samples]
    bars = [statistics.stdev(sample.values()) if len(sample) > 1 else 0 for sample in samples]
    axis.errorbar(range(len(samples)), means, bars, marker="o", markersize=4, capsize=2, **style)


def ticks(axis: Axes, name: str, labels: Sequence[Any]) -> None:
    axis.set_xticks(range(len(labels)), [str(label) for label in labels])
    axis.set_xlabel(name)
    axis.grid(alpha=0.3)


def methods(grid: Runs) -> dict[str, Runs]:
    """The grid's settings, by the name of their method."""
    found: dict[str, Runs] = {}
    for settings in grid:
        found.setdefault(marked(method_of(settings)), []).append(settings)
    return found


def lam(runs: Runs, grid: Runs) -> Figure:
    figure, (left, right) = canvas(2, "The weight of L_Div (MNIST-CIFAR, 6 epochs)")
    for way, name in WAYS.items():
        curve(left, [values(runs, s, f"{way}.ood") for s in grid], label=name, color=COLOURS[way])
    curve(right, [values(runs, s, "mixing") for s in grid])
    left.set_ylabel("OOD accuracy, %")
    left.legend(loc="center left")
    right.set_ylabel("mixing, points (0: one cue a head)")
    for axis in (left, right):
        ticks(axis, "λ (0 is ERM)", [s["lam"] for s in grid])
    return figure


def place(runs: Runs, grid: Runs) -> Figure:
    figure, (left, right) = canvas(2, "Place or channel? (MNIST-CIFAR, 6 epochs)")
    for name, label in (("l_div", "as it is"), ("shuffled", "each head's tokens shuffled")):
        means = [statistics.fmean(values(runs, s, name).values()) for s in grid]
        left.semilogy(means, "o-", label=label)
    left.yaxis.set_major_formatter("{x:g}")  # the default is TeX, which `write_figure` leaves raw
    left.set_ylabel("L_Div on validation images")
    left.legend()
    curve(right, [values(runs, s, "place") for s in grid])
    right.set(ylabel="attention that two heads share, %", ylim=(0, 100))
    for axis in (left, right):
        ticks(axis, "λ (0 is ERM)", [s["lam"] for s in grid])
    return figure


def against(setting: str, title: str, ways: dict[str, str], runs: Runs, grid: Runs) -> Figure:
    figure, axes = canvas(2, f"{title} (MNIST-CIFAR, 6 epochs)", sharey=True)
    for axis, (method, settings) in zip(axes, methods(grid).items(), strict=True):
        for way, name in ways.items():
            samples = [values(runs, s, f"{way}.ood") for s in settings]
            curve(axis, samples, label=name, color=COLOURS[way])
        ticks(axis, setting, [s.get(setting, getattr(Config, setting)) for s in settings])
        axis.set_title(method)
    axes[0].set_ylabel("OOD accuracy, %")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def heads(runs: Runs, grid: Runs) -> Figure:
    return against("heads", "The number of heads", WAYS, runs, grid)


def correlation(runs: Runs, grid: Runs) -> Figure:
    return against("correlation", "The shortcut's strength", WAYS | {"blind": "blind"}, runs, grid)


def labels(runs: Runs, grid: Runs) -> Figure:
    figure, axes = canvas(2, "Which labels to ask for (MNIST-CIFAR, quick)", sharey=True)
    for axis, (method, (settings,)) in zip(axes, methods(grid).items(), strict=True):
        for way, name in probes.QUERIES.items():
            samples = [values(runs, settings, f"{way}.{K}").values() for K in probes.LABELS]
            axis.plot([statistics.fmean(sample) for sample in samples], "o-", label=name)
        oracle = statistics.fmean(values(runs, settings, "head.ood").values())
        axis.axhline(oracle, color="black", linestyle=":", label="Sel, 400 labels")
        ticks(axis, "labels", probes.LABELS)
        axis.set_title(method)
    axes[0].set_ylabel("OOD accuracy, %")
    axes[0].legend()
    return figure


def search(runs: Runs, grid: Runs) -> Figure:
    figure = Figure(figsize=(9, 5), layout="constrained")
    figure.suptitle("Div − ERM on MNIST-CIFAR's validation split, in points")
    lams = (0.1, 1, 10)
    for axis, (way, title) in zip(figure.subplots(1, 3, sharey=True), WAYS.items(), strict=True):
        cells = np.array(
            [
                [statistics.fmean(gains(runs, recipe | {"lam": x}, f"{way}.val")) for x in lams]
                for recipe in grids.RECIPES.values()
            ]
        )
        axis.imshow(cells, "RdBu", vmin=-20, vmax=20, aspect="auto")
        for (row, column), gain in np.ndenumerate(cells):
            colour = "white" if abs(gain) > 12 else "black"
            axis.text(column, row, f"{gain:+.1f}", ha="center", va="center", color=colour)
        axis.set_xticks(range(len(lams)), [f"λ = {x}" for x in lams])
        axis.set_yticks(range(len(cells)), list(grids.RECIPES))
        axis.set_title(title)
    return figure


def confirm(runs: Runs, grid: Runs) -> Figure:
    title = "Three epochs of MNIST-CIFAR: a dot is a seed, and a line their mean"
    figure, axes = canvas(3, title, sharey=True)
    rates = [settings.get("lr", Config.lr) for settings in grid]
    names = [f"{'Div' if s['lam'] else 'ERM'}\n{lr}" for s, lr in zip(grid, rates, strict=True)]
    for axis, (way, name) in zip(axes, WAYS.items(), strict=True):
        for i, settings in enumerate(grid):
            seeds = list(values(runs, settings, f"{way}.ood").values())
            places = i + np.linspace(-0.2, 0.2, len(seeds))
            axis.plot(places, seeds, ".", color="C2" if settings["lam"] else "C7")
            axis.hlines(statistics.fmean(seeds), i - 0.35, i + 0.35, color="black")
        ticks(axis, "method and learning rate", names)
        axis.set_title(name)
    axes[0].set_ylabel("OOD accuracy, %")
    return figure


def waterbirds(runs: Runs, grid: Runs) -> Figure:
    title = "Waterbirds: the real cue is the bird, the shortcut its background (validation split)"
    figure, axes = canvas(2, title, sharey=True)
    for axis, (method, (settings,)) in zip(axes, methods(grid).items(), strict=True):
        H = sum(name.startswith("val_robust.") for name in runs[0]["figures"])
        cues = ("val_robust", "val_spurious")
        means = [
            {cue: statistics.fmean(values(runs, settings, f"{cue}.{i}").values()) for cue in cues}
            for i in range(H)
        ]
        draw_heads(axis, means, method)
    return figure


def strength(runs: Runs, grid: Runs) -> Figure:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axis = figure.subplots()
    for colour, (method, settings) in zip(METHOD_COLOURS, methods(grid).items(), strict=False):
        curve(axis, [values(runs, s, "head.ood") for s in settings], label=method, color=colour)
    ticks(axis, "how often the shortcut holds in training", grids.STRONGER)
    axis.set(title="Where each loss works (shapes)", ylabel="OOD accuracy with Sel, %")
    figure.legend(loc="outside right center")
    return figure


def why(runs: Runs, grid: Runs) -> Figure:
    title = "Where the heads' gradients are orthogonal (shapes, --preset strong)"
    figure, (left, right) = canvas(2, title, width_ratios=[1, 2.4])
    overlaps = {
        "overall": "all directions\n(Eq. 6)",
        "outside": "where images\ndo not vary",
        "inside": "where images\nvary",
        "moves": "responses to\nthe images",
    }
    for i, (method, (settings,)) in enumerate(methods(grid).items()):
        for axis, names, form in ((left, ["share"], "%.0f"), (right, list(overlaps), "%.3f")):
            seeds = np.array([list(values(runs, settings, name).values()) for name in names])
            places = np.arange(len(names)) + 0.28 * (i - 1)
            style: Any = {"color": METHOD_COLOURS[i], "label": method, "yerr": seeds.std(axis=1)}
            axis.bar_label(axis.bar(places, seeds.mean(axis=1), 0.26, **style), fmt=form, size=8)
    rank = statistics.fmean(run["figures"]["rank"] for run in runs)
    left.set_xticks([0], [f"where images vary\n({rank:.0f} of {Config.dim} directions)"])
    left.set_ylabel("share of a gradient's squared length, %")
    right.set_xticks(range(len(overlaps)), list(overlaps.values()))
    right.set_ylabel("squared cosine of two heads")
    right.legend(loc="upper left")
    for axis in (left, right):
        axis.margins(y=0.12)
    return figure
