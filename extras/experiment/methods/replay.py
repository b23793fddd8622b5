"""A model's logits for many sets of heads, without a whole pass for each."""

from typing import Any

import torch
from torch import Tensor

import diversevit as dv
from diversevit import ViT, data

from .. import edits
from .blocks import takes

MOST_TOKENS = 2**27  # numbers of the trunk's output that may be held for one split


def finish(model: ViT, cls: Tensor, heads: list[Tensor]) -> Tensor:
    """The end of `Block.forward` and `ViT.forward`, from the class token's heads on."""
    last = model.last
    y = last.out(torch.cat(heads, dim=2))
    if last.residual:
        y = y + cls
    y = y + last.mlp(last.norm2(y))
    return model.classifier(model.norm(y[:, 0]))


class Outputs:
    """`outputs(keep)` is `predict(model, split, keep)`, by the shortest way allowed."""

    @torch.no_grad()
    def __init__(self, model: ViT, split: data.Split) -> None:
        self.model = model
        self.split = self.inputs = split
        self.H = model.config.heads
        self.replays = takes(model, edits.REPLAY)
        self.known: dict[tuple[int, ...], Tensor] = {}
        batches = (images.to(dv.device_of(model)) for images in split.batches())
        small = len(split) * model.trunk.position.numel() <= MOST_TOKENS
        with dv.evaluating(model):
            if self.replays:
                parts = [self.noted(images) for images in batches]
                self.cls, self.heads = map(torch.cat, zip(*parts, strict=True))
            elif small and takes(model, edits.TRUNK_ONCE):
                tokens = torch.cat([model.trunk(images) for images in batches])
                self.inputs = data.Split(tokens, split.labels)

    def noted(self, images: Tensor) -> tuple[Tensor, Tensor]:
        seen: dict[str, Any] = {}
        self.model(images, seen=seen)
        return seen["tokens"][:, :1].clone(), torch.stack(seen["heads"], dim=1)

    @torch.no_grad()
    def __call__(self, keep: dv.Keep = None) -> Tensor:
        key = tuple(range(self.H) if keep is None else keep)
        if key in self.known:
            return self.known[key]
        # An export answers with its own choice of heads, unless it is given another.
        if key == tuple(range(self.H)):
            keep = key if getattr(self.model, "keep", None) else None
        if self.replays:
            heads = list(self.heads.unbind(1))
            heads = heads if keep is None else dv.prune(heads, keep)
            logits = finish(self.model, self.cls, heads).cpu()
        else:
            logits = dv.predict(self.model, self.inputs, keep)
        if len(self.known) * logits.numel() < MOST_TOKENS:
            self.known[key] = logits
        return logits

    def scaled(self, factors: Tensor, among: Tensor | slice = slice(None)) -> Tensor:
        """The logits of some images, with each head multiplied by its factor."""
        heads = self.heads[among] * factors.to(self.heads)[:, None, None]
        return finish(self.model, self.cls[among], list(heads.unbind(1))).cpu()
