"""What waits for a CUDA device: its tests, the benchmark, and the study `paper-20`.

The study goes a seed at a time, and after each its file in --out holds all so far. This
needs the [test] extra. It stops after --minutes, and the same command goes on.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from diversevit import data

from .experiment import terminal
from .experiment.runs import devices
from .studies import paper


def pieces(cache: str, out: Path) -> dict[str, list[str]]:
    """Python's arguments for each. Training goes on from its last finished epoch."""
    todo = {
        "tests": ["-m", "pytest", "-q", "extras/experiment/tests/test_cuda.py"],
        "benchmark": ["-m", "extras.benchmark", "--device=cuda"],
    }
    study = ["-m", "extras.studies", "paper-20", "--device=cuda"]
    study += ["--data", cache, "--out", str(out)]
    for count, seed in enumerate(paper.TWENTY.parts[0].seeds, start=1):
        todo[f"seed-{seed}"] = [*study, f"--seeds={count}"]  # it reuses those before
    return todo


def go_on(todo: dict[str, list[str]], out: Path, seconds: float) -> bool:
    """Run the pieces that have left no log in `out`. Says whether all are done."""
    out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    for name, words in todo.items():
        log = out / f"{name}.txt"
        if log.exists():
            continue
        print("\n$ python", *words, flush=True)
        start = time.monotonic()
        try:
            done = subprocess.run(
                [sys.executable, *words],
                stdout=subprocess.PIPE,
                timeout=deadline - start,
            )
        except subprocess.TimeoutExpired:
            return False
        took = f"This call took {time.monotonic() - start:.0f} s.\n"
        report = done.stdout + took.encode()
        print(report.decode(errors="replace"), end="")
        if done.returncode:
            sys.exit(f"The check {name!r} failed.")
        log.write_bytes(report)
    return True


def main(argv: Sequence[str] | None = None) -> None:
    defaults = argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=defaults)
    add = parser.add_argument
    add("--data", default=data.CACHE, help="the folder with mnist-cifar.npz")
    add("--out", type=Path, default="runs/gpu-checks", help="the folder for results")
    add("--minutes", type=float, default=0, help="stop after so many; 0 is never")
    args = parser.parse_args(argv)
    with terminal.plain_errors():
        devices.pick("cuda")
        seconds = 60 * args.minutes or 1e6
        if go_on(pieces(args.data, args.out), args.out, seconds):
            print("\nAll checks are done.")
        else:
            print("\nTime is up. The same command goes on.")


if __name__ == "__main__":
    main()
