"""Ways to choose heads, beside the paper's Sel, and the scores of a choice."""

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import diversevit as dv
from diversevit import ViT, data

from . import datasets
from .config import Config
from .fast import Outputs
from .store import Epoch, Row

Keep = tuple[int, ...]
FOLDS = 5
PULL = 0.1  # towards factors of 1 and no shift, in units of one image's loss


class Judge(data.Split):
    """A split's labels, with an accuracy that the shortcut cannot raise. `by` is:

    mean         the attribute's values weigh the same within each class
    balanced     all groups weigh the same
    worst-group  the lowest group's
    """

    def __init__(self, split: data.Split, by: str = "mean", among: Tensor | None = None) -> None:
        self.by, self.among = by, torch.arange(len(split)) if among is None else among
        self.labels = split.labels[self.among]
        spurious = 0 * self.labels if split.spurious is None else split.spurious[self.among]
        pairs = torch.stack([self.labels, spurious], dim=1)
        groups, self.group, self.sizes = pairs.unique(True, True, True, dim=0)
        self.names, classes = [tuple(group) for group in groups.tolist()], groups[:, 0]
        share = self.labels.bincount()[classes].double() / classes.bincount()[classes]
        self.weights = share / self.sizes  # of one image of each group: exactly 1 if balanced

    def right(self, answers: Tensor) -> Tensor:
        return self.group.bincount((answers[self.among] == self.labels).double())

    def shares(self, answers: Tensor) -> Tensor:
        return 100 * self.right(answers) / self.sizes

    def score(self, answers: Tensor) -> float:
        if self.by == "mean":
            return 100 * float(self.right(answers) @ self.weights) / len(self)
        shares = self.shares(answers)
        return float(shares.min() if self.by == "worst-group" else shares.mean())

    def accuracy(self, logits: Tensor, among: Tensor | slice = slice(None)) -> float:
        return self.score(logits.argmax(dim=1))


def search(score: Callable[[Keep], float], H: int) -> Keep:
    """The set of heads with the highest score; of equals, the largest."""
    if H <= 8:
        sets = [keep for n in range(1, H + 1) for keep in itertools.combinations(range(H), n)]
    else:  # too many to try: add one head at a time, always the one that helps most
        sets = [max(((i,) for i in range(H)), key=score)]
        while rest := [i for i in range(H) if i not in sets[-1]]:
            sets.append(max((tuple(sorted([*sets[-1], i])) for i in rest), key=score))
    return max(reversed(sets), key=score)


def every(outputs: Outputs, judge: Judge) -> Row:
    return {"keep": list(range(outputs.H))}


def head(outputs: Outputs, judge: Judge) -> Row:
    return {"keep": [dv.select_head([outputs([i]) for i in range(outputs.H)], judge)]}


def subset(outputs: Outputs, judge: Judge) -> Row:
    return {"keep": list(search(lambda keep: judge.score(outputs.answers(keep)), outputs.H))}


