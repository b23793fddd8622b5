"""Rows beside the command's: what fewer labels give, and a rival."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from diversevit import ViT, data

from ..experiment.methods import selection
from ..experiment.methods.judge import Judge, judged
from ..experiment.methods.scores import Scores
from ..experiment.methods.selection import Row

PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)


def regression(inputs: Tensor, judge: Judge, classes: int, penalty: float) -> Tensor:
    """Logistic regression with equal groups. The last input is the constant."""
    weights = torch.zeros(inputs.shape[1], classes, requires_grad=True)
    labels, shares = judge.labels[judge.among], judge.equal_groups()
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=200, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        losses = F.cross_entropy(
            inputs[judge.among] @ weights, labels, reduction="none"
        )
        loss = losses @ shares + penalty * weights[:-1].square().sum()
        (weights.grad,) = torch.autograd.grad(loss, weights)
        return loss.detach()

    optimizer.step(closure)
    return weights.detach()


def dfr(scores: Scores) -> Row:
    """The classifier fitted anew on validation images (Kirichenko et al., 2023).

    Each half of them scores the other's penalty.
    """
    model, val = scores.model, scores.dataset.val
    classes = len(scores.dataset.classes)

    @torch.no_grad()
    def features(split: data.Split) -> Tensor:
        device = model.norm.weight.device
        return torch.cat([model.features(x.to(device)) for x in split.batches()]).cpu()

    usual = features(val)

    def standard(raw: Tensor) -> Tensor:
        return F.pad((raw - usual.mean(0)) / (usual.std(0) + 1e-6), (0, 1), value=1)

    inputs = standard(usual)
    a, b = [replace(val, by="worst-group", among=val.among[i::2]) for i in (0, 1)]

    def held_out(penalty: float) -> float:
        by_a, by_b = [inputs @ regression(inputs, x, classes, penalty) for x in (a, b)]
        return b.accuracy(by_a) + a.accuracy(by_b)

    weights = regression(inputs, val, classes, max(PENALTIES, key=held_out))
    return scores.dataset.scores(lambda x: standard(features(x)) @ weights)


def with_fewer_labels(model: ViT, dataset: data.Dataset, seed: int) -> dict[str, Row]:
    """`factors` on 16 and 64 validation images, even among the groups. And DFR."""
    scores = Scores(model, judged(dataset, model.config))
    generator = torch.Generator().manual_seed(seed)
    groups = list(dataset.val.groups().values())
    groups = [x[torch.randperm(len(x), generator=generator)] for x in groups]
    rows = {"dfr": dfr(scores)}
    for n in (16, 64):
        among = torch.cat([members[: n // len(groups)] for members in groups])
        choice = selection.factors(scores.val, replace(scores.dataset.val, among=among))
        rows[f"factors_{n}"] = scores.row(choice)
    return rows
