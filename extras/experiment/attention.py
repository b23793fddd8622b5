"""Where each head looks, drawn over the images themselves."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import data
from diversevit import HeadOutputs, ViT
from extras.experiment.records import RULES, Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

HEIGHT, GAP = 168, 6  # of an image on the sheet, in pixels
MOST_GROUPS, MOST_CLASSES = 8, 4


@torch.no_grad()
def attention_maps(model: ViT, split: data.Split) -> Tensor:
    """The class token's attention on the patches, (images, H, rows, columns)."""
    tokens = model.trunk(split.batch(slice(None)).to(model.device))
    attention = model.last.attend(model.last.norm1(tokens))[1].cpu()
    return attention[:, :, 1:].unflatten(2, model.trunk.grid)


def overlay(model: ViT, picture: np.ndarray, weights: Tensor | None = None) -> np.ndarray:
    """The picture enlarged, in bytes: lit in orange where `weights` are high, and dim elsewhere."""
    scale = HEIGHT / max(picture.shape[:2])
    size = [max(round(side * scale), 1) for side in picture.shape[:2]]
    image = torch.from_numpy(picture).float().permute(2, 0, 1)[None]
    image = F.interpolate(image, size, mode="bilinear", antialias=True)[0]
    if weights is not None:
        height, width = model.config.image_size  # the last patches may reach past the image
        heat = F.interpolate(weights[None, None], scale_factor=model.config.patch_size)
        heat = F.interpolate(heat[..., :height, :width], size, mode="bilinear")[0]
        heat = (heat / heat.max().clamp(min=1e-12)).sqrt()
        orange = torch.tensor([1.0, 0.45, 0.0]).view(3, 1, 1)
        image = (1 - heat) * 0.55 * image.mean(dim=0) + heat * (0.45 * image + 0.55 * orange)
    return (255 * image.clamp(0, 1)).byte().permute(1, 2, 0).numpy()


def kept_by(record: Run, head: int) -> list[str]:
    rows = record["rows"]
    return [name for way, name in RULES.items() if way in rows and head in rows[way]["keep"]]


def group_examples(dataset: data.Dataset) -> list[tuple[int, str]]:
    """Validation images of every group, with captions. Those that mislead come first."""

    def misleads(group: tuple[int, int]) -> bool:
        return bool(dataset.attributes) and dataset.suggests[group[1]] != group[0]

    groups = dataset.val.groups()
    each, found = 2 if len(groups) <= MOST_GROUPS // 2 else 1, []
    for group in sorted(groups, key=misleads, reverse=True)[:MOST_GROUPS]:
        caption = ("MISLEADS: " if misleads(group) else "") + dataset.group_name(*group)
        members = groups[group]
        spaced = members[[len(members) * (i + 1) // (each + 1) for i in range(each)]]
        found += [(i, caption) for i in spaced.unique().tolist()]
    return found


def draw_sheet(model: ViT, dataset: data.Dataset, record: Run, heading: str) -> Figure:
    """A row for each head: its attention on every group, and on the images it is surest of."""
    from matplotlib.figure import Figure

    val, H = dataset.val, model.config.heads
    examples = group_examples(dataset)
    pool = val.sample(1000)
    outputs, classes = HeadOutputs(model, pool), dataset.classes[:MOST_CLASSES]
    each = min(MOST_CLASSES // len(classes), len(pool))
    captions = [caption for _, caption in examples]
    captions += [f"this head is surest of {name}" for name in classes for _ in range(each)]

    shown = val.subset(torch.tensor([i for i, _ in examples]))
    pictures, maps = [shown.picture(i) for i in range(len(shown))], attention_maps(model, shown)
    cells = [[overlay(model, picture) for picture in pictures]]
    for head in range(H):
        sureness = outputs([head]).log_softmax(dim=1)[:, : len(classes)].double()
        surest = pool.subset(sureness.topk(each, dim=0).indices.T.flatten())
        own = [surest.picture(i) for i in range(len(surest))]
        weights = [*maps[:, head], *attention_maps(model, surest)[:, head]]
        cells.append([overlay(model, *x) for x in zip(pictures + own, weights, strict=True)])

    tall, wide = cells[0][0].shape[0] + GAP, max(cells[0][0].shape[1], 84) + GAP
    tall, left, top = max(tall, 90), 150, 130
    columns = [left + wide * j + 3 * GAP * (j >= len(examples)) for j in range(len(captions))]
    sheet = np.full((top + tall * len(cells), max(columns[-1] + wide, 900), 3), 255, np.uint8)
    figure = Figure(figsize=(sheet.shape[1] / 100, sheet.shape[0] / 100), dpi=100)

    def write(x: float, y: float, text: str, **style: Any) -> None:
        figure.text(x / sheet.shape[1], 1 - y / sheet.shape[0], text, parse_math=False, **style)

    for i, row in enumerate(cells):
        for x, cell in zip(columns, row, strict=False):
            sheet[top + i * tall :, x:][: cell.shape[0], : cell.shape[1]] = cell
    for j, (x, caption) in enumerate(zip(columns, captions, strict=True)):
        lines = textwrap.fill(caption, wide // 7, max_lines=4, placeholder="…")
        colour = "C3" if caption.startswith("MISLEADS") else "black"
        y = top - 4 + tall * (j >= len(examples))
        write(x, y, lines, va="bottom", fontsize=8.5, color=colour)
    for head, scores in enumerate(record["heads"]):
        lines = f"head {head}\nreal cue {scores['val_robust']:.0f}%"
        lines += f"\nshortcut {scores['val_spurious']:.0f}%" if "val_spurious" in scores else ""
        y = top + (head + 1) * tall + tall // 2
        write(10, y, lines, va="bottom", fontsize=10)
        if rules := kept_by(record, head):
            kept = textwrap.fill("kept by " + ", ".join(rules), 16)
            write(10, y + 4, kept, va="top", fontsize=9, color="C2", weight="bold")
    write(10, 10, heading, va="top", fontsize=12)
    write(10, 34, "Orange is where the head attends. Validation images only.", va="top", fontsize=9)
    figure.figimage(sheet, zorder=-1)
    return figure


def draw_attention(panel: Figure | SubFigure, model: ViT, split: data.Split) -> None:
    """Where each head looks on average, over the first of 100 images."""
    split = split.sample(100)
    means, picture = attention_maps(model, split).mean(dim=0), split.picture(0)
    cells = np.stack([overlay(model, picture, weights) for weights in means])
    across = len(cells) if len(cells) <= 6 else -(-len(cells) // 2)
    spare = -len(cells) % across
    cells = np.pad(cells, ((0, spare), (28, 0), (GAP, 0), (0, 0)), constant_values=255)
    axis = panel.subplots()
    axis.imshow(np.vstack([np.hstack(row) for row in cells.reshape(-1, across, *cells.shape[1:])]))
    axis.axis("off")
    for head in range(len(means)):
        row, column = divmod(head, across)
        x, y = (column + 0.5) * cells.shape[2], row * cells.shape[1] + 24
        axis.text(x, y, f"head {head}", ha="center", fontsize=9)
