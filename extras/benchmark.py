"""The time of a training step: Eq. 1 taken literally, the two files, and the tool."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

import diversevit as dv
from diversevit import Keep, Seen, data

from .experiment import terminal
from .experiment.methods import losses
from .experiment.methods.graphs import Graphed
from .experiment.runs import devices, models
from .experiment.settings.config import Config
from .experiment.settings.presets import configure


class EveryQuery(dv.ViT):
    """Every token asks a query in the last block too."""

    def forward(self, images: Tensor, keep: Keep = None, seen: Seen = None) -> Tensor:
        tokens = self.last(self.trunk(images), keep, seen)
        return self.classifier(self.norm(tokens[:, 0]))


def step(config: Config, form: str) -> Callable[[], Tensor]:
    """A forward and backward pass on noise. It returns the weights' gradients."""
    torch.manual_seed(0)
    size = (48, 24) if config.dataset == "shapes" else (64, 32)
    kind = EveryQuery if form == "literal" else dv.ViT
    model = kind(replace(config.shape(), image_size=size))
    model = models.for_tool(model, replace(config, plain=form in ("literal", "plain")))
    device = dv.device_of(model)
    images = torch.rand(config.batch_size, *size, 3).permute(0, 3, 1, 2).to(device)
    labels = torch.arange(config.batch_size, device=device) % 2
    objective: losses.Objective = losses.eq_7
    if form == "graph":
        objective = Graphed(objective, torch.Generator(device))

    def once() -> Tensor:
        model.zero_grad()
        total, _ = objective(model, images, labels, config)
        total.backward()
        grads = [x.grad for x in model.parameters() if x.grad is not None]
        return torch.cat([grad.flatten() for grad in grads])

    return once


def compare(config: Config, rounds: int) -> str:
    """The steps take turns, so that a slow spell of the machine hits them all."""
    exact = replace(config, bfloat16=False)
    forms = ["plain", "fast"]
    if devices.pick(config.device).type == "cuda":
        forms.append("graph")
    steps = {f"Div, {form}": step(exact, form) for form in ("literal", *forms)}
    literal, *others = [once() for once in steps.values()]
    if any((other - literal).norm() > 1e-3 * literal.norm() for other in others):
        raise SystemExit("The forms disagree, so their times cannot be compared.")
    steps |= {f"ERM, {form}": step(replace(exact, lam=0), form) for form in forms}
    if devices.precision(config) == "bfloat16":
        steps["Div, fast, bfloat16"] = step(config, "fast")

    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + rounds):
        for name, once in steps.items():
            start = time.perf_counter()
            once()[0].item()  # which waits for a GPU
            times[name].append(1000 * (time.perf_counter() - start))
    lines = [[config.preset, "ms", "speed-up"]]
    for name, own in times.items():
        ratios = [a / b for a, b in zip(times["Div, literal"], own, strict=True)]
        ms, ratio = statistics.median(own[1:]), statistics.median(ratios[1:])
        lines.append([name, f"{ms:.1f}", f"{ratio:.2f}"])
    return data.markdown(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="auto", help="cpu, cuda or mps (default: the fastest)")
    add("--rounds", type=int, default=11, help="timed steps of each (default: 11)")
    args = parser.parse_args(argv)
    with terminal.plain_errors(), devices.exact(args.device):
        device = devices.pick(args.device)
        if device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream(device))  # as `Graphed` needs
        print(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
        for dataset, preset in [("mnist-cifar", "paper"), ("shapes", "mini")]:
            config = configure(dataset=dataset, preset=preset, device=args.device)
            print(f"\n{compare(config, max(args.rounds, 1))}", flush=True)


if __name__ == "__main__":
    main()
