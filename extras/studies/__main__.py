"""Print a study's stored runs or, with --out, train it anew through the command's own runner."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diversevit import data

from ..experiment import models, plots, run, store, terminal
from ..experiment.config import Settings, configure
from . import paper, probes, records
from .records import Record, Study

STORED = Path(__file__).parents[2] / "docs/results"

MINI: Settings = dict(dataset="shapes", preset="mini")
REAL: Settings = dict(dataset="mnist-cifar")


def miniature(mini: Settings, hours: float, **lower: Any) -> Study:
    """Div against two simpler cures for ERM's stall: a warm-up, and a lower rate."""
    slow = mini | lower
    others = {"the control": (mini, "erm-warmup"), f"ERM at {lower['lr']}": (slow, "erm")}
    pairs = [
        (f"Div - {name}, {heads}", (mini, "div", way), (*other, way))
        for name, other in others.items()
        for way, heads in (("all", "all heads"), ("head", "Sel"))
    ]
    for x in ("erm", "div", "erm-warmup"):
        pairs.append((f"Sel adds to {x}", (mini, x, "head"), (mini, x, "all")))
    return Study([mini, slow], range(10), hours, tuple(pairs))


TRIED: list[Settings] = [{}, dict(epochs=4), dict(dim=32), dict(epochs=8)]
TRIED += [dict(epochs=8, **x) for x in (dict(patch_size=12), dict(patch_size=16), dict(dim=32))]
TRIED += [dict(epochs=8, patch_size=12, dim=32), dict(epochs=4, div_batch=64)]
TRIED += [dict(epochs=3, batch_size=32)]
TRIED += [
    dict(epochs=6, head_dim=32, div_batch=64),
    dict(epochs=7, dim=32, head_dim=32, div_batch=64),
]
NO_STEM = REAL | dict(stem=False, schedule="constant", best_epoch=True, batch_size=80, div_batch=80)
TRIED += [NO_STEM | dict(patch_size=16, depth=6, epochs=25, lr=1e-3)]
TRIED += [NO_STEM | dict(patch_size=8, depth=3, epochs=20, lr=lr) for lr in (1e-3, 3e-3)]
TRIED += [REAL | dict(epochs=epochs) for epochs in (8, 12, 20)]

STRONG: Settings = dict(dataset="shapes", preset="strong", loss="eq6,on-data,scores")
SAME_TIME = STRONG | dict(lr=2e-3, div_batch=10, epochs=24, loss="none")  # at ERM's best rate
STRONG_PAIRS = (
    ("on-data - ERM in its time", (STRONG, "on-data", "head"), (SAME_TIME, "erm", "head")),
)
LONG = STRONG | REAL | dict(epochs=120, loss="on-data")
COMPLETE = REAL | dict(preset="complete")
BIRDS: Settings = dict(dataset="waterbirds", loss="eq6,on-data")

STUDIES = {
    "mini": miniature(MINI, 0.5, lr=3e-4, loss="none"),
    "mini-real": miniature(MINI | REAL, 1.5, lr=1e-3),
    "mini-tuning": Study([MINI | change for change in TRIED], range(100, 108), 6),
    "paper": paper.STUDY,
    # In its stored runs, augmentation wraps shifted pixels round. The code pads with black.
    "quick": Study([REAL | dict(ceiling=True)], range(10), 1),
    "factors": Study([REAL], range(3), 0.2, probe=probes.with_fewer_labels),
    "strong": Study([STRONG, SAME_TIME, STRONG | REAL, LONG], range(10), 7, STRONG_PAIRS),
    "complete": Study([COMPLETE, COMPLETE | dict(dataset="shapes", depth=2)], range(5), 0.6),
    "waterbirds": Study([BIRDS], range(5), 2.2, probe=probes.with_fewer_labels),
}


def record_of(study: Study, settings: Settings, results: store.Results, found: Any) -> Record:
    """Tuning seeds keep no test figure, so that none can sway a choice."""
    seed, rows = found["seed"], dict(found["rows"])
    if study.probe:
        config = run.as_stored(configure(out=results["config"]["out"], seed=seed))
        model = models.load_model(store.model_file(Path(config.out), seed, found["method"]))
        rows |= study.probe(model, run.Images(config, None, model).first, seed)
    columns = ["val"] if seed >= records.FIRST_TUNING_SEED else ["id", "ood", "worst_group"]
    figures: Settings = {
        f"{way}.{x}": round(row[x], 2) for way, row in rows.items() for x in columns
    }
    figures |= {f"{way}.epoch": row["epoch"] for way, row in rows.items() if "epoch" in row}
    for curve in ("l_erm", "val", "rank") if study.draw else ():
        figures[curve] = [round(epoch[curve], 4) for epoch in found["history"]]
    made = (
        f"{results['data']['source']} on {found['device']}, {found['made_with']['the precision']}"
    )
    return Record(settings=settings, method=found["method"], seed=seed, made=made, figures=figures)


def train(name: str, out: Path, seeds: range, machine: Settings) -> list[Record]:
    """The runner goes on after a stop. The study's file is written after each of its calls."""
    study, found = STUDIES[name], dict[tuple[str, str, int], Record]()
    hours = study.hours * len(seeds) / len(study.seeds)
    print(f"From the start, this takes about {hours:.1f} hours of one core.", file=sys.stderr)
    for settings in study.grid:
        folder = out / name / Path(configure(**settings).out).name
        config = configure(**settings | machine, out=folder, seed=seeds[0], seeds=len(seeds))
        results = run.run(config, reuse=True)
        for each in results["runs"] + results["ceilings"]:
            if each["seed"] in seeds:
                key = folder.name, each["method"], each["seed"]
                found[key] = record_of(study, records.recipe(settings), results, each)
        records.write(out / f"{name}.json", found.values())
    if study.draw:
        plots.write(out / f"{name}.png", study.draw([*found.values()]))
    return [*found.values()]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help=f"{', '.join(STUDIES)}; or a study's .json file to print")
    parser.add_argument("--out", type=Path, help="train, and keep the runs in this folder")
    parser.add_argument("--data", default=data.CACHE, help="the folder for downloads and caches")
    parser.add_argument("--device", default="auto", help="cpu, cuda or mps (default: the fastest)")
    parser.add_argument("--seed", type=int, help="the first seed, if not the study's own")
    parser.add_argument("--seeds", type=int, help="how many, if not the study's own number")
    parser.add_argument("--jobs", type=int, default=0, help="models at a time (default: all cores)")
    args = parser.parse_args(argv)
    study, file = STUDIES.get(args.study), Path(args.study)
    if not study and (args.out or file.suffix != ".json"):
        parser.error(f"the studies are {', '.join(STUDIES)}")
    with terminal.plain_errors():
        if study and args.out:
            first = study.seeds[0] if args.seed is None else args.seed
            seeds = range(first, first + configure(seeds=args.seeds or len(study.seeds)).seeds)
            machine = {name: getattr(args, name) for name in ("data", "device", "jobs")}
            found = train(args.study, args.out.expanduser(), seeds, machine)
        else:
            found = records.read(STORED / f"{args.study}.json" if study else file)
            print("Stored runs, made with the code of their day. --out FOLDER trains them anew.")
        print(records.table(found, study.pairs if study else ()))


if __name__ == "__main__":
    main()
