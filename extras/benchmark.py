"""Step time and peak memory of ERM and Div, against the literal form of the equations."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import data
import diversevit
from extras import literal
from extras.experiment import devices, fast, models, terminal, training
from extras.experiment.settings import Config, configure

Step = Callable[[], Any]


def noise(n: int) -> data.Dataset:
    """Images of MNIST-CIFAR's size and memory layout. What they show does not affect speed."""
    pixels = torch.randint(256, (n, 64, 32, 3), generator=torch.Generator().manual_seed(0))
    split = data.Split(pixels.byte().permute(0, 3, 1, 2), torch.arange(n) % 2)
    return data.Dataset("noise", "", ["a", "b"], [], [], split, split, split)


def set_up(config: Config) -> tuple[diversevit.ViT, torch.Tensor, torch.Tensor]:
    dataset = noise(config.batch_size)
    model = models.build_model(config, dataset)
    images = dataset.train.batch(slice(None))
    return model, images.to(model.device), dataset.train.labels.to(model.device)


def disagreement(config: Config, baseline: Any = literal.objective) -> float:
    """The larger of the relative differences in the loss and in all weight gradients."""
    config = replace(config, bfloat16=False, div_batch=config.batch_size)
    model, images, labels = set_up(config)
    found = []
    for objective in (diversevit.objective, baseline):
        with fast.accelerated(model, config) if objective is not baseline else nullcontext():
            loss, _ = objective(model, images, labels, config)
        grads = torch.autograd.grad(loss, list(model.parameters()))
        found.append((loss.detach(), torch.cat([grad.flatten() for grad in grads])))
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(*found, strict=True))


