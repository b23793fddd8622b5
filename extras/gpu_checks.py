"""Everything that needs a CUDA device, in order: tests, both commands, benchmark, Table 1."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from diversevit import data


def timed(*words: str) -> float:
    print("\n$ python", *words, flush=True)
    start = time.perf_counter()
    if subprocess.run([sys.executable, *words], check=False).returncode:
        sys.exit("That check failed.")
    return time.perf_counter() - start


def main() -> None:
    defaults = argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=defaults)
    parser.add_argument("--data", default=data.CACHE, help="the folder with mnist-cifar.npz")
    parser.add_argument("--out", default="runs/gpu-checks", help="the folder for results")
    parser.add_argument("--seeds", default="10", help="how many seeds of the paper's setting")
    args = parser.parse_args()
    with data.plain_errors():
        data.pick_device("cuda")

    timed("-m", "pytest", "-q", "test_diversevit.py")
    for dataset in data.COLLAGES:
        seconds = {}
        for device in ("cuda", "cpu"):
            out = Path(args.out, f"{dataset}-{device}")
            flags = ["--dataset", dataset, "--data", args.data, "--device", device]
            timed("diversevit.py", *flags, "--out", str(out))
            seconds[device] = sum(run["seconds"] for run in data.read_results(out)["runs"])
        print(f"\nTraining took {seconds['cuda']:.0f} s on CUDA, {seconds['cpu']:.0f} s on the CPU")
    timed("-m", "extras.benchmark", "--device", "cuda")
    flags = ["--data", args.data, "--device", "cuda", "--seeds", args.seeds, "--out", args.out]
    timed("-m", "extras.studies", "paper", *flags)


if __name__ == "__main__":
    main()
