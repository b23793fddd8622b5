"""The methods that an experiment compares: ERM, the paper's Div, our losses and the user's."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

import diversevit
from data import InputError
from diversevit import Recipe, ViT
from extras.experiment import controls, layers, losses
from extras.experiment.losses import Batch, Loss
from extras.experiment.settings import LOSSES, WEIGHTS, Config

Objective = Callable[[ViT, Tensor, Tensor, Any], tuple[Tensor, Tensor]]
OwnLosses = Mapping[str, Callable[..., Tensor] | Loss]
BUILT_IN = ("erm", "div", "ceiling", "model", *LOSSES)


class Method(NamedTuple):
    name: str
    config: Config  # with its own λ as `lam`
    loss: Loss | None = None  # None is Eq. 7 as the paper has it

    def objective(self) -> Objective:
        if self.loss:  # a copy, so that no run inherits what another left in the penalty
            return partial(penalised, copy.deepcopy(self.loss))
        everywhere = self.config.layers == "all" and self.config.lam
        return layers.objective if everywhere else diversevit.objective


def takes_batch(penalty: Callable[..., Tensor]) -> bool:
    """Whether it needs a second argument. In `lambda grads, power=2:` that is the user's own."""
    try:
        parameters = inspect.signature(getattr(penalty, "forward", penalty)).parameters.values()
    except ValueError:  # one of PyTorch's own, such as torch.norm
        return False
    needed = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return len(needed) > 1


def penalised(
    loss: Loss, model: ViT, images: Tensor, labels: Tensor, recipe: Recipe
) -> tuple[Tensor, Tensor]:
    """Eq. 7, with any penalty in L_Div's place."""
    tokens = model.trunk(images)
    x = model.last.norm1(tokens)
    batch = Batch(model, tokens, x, *model.last.attend(x), labels)
    if loss.heads_alone:
        each = labels[:, None].expand(-1, model.config.heads)
        l_erm = F.cross_entropy(batch.head_logits().mT, each)
    else:
        l_erm = F.cross_entropy(model.classifier(model.merge(batch.heads, tokens[:, 0])), labels)
    if loss.penalty is None or recipe.lam == 0:
        return l_erm, l_erm
    _, grads = diversevit.token_gradients(model, tokens[: recipe.div_batch])
    value = loss.penalty(grads, batch) if takes_batch(loss.penalty) else loss.penalty(grads)
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"A penalty must return a tensor of one number, not {got}")
    if not value.requires_grad:
        raise InputError(
            "The penalty is cut off from autograd, so it would train nothing. "
            "Avoid .item(), .detach() and NumPy on the way from its inputs"
        )
    return l_erm + recipe.lam * value.reshape(()), l_erm


def method(name: str, config: Config, own: Callable[..., Tensor] | Loss | None = None) -> Method:
    if own is not None:
        loss = own if isinstance(own, Loss) else Loss(own)
        return Method(name, config if loss.lam is None else replace(config, lam=loss.lam), loss)
    if name in ("erm", "ceiling"):
        erm = replace(config, lam=0, lr=config.erm_lr or config.lr)
        return Method(name, erm if name == "erm" else replace(erm, correlation=0.5))
    if name in ("div", "eq6"):
        return Method("div", config)
    ours = {
        "on-data": Loss(losses.on_data_loss),
        "place": Loss(losses.place_loss, heads_alone=True),
        "scores": Loss(controls.scores_loss),
        "windows": Loss(None, heads_alone=True),
    }
    if name not in ours:
        raise InputError(f"There is no method {name!r}. There are erm, div, {', '.join(ours)}")
    lam = getattr(config, WEIGHTS[name]) if name in WEIGHTS else 0
    return Method(name, replace(config, lam=lam), ours[name])


def methods(config: Config, own: OwnLosses) -> list[Method]:
    """ERM first, and the ceiling last."""
    if not isinstance(own, Mapping):
        raise InputError('Give each loss a name: losses={"mine": penalty}')
    taken = set(BUILT_IN)
    for name, loss in own.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w .=+-]{0,39}(?<!\.partial)", name):
            raise InputError(f"{name!r} will name files: use up to 40 letters, digits and -_.=+")
        if name.casefold() in taken:
            raise InputError(f"The name {name!r} is taken: give your loss another")
        if not callable(loss) and not isinstance(loss, Loss):
            raise InputError(f"The loss {name!r} must be a function, not {type(loss).__name__}")
        taken.add(name.casefold())
    names = ["erm", *config.losses, *own, *["ceiling"] * config.ceiling]
    return [method(name, config, own.get(name)) for name in names]
