"""Our losses and their controls, and the way in for a user's own."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

import diversevit as dv
from diversevit import Recipe, ViT, data

from .blocks import is_fast
from .replay import finish

Objective = Callable[[ViT, Tensor, Tensor, Recipe], tuple[Tensor, Tensor]]


class Batch:
    """A training step, for a `penalty(grads, batch)`."""

    def __init__(
        self, model: ViT, images: Tensor, labels: Tensor, seen: dict[str, Any]
    ) -> None:
        """`seen` is what the pass has noted, with its logits."""
        self.model = model
        self.images = images
        self.labels = labels
        self.seen = seen
        self.logits: Tensor = seen["logits"]
        self.tokens: Tensor = seen["tokens"]  # the trunk's output, (B, N, D)
        self.x: Tensor = seen["x"]  # the last attention's input, (B, N, D)

    @property
    def heads(self) -> list[Tensor]:
        """Each head's output for the class token: H of (B, d)."""
        return [head.mean(dim=1) for head in self.seen["heads"]]

    @property
    def attention(self) -> Tensor:
        """Each head's weights for the class token, (B, H, N)."""
        return torch.stack(self.seen["attention"], dim=1).mean(dim=2)

    def head_logits(self) -> Tensor:
        """What each head answers when it is kept alone, (B, H, classes)."""
        alone = []
        for i in range(len(self.seen["heads"])):
            if is_fast(self.model):
                heads = dv.prune(self.seen["heads"], [i])
                alone.append(finish(self.model, self.tokens[:, :1], heads))
            else:
                alone.append(self.model(self.images, [i]))
        return torch.stack(alone, dim=1)

    def gradients(self, n: int) -> Tensor:
        """Eq. 4 for the first n images."""
        if n < len(self.images) and is_fast(self.model):
            return dv.head_gradients(self.model, self.tokens[:n])[1]
        return dv.by_head(self.logits, self.seen["heads"], self.x)[:n]


@dataclass(frozen=True)
class Loss:
    """A penalty for `run(config, losses=...)`, when it needs more than the defaults.

    `penalty(grads)` or `penalty(grads, batch)` returns one number, as a tensor.
    `random`, NumPy and torch are seeded for it, and each `nn.Parameter` that it uses
    trains. If it counts steps, keep the count in an object: each model gets a copy.
    """

    penalty: Callable[..., Tensor] | None
    lam: float | None = None  # its weight; if none, the experiment's `lam`
    heads_alone: bool = False  # L_ERM is the mean cross-entropy of each head by itself

    @property
    def takes_batch(self) -> bool:
        """In `lambda grads, power=2:` the second argument is the user's own."""
        function: Any = getattr(self.penalty, "forward", self.penalty)
        with suppress(ValueError, TypeError):  # PyTorch's own have no signature
            parameters = inspect.signature(function).parameters.values()
            named = [p for p in parameters if p.kind < p.VAR_POSITIONAL]
            return sum(p.default is p.empty for p in named) > 1
        return False


# Our losses ---------------------------------------------------------------------------


def class_centred(values: Tensor, labels: Tensor) -> Tensor:
    """Each image's values, less their mean over the images of its class."""
    same_class = (labels[:, None] == labels).to(values.dtype)  # (M, M)
    shares = same_class / same_class.sum(dim=1, keepdim=True)
    return values - torch.tensordot(shares, values, dims=1)


def overlap(grads: Tensor) -> Tensor:
    """Eq. 6 as a mean over the pairs of heads."""
    H = grads.shape[1]
    return dv.diversity_loss(grads) / max(H * (H - 1), 1)


def on_data_loss(grads: Tensor, batch: Batch) -> Tensor:
    """Eq. 6, but only along the directions in which images of one class really differ.

    u_m  = x_m − the mean x of m's class, since two good cues must agree about the class
    r_im = Σ ∇x_i ⊙ u_m, how far head i's score moves along u_m
    L    = the mean over images, and over pairs i ≠ j, of cos(r_i, r_j)²
    """
    u = class_centred(batch.x.detach(), batch.labels)  # (M, N, D)
    r = torch.einsum("BHND,MND->BHM", grads, u)
    return overlap(r[:, :, None])  # as one token of M channels


