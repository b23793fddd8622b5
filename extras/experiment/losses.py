"""The methods that an experiment compares: ERM, Div, our losses, their controls and the user's."""

import copy
import inspect
import math
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

import diversevit as dv
from diversevit import ViT, data

from . import fast
from .config import LOSSES, WEIGHTS, Config


class Batch:
    """A training step, for a `penalty(grads, batch)`. `grads` are of its first `div_batch`."""

    def __init__(self, model: ViT, images: Tensor, labels: Tensor) -> None:
        self.model, self.images, self.labels = model, images, labels
        self.logits, seen = fast.recorded(model, images)
        self.tokens: Tensor = seen["tokens"]  # the trunk's output, (B, N, D)
        self.x: Tensor = seen["x"]  # the last attention's input: the same after a layer norm
        self.heads: list[Tensor] = [head[:, 0] for head in seen["heads"]]  # H of (B, d)
        self.attention = torch.cat(seen["attention"], dim=1)  # of the class token, (B, H, N)

    def head_logits(self) -> Tensor:
        """What each head answers when it is kept alone, (B, H, classes)."""
        done = self.model, self.images, self.tokens, [head[:, None] for head in self.heads]
        return torch.stack([fast.replayed(*done, [i]) for i in range(len(self.heads))], dim=1)

    def gradients(self, n: int) -> Tensor:
        """Eq. 4 for the first n images, whose tokens are known already."""
        with fast.swapped([(self.model.trunk, "forward", lambda _: self.tokens[:n])]):
            return dv.head_gradients(self.model, self.images[:n])[1]


@dataclass(frozen=True)
class Loss:
    """A penalty for `run(config, losses=...)`, when it needs more than the defaults.

    `penalty(grads)` or `penalty(grads, batch)` returns one number, as a tensor. It trains anew at
    every call, with `random`, NumPy and torch seeded. If it counts steps, keep the count in an
    object: each model gets its own copy.
    """

    penalty: Callable[..., Tensor] | None
    lam: float | None = None  # its weight; if none, the experiment's `lam`
    heads_alone: bool = False  # L_ERM is the mean cross-entropy of each head by itself


def class_centred(values: Tensor, labels: Tensor) -> Tensor:
    """Each image's values, less their mean over the images of its class."""
    same_class = (labels[:, None] == labels).to(values.dtype)  # (M, M)
    return values - torch.tensordot(same_class / same_class.sum(1, keepdim=True), values, dims=1)


def overlap(grads: Tensor) -> Tensor:
    """Eq. 6 as a mean over the pairs of heads."""
    return dv.diversity_loss(grads) / max(grads.shape[1] * (grads.shape[1] - 1), 1)


def on_data_loss(grads: Tensor, batch: Batch) -> Tensor:
    """Eq. 6, but only along the directions in which images of one class really differ.

    u_m  = x_m − the mean x of m's class, since two good cues must agree about the class
    r_im = Σ ∇x_i ⊙ u_m, how far head i's score moves along u_m
    L    = the mean over images, and over pairs i ≠ j, of cos(r_i, r_j)²
    """
    u = class_centred(batch.x.detach(), batch.labels)  # (M, N, D)
    return overlap(torch.einsum("BHND,MND->BHM", grads, u)[:, :, None])  # as one token of M


def scores_loss(grads: Tensor, batch: Batch) -> Tensor:
    """The control for `on-data`: the mean squared correlation of two heads' scores, by class."""
    logits = batch.head_logits()  # (B, H, classes)
    scores = class_centred(logits - logits.mean(dim=2, keepdim=True), batch.labels)
    return overlap(scores.transpose(0, 1).flatten(1)[None, :, None])


def place_loss(grads: Tensor) -> Tensor:
    """Heads should read different places. For heads that are each trained to classify alone.

    map_i = |∇x_i| at each token, scaled to sum to 1, and averaged over the images
    L     = the mean over pairs i ≠ j of cos(map_i, map_j)
    """
    maps = F.normalize(grads.norm(dim=3), p=1, dim=2).mean(dim=0)  # (H, N)
    units, H = F.normalize(maps, dim=1), len(maps)
    return 2 * (units @ units.T).triu(diagonal=1).sum() / max(H * (H - 1), 1)


