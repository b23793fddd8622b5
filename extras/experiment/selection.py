"""Our ways to choose heads, beside the paper's Sel: with all the labels, a few, or none."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

import data
import diversevit
from diversevit import HeadOutputs
from extras.experiment.settings import Config

Keep = tuple[int, ...]  # a choice of heads


def search(score: Callable[[Keep], float], H: int) -> Keep:
    """The set of heads with the highest score; of equals, the largest."""
    if H <= 8:
        sets = [keep for n in range(1, H + 1) for keep in itertools.combinations(range(H), n)]
    else:  # too many to try: add one head at a time, always the one that helps most
        sets = [max(((i,) for i in range(H)), key=score)]
        while rest := [i for i in range(H) if i not in sets[-1]]:
            sets.append(max((tuple(sorted([*sets[-1], i])) for i in rest), key=score))
    return max(reversed(sets), key=score)


def select_subset(outputs: HeadOutputs, val: data.Split, by: str = "mean") -> Keep:
    """The set of heads that does best on the same labels."""
    return search(lambda keep: val.accuracy(outputs(keep), by), outputs.H)


def disputed(outputs: HeadOutputs, K: int, seed: int) -> Tensor:
    """K images worth a label: a random draw from the half on which the heads disagree most."""
    votes = torch.stack([outputs([i]).softmax(dim=1) for i in range(outputs.H)])
    ranked = votes.var(dim=0, correction=0).sum(dim=1).argsort(descending=True, stable=True)
    half = ranked[: max(len(ranked) // 2, K)]
    return half[torch.randperm(len(half), generator=torch.Generator().manual_seed(seed))[:K]]


def select_few(outputs: HeadOutputs, asked: Tensor, labels: Tensor) -> Keep:
    """The set that gives the labels of the `asked` images most probability; accuracy would tie."""

    def probability(keep: Keep) -> float:
        return outputs(keep)[asked].softmax(dim=1).gather(1, labels[:, None]).mean().item()

    return search(probability, outputs.H)


def select_blind(outputs: HeadOutputs, labels: Tensor, early: Tensor) -> Keep:
    """No OOD labels. Assumes that the shortcut is learnt first, so that the training images which
    the `early` model got wrong are those on which it fails. They count as much as all the rest.
    """
    guessed = data.Split(torch.empty(0), labels, spurious=(early == labels).long())
    return search(lambda keep: guessed.accuracy(outputs(keep), "balanced"), outputs.H)


def select_band(outputs: HeadOutputs, labels: Tensor) -> Keep:
    """No OOD labels. Keeps the heads that alone get from 5 points above chance to 90% of the
    training images right: they learnt something, and not a shortcut that nearly always holds.
    """
    seen, heads = data.Split(torch.empty(0), labels), range(outputs.H)
    least = 100 / outputs.model.config.classes + 5
    keep = tuple(i for i in heads if least <= seen.accuracy(outputs([i]), "balanced") <= 90)
    return keep or tuple(heads)


def on_validation(outputs: HeadOutputs, val: data.Split, config: Config) -> dict[str, Keep]:
    """Every choice that the validation split alone can make."""
    asked = disputed(outputs, config.labels, config.seed)
    return {
        "all": tuple(range(outputs.H)),
        "head": diversevit.select_head(outputs, val, config.select_by),
        "subset": select_subset(outputs, val, config.select_by),
        "few": select_few(outputs, asked, val.labels[asked]),
    }
