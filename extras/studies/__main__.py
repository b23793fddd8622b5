"""Train the runs that a study's file lacks, print its table, and draw its figure.

The project's own runs are in docs/results. Give --out to train them all anew.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

import data
from extras.experiment import store, terminal
from extras.studies import Record, figures, grids, summary, sweep

DOCS = Path(__file__).parents[2] / "docs"


class Study(NamedTuple):
    file: str  # studies that share a file share its runs
    grid: list[Record]
    seeds: range
    draw: Callable[[list[Record], list[Record]], Figure] | None = None


STUDIES = {
    "strong": Study("strong", grids.STRONG, range(10)),
    "strong-real": Study("strong", grids.STRONG_REAL, range(10)),
    "strong-tuning": Study("strong-tuning", grids.STRONG_TUNING, range(100, 103)),
    "finalists": Study("strong-tuning", grids.FINALISTS, range(100, 110)),
    "real-tuning": Study("strong-tuning", grids.REAL_TUNING, range(100, 102)),
    "long": Study("strong", grids.LONG, range(3)),
    "long-real": Study("strong", grids.LONG_REAL, range(3)),
    "longer-real": Study("strong", grids.LONGER_REAL, range(3)),
    "quick": Study("quick", grids.QUICK, range(5)),
    "complete": Study("strong", grids.COMPLETE, range(5)),
    "limits": Study("strong", grids.LIMITS, range(3)),
    "why": Study("strong", grids.WHY, range(10), figures.why),
    "strength": Study("strong", grids.STRENGTH, range(3), figures.strength),
    "layers": Study("quick", grids.LAYERS, range(10)),
    "search": Study("search", grids.SEARCH, range(100, 101), figures.search),
    "confirm": Study("confirm", grids.CONFIRM, range(10), figures.confirm),
    "tuning": Study("search", grids.TUNING, range(100, 101)),
    "linear": Study("linear", grids.LINEAR, range(3)),
    "lambda": Study("short", grids.LAMBDA, range(3), figures.lam),
    "place": Study("short", grids.LAMBDA, range(3), figures.place),
    "heads": Study("short", grids.HEADS, range(3), figures.heads),
    "correlation": Study("short", grids.CORRELATION, range(3), figures.correlation),
    "labels": Study("labels", grids.LABELS, range(10), figures.labels),
    "paper-small": Study("paper-small", grids.PAPER_SMALL, range(3)),
    "low-rate": Study("confirm", grids.LOW_RATE, range(3, 7)),
    "paper": Study("paper", grids.PAPER, range(10)),
    "waterbirds-tuning": Study("waterbirds-tuning", grids.WATERBIRDS_TUNING, range(100, 101)),
    "waterbirds": Study("waterbirds", grids.WATERBIRDS, range(5), figures.waterbirds),
    "waterbirds-on-data": Study("waterbirds", grids.WATERBIRDS_ON_DATA, range(3)),
}


def main(argv: Sequence[str] | None = None) -> None:
    defaults = argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=defaults)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--out", type=Path, default=DOCS, help="holds results/ and figures/")
    parser.add_argument("--data", default=data.CACHE, help="the folder for downloads and caches")
    parser.add_argument("--device", default="auto", help="cpu, cuda or mps")
    parser.add_argument("--seeds", type=int, help="how many, if not the study's own number")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, on one thread each")
    args = parser.parse_args(argv)
    if args.jobs < 1 or (args.seeds is not None and args.seeds < 1):
        parser.error("--jobs and --seeds must be at least 1")
    study = STUDIES[args.study]
    seeds = range(study.seeds.start, study.seeds.start + (args.seeds or len(study.seeds)))
    path = args.out.expanduser() / "results" / f"{study.file}.json"
    with terminal.plain_errors():
        sweep.complete(
            path, study.grid, seeds, {"data": args.data, "device": args.device}, args.jobs
        )
        runs = [r for r in sweep.read(path) if r["seed"] in seeds and r["settings"] in study.grid]
        print("; ".join(sorted({f"{run['data']} on {run['device']}" for run in runs})))
        print(summary.table(runs, study.grid))
        if study.draw:
            picture = args.out.expanduser() / "figures" / f"{args.study}.png"
            store.write_figure(picture, study.draw(runs, study.grid))
            print(f"Wrote {picture}")


if __name__ == "__main__":
    main()
