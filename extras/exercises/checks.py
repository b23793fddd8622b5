"""The list of tasks, and the verdict on an answer to one of them."""

import secrets
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

# autograd.grad imports this on first use, which would hold up a check for seconds.
import torch.fx.experimental.symbolic_shapes

from . import check_attention, check_diversity, check_shortcuts
from .borrowing import OwnWork
from .feedback import Answer, Mistake
from .pretend_gpu import PretendGPU
from .tally import beside_the_paper, line_for, tally

__all__ = ["check", "ready", "judge", "line_for", "tally", "beside_the_paper"]  # for the notebook

# The function that each task asks for, and its check.
TASKS = {
    "patches": check_attention.check_patches,
    "attention_head": check_attention.check_attention_head,
    "prune": check_attention.check_prune,
    "head_gradients": check_diversity.check_head_gradients,
    "diversity_loss": check_diversity.check_diversity_loss,
    "training_step": check_diversity.check_training_step,
    "select_head": check_shortcuts.check_select_head,
    "add_shortcut": check_shortcuts.check_add_shortcut,
    "on_data_loss": check_diversity.check_on_data_loss,
}
ON_CPU = ("select_head", "add_shortcut")  # they take whole splits, which stay there


class Verdict(NamedTuple):
    status: str  # "passed", "not attempted", "wrong", "error" or "missing"
    message: str = ""

    def __str__(self) -> str:
        return f"{self.status}. {self.message}".strip()


def judge(task: str, answer: Answer | None, seed: int | None = None) -> Verdict:
    """Try an answer on random inputs: new ones at each call, unless seeded."""
    check_task = TASKS[task]
    if not callable(answer):
        return Verdict("missing", f"No function `{task}` is defined.")
    try:
        # Forked, so that a check leaves the random numbers of later cells alone.
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(secrets.randbits(32) if seed is None else seed)
            check_task(OwnWork(answer))
    except NotImplementedError:
        return Verdict("not attempted")
    except Mistake as mistake:
        return Verdict("wrong", str(mistake))
    except Exception as error:
        return Verdict("error", explain(error, task))
    return Verdict("passed")


def explain(error: Exception, task: str) -> str:
    """The error, and the student's line that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.line for frame in frames if frame.name == task and frame.line]
    place = f"`{lines[-1]}`" if lines else "Your function"
    return f"{place} raised {type(error).__name__}: {error}"


def check(task: str, answer: Answer) -> None:
    """Print the verdict. It never raises, so that "Run All" reaches every task."""
    gpu = PretendGPU(answer)
    verdict = judge(task, answer if task in ON_CPU else gpu)
    sign = {"passed": "✓", "not attempted": "–"}.get(verdict.status, "✗")
    print(f"{sign} {task}: {verdict}")
    if verdict.status == "passed" and gpu.crashes:  # advice, on which no mark depends
        fault = f"{gpu.crashes[0]} a tensor that is made on the CPU"
        print(f"! It would crash on a GPU: {fault}.")
        print("  Make it where the input is, as in torch.eye(H, device=grads.device).")


def ready(names: Mapping[str, Any], tasks: int = 8) -> bool:
    """Whether the functions in `names` pass the first tasks. Names the others."""
    unsolved = [x for x in list(TASKS)[:tasks] if judge(x, names.get(x)).status != "passed"]
    if unsolved:
        print(f"This cell waits for: {', '.join(unsolved)}.")
    return not unsolved
