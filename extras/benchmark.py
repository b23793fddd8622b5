"""The time of the command's training step, against the equations as the paper writes them."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import diversevit as dv

from .experiment import devices, fast, models, terminal
from .experiment.config import Config, configure


def step(config: Config, form: str) -> Callable[[], Tensor]:
    """A forward and backward pass on noise, which returns the weights' gradients. The `form` is:

    literal  every token asks a query in the last block too, as in Eq. 1, and all in float32
    plain    the two files
    fast     the command, with its short cuts
    """
    torch.manual_seed(0)
    size = (48, 24) if config.dataset == "shapes" else (64, 32)
    model = devices.placed(dv.ViT(models.shape_for(config, (3, *size), 2)), config.device)
    device = model.norm.weight.device
    images = torch.rand(config.batch_size, *size, 3).permute(0, 3, 1, 2).to(device)
    labels = torch.arange(config.batch_size, device=device) % 2

    def every_query(x: Tensor, _: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        heads, weights = dv.Block.attention(model.last, x, x)
        return [head[:, :1] for head in heads], weights

    swaps: dict[str, Any] = {"literal": [(model.last, "attention", every_query)]}
    swaps["plain"] = fast.rounding(model, config)
    swaps["fast"] = fast.forms(model, replace(config, preset="paper")) + swaps["plain"]
    swaps["fast"] += fast.few_gradients(model, config, images) if config.lam else []

    def once() -> Tensor:
        with fast.swapped(swaps[form]):
            total, _ = dv.objective(model, images, labels, config)
        return torch.cat([x.flatten() for x in torch.autograd.grad(total, [*model.parameters()])])

    return once


def compare(config: Config, rounds: int) -> str:
    """The steps take turns, so that a slow spell of the machine hits them all."""
    exact = replace(config, bfloat16=False)
    steps = {f"Div, {form}": step(exact, form) for form in ("literal", "plain", "fast")}
    if not fast.close(steps["Div, literal"](), steps["Div, fast"]()):
        raise SystemExit("The forms disagree, so their times cannot be compared.")
    steps |= {f"ERM, {form}": step(replace(exact, lam=0), form) for form in ("plain", "fast")}
    if fast.precision(config) == "bfloat16":
        steps |= {f"Div, {form}, bfloat16": step(config, form) for form in ("plain", "fast")}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + rounds):
        for name, once in steps.items():
            start = time.perf_counter()
            once()[0].item()  # which waits for a GPU
            times[name].append(1000 * (time.perf_counter() - start))
    lines = [f"\n{config.preset:24}{'ms':>8}{'speed-up':>10}"]
    for name, own in times.items():
        ratios = [a / b for a, b in zip(times["Div, literal"][1:], own[1:], strict=True)]
        lines += [f"{name:24}{statistics.median(own[1:]):8.1f}{statistics.median(ratios):10.2f}"]
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cpu, cuda or mps (default: the fastest)")
    parser.add_argument("--rounds", type=int, default=11, help="timed steps of each (default: 11)")
    args = parser.parse_args(argv)
    with terminal.plain_errors(), devices.exact(args.device):
        threads = torch.get_num_threads()
        print(f"{devices.pick(args.device)}, {threads} threads, torch {torch.__version__}")
        for dataset, preset in (("mnist-cifar", "paper"), ("shapes", "mini"), ("shapes", "quick")):
            config = configure(dataset=dataset, preset=preset, device=args.device)
            print(compare(config, max(args.rounds, 1)), flush=True)


if __name__ == "__main__":
    main()
