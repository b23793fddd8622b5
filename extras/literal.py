"""Eq. 1 to 7 as the paper writes them, on a `ViT`'s weights: the benchmark's baseline.

Every token asks a query, attention is unfused, and each head has its own backward pass. Nothing
else is wasted: one forward pass, and only the class token goes on past the last attention layer.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from diversevit import Block, Recipe, ViT


def all_heads(block: Block, x: Tensor) -> Tensor:
    maps = (block.q, block.k, block.v)
    q, k, v = (w(x).unflatten(2, (block.H, block.d)).transpose(1, 2) for w in maps)
    return (q / math.sqrt(block.d) @ k.mT).softmax(dim=-1) @ v  # (B, H, N, d)


def one_head(block: Block, x: Tensor, i: int) -> Tensor:
    """On its own, so that its backward pass crosses no other head."""
    q, k, v = (F.linear(x, w.weight.split(block.d)[i]) for w in (block.q, block.k, block.v))
    return (q / math.sqrt(block.d) @ k.mT).softmax(dim=-1) @ v  # (B, N, d)


def objective(model: ViT, images: Tensor, labels: Tensor, config: Recipe) -> tuple[Tensor, Tensor]:
    """`diversevit.objective` for a model without Q, K, V biases, on whole patches and batches."""
    trunk, last = model.trunk, model.last
    patches = trunk.embed((images - trunk.mean) / trunk.std).flatten(2).mT
    tokens = torch.cat([trunk.cls.expand(len(images), 1, -1), patches], dim=1) + trunk.position
    for block in trunk.blocks:
        assert isinstance(block, Block)
        heads = all_heads(block, block.norm1(tokens))
        tokens = tokens + block.out(heads.transpose(1, 2).flatten(2))
        tokens = tokens + block.mlp(block.norm2(tokens))
    x = last.norm1(tokens)
    outputs = [one_head(last, x, i) for i in range(last.H)]
    logits = model.classifier(model.merge([h[:, 0] for h in outputs], tokens[:, 0]))
    l_erm = F.cross_entropy(logits, labels)

    at_heads = torch.autograd.grad(logits.max(dim=1).values.sum(), outputs, create_graph=True)
    pairs = zip(outputs, at_heads, strict=True)
    grads = [torch.autograd.grad(h, x, at_head, create_graph=True)[0] for h, at_head in pairs]
    unit = F.normalize(torch.stack(grads, dim=2), dim=-1)  # (B, N, H, D)
    other_heads = 1 - torch.eye(last.H, device=x.device)
    l_div = ((unit @ unit.mT).square() * other_heads).sum(dim=(2, 3)).mean()
    return l_erm + config.lam * l_div, l_erm