class WindowedBlock(dv.Block):
    """The control for `place`: no loss, but each head attends only to its own run of patches."""

    windows: Tensor

    def attention(self, x: Tensor, asking: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        return fast.query_side(self, x, asking, self.windows)


def add_windows(model: ViT) -> None:
    H, patches = model.config.heads, math.prod(model.trunk.grid)
    windows = torch.full((H, 1 + patches), -math.inf, device=model.norm.weight.device)
    for i in range(H):
        first = i * patches // H
        windows[i, 1 + first : 1 + max((i + 1) * patches // H, first + 1)] = 0
    model.last.__class__ = WindowedBlock
    model.last.register_buffer("windows", windows)


def takes_batch(penalty: Callable[..., Tensor]) -> bool:
    """Whether it needs a second argument. In `lambda grads, power=2:` that is the user's own."""
    with suppress(ValueError):  # one of PyTorch's own functions has no signature
        parameters = inspect.signature(getattr(penalty, "forward", penalty)).parameters.values()
        return sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters) > 1
    return False


def penalised(
    loss: Loss, model: ViT, images: Tensor, labels: Tensor, config: Config
) -> tuple[Tensor, Tensor]:
    """Eq. 7 with any penalty in L_Div's place. L_ERM is still that of the two files."""
    batches = []

    def forward(images: Tensor) -> Tensor:
        batches.append(Batch(model, images, labels))
        return batches[0].head_logits().mT if loss.heads_alone else batches[0].logits

    each = labels[:, None].expand(-1, model.config.heads) if loss.heads_alone else labels
    with fast.swapped([(model, "forward", forward)]):
        total, l_erm = dv.objective(model, images, each, replace(config, lam=0))
    if loss.penalty is None or config.lam == 0:
        return total, l_erm
    grads = batches[0].gradients(config.div_batch)
    value = loss.penalty(grads, batches[0]) if takes_batch(loss.penalty) else loss.penalty(grads)
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise data.InputError(f"A penalty must return a tensor of one number, not {got}")
    if not value.requires_grad:
        raise data.InputError(
            "The penalty is cut off from autograd, so it would train nothing. "
            "Avoid .item(), .detach() and NumPy on the way from its inputs"
        )
    return total + config.lam * value.reshape(()), l_erm


def every_layer(
    model: ViT, images: Tensor, labels: Tensor, config: Config
) -> tuple[Tensor, Tensor]:
    """Eq. 7 with the mean L_Div of all attention layers, as the paper's text allows."""
    layers: list[dict[str, Any]] = [{} for _ in range(model.config.depth)]
    logits: list[Tensor] = []
    with ExitStack() as hooks:
        for block, seen in zip([*model.trunk.blocks, model.last], layers, strict=True):
            noting = partial(lambda seen, _, inputs: (inputs[0], None, seen), seen)
            hooks.enter_context(block.register_forward_pre_hook(noting))
        hooks.enter_context(model.register_forward_hook(lambda _, __, out: logits.append(out)))
        total, l_erm = dv.objective(model, images, labels, replace(config, lam=0))
    grads = [dv.by_head(logits[0], seen["heads"], seen["x"])[: config.div_batch] for seen in layers]
    return total + config.lam * torch.stack(list(map(dv.diversity_loss, grads))).mean(), l_erm


OURS = {
    "on-data": Loss(on_data_loss),
    "place": Loss(place_loss, heads_alone=True),
    "scores": Loss(scores_loss),
    "windows": Loss(None, heads_alone=True),
}
BUILT_IN = ("erm", "div", "erm-warmup", "ceiling", "model", *LOSSES)


class Method(NamedTuple):
    name: str
    config: Config  # with its own λ as `lam`
    loss: Loss | None = None  # None is Eq. 7 as the paper has it

    def objective(self) -> Callable[..., tuple[Tensor, ...]]:
        if not self.loss:
            return every_layer if self.config.layers == "all" and self.config.lam else dv.objective
        with suppress(Exception):  # a copy if it can be made, so that no model inherits its state
            return partial(penalised, copy.deepcopy(self.loss))
        return partial(penalised, self.loss)


def methods(config: Config, own: Mapping[str, Callable[..., Tensor] | Loss]) -> list[Method]:
    """ERM first, and the controls last."""
    if not isinstance(own, Mapping):
        raise data.InputError('Give each loss a name: losses={"mine": penalty}')
    erm = replace(config, lam=0, lr=config.erm_lr or config.lr)
    found = [Method("erm", erm)]
    for name in config.losses:
        lam = config.lam if name == "eq6" else getattr(config, WEIGHTS.get(name, ""), 0)
        found.append(Method(name.replace("eq6", "div"), replace(config, lam=lam), OURS.get(name)))
    for name, given in own.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w .=+-]{0,39}(?<!\.partial)", name):
            raise data.InputError(f"{name!r} will name files: use up to 40 letters, digits, -_.=+")
        if name.casefold() in {*BUILT_IN, *(method.name.casefold() for method in found)}:
            raise data.InputError(f"The name {name!r} is taken: give your loss another")
        if not callable(given) and not isinstance(given, Loss):
            raise data.InputError(f"The loss {name!r} must be a function, not {given!r:.40}")
        loss = given if isinstance(given, Loss) else Loss(given)
        lam = config.lam if loss.lam is None else loss.lam
        found.append(Method(name, replace(config, lam=lam), loss))
    if config.preset == "mini":
        found.append(Method("erm-warmup", cast(Config, dv.control(config))))
    return found + [Method("ceiling", replace(erm, correlation=0.5))] * config.ceiling
