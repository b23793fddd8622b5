"""The checks of tasks 7 and 8: Sel, and a shortcut of one's own."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diversevit import data

from .feedback import Answer, Mistake, shaped

# Task 7 -------------------------------------------------------------------------------------------

# The rigged data have one head for each way to choose, so the choice gives the way away.
WRONG_CHOICES = {
    "test": "You selected on test data, so its accuracy is no longer a fair test. Use dataset.val.",
    "id_test": "You selected on test data, and with the shortcut in it. Use dataset.val.",
    "train": "You selected on training data, where the shortcut works. Use dataset.val.",
    "spurious": "You chose the head that reads the shortcut. Score against val.labels.",
    "worst": "You chose the worst head. Take the highest accuracy.",
}
ROLES = ["val", *WRONG_CHOICES]


class Rigged(nn.Module):
    """A model whose head i reads its answer from pixel i of the top row."""

    H = len(ROLES)

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))  # which tells an answer its device

    def forward(self, images: Tensor, keep: Sequence[int] | None = None) -> Tensor:
        heads = list(range(self.H)) if keep is None else [int(i) for i in keep]
        votes = (images[:, 0, 0, heads] > 0.5).float().mean(dim=1)
        return torch.stack([1 - votes, votes], dim=1)


def rigged_split(name: str, n: int, head_of: dict[str, int]) -> data.Split:
    """A split on which the head of its own name is the most accurate."""
    order = torch.randperm(n)
    labels, spurious = order % 2, order // 2 % 2
    images = torch.zeros(n, 3, 1, Rigged.H, dtype=torch.uint8)
    for role, head in head_of.items():
        accuracy = {name: 0.9, "worst": 0.2}.get(role, 0.6)
        answers = torch.where(order < accuracy * n, labels, 1 - labels)
        images[:, 0, 0, head] = 255 * (spurious if role == "spurious" else answers)
    return data.Split(images, labels, spurious)


def head_number(given: Any) -> int:
    """A head may be named by an int, or by a tensor, list or tuple that holds one."""
    try:
        number = torch.as_tensor(given).item()
    except (TypeError, ValueError, RuntimeError):
        number = -1
    if number not in range(Rigged.H):
        raise Mistake(f"Return one head's number, from 0 to model.H - 1. Got {given!r:.60}.")
    return int(number)


def check_select_head(select_head: Answer) -> None:
    sizes = {"train": 160, "val": 80, "test": 120, "id_test": 120}
    heads, roles = torch.randperm(Rigged.H), set()
    for turn in range(Rigged.H):  # each head plays each role once
        head_of = dict(zip(ROLES, heads.roll(turn).tolist(), strict=True))
        splits = {name: rigged_split(name, n, head_of) for name, n in sizes.items()}
        dataset = data.Dataset("rigged", ["0", "1"], ["0", "1"], **splits)
        chosen = head_number(select_head(Rigged(), dataset))
        roles |= {role for role, head in head_of.items() if head == chosen}
    if len(roles) > 1:
        raise Mistake("That is not the best head. Score model(images, keep=[i]) for every i.")
    if roles != {"val"}:
        raise Mistake(WRONG_CHOICES[roles.pop()])


# Task 8 -------------------------------------------------------------------------------------------

IMAGES, SIDE = 600, 24


def canvases() -> Tensor:
    """Images like the task's: black above, a tinted and blotchy picture below."""
    blotches = F.interpolate(torch.rand(IMAGES, 1, 6, 6), size=SIDE, mode="bilinear")
    tint, grain = torch.rand(IMAGES, 3, 1, 1), torch.rand(IMAGES, 3, SIDE, SIDE)
    pictures = 0.1 + 0.5 * blotches + 0.1 * tint + 0.1 * grain
    return F.pad(pictures, (0, 0, SIDE, 0))


def correlations(a: Tensor, b: Tensor, dim: int) -> Tensor:
    """The size of Pearson's r along an axis; 0 for what never varies."""
    a, b = (F.normalize(t - t.mean(dim, keepdim=True), dim=dim) for t in (a, b))
    return (a * b).sum(dim).abs()


def measurements(change: Tensor) -> Tensor:
    """Much that a mark could alter, (n, measurements): pixels, colours, amounts and edges."""
    edges = [change.diff(dim=2), change.diff(dim=3), change[..., 1:, 1:] - change[..., :-1, :-1]]
    totals = [change.mean(dim=(2, 3)), change.mean(dim=2), change.mean(dim=3)]
    totals += [F.avg_pool2d(change, SIDE // 2)]  # for a mark that wanders within a region
    totals += [part.abs().mean(dim=(2, 3)) for part in (change, *edges)]
    return torch.cat([part.flatten(1) for part in (change, *totals)], dim=1)


def marked_with(answer: Answer, images: Tensor, labels: Tensor, share: float) -> Sequence[Tensor]:
    """The student's images and cues, if they are well formed and agree as often as asked."""
    result = answer(images.clone(), labels.clone(), share)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise Mistake("Return two things: the marked images, and the cues.")
    axes = {"images": IMAGES, "colours": 3, "rows": 2 * SIDE, "columns": SIDE}
    marked = shaped(torch.as_tensor(result[0]), axes).float()
    cues = shaped(torch.as_tensor(result[1]), {"images": IMAGES}).float()
    if marked.min() < -1e-6 or marked.max() > 1 + 1e-6:
        raise Mistake("Pixels must stay between 0 and 1. Use .clamp(0, 1).")
    if not ((cues == 0) | (cues == 1)).all():
        raise Mistake("Each cue must be 0 or 1.")
    agreement = (cues == labels).float().mean().item()
    if abs(agreement - share) > 5 * (share * (1 - share) / IMAGES) ** 0.5:  # five deviations
        raise Mistake(
            f"At correlation {share}, your cue equals the label in {agreement:.0%} of the images. "
            "Copy the label with that probability, and otherwise take the opposite."
        )
    return marked, cues


def check_add_shortcut(add_shortcut: Answer) -> None:
    """Any design passes that shows the cue, hides the label and leaves the picture visible."""
    images, labels = canvases(), torch.randperm(IMAGES) % 2
    marked_with(add_shortcut, images, labels, 0.9)
    # At 0.5 cue and label are independent, so it shows which of them the mark follows.
    marked, cues = marked_with(add_shortcut, images, labels, 0.5)
    measured = measurements(marked - images)
    if correlations(measured, labels[:, None].float(), dim=0).max() > 0.3:
        raise Mistake("Your mark follows the label, so it never misleads. Draw it from the cue.")
    if correlations(measured, cues[:, None], dim=0).max() < 0.3:
        raise Mistake("The cue cannot be seen in the images. Make 0 and 1 look clearly different.")
    before, after = (t[:, :, SIDE:].mean(dim=1).flatten(1) for t in (images, marked))
    likeness = correlations(before, after, dim=1)
    if min(likeness[cues == 0].mean(), likeness[cues == 1].mean()) < 0.25:
        raise Mistake("Your mark hides the real cue. Leave the lower picture visible, in place.")
