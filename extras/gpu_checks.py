"""Everything that needs a CUDA device: tests, both commands, benchmark, the study `paper`.

It needs the [test] extra. It stops after --minutes, and the same command goes on from there. On a
GPU we turn off TF32 and ask for deterministic convolutions, but promise no equal digits.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from diversevit import data

from .experiment import devices, terminal


def pieces(cache: str, out: Path, seeds: str) -> dict[str, list[str]]:
    """Python's arguments for each. Those that train go on from their last finished epoch."""

    def command(name: str, dataset: str, *flags: str) -> dict[str, list[str]]:
        where = ["--data", cache, "--out", str(out / name)]
        return {name: ["diversevit.py", "--dataset", dataset, *where, *flags]}

    found = {"tests": ["-m", "pytest", "-q", "extras/experiment/tests/test_devices.py"]}
    for dataset in data.COLLAGES:
        found |= command(dataset, dataset, "--device=cuda")
    for jobs in ("1", "4"):  # which of these is faster should be the default on a GPU
        found |= command(f"jobs-{jobs}", "shapes", "--device=cuda", "--seeds=4", "--jobs", jobs)
    found["benchmark"] = ["-m", "extras.benchmark", "--device", "cuda"]
    where = ["--data", cache, "--out", str(out), "--device=cuda", "--seeds", seeds]
    return found | {"paper": ["-m", "extras.studies", "paper", *where]}


def go_on(todo: dict[str, list[str]], out: Path, seconds: float) -> bool:
    """Run the pieces that have left no log in `out`. Says whether all are done."""
    out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    for name, words in todo.items():
        if (log := out / f"{name}.txt").exists():
            continue
        print("\n$ python", *words, flush=True)
        start = time.monotonic()
        try:
            done = subprocess.run(
                [sys.executable, *words], stdout=subprocess.PIPE, timeout=deadline - start
            )
        except subprocess.TimeoutExpired:
            return False
        report = done.stdout + f"This call took {time.monotonic() - start:.0f} s.\n".encode()
        print(report.decode(errors="replace"), end="")
        if done.returncode:
            sys.exit(f"The check {name!r} failed.")
        log.write_bytes(report)
    return True


def main(argv: Sequence[str] | None = None) -> None:
    defaults = argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=defaults)
    parser.add_argument("--data", default=data.CACHE, help="the folder with mnist-cifar.npz")
    parser.add_argument("--out", default="runs/gpu-checks", help="the folder for results")
    parser.add_argument("--seeds", default="10", help="how many seeds of the paper's setting")
    parser.add_argument("--minutes", type=float, default=0, help="stop after so many; 0 is never")
    args = parser.parse_args(argv)
    with terminal.plain_errors():
        devices.pick("cuda")
        out, seconds = Path(args.out), 60 * args.minutes or 1e6
        finished = go_on(pieces(args.data, out, args.seeds), out, seconds)
    print("\nAll checks are done." if finished else "\nTime is up. The same command goes on.")


if __name__ == "__main__":
    main()
