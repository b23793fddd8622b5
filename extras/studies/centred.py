"""Does a lone head fail as pruning moves the threshold? Fixed before the first run.

Zeroing a head also removes its mean. *Centred* pruning keeps each head's mean m_i over
1,000 training images: a dropped head gives m_i, and a kept one m_i + H (h_i - m_i).

Models    those of the studies `mini`, `mini-real` and `quick`, at their seeds. No
          weights of theirs are stored, so they are trained anew. Every comparison is
          within one model
Figure    OOD test accuracy of the head that Sel chooses on validation images: among
          zeroed heads, and among centred ones
Decides   centred minus zeroed, for each method that does not stall by design: Div and
          "ERM, tuned" in `mini`, and ERM and Div in `quick`. It counts if its 95%
          interval leaves out 0
Describe  the same for the worst group; the seeds in which Sel loses to all heads; and
          the *idle* heads, which give one answer to over 90% of the test images
Second    Div minus ERM in specialisation, as rates.py defines it, at the five rates and
          the seeds that it reports. Its answer was that Div's heads are not more
          specialised. That holds if, with centred heads, no interval lies above 0

The row "confident" serves a recipe of docs/editing.md, and only describes. It keeps the
zeroed head that is most confident on validation images, and so reads no label.
"""

import torch
from torch import Tensor

import diversevit as dv
from diversevit import ViT, data

from ..experiment.methods.replay import Outputs, finish
from . import mini, quick, rates
from .study import Cell, Part, Study

IMAGES = 1000
RATES = {"shapes": [3e-4, 1e-3, 2.5e-3], "mnist-cifar": [1e-3, 2.5e-3]}
CELLS = {
    "`mini` on `shapes`, Div": Cell(mini.ON_SHAPES, "div"),
    "`mini` on `shapes`, the control": Cell(mini.ON_SHAPES, "erm-tuned"),
    "`mini` on MNIST-CIFAR, Div": Cell(mini.ON_REAL, "div"),
    "`mini` on MNIST-CIFAR, the control": Cell(mini.ON_REAL, "erm-tuned"),
    "`quick` on MNIST-CIFAR, Div": Cell(quick.SETTINGS, "div"),
    "`quick` on MNIST-CIFAR, ERM": Cell(quick.SETTINGS, "erm"),
}


@torch.no_grad()
def centred(outputs: Outputs, means: Tensor, keep: list[int]) -> Tensor:
    """The logits, with each head pruned around its mean."""
    pruned = dv.prune(list((outputs.heads - means).unbind(1)), keep)
    heads = [mean + head for mean, head in zip(means, pruned, strict=True)]
    return finish(outputs.model, outputs.cls, heads).cpu()


def about(alone: list[Tensor], test: data.Split) -> data.Row:
    """How the heads differ, from the logits of each by itself."""
    cues = [test.cues(logits) for logits in alone]
    leans = [own["real cue"] - own["shortcut"] for own in cues]
    commonest = [int(logits.argmax(dim=1).bincount().max()) for logits in alone]
    idle = sum(count > 0.9 * len(test) for count in commonest)
    return {"specialisation": max(leans) - min(leans), "idle": idle}


def probe(model: ViT, dataset: data.Dataset, seed: int) -> data.Rows:
    """The rows "centred" and "confident", and more figures for Sel's."""
    splits = [x for x in (dataset.val, dataset.test, dataset.id_test) if x]
    outputs = {id(split): Outputs(model, split, replays=True) for split in splits}
    val, test = outputs[id(dataset.val)], outputs[id(dataset.test)]
    step = max(len(dataset.train) // IMAGES, 1)  # a split may be sorted by class
    some = data.Split(dataset.train.inputs[::step], dataset.train.labels[::step])
    means = Outputs(model, some, replays=True).heads.mean(dim=0)
    each = [[i] for i in range(model.config.heads)]

    keep = dv.select_heads([centred(val, means, x) for x in each], dataset.val)
    row = dataset.scores(lambda split: centred(outputs[id(split)], means, keep))
    row["val"] = dataset.val.accuracy(centred(val, means, keep))
    row |= about([centred(test, means, x) for x in each], dataset.test)
    rows = {"centred": row, "head": about([test(x) for x in each], dataset.test)}

    surest = max(each, key=lambda x: float(val(x).softmax(dim=1).amax(dim=1).mean()))
    row = dataset.scores(lambda split: outputs[id(split)](surest))
    row["val"] = dataset.val.accuracy(val(surest))
    row["shortcut"] = dataset.test.cues(test(surest))["shortcut"]
    return rows | {"confident": row}


PARTS = [*mini.SHAPES.parts, *mini.REAL.parts, quick.PART]
PARTS += [Part(rates.on(x), rates.SEEDS[x], {"lr": RATES[x]}) for x in RATES]
PAIRS = tuple(
    (f"{name}: centred - zeroed", x._replace(way="centred"), x._replace(way="head"))
    for name, x in CELLS.items()
)
STUDY = Study(PARTS, PAIRS, probe, also=("centred.", "confident."))
