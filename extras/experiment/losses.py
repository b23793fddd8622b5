"""Diversity losses that are ours, not the paper's, and the form that anyone's loss takes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import diversevit


@dataclass
class Batch:
    """A training step, for a `penalty(grads, batch)`. `grads` are of its first few images."""

    model: diversevit.ViT
    tokens: Tensor  # the trunk's output, (B, N, D)
    x: Tensor  # the last attention layer's input: the same after a layer norm
    heads: list[Tensor]  # H of (B, d)
    attention: Tensor  # of the class token, (B, H, N)
    labels: Tensor  # (B,)

    def head_logits(self) -> Tensor:
        """What each head answers when it is kept alone, (B, H, classes)."""
        H, B = len(self.heads), len(self.labels)
        pruning = H * torch.eye(H).to(self.x)  # row i: head i's factor in each of H copies
        pairs = zip(pruning, self.heads, strict=True)
        heads = [(row[:, None, None] * head).flatten(0, 1) for row, head in pairs]
        features = self.model.merge(heads, self.tokens[:, 0].repeat(H, 1))
        return self.model.classifier(features).view(H, B, -1).transpose(0, 1)


@dataclass(frozen=True)
class Loss:
    """A penalty for `run(config, losses=...)`, when it needs more than the defaults.

    `penalty(grads)` or `penalty(grads, batch)` returns one number, as a tensor.
    """

    penalty: Callable[..., Tensor] | None
    lam: float | None = None  # its weight; if none, the experiment's `lam`
    heads_alone: bool = False  # L_ERM is the mean cross-entropy of each head by itself


def class_centred(values: Tensor, labels: Tensor) -> Tensor:
    """Each image's values, less their mean over the images of its class."""
    same_class = (labels[:, None] == labels).to(values.dtype)  # (M, M)
    return values - torch.tensordot(same_class / same_class.sum(1, keepdim=True), values, dims=1)


def on_data_loss(grads: Tensor, batch: Batch) -> Tensor:
    """Eq. 6, but only along the directions in which images of one class really differ.

    u_m  = x_m − the mean x of m's class, since two good cues must agree about the class
    r_im = Σ ∇x_i ⊙ u_m, how far head i's score moves along u_m
    L    = the mean over images, and over pairs i ≠ j, of cos(r_i, r_j)²
    """
    H = grads.shape[1]
    u = class_centred(batch.x.detach(), batch.labels)  # (M, N, D)
    r = torch.einsum("BHND,MND->BHM", grads, u)
    return diversevit.diversity_loss(r[:, :, None]) / max(H * (H - 1), 1)  # as one token of M


def place_loss(grads: Tensor) -> Tensor:
    """Heads should read different places. For heads that are each trained to classify alone.

    map_i = |∇x_i| at each token, scaled to sum to 1, and averaged over the images
    L     = the mean over pairs i ≠ j of cos(map_i, map_j)
    """
    H = grads.shape[1]
    maps = F.normalize(grads.norm(dim=3), p=1, dim=2).mean(dim=0)  # (H, N)
    units = F.normalize(maps, dim=1)
    other_heads = 1 - torch.eye(H).to(grads)
    return (units @ units.T * other_heads).sum() / max(H * (H - 1), 1)
