"""Measurements on a trained model, beyond its accuracy."""

import statistics

import torch

import diversevit
from diversevit import HeadOutputs, Record, ViT, data
from extras.studies import dfr


def mixing(heads: list[Record]) -> float:
    """How far the mean head is from reading one cue only: points from chance on its weaker cue."""
    return statistics.fmean(
        min(abs(head["val_robust"] - 50), abs(head["val_spurious"] - 50)) for head in heads
    )


def separation(model: ViT, split: data.Split) -> Record:
    """Do the heads differ in where they look, or in which channels they read?

    l_div     Eq. 6
    shuffled  Eq. 6 with each head's tokens in an order of its own: what is left without place
    place     the share of attention that two heads have in common, in percent
    vanished  the share of token gradients shorter than Eq. 5's floor of 1e-12, in percent
    """
    images = split.sample(100).batch(slice(None)).to(model.device)
    grads = diversevit.head_gradients(model, images)[1].detach()
    _, H, N, _ = grads.shape
    generator = torch.Generator().manual_seed(0)
    shuffled = [grads[:, i, torch.randperm(N, generator=generator)] for i in range(H)]
    with torch.no_grad():
        _, attention = model.last.attend(model.last.norm1(model.trunk(images)))
    shared = torch.minimum(attention[:, :, None], attention[:, None]).sum(dim=-1).mean(dim=0)
    return {
        "l_div": diversevit.diversity_loss(grads).item(),
        "shuffled": diversevit.diversity_loss(torch.stack(shuffled, dim=1)).item(),
        "place": 100 * (shared.sum() - shared.trace()).item() / max(H * (H - 1), 1),
        "vanished": 100 * (grads.norm(dim=-1) < 1e-12).float().mean().item(),
    }


LABELS = (2, 4, 8, 16, 32, 64, 128, 400)
QUERIES = {
    "disputed": "drawn from the disputed half (few)",
    "random": "drawn at random",
    "most": "the most disputed",
}
DRAWS = 20


def label_curve(model: ViT, dataset: data.Dataset) -> Record:
    """The OOD accuracy of `few` for each number of labels, and each way to pick their images."""
    val, test = HeadOutputs(model, dataset.val), HeadOutputs(model, dataset.test)
    votes = torch.stack([val([i]).softmax(dim=1) for i in range(val.H)])
    ranked = votes.var(dim=0, correction=0).sum(dim=1).argsort(descending=True, stable=True)
    generator = torch.Generator().manual_seed(0)
    curve = {}
    for K in LABELS:
        ways = {
            "disputed": [diversevit.disputed(val, K, draw) for draw in range(DRAWS)],
            "random": [torch.randperm(len(ranked), generator=generator)[:K] for _ in range(DRAWS)],
            "most": [ranked[:K]],
        }
        for way, draws in ways.items():
            kept = [diversevit.select_few(val, i, dataset.val.labels[i]) for i in draws]
            accuracy = {keep: dataset.test.accuracy(test(keep)) for keep in set(kept)}
            curve[f"{way}.{K}"] = statistics.fmean(accuracy[keep] for keep in kept)
    return curve


def with_groups(model: ViT, dataset: data.Dataset) -> Record:
    """Rows for the methods that also see the validation split's groups."""
    outputs = HeadOutputs(model, dataset.val)
    choices = {
        "head_by_group": diversevit.select_head(outputs, dataset.val, "worst-group"),
        "subset_by_group": diversevit.select_subset(outputs, dataset.val, "worst-group"),
    }
    rows = diversevit.evaluate(model, dataset, choices)["rows"]
    return rows | {"dfr": dfr.retrained(model, dataset)}


def epoch_scores(model: ViT, dataset: data.Dataset) -> Record:
    """The rows "all" and "head" as they stand now, for choosing an epoch on validation data."""
    head = diversevit.select_head(HeadOutputs(model, dataset.val), dataset.val)
    choices = {"all": tuple(range(model.config.heads)), "head": head}
    return {"rows": diversevit.evaluate(model, dataset, choices)["rows"]}