def training_step(config: Config, objective: Any = diversevit.objective, without: str = "") -> Step:
    """As the command takes it, but `without` the forms of "forward", of "attend", or of "both"."""
    model, images, labels = set_up(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    swaps = [
        (module, name, form)
        for module, name, form in fast.forms(model, config)
        if module is model.trunk or without not in (name, "both")  # the trunk's is its precision
    ]

    def step() -> None:
        optimizer.zero_grad()
        with fast.swapped(swaps):
            objective(model, images, labels, config)[0].backward()
        optimizer.step()

    return step


def timings(steps: dict[str, Step], rounds: int, device: torch.device) -> dict[str, list[float]]:
    """Milliseconds. The steps take turns, so that a slow spell of the machine hits them all."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 4):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            getattr(torch, device.type).synchronize()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: values[4:] for name, values in times.items()}  # without the warm-up


def peak_megabytes(step: Step, device: torch.device) -> float:
    """The most that the step's own tensors hold at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, profile_memory=True) as profile:
        step()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    held = [event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]"]
    return (max(held) - min(held)) / 1e6


def operations(step: Step) -> int:
    """Floating-point operations in the step's matrix products and convolutions."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def matmul_rate(config: Config, device: torch.device) -> float:
    """Operations in a millisecond, on a large product in the trunk's precision."""
    n = 8192 if device.type == "cuda" else 1536
    a = torch.randn(n, n, device=device)
    with fast.precision(config, device):
        a = a @ torch.eye(n, device=device)  # now in that precision
    return 2 * n**3 / min(timings({"": lambda: a @ a}, 5, device)[""])


def summary(times: list[float]) -> str:
    low, median, high = statistics.quantiles(times, n=4)
    return f"{median:8.1f} ({low:.1f} to {high:.1f})"


def ratio(above: list[float], below: list[float]) -> float:
    """Taken within each round, where the machine's changes of pace cancel."""
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def compare(config: Config, rounds: int, device: torch.device) -> None:
    difference = disagreement(config)
    print(f"\n{config.preset}, batch {config.batch_size}. Against the literal form, loss and")
    print(f"weight gradients differ by {difference:.0e} of their size.")
    if not difference < 1e-3:
        raise SystemExit("The two forms disagree, so their times cannot be compared.")
    whole = replace(config, div_batch=config.batch_size)
    configs = {"literal Div": replace(whole, bfloat16=False)}
    if fast.has_bfloat16(config, device):
        configs["Div, whole batch, float32"] = replace(whole, bfloat16=False)
        configs["ERM, float32"] = replace(whole, bfloat16=False, lam=0)
    if config.div_batch < config.batch_size:
        configs["Div, whole batch"] = whole
    configs |= {"Div": config, "ERM": replace(config, lam=0)}
    steps = {
        name: training_step(c, literal.objective, "both") if "literal" in name else training_step(c)
        for name, c in configs.items()
    }
    times = timings(steps, rounds, device)
    rates = {b: matmul_rate(replace(config, bfloat16=b), device) for b in (False, True)}
    print(f"Matrix products reach {rates[False] / 1e6:.0f} GFLOP/s in float32, and")
    print(f"{rates[True] / 1e6:.0f} in the default precision.")
    print(f"{'':28}{'ms, median (quartiles)':28}{'speed-up':>9}{'MB':>7}{'of that rate':>14}")
    for name, step in steps.items():
        share = operations(step) / statistics.median(times[name]) / rates[configs[name].bfloat16]
        speed_up = ratio(times["literal Div"], times[name])
        memory = peak_megabytes(step, device)
        print(f"{name:28}{summary(times[name]):28}{speed_up:9.2f}{memory:7.0f}{share:14.0%}")
    print(f"Div over ERM: {ratio(times['Div'], times['ERM']):.2f}")


def plain_and_fast(config: Config, rounds: int, device: torch.device) -> None:
    """What the two files' plain blocks cost, as a multiple of the command's Div step."""
    parts = {"forward": "earlier blocks", "attend": "last block", "both": "all blocks"}
    for rough in dict.fromkeys([False, fast.has_bfloat16(config, device)]):
        each = replace(config, bfloat16=rough)
        steps = {part: training_step(each, without=part) for part in ("", *parts)}
        times = timings(steps, rounds, device)
        costs = [f"{words} {ratio(times[part], times['']):.2f}" for part, words in parts.items()]
        print(f"In {'bfloat16' if rough else 'float32'}, plain costs: {', '.join(costs)}")


def scaling(config: Config, rounds: int, device: torch.device) -> None:
    steps = {f"{H} heads": training_step(replace(config, heads=H)) for H in (2, 4, 8, 16)}
    for patch in (16, 8, 4, 2):
        linear = replace(config, stem=False, patch_size=patch)
        steps[f"{1 + 64 * 32 // patch**2} tokens, linear patches"] = training_step(linear)
    print("\nHow a quick Div step grows, in ms")
    for name, times in timings(steps, rounds, device).items():
        print(f"{name:28}{summary(times)}")
    epochs: dict[str, Step] = {}
    for n in (1000, 10_000):
        dataset, one = noise(n), replace(config, epochs=1)
        model = models.build_model(one, dataset)
        epochs[f"an epoch of {n:,} images"] = partial(training.train, model, dataset.train, one)
    for name, times in timings(epochs, 3, device).items():
        print(f"{name:28}{summary(times)}")


def main(argv: Sequence[str] | None = None) -> None:
    defaults = argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=defaults)
    parser.add_argument("--device", default="auto", help="cpu, cuda or mps")
    parser.add_argument("--rounds", type=int, default=21, help="timed steps of each kind")
    args = parser.parse_args(argv)
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")
    with terminal.plain_errors():
        device = devices.pick_device(args.device)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}")
        for preset, rounds in (("paper", args.rounds), ("quick", 4 * args.rounds)):
            config = configure(dataset="mnist-cifar", preset=preset, device=args.device)
            compare(config, rounds, device)
            plain_and_fast(config, rounds, device)
        scaling(config, args.rounds, device)


if __name__ == "__main__":
    main()
