"""The check of task 9: our `on-data` loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from extras.exercises.feedback import (
    Answer,
    Mistake,
    close,
    derivative,
    name_slips,
    one_number,
    require_graph,
)
from extras.experiment.losses import class_centred

SLIPS = {
    "uncentred": "x is not centred: take each class's mean from its images.",
    "one mean": "You subtract the mean of all images. Use that of each image's own class.",
    "no data": "x is not used, so this is Eq. 6. Multiply the gradients with u first.",
    "by token": "You take a cosine at each token. r sums over the tokens and the channels.",
    "over heads": "You normalised over the wrong axis, the heads. The cosine is over the M images.",
    "square": "The square is missing: opposite responses must cost as much as equal ones.",
    "diagonal": "The diagonal is included: leave out i = j, where the cosine is always 1.",
    "sum pairs": "You sum over the pairs of heads, as Eq. 6 does. Here take their mean.",
    "mean matrix": "You average over the H × H matrix. There are H (H − 1) pairs.",
}


def loss_with(slips: tuple[str, ...], grads: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    """The loss, with some of the SLIPS."""
    H = grads.shape[1]
    u = class_centred(x.detach(), labels * ("one mean" not in slips))
    r = torch.einsum("BHND,MND->BNHM", grads, x.detach() if "uncentred" in slips else u)
    r = r if "by token" in slips else r.sum(dim=1, keepdim=True)
    r = grads.transpose(1, 2) if "no data" in slips else r
    units = F.normalize(r, dim=2 if "over heads" in slips else 3)
    terms = (units @ units.mT) ** (1 if "square" in slips else 2)
    terms = terms if "diagonal" in slips else terms * (1 - torch.eye(H))
    pairs = 1 if "sum pairs" in slips else H * H if "mean matrix" in slips else H * (H - 1)
    return terms.sum(dim=(2, 3)).mean() / pairs


def check_on_data_loss(on_data_loss: Answer) -> None:
    # One number can match a mistake by chance, so three are compared at once.
    batches, results = [], []
    for B, H, N, D, M, classes in ((2, 3, 5, 7, 8, 2), (5, 4, 3, 6, 11, 3), (3, 2, 7, 4, 9, 2)):
        labels = torch.randperm(M) % classes
        grads = (torch.randn(B, H, N, D) + torch.randn(B, 1, N, D)).requires_grad_()
        x = (1 + torch.randn(M, N, D) + torch.randn(classes, N, D)[labels]).requires_grad_()
        result = on_data_loss(grads.clone(), x.clone(), labels.clone())
        axes = {"images": B, "heads": H, "tokens": N, "channels": D, "images of x": M}
        results.append(one_number(result, axes))
        batches.append((grads, x, labels))

    def values(*slips: str) -> Tensor:
        return torch.stack([loss_with(slips, *batch) for batch in batches])

    given, expected = torch.stack(results), values()
    if not close(given, expected):
        name_slips(given, SLIPS, values)
        raise Mistake(
            f"The value is wrong: {given[0].item():.4f} for {expected[0].item():.4f}. Heads with "
            "equal gradients must give 1. There may be more than two classes."
        )
    require_graph(given)
    every_grads, every_x, _ = zip(*batches, strict=True)
    if derivative(given.sum(), every_x).any():
        raise Mistake(
            "The value is right, but x is not detached: the trunk could then lower the loss by "
            "moving the images, with heads that read what they read before."
        )
    yours, right = (derivative(value.sum(), every_grads) for value in (given, expected))
    if not close(yours, right, 1e-3):
        raise Mistake("The value is right, but its gradient is not. Is a part of it detached?")

    for labels in (torch.tensor([0, 2, 2]), torch.tensor([0, 1, 2])):
        if not on_data_loss(torch.randn(2, 3, 5, 7), torch.randn(3, 5, 7), labels).isfinite():
            raise Mistake("A batch in which a class has one image, or none, gives NaN.")