@torch.enable_grad()
def factors(outputs: Outputs, judge: Judge) -> Row:
    """Pruning with real numbers: a factor for each head and a shift of the logits, fitted to the
    cross-entropy with all groups weighted equally.
    """
    fitted = torch.zeros(outputs.H + outputs.whole.shape[1], requires_grad=True)
    weights = (1 / (judge.sizes * len(judge.sizes)))[judge.group]
    optimizer = torch.optim.LBFGS([fitted], max_iter=20, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        logits = outputs.replay(None, 1 + fitted[: outputs.H], judge.among) + fitted[outputs.H :]
        loss = F.cross_entropy(logits, judge.labels, reduction="none") @ weights
        loss = loss + PULL / len(judge) * fitted.square().sum()
        (fitted.grad,) = torch.autograd.grad(loss, fitted)
        return loss.detach()

    optimizer.step(closure)
    scales, shift = (1 + fitted[: outputs.H]).tolist(), fitted[outputs.H :].tolist()
    return {"keep": list(range(outputs.H)), "factors": scales, "shift": shift}


CANDIDATES = {"all": every, "head": head, "subset": subset, "factors": factors}


@torch.no_grad()
def answers(outputs: Outputs, row: Row) -> Tensor:
    if "factors" not in row:
        return outputs.answers(tuple(row["keep"]))
    return (outputs.replay(None, torch.tensor(row["factors"])) + torch.tensor(row["shift"])).argmax(
        1
    )


def held_out(rule: Callable[[Outputs, Judge], Row], outputs: Outputs, by: str) -> float:
    """The rule's score when each validation image is answered by a choice that never saw it."""
    judge = Judge(outputs.split, by)
    fold = judge.group.argsort(stable=True).argsort() % FOLDS  # each group is dealt round
    found = torch.zeros_like(judge.labels)
    for k in fold.unique() if len(judge) > 1 else ():
        row = rule(outputs, Judge(outputs.split, by, (fold != k).nonzero()[:, 0]))
        found[fold == k] = answers(outputs, row)[fold == k]
    return judge.score(found)


def disputed(outputs: Outputs, K: int, seed: int) -> Tensor:
    """K images worth a label: a random draw from the half on which the heads disagree most."""
    votes = torch.stack([outputs([i]).softmax(dim=1) for i in range(outputs.H)])
    ranked = votes.var(dim=0, correction=0).sum(dim=1).argsort(descending=True, stable=True)
    half = ranked[: max(len(ranked) // 2, K)]
    return half[torch.randperm(len(half), generator=torch.Generator().manual_seed(seed))[:K]]


def few(outputs: Outputs, asked: Tensor) -> Row:
    """The set that gives the labels of the `asked` images most probability; accuracy would tie."""
    judge = Judge(outputs.split, among=asked)
    weights = judge.weights[judge.group]  # or the groups in which the shortcut holds could outvote

    def probability(keep: Keep) -> float:
        chances = outputs(keep)[asked].softmax(dim=1).gather(1, judge.labels[:, None])
        return float(chances[:, 0].double() @ weights)

    return {"keep": list(search(probability, outputs.H))}


def blind(outputs: Outputs, early: Tensor) -> Row:
    """No OOD labels. Assumes that the shortcut is learnt first, so that the training images which
    the `early` model got wrong are those on which it fails. They count as much as all the rest.
    """
    labels = outputs.split.labels
    return subset(outputs, Judge(data.Split(labels, labels, (early == labels).long()), "balanced"))


def by_class(split: data.Split) -> Judge:
    return Judge(data.Split(split.labels, split.labels), "balanced")


def band(outputs: Outputs) -> Row:
    """No OOD labels. Keeps the heads that alone get from 5 points above chance to 90% of the
    training images right: they learnt something, and not a shortcut that nearly always holds.
    """
    judge, least, heads = (
        by_class(outputs.split),
        100 / outputs.whole.shape[1] + 5,
        range(outputs.H),
    )
    return {"keep": [i for i in heads if least <= judge.accuracy(outputs([i])) <= 90] or [*heads]}


def best_epochs(history: list[Epoch], by: str) -> dict[str, Row]:
    """The rows of the epochs that led on validation data. None, unless every epoch was watched."""
    rows: dict[str, Row] = {}
    for way in ("all", "head") if all("leading" in epoch for epoch in history) else ():
        for i, epoch in enumerate(history, 1):
            if row := epoch["leading"].get(way if by == "mean" else f"{way}, {by}"):
                rows[f"{way}_best_epoch"] = row | {"epoch": i}
    return rows


class Scores:
    """One model on one data set. Only `row` and `heads` read test data."""

    def __init__(self, model: ViT, dataset: data.Dataset) -> None:
        self.model, self.dataset, self.val = model, dataset, Outputs(model, dataset.val)

    @cached_property
    def tests(self) -> list[Outputs]:
        return [Outputs(self.model, x) for x in (self.dataset.test, self.dataset.id_test) if x]

    def on_validation(self, config: Config) -> dict[str, Row]:
        """The row of every choice that the validation split alone can make."""
        judge, rows = Judge(self.dataset.val, config.select_by), {}
        for name, rule in CANDIDATES.items():
            if rule is not factors or self.val.replays:
                fair: Row = {"held_out": held_out(rule, self.val, config.select_by)}
                rows[name] = self.row(rule(self.val, judge) | fair)
        return rows | {
            "few": self.row(few(self.val, disputed(self.val, config.labels, config.seed)))
        }

    def leading(self, history: list[Epoch]) -> dict[str, Row]:
        """The rows in which this epoch beats all earlier ones on validation data."""
        found = {}
        for by, figure in (("mean", "val"), ("worst-group", "val_worst_group")):
            judge = Judge(self.dataset.val, by)
            best: dict[str, Any] = best_epochs(history, by)
            for way in ("all", "head") if by == "mean" or self.dataset.attributes else ():
                choice, before = CANDIDATES[way](self.val, judge), best.get(f"{way}_best_epoch")
                if not before or judge.score(answers(self.val, choice)) > before[figure]:
                    found[way if by == "mean" else f"{way}, {by}"] = self.row(choice)
        return found

    def row(self, choice: Row) -> Row:
        return choice | self.of_answers(*(answers(x, choice) for x in (self.val, *self.tests)))

    def of_answers(self, val: Tensor, test: Tensor, *same: Tensor) -> Row:
        dataset, judge = self.dataset, Judge(self.dataset.test)
        row = Row(val=Judge(dataset.val).score(val), test=plain(dataset.test, test))
        if same and dataset.id_test:
            row["id"] = plain(dataset.id_test, same[0])
        if not dataset.attributes:
            return row | {"ood": row["test"]}
        row["worst_group"] = float(judge.shares(test).min())
        row["val_worst_group"] = Judge(dataset.val, "worst-group").score(val)
        if not missing(dataset, dataset.test):
            row["ood"] = judge.score(test)
        trained = Judge(dataset.train)
        shares = dict(zip(judge.names, judge.shares(test).tolist(), strict=True))
        if not same and shares.keys() >= set(trained.names):
            sizes = zip(trained.names, trained.sizes.tolist(), strict=True)
            row["id"] = sum(shares[group] * size for group, size in sizes) / len(trained)
        return row

    def heads(self) -> list[dict[str, float]]:
        """How often each head alone names the class, and the one that the attribute suggests."""
        found: list[dict[str, float]] = [{} for _ in range(self.val.H)]
        suggests = torch.tensor(datasets.suggests(self.dataset))
        for prefix, outputs in (("", self.tests[0]), ("val_", self.val)):
            judge, spurious = Judge(outputs.split, "balanced"), outputs.split.spurious
            for i, cues in enumerate(found):
                cues[prefix + "robust"] = judge.score(said := outputs.answers((i,)))
                if spurious is not None:
                    follows = judge.group.bincount((said == suggests[spurious]).double())
                    cues[prefix + "spurious"] = float((100 * follows / judge.sizes).mean())
        return found


def plain(split: data.Split, answers: Tensor) -> float:
    return 100 * int((answers == split.labels).sum()) / len(split)


def missing(dataset: data.Dataset, split: data.Split) -> list[str]:
    """The groups of which a split has no image."""
    present = set(Judge(split).names)
    pairs = itertools.product(enumerate(dataset.classes), enumerate(dataset.attributes))
    return [f"{name!r} with {value!r}" for (y, name), (a, value) in pairs if (y, a) not in present]
