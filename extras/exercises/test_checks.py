"""Each check passes right answers in any style, and names each common mistake."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import data
from extras.exercises.checks import TASKS, check, judge, ready
from extras.experiment import losses

SOURCE = Path(__file__).with_name("solutions.py").read_text(encoding="utf-8")
SOLUTIONS = {
    node.name: ast.get_source_segment(SOURCE, node)
    for node in ast.parse(SOURCE).body
    if isinstance(node, ast.FunctionDef)
}
SEEDS = range(3)


def solution(task, old="", new=""):
    """A task's solution, alone in its namespace, with one piece of its text replaced."""
    assert old in SOLUTIONS[task]
    names = {"torch": torch, "F": F, "Tensor": torch.Tensor, "data": data, "TinyViT": object}
    exec(SOLUTIONS[task].replace(old, new), names)
    return names[task]


def patches_by_loop(images, size):
    _, _, height, width = images.shape
    squares = [
        images[:, :, top : top + size, left : left + size].permute(0, 2, 3, 1).flatten(1)
        for top in range(0, height, size)
        for left in range(0, width, size)
    ]
    return torch.stack(squares, dim=1).double()


def head_by_einsum(x, w_q, w_k, w_v):
    x, w_q, w_k, w_v = (t.double() for t in (x, w_q, w_k, w_v))
    weights = (torch.einsum("bnD,Dd,bmE,Ed->bnm", x, w_q, x, w_k) / w_q.shape[1] ** 0.5).exp()
    return weights / weights.sum(dim=2, keepdim=True) @ x @ w_v


def prune_by_loop(heads, keep):
    pruned = torch.zeros(heads.shape)
    for i in keep:
        pruned[:, i] = heads[:, i] / len(keep) * heads.shape[1]
    return pruned


def gradients_image_by_image(logits, heads, x):
    grads = torch.zeros(len(x), len(heads), *x.shape[1:], dtype=torch.float64)
    for b in range(len(x)):
        for i, head in enumerate(heads):
            (at_head,) = torch.autograd.grad(logits[b].max(), head, create_graph=True)
            grads[b, i] = torch.autograd.grad(head, x, at_head, create_graph=True)[0][b]
    return grads


def loss_by_pairs(grads):
    total = torch.zeros(1, dtype=torch.float64)
    for i in range(grads.shape[1]):
        for j in range(i):
            total += 2 * F.cosine_similarity(grads[:, i], grads[:, j], dim=-1).pow(2).mean()
    return total


def loss_by_einsum(grads):
    units = grads / (grads.norm(dim=-1, keepdim=True) + 1e-6)
    squares = torch.einsum("bind,bjnd->bnij", units, units) ** 2
    return squares.sum(dim=(2, 3)).mean() - grads.shape[1]


def shortcut_by_numpy(images, labels, correlation):
    cues = data.cues_for(labels.numpy(), correlation, np.random.default_rng(0))
    marked = images.numpy()
    marked[cues == 1, :, 0, 0] = 1
    return [marked, cues]


def shortcut(mark):
    """A solution of task 8 that applies `mark` to the images whose cue is 1."""

    def add_shortcut(images, labels, correlation):
        cues = torch.where(torch.rand(len(labels)) < correlation, labels, 1 - labels)
        images[cues == 1] = mark(images[cues == 1]).clamp(0, 1)
        return images, cues.bool()

    return add_shortcut


def dot_anywhere(images):
    rows, columns = torch.randint(24, (2, len(images)))
    images[torch.arange(len(images)), :, rows, columns] = 1
    return images


def on_data_by_the_tool(grads, x, labels):
    return losses.on_data_loss(grads, losses.Batch(None, None, x, None, None, labels))


CLEAR_FIRST = "optimizer.zero_grad()\n    loss.backward()\n    optimizer.step()"
CLEAR_LAST = "loss.backward()\n    optimizer.step()\n    model.zero_grad()"
BEST = "int(torch.stack(correct).argmax())"
RIGHT = [
    *((task, solution(task)) for task in TASKS),
    ("patches", patches_by_loop),
    ("patches", lambda images, size: F.unfold(images, size, stride=size).mT),
    ("attention_head", head_by_einsum),
    ("attention_head", lambda x, q, k, v: F.scaled_dot_product_attention(x @ q, x @ k, x @ v)),
    ("prune", prune_by_loop),
    ("head_gradients", gradients_image_by_image),
    ("diversity_loss", loss_by_pairs),
    ("on_data_loss", on_data_by_the_tool),
    ("diversity_loss", loss_by_einsum),
    ("training_step", solution("training_step", CLEAR_FIRST, CLEAR_LAST)),
    ("training_step", solution("training_step", "(logits, labels)", "(model(images), labels)")),
    ("select_head", solution("select_head", BEST, "torch.stack(correct).argmax()")),
    ("select_head", solution("select_head", BEST, "(correct.index(max(correct)),)")),
    ("add_shortcut", shortcut_by_numpy),
    ("add_shortcut", shortcut(dot_anywhere)),
    ("add_shortcut", shortcut(lambda images: images * torch.tensor([[[1]], [[0.7]], [[0.7]]]))),
    ("add_shortcut", shortcut(lambda images: images + 0.2 * torch.randn_like(images))),
    ("add_shortcut", shortcut(lambda images: F.avg_pool2d(images, 5, stride=1, padding=2))),
    ("add_shortcut", shortcut(lambda images: 1 - images)),
]


