"""Variants of Eq. 7, each a `loss` for `diversevit.train`."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

import diversevit
from diversevit import ViT
from extras.experiment.methods import Objective
from extras.experiment.settings import Config

VARIANTS = ("warm-up", "probability", "whole")


def probability_gradients(model: ViT, tokens: Tensor) -> Tensor:
    """Eq. 4 for the top class's log-probability, where the paper's code takes its logit."""
    x = model.last.norm1(tokens)
    heads, _ = model.last.attend(x)
    logits = model.classifier(model.merge(heads, tokens[:, 0]))
    # The log-odds have the same gradient direction, and do not flatten as the model grows sure.
    ranked = logits.sort(dim=1, descending=True).values
    odds = (ranked[:, 0] - ranked[:, 1:].logsumexp(dim=1)).sum()
    pairs = zip(heads, torch.autograd.grad(odds, heads, create_graph=True), strict=True)
    return torch.stack([torch.autograd.grad(h, x, at, create_graph=True)[0] for h, at in pairs], 1)


def variant(name: str, steps: int, done: int = 0) -> Objective:
    """Each changes one thing in the paper's loss.

    warm-up      λ rises from 0 over the first half of the `steps`, of which `done` are past
    probability  the score that is differentiated
    whole        one cosine for each pair of heads over all tokens, so that place counts too
    """
    if name not in VARIANTS:
        raise ValueError(f"There is no loss named {name!r}")
    calls = itertools.count(done + 1)

    def loss(model: ViT, images: Tensor, labels: Tensor, config: Config) -> tuple[Tensor, Tensor]:
        tokens = model.trunk(images)
        heads, _ = model.last.attend(model.last.norm1(tokens))
        l_erm = F.cross_entropy(model.classifier(model.merge(heads, tokens[:, 0])), labels)
        if name == "probability":
            grads = probability_gradients(model, tokens[: config.div_batch])
        else:
            _, grads = diversevit.token_gradients(model, tokens[: config.div_batch])
        l_div = diversevit.diversity_loss(
            grads.flatten(2)[:, :, None] if name == "whole" else grads
        )
        if name == "warm-up":
            l_div = l_div * min(2 * next(calls) / steps, 1)
        return l_erm + config.lam * l_div, l_erm

    return loss
