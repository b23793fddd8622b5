"""Splits that weigh their groups, so that the shortcut cannot raise a score."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from diversevit import ViTConfig, data

from .blocks import ToolTrunk

Group = tuple[int, int]  # a class, and a value of the attribute


@dataclass(kw_only=True)
class Judge(data.Split):
    """A split whose accuracy is a weighted mean of its groups'. `by` is:

    plain        every image weighs the same
    mean         the attribute's values weigh the same within each class
    balanced     all groups weigh the same
    worst-group  the lowest group's
    """

    source: data.Split
    by: str
    at_once: int  # how many images a pass can take
    among: Tensor  # the images that count
    trunk: ToolTrunk | None = None  # if given, `batches` are its tokens

    @staticmethod
    def of(split: data.Split, by: str = "mean", at_once: int = 100) -> "Judge":
        columns = split.inputs, split.labels, split.spurious
        every = torch.arange(len(split))
        return Judge(*columns, source=split, by=by, at_once=at_once, among=every)

    def batch(self, index: Tensor | slice) -> Tensor:
        return self.source.batch(index)

    def batches(self, size: int = 100) -> Iterator[Tensor]:
        batches = super().batches(min(size, self.at_once))
        return self.trunk.tokens(self.source, batches) if self.trunk else batches

    @cached_property
    def members(self) -> dict[Group, Tensor]:
        """Of each group, the images that count."""
        spurious = None if self.spurious is None else self.spurious[self.among]
        part = data.Split(self.inputs, self.labels[self.among], spurious)
        return {group: self.among[index] for group, index in part.groups().items()}

    @cached_property
    def weights(self) -> list[float]:
        """Of each group, in images: its equal share of its class."""
        values = Counter(y for y, _ in self.members)
        sizes = self.labels[self.among].bincount().tolist()
        return [sizes[y] / values[y] for y, _ in self.members]

    def shares(self, logits: Tensor) -> list[float]:
        """Each group's accuracy."""
        return [
            data.Split(self.inputs, self.labels[index]).accuracy(logits[index])
            for index in self.members.values()
        ]

    def accuracy(self, logits: Tensor, among: Tensor | slice | None = None) -> float:
        if among is not None:
            return super().accuracy(logits, among)
        even = self.weights == [len(index) for index in self.members.values()]
        if self.by == "plain" or (self.by == "mean" and even):
            return super().accuracy(logits, self.among)
        if self.by == "worst-group":
            return min(self.shares(logits))
        weights = self.weights if self.by == "mean" else None
        mean = float(np.average(self.shares(logits), weights=weights))
        return round(mean, 9)  # so that equals tie

    def equal_groups(self) -> Tensor:
        """For each image that counts, a weight that gives each group an equal say."""
        weights = torch.zeros(len(self))
        for index in self.members.values():
            weights[index] = 1 / (len(index) * len(self.members))
        return weights[self.among]


def missing(dataset: data.Dataset, split: data.Split) -> list[Group]:
    """The groups that another split has, and this one lacks."""
    splits = (dataset.train, dataset.val, dataset.test)
    existing = {group for each in splits for group in each.groups()}
    return sorted(existing - split.groups().keys())


def new_in_test(dataset: data.Dataset) -> bool:
    """Whether no value of the attribute in `test` was trained on, as with hospitals."""
    trained = {a for _, a in dataset.train.groups()}
    return not any(a in trained for _, a in dataset.test.groups())


def single_valued(dataset: data.Dataset) -> list[int]:
    """The classes that `test` does not show with two values of the attribute."""
    values = Counter(y for y, _ in dataset.test.groups())
    return [y for y in range(len(dataset.classes)) if values[y] < 2]


def has_ood(dataset: data.Dataset) -> bool:
    """Or else a pure shortcut could pass for a good model."""
    complete = new_in_test(dataset) or not missing(dataset, dataset.test)
    return complete and not single_valued(dataset)


def unseen_classes(dataset: data.Dataset) -> list[int]:
    """Those of which validation cannot see how they do."""
    return sorted(set(range(len(dataset.classes))) - set(dataset.val.labels.tolist()))


@dataclass
class Judged(data.Dataset):
    """A data set whose rows hold all that can be measured on it, and nothing else."""

    val: Judge
    test: Judge

    def scores(self, predict: Callable[[data.Split], Tensor]) -> data.Row:
        test, val = predict(self.test), predict(self.val)
        row = super().scores(lambda x: test if x is self.test else predict(x))
        row["test"] = replace(self.test, by="plain").accuracy(test)
        row["val"] = replace(self.val, by="mean").accuracy(val)
        if not self.attributes:
            del row["worst_group"]
            return row
        row["val_worst_group"] = min(self.val.shares(val))
        if not has_ood(self):
            del row["ood"]
        shares = dict(zip(self.test.members, self.test.shares(test), strict=True))
        sizes = {group: len(index) for group, index in self.train.groups().items()}
        if not self.id_test and shares.keys() >= sizes.keys():
            row["id"] = sum(shares[x] * sizes[x] for x in sizes) / len(self.train)
        return row


def tokens_in(shape: ViTConfig) -> int:
    """N."""
    return 1 + math.prod(math.ceil(x / shape.patch_size) for x in shape.image_size)


def at_once(shape: ViTConfig) -> int:
    """How many images a plain pass can take: each head holds N × N numbers for each."""
    return max(2**25 // (shape.heads * tokens_in(shape) ** 2), 1)


def judged(dataset: data.Dataset, shape: ViTConfig, by: str = "mean") -> Judged:
    """`by` is how the validation split chooses."""
    n = at_once(shape)
    names = dataset.source, dataset.classes, dataset.attributes
    val, test = Judge.of(dataset.val, by, n), Judge.of(dataset.test, "mean", n)
    id_test = Judge.of(dataset.id_test, "plain", n) if dataset.id_test else None
    return Judged(*names, dataset.train, val, test, id_test)