@pytest.mark.parametrize(("task", "answer"), RIGHT)
def test_a_right_answer_passes_in_any_style(task, answer):
    for seed in SEEDS:
        assert judge(task, answer, seed) == ("passed", "")


# For each task: a piece of its solution, what a student writes instead, and what they are told.
MISTAKES = {
    "patches": [
        (".permute(0, 2, 4, 1, 3, 5)", "", "strips"),
        ("(0, 2, 4, 1, 3, 5)", "(0, 4, 2, 1, 3, 5)", "down the columns"),
        ("grid.permute", "grid.detach().permute", "cut off from autograd"),
        ("return ", "", "returned None"),
    ],
    "attention_head": [
        (" / q.shape[-1] ** 0.5", "", "not divided by √d"),
        (" ** 0.5", "", "You divide by d."),
        ("q.shape[-1]", "x.shape[-1]", "You divide by √D"),
        ("dim=-1", "dim=1", "wrong axis"),
        ("dim=-1", "dim=0", "over the images"),
        (".softmax(dim=-1)", "", "softmax is missing"),
        ("q @ k.mT", "k @ q.mT", "swapped"),
        ("@ v", "@ k", "The values are wrong"),
    ],
    "prune": [
        ("H / len(keep)", "1", "rescale is forgotten"),
        ("H / len(keep)", "len(keep) / H", "upside down"),
        ("H / len(keep)", "H // len(keep)", "rounded down"),
        ("scale[keep]", "scale[:]", "not zeroed"),
        ("heads * scale", "heads * (scale.max() - scale)", "You zero the heads in `keep`"),
        ("heads * scale", "heads.mul_(scale)", "in place"),
        ("heads * scale", "heads[:, keep]", "Got 4 images × 2 kept heads × 7 head channels"),
        ("heads * scale", "(heads * scale).tolist()", "but got a list"),
    ],
    "head_gradients": [
        (", create_graph=True", "", "create_graph=True is missing"),
        ("create_graph", "retain_graph", "create_graph=True is missing"),
        ("heads, create_graph", "heads, retain_graph", "missing from one of the calls"),
        ("values.sum()", "values.mean()", "You average p*"),
        (".max(dim=1).values", "", "all logits"),
        (".max(dim=1).values", ".max()", "largest logit of the batch"),
        ("logits.max", "logits.softmax(dim=1).max", "a probability"),
        ("head, x, grad_outputs=at_head", "top, x", "the whole gradient"),
        ("head, x, grad_outputs=at_head", "head.sum(), x", "∂p*/∂h_i is missing"),
    ],
    "diversity_loss": [
        (" * other_heads", "", "diagonal is included"),
        (".square()", "", "square is missing"),
        ("grads, dim=3", "grads", "wrong axis, the heads"),
        ("grads, dim=3", "grads, dim=2", "wrong axis, the tokens"),
        ("grads, dim=3", "grads, dim=0", "wrong axis, the images"),
        ("F.normalize(grads, dim=3)", "grads", "not normalised"),
        ("dim=(2, 3)", "dim=(1, 2, 3)", "a sum for a mean: divide by the N tokens"),
        ("dim=(2, 3)", "dim=(0, 2, 3)", "a sum for a mean: average over the B images"),
        (".sum(dim=(2, 3))", "", "H × H matrix"),
        (".mean()", ".mean() / other_heads.sum()", "pairs of heads"),
        ("* other_heads", "* other_heads.triu()", "each pair once"),
        (".square() * other_heads", "", "always 1. The square is missing"),
        (".square()", ".abs()", "The value is wrong"),
        (".mean()", ".mean(dim=1)", "Expected a single number. Got 2 images"),
        (".mean()", ".mean().detach()", "cut off from autograd"),
        ("units.mT", "units.mT.detach()", "its gradient is not"),
        ("F.normalize(grads, dim=3)", "(grads / grads.norm(dim=3, keepdim=True))", "length zero"),
    ],
    "training_step": [
        ("optimizer.zero_grad()", "", "call zero_grad()"),
        ("optimizer.step()", "", "did not move"),
        ("* l_div", "* l_div.item()", "L_Div has no effect"),
        ("lam * ", "", "λ is missing"),
        ("+ lam", "- lam", "You subtract"),
        ("F.cross_entropy(logits, labels) + ", "", "L_ERM has no effect"),
        ("logits, labels)", "logits, labels, reduction='sum')", "a sum for a mean"),
        ("(logits, labels)", "(logits.softmax(1), labels)", "not probabilities"),
    ],
    "select_head": [
        ("dataset.val", "dataset.test", "selected on test data, so"),
        ("dataset.val", "dataset.id_test", "selected on test data, and with the shortcut"),
        ("dataset.val", "dataset.train", "selected on training data"),
        ("val.labels", "val.spurious", "reads the shortcut"),
        (".argmax())", ".argmin())", "the worst head"),
        (".argmax())", ".max())", "one head's number"),
        (", keep=[i]", "", "not the best head"),
    ],
    "on_data_loss": [
        ("x.detach()", "x", "x is not detached"),
        ("grads, u)", "grads, x)", "not centred"),
        ("labels[:, None] == labels", "labels[:, None] >= 0 * labels", "mean of all images"),
        ("F.normalize(r, dim=2)", "F.normalize(r)", "wrong axis, the heads"),
        (".square()", "", "square is missing"),
        (" * (1 - torch.eye(H).to(r))", "", "diagonal is included"),
        (" / (H * (H - 1))", "", "You sum over the pairs"),
        ("(H * (H - 1))", "H**2", "H × H matrix"),
        ("units.mT", "units.mT.detach()", "its gradient is not"),
        ("F.normalize(r, dim=2)", "r / r.norm(dim=2, keepdim=True)", "one image, or none"),
        ("    return ", "    return r.sum() * 0 + 2 * ", "The value is wrong"),
    ],
    "add_shortcut": [
        ("marked[cues", "marked[labels", "follows the label"),
        ("return marked", "return images", "cannot be seen"),
        ("< correlation", "< 0.9", "At correlation 0.5"),
        ("1 - labels", "torch.randint_like(labels, 2)", "take the opposite"),
        ("] = 1", "] = 255", "between 0 and 1"),
        ("marked, cues", "marked, 2 * cues", "0 or 1"),
        ("images.clone()", "torch.zeros_like(images)", "hides the real cue"),
        ("marked, cues", "marked", "Return two things"),
    ],
}