def scores_loss(grads: Tensor, batch: Batch) -> Tensor:
    """The control for `on-data`: how correlated two heads' scores are, by class."""
    logits = batch.head_logits()  # (B, H, classes)
    scores = class_centred(logits - logits.mean(dim=2, keepdim=True), batch.labels)
    return overlap(scores.transpose(0, 1).flatten(1)[None, :, None])


OURS = {
    "on-data": Loss(on_data_loss),
    "scores": Loss(scores_loss),
    "windows": Loss(None, heads_alone=True),
}

# Other losses for `training`. Each goes through `objective` ---------------------------


class HeadsAlone(nn.Module):
    """Its logits are those of each head by itself, (B, classes, H)."""

    def __init__(self, model: ViT, labels: Tensor) -> None:
        super().__init__()
        self.model = model
        self.labels = labels

    def forward(self, images: Tensor, seen: dict[str, Any]) -> Tensor:
        seen["logits"] = self.model(images, seen=seen)
        return Batch(self.model, images, self.labels, seen).head_logits().mT


def penalised(
    loss: Loss, model: ViT, images: Tensor, labels: Tensor, recipe: Recipe
) -> tuple[Tensor, Tensor]:
    """Eq. 7 with any penalty in L_Div's place."""
    values: list[Tensor] = []

    def penalty(logits: Tensor, seen: dict[str, Any], recipe: Recipe) -> Tensor:
        assert loss.penalty is not None
        batch = Batch(model, images, labels, {"logits": logits} | seen)
        grads = batch.gradients(recipe.div_batch)
        value = loss.penalty(grads, batch) if loss.takes_batch else loss.penalty(grads)
        values.append(one_number(value))
        return values[-1]

    if loss.penalty is None:
        recipe = replace(recipe, lam=0)
    if loss.heads_alone:
        each = labels[:, None].expand(-1, model.config.heads)
        found = dv.objective(HeadsAlone(model, labels), images, each, recipe, penalty)
    else:
        found = dv.objective(model, images, labels, recipe, penalty)
    if recipe.lam and not values:
        problem = "Your `objective` never calls its `penalty`"
        raise data.InputError(f"{problem}, so it cannot train another loss")
    return found


def one_number(value: object) -> Tensor:
    wanted = "A penalty must return a tensor of one number"
    if not isinstance(value, Tensor):
        raise data.InputError(f"{wanted}, not {type(value).__name__}")
    if value.numel() != 1:
        raise data.InputError(f"{wanted}, not shape {tuple(value.shape)}")
    if not value.requires_grad:
        raise data.InputError(
            "The penalty is cut off from autograd, so it would train nothing. "
            "Avoid .item(), .detach() and NumPy on the way from its inputs"
        )
    return value.reshape(())


def eq_7(
    model: ViT, images: Tensor, labels: Tensor, recipe: Recipe
) -> tuple[Tensor, Tensor]:
    """`objective`. Where it may, it skips the gradients that L_Div does not read."""
    few = recipe.lam and recipe.div_batch < len(images)
    if few and is_fast(model):
        return penalised(Loss(dv.diversity_loss), model, images, labels, recipe)
    return dv.objective(model, images, labels, recipe)


def placebo(
    signs: torch.Generator, model: ViT, images: Tensor, labels: Tensor, recipe: Recipe
) -> tuple[Tensor, Tensor]:
    """The control for Eq. 7: noise as large as λ L_Div's gradient, in no direction.

    Each entry of that gradient on the weights gets a random sign. The term `push` has
    the result as its gradient.
    """
    total, l_erm = eq_7(model, images, labels, recipe)
    if recipe.lam == 0:
        return total, l_erm
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    grads = torch.autograd.grad(
        total - l_erm, weights, retain_graph=True, materialize_grads=True
    )
    real = torch.cat([grad.flatten() for grad in grads])
    coins = torch.randint(2, real.shape, generator=signs, device=signs.device)
    noise = real * (2 * coins.to(real.device) - 1)
    push = torch.cat([weight.flatten() for weight in weights]) @ noise
    return l_erm + push, l_erm


def parameters_in(value: Tensor) -> Iterator[nn.Parameter]:
    """Each `nn.Parameter` that a value was computed from."""
    waiting: list[Any] = [value.grad_fn]
    visited = {None}
    while waiting:
        node = waiting.pop()
        if node not in visited:
            visited.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if isinstance(getattr(node, "variable", None), nn.Parameter):
                yield node.variable
