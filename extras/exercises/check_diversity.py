"""The checks of tasks 4 to 6 and 9: per-head gradients, Eq. 6, the training step, `on-data`."""

import copy
import inspect
import math
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diversevit

from ..experiment.methods.losses import class_centred
from . import feedback
from .feedback import Answer, Mistake, close, compare, derivative, one_number, shaped

CREATE_GRAPH = (
    "create_graph=True is missing from {}. Without it the gradients count as constants, and a "
    "loss on them cannot train the weights."
)


class Toy(nn.Module):
    """The notebook's model in miniature. Its "images" are tokens already, (B, N, D)."""

    def __init__(self, H: int, D: int, d: int = 8) -> None:
        super().__init__()
        self.H = H
        self.embed = nn.Linear(D, D)
        self.queries = nn.Parameter(torch.randn(H, D, 1) / D**0.5)
        self.w_v = nn.Parameter(torch.randn(H, D, d))
        self.classifier = nn.Sequential(nn.Linear(H * d, 12), nn.Tanh(), nn.Linear(12, 2))

    def inside(self, images: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
        x = self.embed(images)
        heads = []
        for query, w_v in zip(self.queries, self.w_v, strict=True):
            attention = (x @ query).softmax(dim=1)  # (B, N, 1)
            heads.append((attention * x).sum(dim=1) @ w_v)
        return self.classifier(torch.cat(heads, dim=1)), heads, x

    def forward(self, images: Tensor) -> Tensor:
        return self.inside(images)[0]


# Task 4 -------------------------------------------------------------------------------------------


def shares(score: Tensor, heads: list[Tensor], x: Tensor) -> Tensor:
    """Eq. 4 for any one number in the place of p*."""
    return diversevit.by_head(score.view(1, 1), heads, x)


def check_head_gradients(head_gradients: Answer) -> None:
    for B, H, N, D in ((9, 3, 5, 6), (7, 4, 3, 5)):
        model, images = Toy(H, D), torch.randn(B, N, D)
        with torch.no_grad():  # so that each class is on top in some image
            model.get_parameter("classifier.2.bias").sub_(model(images).mean(dim=0))
        try:
            result = head_gradients(*model.inside(images))
        except RuntimeError as error:
            if "second time" not in str(error):
                raise
            freed = "PyTorch freed the graph after your first backward pass: "
            raise Mistake(freed + CREATE_GRAPH.format("autograd.grad")) from error
        for axis, shape in {0: (H, B, N, D), 2: (B, N, H, D), 3: (B, N, D, H)}.items():
            if getattr(result, "shape", None) == shape:
                raise Mistake(f"You stack the heads on axis {axis}. (B, H, N, D) needs dim=1.")
        given = shaped(result, {"images": B, "heads": H, "tokens": N, "channels": D})

        logits, heads, x = model.inside(images)
        expected = diversevit.by_head(logits, heads, x)
        whole = expected.sum(dim=1, keepdim=True)
        every_logit, batch_top = shares(logits.sum(), heads, x), shares(logits.max(), heads, x)
        probability = shares(logits.softmax(dim=1).amax(dim=1).sum(), heads, x)
        unweighted = shares(torch.stack(heads).sum(), heads, x)
        mistakes = {
            "Every head has the whole gradient. Send it back through one head at a time.": whole,
            "You average p* over the images. Sum it, so that each keeps its own.": expected / B,
            "You differentiate all logits. p* is only the largest of each image.": every_logit,
            "You take the largest logit of the batch. Take one for each image.": batch_top,
            "You differentiate a probability. p* is the largest logit.": probability,
            "The factor ∂p*/∂h_i is missing. Pass it as grad_outputs.": unweighted,
        }
        for axis in (0, 2, 3):
            message = f"You stack the heads on axis {axis}, and a reshape moves no axis. Use dim=1."
            mistakes[message] = expected.movedim(1, axis).reshape(B, H, N, D)
        compare(given, expected, mistakes, "Summed over the heads, they must give ∂p*/∂x.")

        if not given.requires_grad:
            raise Mistake("The values are right, but " + CREATE_GRAPH.format("autograd.grad"))
        direction, weights = torch.randn_like(expected), list(model.parameters())
        yours, right = (derivative((g * direction).sum(), weights) for g in (given, expected))
        if not close(yours, right):
            raise Mistake("The values are right, but " + CREATE_GRAPH.format("one of the calls"))


# Task 5 -------------------------------------------------------------------------------------------

FLAT = "You flatten the tokens before the cosine. Eq. 5 takes one at each token, over D channels."
SLIPS = {
    "diagonal": "The diagonal is included: leave out i = j, where the cosine is always 1.",
    "square": "The square is missing: opposite gradients must cost as much as equal ones.",
    "raw": "The gradients are not normalised: a cosine needs vectors of length 1.",
    "over heads": "You normalised over the wrong axis, the heads. Use the D channels.",
    "over tokens": "You normalised over the wrong axis, the tokens. Use the D channels.",
    "over images": "You normalised over the wrong axis, the images. Use the D channels.",
    "flat": FLAT,
    "flat, over N": FLAT,
    "sum tokens": "You took a sum for a mean: divide by the N tokens.",
    "sum images": "You took a sum for a mean: average over the B images.",
    "mean pairs": "You average over the pairs of heads, where Eq. 6 sums.",
    "mean matrix": "You average over the H × H matrix, where Eq. 6 sums.",
    "half": "You count each pair once. Eq. 6 counts both (i, j) and (j, i).",
}


def loss_with(slips: tuple[str, ...], grads: Tensor) -> Tensor:
    """Eq. 6, with some of the SLIPS."""
    B, H, N, _ = grads.shape
    if "flat" in slips or "flat, over N" in slips:
        grads = grads.reshape(B, H, 1, -1)
    axes = {"over images": 0, "over heads": 1, "over tokens": 2}
    axis = next((axes[slip] for slip in slips if slip in axes), 3)
    units = (grads if "raw" in slips else F.normalize(grads, dim=axis)).transpose(1, 2)
    terms = (units @ units.mT) ** (1 if "square" in slips else 2)  # (B, N, H, H)
    terms = terms if "diagonal" in slips else terms * (1 - torch.eye(H))
    times = {"sum tokens": N, "flat": N, "sum images": B}
    over = {"mean pairs": H * (H - 1), "mean matrix": H**2, "half": 2}
    return terms.sum() / (B * N) * math.prod(times.get(x, 1) / over.get(x, 1) for x in slips)


def check_diversity_loss(diversity_loss: Answer) -> None:
    # One number can match a mistake by chance, so three are compared at once.
    batches, results = [], []
    for B, H, N, D in ((2, 3, 5, 7), (5, 4, 3, 6), (3, 2, 7, 4)):
        grads = (torch.randn(B, H, N, D) + torch.randn(B, 1, N, D)).requires_grad_()
        result = diversity_loss(grads.clone())
        axes = {"images": B, "heads": H, "tokens": N, "channels": D}
        results.append(one_number(result, axes))
        batches.append(grads)

    def values(*slips: str) -> Tensor:
        return torch.stack([loss_with(slips, grads) for grads in batches])

    given = torch.stack(results)
    hint = "Try two heads and one token: equal gradients must give 2, and perpendicular ones 0."
    feedback.compare_loss(given, values, SLIPS, hint)
    feedback.same_gradient(given, values(), batches)

    with_zero = torch.randn(2, 3, 5, 7)
    with_zero[0, 1] = 0
    if not diversity_loss(with_zero).isfinite():
        raise Mistake("A gradient of length zero gives NaN. F.normalize guards against that.")


# Task 6 -------------------------------------------------------------------------------------------


class Descent:
    """Plain gradient descent. The first use of torch.optim spends seconds on imports."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.zero_grad = model, model.zero_grad

    @torch.no_grad()
    def step(self) -> None:
        for weight in self.model.parameters():
            if weight.grad is not None:
                weight.sub_(0.05 * weight.grad)


def step_with(erm: float = 1, div: float | None = None, forget: bool = False) -> Answer:
    """A training step with these weights on the two terms of Eq. 7. `div` replaces λ."""

    def step(model: Toy, optimizer: Descent, images: Tensor, labels: Tensor, lam: float) -> None:
        logits, heads, x = model.inside(images)
        l_div = diversevit.diversity_loss(diversevit.by_head(logits, heads, x))
        loss = erm * F.cross_entropy(logits, labels) + (lam if div is None else div) * l_div
        if not forget:
            optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def lend(function: Answer) -> Answer:
    """Through this, an answer may call a function of ours."""

    def lent(*arguments: object, **named: object) -> object:
        return function(*arguments, **named)

    return lent


def check_training_step(training_step: Answer) -> None:
    B, H, N, D = 6, 3, 4, 7
    start, lam = Toy(H, D), 0.2 + 0.4 * torch.rand(()).item()
    batches = [(torch.randn(B, N, D), torch.randperm(B) % 2) for _ in range(2)]

    def movement(step: Answer) -> Tensor:
        """How the weights change in two steps. The second shows what the first left behind."""
        model = copy.deepcopy(start)
        optimizer = Descent(model)
        for images, labels in batches:
            step(model, optimizer, images.clone(), labels.clone(), lam)
        pairs = zip(model.parameters(), start.parameters(), strict=True)
        return torch.cat([(after - before).flatten() for after, before in pairs])

    # Lend it right answers to tasks 4 and 5, so that one mistake costs one task.
    names = getattr(inspect.unwrap(training_step), "__globals__", {})
    right = {"head_gradients": lend(diversevit.by_head)}
    right["diversity_loss"] = lend(diversevit.diversity_loss)
    with patch.dict(names, right):
        given = movement(training_step)
    if not given.any():
        raise Mistake("The weights did not move. The order is zero_grad(), backward(), step().")
    steps = {
        "The last step's gradients are still there: call zero_grad().": step_with(forget=True),
        "L_Div has no effect. Add it to the loss, as a tensor.": step_with(div=0),
        "λ is missing: multiply L_Div by `lam`.": step_with(div=1),
        "You subtract L_Div, which makes the heads alike. Add it.": step_with(div=-lam),
        "L_ERM has no effect. Add the cross-entropy to the loss.": step_with(erm=0),
        "You took a sum for a mean: average the cross-entropy over the images.": step_with(erm=B),
    }
    mistakes = {message: movement(step) for message, step in steps.items()}
    hint = "Take one step on Eq. 7. F.cross_entropy wants logits, not probabilities."
    compare(given, movement(step_with()), mistakes, hint)


# Task 9 -------------------------------------------------------------------------------------------

ON_DATA_SLIPS = {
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


def on_data_with(slips: tuple[str, ...], grads: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    """The loss, with some of the ON_DATA_SLIPS."""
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
        return torch.stack([on_data_with(slips, *batch) for batch in batches])

    given = torch.stack(results)
    hint = "Heads with equal gradients must give 1. There may be more than two classes."
    feedback.compare_loss(given, values, ON_DATA_SLIPS, hint)
    every_grads, every_x, _ = zip(*batches, strict=True)
    if derivative(given.sum(), every_x).any():
        raise Mistake(
            "The value is right, but x is not detached: the trunk could then lower the loss by "
            "moving the images, with heads that read what they read before."
        )
    feedback.same_gradient(given, values(), every_grads)

    for labels in (torch.tensor([0, 2, 2]), torch.tensor([0, 1, 2])):
        if not on_data_loss(torch.randn(2, 3, 5, 7), torch.randn(3, 5, 7), labels).isfinite():
            raise Mistake("A batch in which a class has one image, or none, gives NaN.")
