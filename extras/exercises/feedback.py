"""Compare an answer with the right one, and word the difference."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Answer = Callable[..., Any]  # a student's function, which may return anything
Axes = dict[str, int]  # each axis's name and size, in order; no two sizes are equal


class Mistake(Exception):
    """A wrong answer. The message is for the student."""


def in_words(shape: tuple[int, ...], axes: Axes) -> str:
    """Such as "2 images × 5 tokens, shape (2, 5)". An axis is recognised by its size."""
    if not shape:
        return "a single number"
    names = {size: f"{size} {name}" for name, size in axes.items()}
    return " × ".join(names.get(size, f"an axis of {size}") for size in shape) + f", shape {shape}"


def shaped(given: Any, expected: Axes, others: Axes | None = None) -> Tensor:
    """The answer, if it is a finite tensor of this shape. `others` are the input's other axes."""
    if given is None:
        raise Mistake("Your function returned None. Is `return` missing?")
    axes, shape = (others or {}) | expected, tuple(expected.values())
    wanted = in_words(shape, axes)
    if not isinstance(given, Tensor):
        raise Mistake(f"Expected a tensor ({wanted}), but got a {type(given).__name__}.")
    if given.shape != shape:
        got = in_words(tuple(given.shape), axes)
        raise Mistake(f"Wrong shape. Expected {wanted}. Got {got}.")
    if not given.isfinite().all():
        raise Mistake("The result holds NaN or infinity. Do you divide by something that is zero?")
    return given


def one_number(given: Any, axes: Axes) -> Tensor:
    """`shaped`, for a loss: any tensor of one element will do."""
    if isinstance(given, Tensor) and given.numel() == 1:
        given = given.reshape(())
    return shaped(given, {}, others=axes)


def close(given: Tensor, expected: Tensor, tolerance: float = 2e-4) -> bool:
    """Equal up to float32 rounding, measured against the largest expected value."""
    error = (given.detach().double() - expected.detach().double()).abs().max()
    return bool(error <= tolerance * expected.detach().abs().max())


def compare(given: Tensor, expected: Tensor, mistakes: dict[str, Tensor], hint: str) -> None:
    """`mistakes` maps each message to what a function with that mistake would have returned."""
    if close(given, expected):
        return
    for message, wrong in mistakes.items():
        if close(given, wrong):
            raise Mistake(message)
    raise Mistake(f"The values are wrong. {hint}")


def compare_loss(given: Tensor, values: Answer, slips: dict[str, str], hint: str) -> None:
    """`values(*some)` is the loss with some of the `slips`. Up to three are named at once."""
    if close(given, expected := values()):
        return require_graph(given)
    for count in (1, 2, 3):  # the simplest explanation first
        for some in itertools.combinations(slips, count):
            if close(given, values(*some)):
                raise Mistake(" ".join(slips[slip] for slip in some))
    raise Mistake(f"The value is wrong: {given[0].item():.4f} for {expected[0].item():.4f}. {hint}")


def require_graph(given: Tensor) -> None:
    if not given.requires_grad:
        raise Mistake(
            "The values are right, but cut off from autograd, so nothing could train through "
            "them. Avoid .item(), .detach(), NumPy and torch.tensor(...) on the way."
        )


def derivative(result: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """The gradient of a single number with respect to all `inputs`, as one vector."""
    grads = torch.autograd.grad(result, inputs, retain_graph=True, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])


def same_gradient(given: Tensor, expected: Tensor, inputs: Sequence[Tensor]) -> None:
    if not close(derivative(given.sum(), inputs), derivative(expected.sum(), inputs), 1e-3):
        raise Mistake("The value is right, but its gradient is not. Is a part of it detached?")