@pytest.mark.parametrize(
    ("task", "old", "new", "message"), [(task, *row) for task in TASKS for row in MISTAKES[task]]
)
def test_each_mistake_gets_its_own_message(task, old, new, message):
    for seed in SEEDS:
        verdict = judge(task, solution(task, old, new), seed)
        assert verdict.status == "wrong"
        assert message in verdict.message


def test_a_wrong_shape_is_told_in_words():
    verdict = judge("head_gradients", solution("head_gradients", "shares, dim=1", "shares"))
    assert verdict.message == (
        "Wrong shape. Expected 9 images × 3 heads × 5 tokens × 6 channels, shape (9, 3, 5, 6). "
        "Got 3 heads × 9 images × 5 tokens × 6 channels, shape (3, 9, 5, 6)."
    )


@pytest.mark.parametrize("task", TASKS)
def test_an_untouched_task_is_not_attempted(task, capsys):
    def untouched(*arguments):
        raise NotImplementedError

    check(task, untouched)
    assert capsys.readouterr().out == f"– {task}: not attempted.\n"


def test_an_error_shows_the_line_that_raised_it():
    def patches(images, size):
        return images.view(7, size)

    verdict = judge("patches", patches)
    assert verdict.status == "error"
    assert verdict.message.startswith("`return images.view(7, size)` raised RuntimeError")


def test_the_training_step_is_judged_alone_and_gets_its_own_helpers_back():
    step = solution("training_step")
    step.__globals__["diversity_loss"] = wrong = solution("diversity_loss", ".square()", "")
    assert judge("training_step", step).status == "passed"
    assert step.__globals__["diversity_loss"] is wrong
    assert "head_gradients" not in step.__globals__


def test_inputs_are_new_each_time_and_the_random_state_is_left_alone():
    seen, before = [], torch.get_rng_state()
    for _ in range(2):
        judge("prune", lambda heads, keep: seen.append(heads))
    assert not seen[0].equal(seen[1])
    assert torch.get_rng_state().equal(before)


def test_training_waits_for_the_tasks_that_it_needs(capsys):
    names = {task: solution(task) for task in TASKS if task != "add_shortcut"}
    assert ready(names, tasks=7)
    assert not ready(names)
    assert "waits for: add_shortcut." in capsys.readouterr().out
