"""Eq. 7 with L_Div at every attention layer, as the paper's text allows: `--layers all`."""

import torch
import torch.nn.functional as F
from torch import Tensor

import diversevit
from diversevit import Block, Recipe, ViT


def layer_gradients(model: ViT, tokens: Tensor) -> list[Tensor]:
    """From the first block's input: Eq. 4 at each layer, each (B, H, N, D)."""
    layers: list[tuple[Tensor, list[Tensor]]] = []
    for block in model.trunk.blocks:  # as `Block.forward`, but keeping x and each head
        assert isinstance(block, Block)
        x = block.norm1(tokens)
        layers.append((x, list(block.attention(x, asking=x)[0].unbind(dim=1))))
        tokens = tokens + block.out(torch.cat(layers[-1][1], dim=2))
        tokens = tokens + block.mlp(block.norm2(tokens))
    logits, last = diversevit.token_gradients(model, tokens)
    found = []
    for x, heads in layers:
        at_heads = torch.autograd.grad(logits.max(dim=1).values.sum(), heads, create_graph=True)
        pairs = zip(heads, at_heads, strict=True)
        grads = [torch.autograd.grad(head, x, at, create_graph=True)[0] for head, at in pairs]
        found.append(torch.stack(grads, dim=1))
    return [*found, last]


def objective(model: ViT, images: Tensor, labels: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """L_Div is the mean over the layers, so that λ keeps its scale."""
    embedded: list[Tensor] = []
    with model.trunk.blocks.register_forward_pre_hook(lambda _, inputs: embedded.extend(inputs)):
        l_erm = F.cross_entropy(model(images), labels)
    layers = layer_gradients(model, embedded[0][: recipe.div_batch])
    l_div = torch.stack([diversevit.diversity_loss(grads) for grads in layers]).mean()
    return l_erm + recipe.lam * l_div, l_erm
