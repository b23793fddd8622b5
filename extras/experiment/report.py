"""The pictures of an experiment's first seed: report.png, and a sheet of heads for each method."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import data
from diversevit import ViT
from extras.experiment import attention, store
from extras.experiment.records import OURS, Results, find_run, shown_methods, title

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CURVES = {"l_erm": "L_ERM in training", "l_div": "L_Div in training", "val": "OOD accuracy, %"}
COLOURS = ("C7", "C2", "C3", "C4", "C5", "C6", "C8", "C9")


def marked(method: str) -> str:
    return title(method) + " (ours)" * (method in OURS)


def draw_heads(axis: Axes, heads: list[dict[str, float]], title: str) -> None:
    """Figure 2, on validation images: whoever picks heads from it has seen no test label."""
    for cue, name, offset in (("robust", "real cue", -0.2), ("spurious", "shortcut", 0.2)):
        if f"val_{cue}" in heads[0]:
            heights = [head[f"val_{cue}"] for head in heads]
            bars = axis.bar([i + offset for i in range(len(heads))], heights, 0.4, label=name)
            axis.bar_label(bars, fmt="%.0f", fontsize=8 if len(heads) <= 8 else 6)
    axis.set(title=title, xlabel="head", xticks=range(len(heads)), ylim=(0, 130))
    axis.set(ylabel="accuracy of the head alone, %", yticks=range(0, 101, 25))
    axis.legend(loc="upper center", ncols=2, frameon=False)


def draw_report(results: Results, models: list[ViT], dataset: data.Dataset) -> Figure:
    """For each method Figure 2 and its heads' mean attention, then the training curves."""
    from matplotlib.figure import Figure  # slow to import, so only when it is needed

    seed, methods = results["config"]["seed"], shown_methods(results)
    records = [find_run(results, seed, method) for method in methods]
    heights = [3.3] * len(models) + [2.4] * ("history" in records[0])
    size = (max(11, 0.9 * models[0].config.heads), sum(heights))
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(f"{dataset.source}, seed {seed}, on OOD validation images")
    rows = list(figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat)
    for method, model, record, row in zip(methods, models, records, rows, strict=False):
        left, right = row.subfigures(1, 2)
        axis, heads = left.subplots(), range(model.config.heads)
        draw_heads(axis, record["heads"], f"{marked(method)}: what each head reads")
        names = ["\n".join([str(i), *attention.kept_by(record, i)]) for i in heads]
        axis.set_xticks(heads, names, fontsize=8)
        axis.set(xlabel="head, and the rules that kept it", ylabel="accuracy alone, %")
        right.suptitle(f"{marked(method)}: where each head looks, on average")
        attention.draw_attention(right, model, dataset.val)
    for row in rows[len(models) :]:
        for axis, (key, name) in zip(row.subplots(1, 3), CURVES.items(), strict=True):
            for i, (method, record) in enumerate(zip(methods, records, strict=True)):
                history: list[Any] = record["history"]
                style = {"color": COLOURS[i % len(COLOURS)], "label": marked(method)}
                axis.plot(range(1, len(history) + 1), [x[key] for x in history], ".-", **style)
            axis.set(title=name, xlabel="epoch")
            axis.locator_params("x", integer=True)
        row.axes[0].legend()
    return figure


def write(out: Path, results: Results, models: list[ViT], dataset: data.Dataset) -> None:
    store.write_figure(out / "report.png", draw_report(results, models, dataset))
    seed = results["config"]["seed"]
    for method, model in zip(shown_methods(results), models, strict=True):
        heading = f"{marked(method)} on {dataset.source}, seed {seed}"
        sheet = attention.draw_sheet(model, dataset, find_run(results, seed, method), heading)
        store.write_figure(out / f"heads-{method}.png", sheet)
