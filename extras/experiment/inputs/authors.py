"""The weights that the paper's authors publish."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from diversevit import ViTConfig

from .pretrained import renamed

AUTHORS = {
    r"^vit\.": "",
    "pos_embedding": "trunk.position",
    "cls_token": "trunk.cls",
    r"to_patch_embedding\.1": "trunk.embed.0",
    r"mlp_head\.0": "norm",
    r"mlp_head\.1": "classifier",
    r"(?<=\d)\.0\.norm\.": ".norm1.",
    r"(?<=\d)\.1\.norm\.": ".norm2.",
    r"\.0\.fn\.proj\.0": ".out",
    r"\.1\.fn\.net\.0": ".mlp.0",
    r"\.1\.fn\.net\.3": ".mlp.2",
    r"transformer\.layers\.5": "last",
    r"transformer\.layers": "trunk.blocks",
}


def from_authors(saved: dict[str, Tensor]) -> dict[str, Any]:
    """Their MNIST-CIFAR weights, as one of our checkpoints."""
    weights = renamed(saved, AUTHORS)
    weights |= {"trunk.mean": torch.zeros(1, 1, 1), "trunk.std": torch.ones(1, 1, 1)}
    for key in [key for key in weights if ".0.fn.to_qkv" in key]:
        names = (f"{key.partition('.0.fn')[0]}.{name}.weight" for name in "qkv")
        weights |= zip(names, weights.pop(key).chunk(3), strict=True)
    # Their linear map reads a patch as (row, column, colour). Ours is a convolution.
    linear = weights["trunk.embed.0.weight"]
    weights["trunk.embed.0.weight"] = linear.unflatten(1, (4, 4, 3)).permute(0, 3, 1, 2)
    about = {"model": asdict(ViTConfig()), "classes": ["car", "truck"], "config": {}}
    return about | {"weights": weights}
