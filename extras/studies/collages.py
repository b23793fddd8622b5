"""Harder collages, for seeing what a method assumes."""

from dataclasses import replace

import torch
from torch import Tensor

import data


def swapped(split: data.Split, generator: torch.Generator) -> Tensor:
    """The two halves change places in half of the images, so that no cue has a fixed place."""
    which, inputs = torch.rand(len(split), generator=generator) < 0.5, split.inputs.clone()
    inputs[which] = inputs[which].roll(inputs.shape[2] // 2, dims=2)
    return inputs


def tinted(split: data.Split, generator: torch.Generator) -> Tensor:
    """The shortcut is the object's own tint, red or blue, and the upper half is black."""
    inputs = split.inputs.clone()
    inputs[:, :, : inputs.shape[2] // 2] = 0
    inputs[split.spurious == 0, 2] //= 2
    inputs[split.spurious == 1, 0] //= 2
    return inputs


def variant(name: str, dataset: data.Dataset, seed: int) -> data.Dataset:
    change = {"swapped": swapped, "tinted": tinted}[name]
    generator = torch.Generator().manual_seed(seed)
    dataset = replace(dataset, source=f"{dataset.source}, {name}")
    for part in ("train", "val", "test", "id_test"):
        split = getattr(dataset, part)
        setattr(dataset, part, replace(split, inputs=change(split, generator)))
    return dataset
