"""Results as pictures: report.png."""

import math
import warnings
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure, SubFigure
from matplotlib.text import Text
from torch import Tensor

import diversevit as dv
from diversevit import ViT, data

from .. import files
from ..inputs import datasets
from ..methods.judge import at_once
from ..runs.store import Results, find_run
from . import table

CUES = {"val_robust": "real cue", "val_spurious": "shortcut"}


def write(path: Path, figure: Figure) -> None:
    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a class may be named "$5_off"
    with files.writing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a missing letter shows as a box
        figure.savefig(file, format="png", dpi=100, pil_kwargs={"compress_level": 3})


def marked(results: Results, method: str) -> str:
    return table.title(results, method) + (" (ours)" if method in table.OURS else "")


@torch.no_grad()
def attention_maps(model: ViT, split: data.Split) -> Tensor:
    """The last block's mean attention on the patches, (images, H, rows, columns)."""
    maps = []

    def note(block: dv.Block, args: Any, kwargs: dict[str, Any], _: Tensor) -> None:
        seen: dict[str, Any] = {}  # of our own: a subclass may not pass one on
        block.forward(args[0], None, seen, *args[3:], **kwargs)
        maps.append(torch.stack(seen["attention"], dim=1).mean(dim=2).cpu())

    hook = model.last.register_forward_hook(note, with_kwargs=True)
    with hook, dv.evaluating(model):
        for images in split.batches(at_once(model)):
            model(images.to(dv.device_of(model)))
    weights = torch.cat(maps)
    patches = math.prod(model.trunk.grid)
    if weights.shape[2] - patches in (0, 1):
        return weights[:, :, -patches:].unflatten(2, model.trunk.grid)
    return weights[:, :, None]  # an edit has added tokens, or dropped some


def draw_attention(part: SubFigure, model: ViT, sample: data.Split) -> None:
    maps = attention_maps(model, sample).mean(dim=0)
    down = 1 + len(maps) // 7
    across = math.ceil((1 + len(maps)) / down)
    for i in range(1 + len(maps)):
        axis = part.add_subplot(down, across, 1 + i, xticks=[], yticks=[])
        if i == 0:
            axis.imshow(sample.picture(0))
            axis.set_title("an image", fontsize=9)
        else:
            axis.imshow(maps[i - 1].numpy(), "cividis", vmin=0)
            axis.set_title(f"head {i - 1}", fontsize=9)


def draw_report(results: Results, models: list[ViT], dataset: data.Dataset) -> Figure:
    """For each method Figure 2 and its heads' attention, then the training curves."""
    seed = results["config"]["seed"]
    runs: Any = {
        marked(results, x): find_run(results, seed, x) for x in results["methods"]
    }
    heights = [3.0] * len(models)
    if "model" not in results:
        heights.append(2.4)
    width = max(11, 0.9 * models[0].config.heads)
    figure = Figure(figsize=(width, sum(heights)), layout="constrained")
    figure.suptitle(f"{dataset.source}, seed {seed}, on validation images")
    rows = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    sample = datasets.sample(dataset.val, 64)
    for model, (name, run), row in zip(models, runs.items(), rows, strict=False):
        left, right = row.subfigures(1, 2)
        axis = left.add_subplot(title=f"{name}: what each head reads")
        cues = [{CUES[x]: head[x] for x in CUES if x in head} for head in run["heads"]]
        data.draw_heads(axis, cues, run["rows"]["head"]["keep"])
        right.suptitle(f"{name}: where each head looks, on average")
        draw_attention(right, model, sample)
    if "model" not in results:
        histories = {name: run["history"] for name, run in runs.items()}
        data.draw_curves(rows[-1].subplots(1, 3), histories)
    return figure
