"""The MNIST-CIFAR weights that the paper's authors publish, in our model's terms."""

import re
from dataclasses import asdict
from typing import Any

from torch import Tensor

from diversevit import ViTConfig

PAPER = ViTConfig()
# Their names for the weights, and ours.
RENAMES = {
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
    rf"transformer\.layers\.{PAPER.depth - 1}": "last",
    r"transformer\.layers": "trunk.blocks",
}


def is_theirs(saved: dict[str, Any]) -> bool:
    return "vit.pos_embedding" in saved


def converted(saved: dict[str, Tensor]) -> dict[str, Any]:
    """As one of our checkpoints."""
    weights = {"trunk.mean": saved["vit.cls_token"].new_zeros(1, 1, 1)}
    weights["trunk.std"] = weights["trunk.mean"] + 1
    for key, tensor in saved.items():
        for theirs, ours in RENAMES.items():
            key = re.sub(theirs, ours, key)
        block, joint, _ = key.partition(".0.fn.to_qkv")
        if joint:
            names = (f"{block}.{name}.weight" for name in "qkv")
            weights |= zip(names, tensor.chunk(3), strict=True)
        else:
            weights[key] = tensor
    # They flatten a patch as (row, column, colour) for a linear map, which is our convolution.
    patch = (PAPER.patch_size, PAPER.patch_size, PAPER.channels)
    linear = weights["trunk.embed.0.weight"]
    weights["trunk.embed.0.weight"] = linear.unflatten(1, patch).permute(0, 3, 1, 2)
    return {"model": asdict(PAPER), "weights": weights, "classes": ["car", "truck"], "config": {}}
