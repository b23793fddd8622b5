"""Print a study's stored runs or, with --out, train it anew."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from diversevit import data

from ..experiment import terminal
from ..experiment.runs import sweep
from ..experiment.settings.flags import path
from . import study
from .catalogue import STORED, STUDIES


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("study", help=f"{', '.join(STUDIES)}; or a .json file of a study or a sweep")
    add("--out", type=path, help="train, and keep the runs in this folder")
    add("--data", default=data.CACHE, help="the folder for downloads and caches")
    add("--device", default="auto", help="cpu, cuda or mps (default: the fastest)")
    add("--seed", type=int, help="the first seed, if not the study's own")
    add("--seeds", type=int, help="how many, if not the study's own number")
    add("--jobs", type=int, default=0, help="models at a time (default: it chooses)")
    args = parser.parse_args(argv)
    name = args.study
    file = Path(name) if name.endswith(".json") else STORED / f"{name}.json"
    if name not in STUDIES and (args.out or not file.exists()):
        parser.error(f"there is no {name}. The studies are {', '.join(STUDIES)}")
    chosen = STUDIES.get(name, study.Study([]))

    with terminal.plain_errors():
        if args.out:
            seeds = None
            if args.seed is not None or args.seeds is not None:
                own = chosen.parts[0].seeds
                first = own[0] if args.seed is None else args.seed
                count = len(own) if args.seeds is None else args.seeds
                data.check_whole(1, {"seeds": count}, "seeds")
                seeds = range(first, first + count)
            machine = {x: getattr(args, x) for x in ("data", "device", "jobs")}
            records = study.train(chosen, args.out / name, machine, seeds)
            sweep.write(
                args.out / f"{name}.json", sweep.Sweep(args.out, records=records)
            )
        elif not file.exists():
            sys.exit(f"{name} has no stored runs yet. --out FOLDER trains it")
        else:
            records = sweep.read(file).records
            print("Stored runs. --out FOLDER trains a study anew.")
        print(study.table(chosen, records))


if __name__ == "__main__":
    main()
