"""Last-layer retraining (DFR; Kirichenko, Izmailov and Wilson, 2023), to set beside pruning.

It gets the validation images that Sel gets, with their labels and also their groups. So does
`reweighted`, which lies between the two: it fits one factor for each head.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import data
from diversevit import HeadOutputs, ViT
from extras.studies import Record

PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)


@torch.no_grad()
def features(model: ViT, split: data.Split) -> Tensor:
    outputs = HeadOutputs(model, split)
    return model.merge(list(outputs.heads), outputs.cls).cpu()


def regression(split: data.Split, classes: int, penalty: float) -> torch.nn.Linear:
    """Logistic regression on `split.inputs`, in which each group weighs the same."""
    inputs, weights = split.batch(slice(None)), torch.zeros(len(split))
    for members in split.groups().values():
        weights[members] = 1 / len(members)
    layer = torch.nn.Linear(inputs.shape[1], classes)
    torch.nn.init.zeros_(layer.weight)
    torch.nn.init.zeros_(layer.bias)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        losses = F.cross_entropy(layer(inputs), split.labels, reduction="none")
        loss = losses @ weights / weights.sum() + penalty * layer.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return layer.requires_grad_(False)


def retrained(model: ViT, dataset: data.Dataset) -> Record:
    """Its row of the table. Each half of the validation split scores the other's penalty."""
    labels, spurious, classes = dataset.val.labels, dataset.val.spurious, len(dataset.classes)
    if spurious is None:
        raise data.InputError("DFR needs the spurious attribute")
    val, test = features(model, dataset.val), features(model, dataset.test)
    id_test = features(model, dataset.id_test) if dataset.id_test else test
    val, test, id_test = ((x - val.mean(0)) / (val.std(0) + 1e-6) for x in (val, test, id_test))
    halves = [data.Split(val[i::2], labels[i::2], spurious[i::2]) for i in (0, 1)]

    def held_out(penalty: float) -> float:
        return sum(
            other.accuracy(regression(half, classes, penalty)(other.inputs), "worst-group")
            for half, other in (halves, halves[::-1])
        )

    layer = regression(data.Split(val, labels, spurious), classes, max(PENALTIES, key=held_out))
    return dataset.scores(layer(val), layer(test), layer(id_test))


def reweighted(model: ViT, dataset: data.Dataset) -> Record:
    """Pruning with real numbers: a factor for each head, and a shift of the logits."""
    val, test = HeadOutputs(model, dataset.val), HeadOutputs(model, dataset.test)
    id_test = HeadOutputs(model, dataset.id_test) if dataset.id_test else test
    groups = dataset.val.groups().values()
    factors = torch.ones(val.H, 1, 1, requires_grad=True)
    shift = torch.zeros(len(dataset.classes), requires_grad=True)

    def logits(outputs: HeadOutputs) -> Tensor:
        heads = list(factors.to(model.device) * outputs.heads)
        return model.classifier(model.merge(heads, outputs.cls)).cpu() + shift

    optimizer = torch.optim.Adam([factors, shift], lr=0.05)
    for _ in range(150):
        losses = F.cross_entropy(logits(val), dataset.val.labels, reduction="none")
        by_group = [losses[members].mean() for members in groups]
        optimizer.zero_grad()
        torch.stack(by_group).mean().backward(inputs=[factors, shift])
        optimizer.step()
    with torch.no_grad():
        return dataset.scores(logits(val), logits(test), logits(id_test))
