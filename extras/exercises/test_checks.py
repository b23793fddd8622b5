"""Each check passes right answers in any style, and names each common mistake."""

import ast
import json
import linecache
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

import data
import diversevit
from extras.exercises.checks import TASKS, check, judge, ready
from extras.experiment.methods import losses

CELLS = json.loads(Path(__file__).with_name("solutions.ipynb").read_bytes())["cells"]
SOURCE = "\n".join("".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "code")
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
    code = SOLUTIONS[task].replace(old, new)
    file = f"cell-{len(linecache.cache)}"  # as IPython does, so that messages can quote a line
    linecache.cache[file] = len(code), None, code.splitlines(keepends=True), file
    exec(compile(code, file, "exec"), names)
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
    return losses.on_data_loss(grads, SimpleNamespace(x=x, labels=labels))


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


def test_the_tools_loss_is_right_and_earns_no_point():
    TASKS["on_data_loss"](on_data_by_the_tool)
    assert "project's own `on_data_loss`" in judge("on_data_loss", on_data_by_the_tool).message


def test_sel_may_use_predict_to_score_a_split():
    def select_head(model, dataset):
        alone = [diversevit.predict(model, dataset.val, [i]) for i in range(model.H)]
        return max(range(model.H), key=lambda i: dataset.val.accuracy(alone[i]))

    assert judge("select_head", select_head).status == "passed"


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
        ("shares, dim=1", "shares", "heads on axis 0. (B, H, N, D) needs dim=1"),
        ("shares, dim=1", "shares, dim=2", "heads on axis 2"),
        ("shares, dim=1", "shares, dim=-1", "heads on axis 3"),
        ("shares, dim=1)", "shares).view(len(x), -1, *x.shape[1:])", "axis 0, and a reshape"),
        ("shares, dim=1)", "shares, -1).view(len(x), -1, *x.shape[1:])", "axis 3, and a reshape"),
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
        ("grads, dim=3", "grads.flatten(2)[:, :, None], dim=3", "flatten the tokens"),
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
        (" * (1 - torch.eye(H, device=r.device))", "", "diagonal is included"),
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


@pytest.mark.parametrize("divided", [False, True])
def test_flattened_tokens_are_the_only_slip_named_whether_or_not_n_divides(divided):
    def diversity_loss(grads):
        return loss_by_pairs(grads.flatten(2)) / (grads.shape[2] if divided else 1)

    assert judge("diversity_loss", diversity_loss, 0).message == (
        "You flatten the tokens before the cosine. Eq. 5 takes one at each token, over D channels."
    )


def test_a_wrong_shape_is_told_in_words():
    verdict = judge(
        "head_gradients", solution("head_gradients", "shares, dim=1)", "shares, 1).sum(2)")
    )
    assert verdict.message == (
        "Wrong shape. Expected 9 images × 3 heads × 5 tokens × 6 channels, shape (9, 3, 5, 6). "
        "Got 9 images × 3 heads × 6 channels, shape (9, 3, 6)."
    )


