"""Results as pictures: report.png."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from torch import Tensor

from diversevit import ViT, data

from . import datasets, fast, store
from .table import OURS, title

CURVES = {"l_erm": "L_ERM in training", "l_div": "L_Div", "val": "validation accuracy, %"}
COLOURS = ("C7", "C2", "C4", "C3", "C5", "C6", "C8", "C9")


def write(path: Path, figure: Figure) -> None:
    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a class may be named "$5_off"
    with store.writing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a letter that the font lacks shows as a box
        figure.savefig(file, format="png", dpi=100, pil_kwargs={"compress_level": 3})


def marked(method: str) -> str:
    return title(method) + " (ours)" * (method in OURS)


@torch.no_grad()
def attention_maps(model: ViT, split: data.Split) -> Tensor:
    """The class token's attention on the patches, (images, H, rows, columns)."""
    maps = []
    for some in torch.arange(len(split)).split(fast.at_once(model)):
        images = split.batch(some).to(model.norm.weight.device)
        maps.append(torch.cat(fast.recorded(model, images)[1]["attention"], dim=1).cpu())
    patches = torch.cat(maps)[:, :, 1:]
    fits = patches.shape[2] == np.prod(model.trunk.grid)  # an edit may add tokens or drop some
    return patches.unflatten(2, model.trunk.grid if fits else (1, -1))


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


def draw_report(results: store.Results, models: list[ViT], dataset: data.Dataset) -> Figure:
    """For each method Figure 2 and its heads' mean attention, then the training curves."""
    seed, H = results["config"]["seed"], models[0].config.heads
    records = [store.find_run(results, seed, method) for method in results["methods"]]
    heights = [3.0] * len(models) + [2.4] * ("history" in records[0])
    figure = Figure(figsize=(max(11, 0.9 * H), sum(heights)), layout="constrained")
    figure.suptitle(f"{dataset.source}, seed {seed}, on validation images")
    rows = list(figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat)
    sample = datasets.sample(dataset.val, 64)
    for model, record, row in zip(models, records, rows, strict=False):
        (left, right), name = row.subfigures(1, 2), marked(record["method"])
        draw_heads(axis := left.subplots(), record["heads"], f"{name}: what each head reads")
        kept = record["rows"]["head"]["keep"]
        axis.set_xticks(range(H), [f"{i}{' (Sel)' * (i in kept)}" for i in range(H)])
        right.suptitle(f"{name}: where each head looks, on average")
        panels = {"an image": sample.picture(0)}
        panels |= {f"head {i}": x for i, x in enumerate(attention_maps(model, sample).mean(dim=0))}
        down = 1 + H // 7
        for i, (label, picture) in enumerate(panels.items(), 1):
            axis = right.add_subplot(down, -(-len(panels) // down), i, xticks=[], yticks=[])
            axis.imshow(np.asarray(picture), "cividis", **{"vmin": 0} if i > 1 else {})
            axis.set_title(label, fontsize=9)
    for row in rows[len(models) :]:
        for axis, (key, name) in zip(row.subplots(1, 3), CURVES.items(), strict=True):
            for i, record in enumerate(records):
                history: list[Any] = record["history"]
                style = {"color": COLOURS[i % len(COLOURS)], "label": marked(record["method"])}
                axis.plot(range(1, len(history) + 1), [x[key] for x in history], ".-", **style)
            axis.set(title=name, xlabel="epoch")
            axis.locator_params("x", integer=True)
        row.axes[0].legend()
    return figure
