"""Rows beside the command's, from a trained model: what fewer labels give, and a rival."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diversevit import ViT, data

from ..experiment import selection
from ..experiment.selection import Judge
from ..experiment.store import Row

PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)


def regression(inputs: Tensor, judge: Judge, classes: int, penalty: float) -> Tensor:
    """Logistic regression in which each group weighs the same. The last input is the constant."""
    weights = torch.zeros(inputs.shape[1], classes, requires_grad=True)
    shares = (1 / (judge.sizes * len(judge.sizes)))[judge.group]
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        losses = F.cross_entropy(inputs[judge.among] @ weights, judge.labels, reduction="none")
        loss = losses @ shares + penalty * weights[:-1].square().sum()
        (weights.grad,) = torch.autograd.grad(loss, weights)
        return loss.detach()

    optimizer.step(closure)
    return weights.detach()


def dfr(scores: selection.Scores) -> Row:
    """The classifier fitted anew on validation images (Kirichenko, Izmailov and Wilson, 2023).
    Each half of them scores the other's penalty.
    """
    read: list[Tensor] = []
    with scores.model.classifier.register_forward_pre_hook(lambda _, x: read.append(x[0].cpu())):
        for outputs in (scores.val, *scores.tests):
            outputs.replay(None)
    read = [x.detach() for x in read[-1 - len(scores.tests) :]]
    val, *tests = (
        F.pad((x - read[0].mean(0)) / (read[0].std(0) + 1e-6), (0, 1), value=1) for x in read
    )
    split, classes = scores.dataset.val, len(scores.dataset.classes)
    a, b = (Judge(split, "worst-group", torch.arange(i, len(split), 2)) for i in (0, 1))

    def held_out(penalty: float) -> float:
        return sum(
            y.accuracy(val @ regression(val, x, classes, penalty)) for x, y in ((a, b), (b, a))
        )

    weights = regression(val, Judge(split), classes, max(PENALTIES, key=held_out))
    return scores.of_answers(*((x @ weights).argmax(dim=1) for x in (val, *tests)))


def with_fewer_labels(model: ViT, dataset: data.Dataset, seed: int) -> dict[str, Row]:
    """`factors` on 16 and 64 validation images, as many of each group, and DFR on all."""
    scores, generator = selection.Scores(model, dataset), torch.Generator().manual_seed(seed)
    groups = [x[torch.randperm(len(x), generator=generator)] for x in dataset.val.groups().values()]
    rows = {"dfr": dfr(scores)}
    for n in (16, 64):
        among = torch.cat([members[: n // len(groups)] for members in groups])
        choice = selection.factors(scores.val, Judge(dataset.val, among=among))
        rows[f"factors_{n}"] = scores.row(choice)
    return rows