EYE, ZEROS = "torch.eye(grads.shape[1], device=grads.device)", "heads.new_zeros(H, 1)"
SAME_CLASS = "(labels[:, None] == labels).float()"
# A piece of a solution, what a student writes instead, and the start of the line that would crash.
CRASHES_ON_A_GPU = [
    ("patches", "return grid", "return torch.zeros(1) + grid", "`return torch.zeros(1)"),
    ("patches", "images.reshape", "torch.empty(images.shape).copy_(images).reshape", "it returns"),
    ("attention_head", "q.shape[-1] ** 0.5", "torch.Tensor([q.shape[-1]]).sqrt()", "`scores ="),
    ("prune", ZEROS, "torch.zeros(H, 1)", "`return heads * scale"),
    ("prune", ZEROS, "torch.from_numpy(torch.zeros(H, 1).numpy())", "`return heads * scale"),
    ("prune", ZEROS, "torch.zeros(H, 1); scale.to(heads.device)", "`return heads * scale"),
    ("head_gradients", ".values.sum()", ".values @ torch.ones(len(x))", "`top ="),
    ("diversity_loss", EYE, "torch.eye(grads.shape[1])", "`return (cosines"),
    ("training_step", "(logits, labels)", "(logits, labels, torch.ones(2))", "`loss ="),
    ("training_step", "loss = F", "loss = torch.tensor(0.0); loss += F", "`loss ="),
    ("on_data_loss", ", device=r.device", "", "`squares ="),
    ("on_data_loss", SAME_CLASS, "torch.eye(3)[labels][:, labels].to(x)", "`same_class ="),
]
RUNS_ON_A_GPU = [
    *((task, "", "") for task in TASKS),
    ("attention_head", "q.shape[-1] ** 0.5", "torch.tensor(q.shape[-1]).sqrt()"),
    ("prune", "scale[keep]", "scale[torch.tensor(keep)]"),
    ("prune", ZEROS, "torch.zeros(H, 1).type_as(heads)"),
    ("prune", ZEROS, "torch.zeros_like(heads[0, :, :1])"),
    ("prune", ZEROS, "torch.as_tensor(torch.zeros(H, 1), device=heads.device)"),
    ("diversity_loss", EYE, "torch.eye(grads.shape[1]).to(grads.device)"),
    ("diversity_loss", EYE, "torch.eye(grads.shape[1]).to(grads)"),
    ("training_step", "loss = F", "loss = torch.tensor(0.0) + F"),
    ("on_data_loss", SAME_CLASS, "torch.eye(3)[labels.cpu()][:, labels.cpu()].to(x)"),
    ("on_data_loss", SAME_CLASS, "(m := (labels[:, None] == labels.unique()).float()) @ m.T"),
]


@pytest.mark.parametrize(("task", "old", "new", "line"), CRASHES_ON_A_GPU)
def test_a_tensor_on_the_cpu_is_named_and_costs_no_mark(task, old, new, line, capsys):
    check(task, answer := solution(task, old, new))
    assert capsys.readouterr().out.startswith(
        f"✓ {task}: passed.\n! It would crash on a GPU: {line}"
    )
    assert judge(task, answer, seed=0) == ("passed", "")


@pytest.mark.parametrize(("task", "old", "new"), RUNS_ON_A_GPU)
def test_what_a_gpu_allows_gets_no_warning(task, old, new, capsys):
    check(task, solution(task, old, new))
    assert capsys.readouterr().out == f"✓ {task}: passed.\n"


@pytest.mark.parametrize(
    ("answer", "warned"),
    [(prune_by_loop, True), (gradients_image_by_image, True), (loss_by_pairs, True)]
    + [(patches_by_loop, False), (head_by_einsum, False), (loss_by_einsum, False)],
)
def test_a_loop_that_fills_a_tensor_on_the_cpu_is_warned(answer, warned, capsys):
    check(next(task for task, right in RIGHT if right is answer), answer)
    printed = capsys.readouterr().out
    assert printed.startswith("✓") and ("crash on a GPU" in printed) == warned


def test_a_wrong_answer_hears_of_its_mistake_alone(capsys):
    check("diversity_loss", solution("diversity_loss", f"1 - {EYE}", "torch.ones(1)"))
    assert capsys.readouterr().out == (
        "✗ diversity_loss: wrong. The diagonal is included: leave out i = j, where the cosine is "
        "always 1.\n"
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_task_9_exposes_two_heads_that_eq_6_accepts_and_parts_them(seed, capsys):
    two_heads = solution("two_heads")
    two_heads.__globals__.update(diversevit=diversevit, on_data_loss=solution("on_data_loss"))
    two_heads.__globals__["plt"] = SimpleNamespace(subplots=subplots, show=lambda: None)
    two_heads(seed)
    lines = capsys.readouterr().out.splitlines()
    start, by_eq_6, by_on_data = (
        [float(x) for x in re.findall(r"\d\.\d\d|\d+(?=%)", line)] for line in lines
    )
    for eq_6, on_data, *accuracies in (start, by_eq_6):
        assert eq_6 < 0.02 and on_data > 0.98
        assert 60 < min(accuracies) <= max(accuracies) < 85
    _, on_data, *accuracies = by_on_data
    assert on_data < 0.05 and min(accuracies) < 56 and max(accuracies) > 92


def subplots(*grid, figsize, layout, **options):
    return None, Figure().subplots(*grid, **options)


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
