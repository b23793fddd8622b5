"""A model's logits for many sets of heads, without a whole pass for each."""

from typing import Any

import torch
from torch import Tensor

import diversevit as dv
from diversevit import ViT, data

MOST_LOGITS = 2**27  # that are remembered for one split


def finish(model: ViT, cls: Tensor, heads: list[Tensor]) -> Tensor:
    """The end of `Block.forward` and `ViT.forward`, from the class token's heads on."""
    last = model.last
    y = last.out(torch.cat(heads, dim=2))
    if last.residual:
        y = y + cls
    y = y + last.mlp(last.norm2(y))
    return model.classifier(model.norm(y[:, 0]))


def fold(weights: dict[str, Tensor], row: data.Row) -> dict[str, Tensor]:
    """Put a row's factors into W_o, and its shift into a bias. Returns the old two."""
    before = {x: weights[x].clone() for x in ("last.out.weight", "classifier.bias")}
    w_o, bias = [weights[name] for name in before]
    factors = w_o.new_tensor(row["factors"])
    w_o *= factors.repeat_interleave(w_o.shape[1] // len(factors))
    bias += bias.new_tensor(row["shift"])
    return before


class Outputs:
    """`outputs(keep)` is `predict(model, split, keep)`, or else a replay of it."""

    @torch.no_grad()
    def __init__(self, model: ViT, split: data.Split, replays: bool) -> None:
        self.model = model
        self.split = split
        self.replays = replays
        self.H = model.config.heads
        self.known: dict[tuple[int, ...], Tensor] = {}
        if replays:
            with dv.evaluating(model):
                parts = [self.noted(images) for images in split.batches()]
            self.cls, self.heads = map(torch.cat, zip(*parts, strict=True))

    def noted(self, images: Tensor) -> tuple[Tensor, Tensor]:
        seen: dict[str, Any] = {}
        self.model(images.to(dv.device_of(self.model)), seen=seen)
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
            logits = dv.predict(self.model, self.split, keep)
        if len(self.known) * logits.numel() < MOST_LOGITS:
            self.known[key] = logits
        return logits

    def scaled(self, factors: Tensor, among: Tensor | slice = slice(None)) -> Tensor:
        """The replay of some images, with each head multiplied by its factor."""
        heads = self.heads[among] * factors.to(self.heads)[:, None, None]
        return finish(self.model, self.cls[among], list(heads.unbind(1))).cpu()

    @torch.no_grad()
    def of(self, row: data.Row) -> Tensor:
        """The logits with a row's choice of heads."""
        if "factors" not in row:
            return self(row["keep"])
        if self.replays:
            return self.scaled(torch.tensor(row["factors"])) + torch.tensor(
                row["shift"]
            )
        before = fold(self.model.state_dict(), row)
        try:
            return dv.predict(self.model, self.split)
        finally:
            self.model.load_state_dict(before, strict=False)


def can_replay(model: ViT, split: data.Split) -> bool:
    """Whether a replay gives the model's own logits, for all heads and each alone."""
    own = Outputs(model, split, replays=False)
    sets = [None, *([i] for i in range(own.H))]
    try:
        replayed = Outputs(model, split, replays=True)
        return all(replayed(keep).allclose(own(keep), 1e-4, 1e-4) for keep in sets)
    except (AttributeError, LookupError, RuntimeError, TypeError):  # after an edit
        return False
