"""The commands: `python diversevit.py` or `diversevit`, and `python data.py`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import diversevit as dv
from diversevit import data

from . import api, edits, files
from .inputs import datasets
from .runs import given, store, sweep
from .runs.folder import Folder, other_settings
from .settings.config import (
    LOOKING,
    MACHINE,
    OPTIONS,
    Config,
    Settings,
    choice_of,
    flag,
)
from .settings.flags import RULES, add_flag, main_parser, new_parser, path
from .settings.presets import configure
from .terminal import plain_errors
from .views import export, look, plots, reports, sheets

EXPORTING = {"export", "method", "rule"}
# The flags that say nothing of what is to be trained.
NO_TRAINING = MACHINE | LOOKING | EXPORTING | {"dataset", "seed", "seeds"}
NO_TRAINING |= {"plain", "bfloat16", "best_epoch"}
SCORING = MACHINE | LOOKING | {"seed", "plain"}
SCORING |= {"model", "dataset", "correlation"}
CHOICE = (
    "To go on with it, add --resume. To print it, add --rules paper. "
    "To replace it, add --retrain"
)


def only(flags: Settings, allowed: set[str], where: str) -> None:
    for name in flags:
        if name not in allowed:
            raise data.InputError(f"{flag(name)} does not apply {where}")


def main(argv: Sequence[str] | None, text: str | None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    flags = vars(main_parser().parse_args(argv))
    settings = {name: value for name, value in flags.items() if name in OPTIONS}
    with plain_errors():
        edits.refuse_stale(text)
        file = path(flags.get("out", "")) / store.SWEEP
        held = sweep.read(file) if "out" in flags and file.exists() else None
        if not flags:
            dv.first_run()
        elif "model" in flags:
            with_model(flags, settings)
        elif "sweep" in flags or held:
            with_sweep(flags, settings, held)
        else:
            with_run(flags, settings)


def with_model(flags: Settings, settings: Settings) -> None:
    if "predict" in flags:
        allowed = {"model", "predict", "csv", "device", "keep", "plain"}
        only(flags, allowed, "to --predict")
        file = flags.get("csv", Path("predictions.csv"))
        print(
            sheets.predict(flags["model"], flags["predict"], file, Config(**settings))
        )
        return
    if "dataset" not in flags:
        raise data.InputError("--model needs --dataset to be scored on, or --predict")
    only(flags, SCORING, "to a given --model")
    config = configure(**settings)
    with given.scored(flags["model"], config) as (results, images, model):
        reports.write_reports(results, config, images, model)
    print(api.table(results))
    print(f"\nresults.json and the reports are in {results['config']['out']}")


def names_a_recipe(flags: Settings) -> bool:
    """A command that does not never replaces the models in its --out."""
    return "out" not in flags or bool(flags.keys() - NO_TRAINING - {"sweep"})


def with_sweep(flags: Settings, settings: Settings, held: sweep.Sweep | None) -> None:
    where = "to a sweep: give --sweep, or a cell's folder as --out"
    only(flags, {*OPTIONS, "sweep"}, where)
    if held and ("sweep" not in flags or not names_a_recipe(flags)):
        if "sweep" not in flags or (held.records and flags.keys() & LOOKING):
            only(flags, NO_TRAINING - LOOKING | {"sweep", "rules"}, where)
            print(api.table(held, flags.get("rules", "")))
            print("\nNothing was trained: this is the sweep as it was last finished.")
            return
        own = Path(configure(**held.recipe).dataset).name
        if Path(flags.get("dataset", own)).name == own:
            settings = held.recipe | settings
    names = [name for name, _ in flags["sweep"]]
    for name in names:
        if names.count(name) > 1 or name in flags:
            raise data.InputError(f"{name} is swept, and given a second time")
    grid = dict(flags["sweep"])
    if "dataset" in grid:  # some settings apply only to some data sets
        settings["dataset"] = grid["dataset"][0]
    found = api.sweep(configure(**settings), grid, reuse=True)
    print(api.table(found, flags.get("rules", "")))
    print(f"\nresults.csv, sweep.png and a folder for each cell are in {found.out}")


def with_run(flags: Settings, settings: Settings) -> None:
    only(flags, {*OPTIONS, *EXPORTING}, "without --model")
    if "export" in flags:
        files.refuse_existing(flags["export"])  # now, and not after hours of training
    else:
        only(flags, set(OPTIONS), "without --export")
    config = configure(**settings)
    out = config.out
    if trains(flags, config):
        results = api.run(config, reuse=True)
        print(api.table(results))
        print(f"\nresults.csv, the reports and the models are in {out}")
        # An export is to choose as this command's table did.
        settings = choice_of(results["config"])
        stored = store.read_results(out)["config"]
        words = []
        for name, value in settings.items():
            if value != stored[name]:
                words += [flag(name), value]
        if "export" not in flags:
            print(api.how_to_export(results, out, *words))
        settings |= {x: flags[x] for x in ("device", "plain", "seed") if x in flags}
    elif "export" not in flags:
        print(api.table(api.run(config) if config.keep else look.look(config)))

    if "export" in flags:
        way = RULES[flags["rule"]] if "rule" in flags else ""
        method = flags.get("method", "")
        print(export.export(out, settings, flags["export"], method, way))


def trains(flags: Settings, config: Config) -> bool:
    """Or else the command only looks at the run in its --out."""
    looking = bool(flags.keys() & (LOOKING | EXPORTING))
    if config.keep or names_a_recipe(flags):
        return not config.keep
    if looking != ("dataset" in flags):
        return not looking
    stored = store.stored(config.folder)
    if not stored:
        return True
    same = "model" not in stored and stored["config"]["dataset"] == config.dataset
    if same and not other_settings(stored, Folder.of(config, {}).config.settings()):
        return True
    if looking:
        return False
    raise data.InputError(f"{config.out} holds a run of other settings. {CHOICE}")


def samples(argv: Sequence[str] | None = None) -> None:
    parser = new_parser("Build a data set's cache, and draw samples of each group.")
    for name in ("dataset", "data", "correlation", "seed"):
        add_flag(parser, name)
    meaning = "the folder for samples.png (default: runs)"
    parser.add_argument("--out", type=path, default="runs", help=meaning)
    flags = vars(parser.parse_args(argv))
    picture = flags.pop("out") / "samples.png"
    with plain_errors():
        configure(**flags)  # which refuses those that do not apply
        dataset = datasets.load(**flags)
        lines = [["split", "images", "group"]]
        for name in ("train", "val", "test"):
            for (y, a), members in getattr(dataset, name).groups().items():
                group = ", ".join([dataset.classes[y], *dataset.attributes[a : a + 1]])
                lines.append([name, f"{len(members):,}", group])
        print(f"{dataset.source}\n\n{data.markdown(lines)}\n")
        plots.write(picture, data.draw_groups(dataset))
        print(f"Wrote {picture}")
