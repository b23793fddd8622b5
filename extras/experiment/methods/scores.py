"""One model on one data set: the row of each way to choose heads."""

import torch

from diversevit import ViT, data

from ..inputs import datasets
from . import selection
from .blocks import is_fast
from .judge import Judge, Judged, unseen_classes
from .replay import Outputs, can_replay
from .selection import Row, Rule


class Scores:
    """Only `row` and `heads` read test data.

    A replay may choose heads, if it gives the model's logits. Only for the tool's own
    fast model does it score them too.
    """

    def __init__(self, model: ViT, dataset: Judged) -> None:
        self.model = model
        self.dataset = dataset
        self.known: dict[int, Outputs] = {}
        val = dataset.val
        if is_fast(model):
            self.val = self.outputs(val)
        else:
            few = datasets.sample(val.source, min(val.at_once, 32))
            self.val = Outputs(model, val, can_replay(model, few))

    def outputs(self, split: data.Split) -> Outputs:
        if id(split) not in self.known:
            self.known[id(split)] = Outputs(self.model, split, is_fast(self.model))
        return self.known[id(split)]

    def row(self, choice: Row) -> Row:
        return choice | self.dataset.scores(lambda x: self.outputs(x).of(choice))

    def beside(self, run: data.Run, labels: int, seed: int) -> data.Rows:
        """The rows of `fit`, and those of our other rules on validation images."""
        judge = self.dataset.val
        rules: dict[str, Rule] = {"all": selection.every, "head": selection.head}
        rules["subset"] = selection.subset
        # A fit would push down a class that it never sees.
        if self.val.replays and not unseen_classes(self.dataset):
            rules["factors"] = selection.factors

        rows = {way: dict(row) for way, row in run.rows.items()}
        for way, keep in [("all", None), ("head", run.keep)]:
            if "val" not in rows[way]:  # as with the splits that `table_1` has
                rows[way] = self.row({"keep": keep}) | rows[way]
            rows[way]["keep"] = keep
        for row in rows.values():
            if "keep" in row:
                row["keep"] = sorted(row["keep"] or range(self.val.H))
        for way, rule in rules.items():
            if way not in rows:
                rows[way] = self.row(rule(self.val, judge))
            rows[way]["held_out"] = selection.held_out(rule, self.val, judge)
        asked = selection.disputed(self.val, labels, seed)
        rows["few"] = self.row(selection.few(self.val, asked))
        return rows

    def heads(self, suggests: list[int]) -> list[dict[str, float]]:
        """How often each head alone names the class, and the one the cue `suggests`."""
        found: list[dict[str, float]] = [{} for _ in range(self.val.H)]
        for prefix, split in (("", self.dataset.test), ("val_", self.dataset.val)):
            judge = Judge.of(split, "balanced")
            for i, cues in enumerate(found):
                logits = self.outputs(split)([i])
                cues[prefix + "robust"] = judge.accuracy(logits)
                if split.spurious is not None:
                    suggested = torch.tensor(suggests)[split.spurious]
                    follows = (logits.argmax(dim=1) == suggested).float()
                    cues[prefix + "spurious"] = share(follows, judge)
        return found


def share(values: torch.Tensor, judge: Judge) -> float:
    """In percent, with all groups weighted equally."""
    means = [values[index].double().mean() for index in judge.members.values()]
    return round(100 * float(torch.stack(means).mean()), 9)
