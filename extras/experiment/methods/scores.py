"""One model on one data set: the row of each way to choose heads."""

from dataclasses import replace
from typing import cast

import torch

from diversevit import ViT, data

from . import selection
from .judge import Judge, judged, unseen_classes
from .replay import Outputs
from .selection import Row, Rule, logits_of


class Scores:
    """Only `row` and `heads` read test data."""

    def __init__(self, model: ViT, dataset: data.Dataset, by: str = "mean") -> None:
        self.model = model
        self.dataset = judged(dataset, model, by)
        self.known: dict[int, Outputs] = {}
        self.val = self.outputs(self.dataset.val)

    def outputs(self, split: data.Split) -> Outputs:
        if id(split) not in self.known:
            self.known[id(split)] = Outputs(self.model, split)
        return self.known[id(split)]

    def row(self, choice: Row) -> Row:
        figures = self.dataset.scores(lambda x: logits_of(self.outputs(x), choice))
        return choice | cast(Row, figures)

    def beside(self, run: data.Run, labels: int, seed: int) -> dict[str, Row]:
        """The rows of `fit`, and those of our other rules on validation images."""
        judge = self.dataset.val
        rules: dict[str, Rule] = {"all": selection.every, "head": selection.head}
        rules["subset"] = selection.subset
        # A fit would push down a class that it never sees.
        if self.val.replays and not unseen_classes(self.dataset):
            rules["factors"] = selection.factors

        rows = {way: cast(Row, dict(row)) for way, row in run.rows.items()}
        rows["all"]["keep"] = list(range(self.val.H))
        rows["head"]["keep"] = sorted(run.keep)
        for way, rule in rules.items():
            if way not in rows:
                rows[way] = self.row(rule(self.val, judge))
            rows[way]["held_out"] = selection.held_out(rule, self.val, judge)
        asked = selection.disputed(self.val, labels, seed)
        rows["few"] = self.row(selection.few(self.val, asked))
        return rows

    def leading(self, before: dict[str, Row]) -> dict[str, Row]:
        """The rows in which this epoch beats those `before` on validation images."""
        figures = {"mean": "val"}
        if self.dataset.attributes:
            figures["worst-group"] = "val_worst_group"
        found = {}
        for by, figure in figures.items():
            judge = replace(self.dataset.val, by=by)
            for way, rule in (("all", selection.every), ("head", selection.head)):
                choice = rule(self.val, judge)
                best = cast(float, before.get(lead(way, by), Row()).get(figure, -1))
                if judge.accuracy(logits_of(self.val, choice)) > best:
                    found[lead(way, by)] = self.row(choice)
        return found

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


def lead(way: str, by: str) -> str:
    """The name under which an epoch notes that it leads."""
    return way if by == "mean" else f"{way}, {by}"
