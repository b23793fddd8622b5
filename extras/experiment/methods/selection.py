"""Ways to choose heads, beside the paper's Sel."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

import diversevit as dv
from diversevit import data

from .judge import Judge
from .replay import Outputs

FOLDS = 5
PULL = 0.1  # towards factors of 1 and no shift, in units of one image's loss

Row = data.Row  # a rule gives its `keep`, and `factors` gives two more: see store.py
Rule = Callable[[Outputs, Judge], Row]


def search(score: Callable[[list[int]], float], H: int) -> list[int]:
    """The set of heads with the highest score; of equals, the largest."""
    sets: list[list[int]] = []
    for n in range(1, H + 1):
        if H <= 8:
            sets += map(list, itertools.combinations(range(H), n))
        else:  # too many to try: add the one head that helps most
            kept = sets[-1] if sets else []
            larger = [sorted([*kept, i]) for i in range(H) if i not in kept]
            sets.append(max(larger, key=score))
    return max(reversed(sets), key=score)


def every(outputs: Outputs, judge: Judge) -> Row:
    return {"keep": list(range(outputs.H))}


def head(outputs: Outputs, judge: Judge) -> Row:
    alone = [outputs([i]) for i in range(outputs.H)]
    return {"keep": sorted(dv.select_heads(alone, judge))}


def subset(outputs: Outputs, judge: Judge) -> Row:
    return {"keep": search(lambda keep: judge.accuracy(outputs(keep)), outputs.H)}


@torch.enable_grad()
def factors(outputs: Outputs, judge: Judge) -> Row:
    """Pruning with real numbers: a factor for each head, and a shift of the logits.

    They are fitted to the cross-entropy, with all groups weighted equally.
    """
    H = outputs.H
    labels, weights = judge.labels[judge.among], judge.equal_groups()
    fitted = torch.zeros(H + outputs().shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([fitted], max_iter=20, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        logits = outputs.scaled(1 + fitted[:H], judge.among) + fitted[H:]
        loss = F.cross_entropy(logits, labels, reduction="none") @ weights
        loss = loss + PULL / len(labels) * fitted.square().sum()
        (fitted.grad,) = torch.autograd.grad(loss, fitted)
        return loss.detach()

    optimizer.step(closure)
    scales, shift = 1 + fitted[:H], fitted[H:]
    return {"keep": list(range(H)), "factors": scales.tolist(), "shift": shift.tolist()}


def held_out(rule: Rule, outputs: Outputs, judge: Judge) -> float:
    """The rule's score if each image is answered by a choice that never saw it."""
    by_group = torch.cat(list(judge.members.values()))
    logits = torch.zeros_like(outputs())
    for k in range(min(FOLDS, len(judge))):
        fold = by_group[k::FOLDS]  # each group is dealt round
        rest = judge.among[~torch.isin(judge.among, fold)]
        if len(rest):
            row = rule(outputs, replace(judge, among=rest))
            logits[fold] = outputs.of(row)[fold]
    return judge.accuracy(logits)


def disputed(outputs: Outputs, K: int, seed: int) -> Tensor:
    """K images worth a label: a draw from the half on which the heads disagree most."""
    votes = torch.stack([outputs([i]).softmax(dim=1) for i in range(outputs.H)])
    disagreement = votes.var(dim=0, correction=0).sum(dim=1)
    ranked = disagreement.argsort(descending=True, stable=True)
    half = ranked[: max(len(ranked) // 2, K)]
    generator = torch.Generator().manual_seed(seed)
    return half[torch.randperm(len(half), generator=generator)[:K]]


def few(outputs: Outputs, asked: Tensor) -> Row:
    """The set that gives the `asked` images' labels most probability.

    Accuracy would tie. The groups are weighted, or those in which the shortcut holds
    could outvote the rest.
    """
    judge = replace(Judge.of(outputs.split), among=asked)

    def probability(keep: list[int]) -> float:
        chances = outputs(keep).softmax(dim=1).double()
        means = [chances[index, y].mean() for (y, _), index in judge.members.items()]
        return float(torch.stack(means) @ torch.tensor(judge.weights).double())

    return {"keep": search(probability, outputs.H)}


def blind(outputs: Outputs, early: Tensor) -> Row:
    """No OOD labels. Assumes that the shortcut is learnt first.

    Then the training images for which the `early` answers were wrong are those on which
    it fails. They count as much as all the rest.
    """
    split = outputs.split
    was_right = (early == split.labels).long()
    regrouped = data.Split(split.inputs, split.labels, was_right)
    return subset(outputs, Judge.of(regrouped, "balanced"))
