"""Measurements on a trained model, beyond its accuracy."""

import statistics

import torch
import torch.nn.functional as F
from torch import Tensor

import data
import diversevit
from diversevit import HeadOutputs, ViT
from extras.experiment import losses, selection, training
from extras.studies import Record, dfr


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
            "disputed": [selection.disputed(val, K, draw) for draw in range(DRAWS)],
            "random": [torch.randperm(len(ranked), generator=generator)[:K] for _ in range(DRAWS)],
            "most": [ranked[:K]],
        }
        for way, draws in ways.items():
            kept = [selection.select_few(val, i, dataset.val.labels[i]) for i in draws]
            accuracy = {keep: dataset.test.accuracy(test(keep)) for keep in set(kept)}
            curve[f"{way}.{K}"] = statistics.fmean(accuracy[keep] for keep in kept)
    return curve


def with_groups(model: ViT, dataset: data.Dataset) -> Record:
    """Rows for the methods that also see the validation split's groups."""
    outputs = HeadOutputs(model, dataset.val)
    choices = {
        "head_by_group": diversevit.select_head(outputs, dataset.val, "worst-group"),
        "subset_by_group": selection.select_subset(outputs, dataset.val, "worst-group"),
    }
    rows = training.evaluate(model, dataset, choices)["rows"]
    refitted = {"reweighted": dfr.reweighted(model, dataset), "dfr": dfr.retrained(model, dataset)}
    return {**rows, **refitted}


def directions(model: ViT, split: data.Split, variance: float = 0.9) -> Record:
    """Are the heads' gradients orthogonal where it matters?

    At each token, x varies between images of one class along a few directions: those that hold
    this share of its `variance`. All figures are means over tokens, and over heads or their pairs.

    rank     how many of the D directions those are
    share    how much of a gradient's squared length lies along them, in percent
    inside   the squared cosine of two heads' gradients, within those directions
    outside  the same within the others
    overall  the same within all, as in Eq. 6
    moves    the squared correlation of two heads' responses to the images, as in `on-data`
    """
    images, labels = split.batch(slice(400)).to(model.device), split.labels[:400].to(model.device)
    tokens = model.trunk(images).detach()
    grads = diversevit.token_gradients(model, tokens[:100])[1].detach()
    u = losses.class_centred(model.last.norm1(tokens).detach(), labels)
    responses = torch.einsum("BHND,MND->BHM", grads, u)
    return along_images(grads[:, :, 1:], u[:, 1:], variance) | {  # a class token may not vary
        "moves": overlap(responses[:, :, None])
    }


def overlap(grads: Tensor) -> float:
    H = grads.shape[1]
    return diversevit.diversity_loss(grads).item() / max(H * (H - 1), 1)


def along_images(grads: Tensor, u: Tensor, variance: float) -> Record:
    """From gradients (B, H, N, D), and the images' differences from their class (M, N, D)."""
    _, lengths, axes = torch.linalg.svd(u.transpose(0, 1).cpu().double(), full_matrices=True)
    held = F.pad(lengths.square(), (0, u.shape[2] - lengths.shape[1]))  # (N, D), largest first
    varied = held.cumsum(dim=1) - held < variance * held.sum(dim=1, keepdim=True)
    turned = torch.einsum("BHND,NED->BHNE", grads.cpu().double(), axes)
    squares = F.normalize(turned, dim=3, eps=1e-30).square()
    return {
        "rank": varied.sum(dim=1).double().mean().item(),
        "share": 100 * (squares * varied).sum(dim=3).mean().item(),
        "inside": overlap(turned * varied),
        "outside": overlap(turned * ~varied),
        "overall": overlap(turned),
    }
