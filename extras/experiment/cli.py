"""The commands: `python diversevit.py` or `diversevit`, and `python data.py`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import diversevit as dv
from diversevit import data

from . import api, files
from .inputs import datasets
from .runs import given, store
from .runs.folder import Folder, other_settings
from .settings.config import LOOKING, MACHINE, OPTIONS, Config, Settings, flag
from .settings.flags import RULES, add_flag, main_parser, new_parser, path
from .settings.presets import configure
from .terminal import plain_errors
from .views import export, look, plots, reports, sheets

EXPORTING = {"export", "method", "rule"}
# The flags that say nothing of what is to be trained.
NO_TRAINING = MACHINE | LOOKING | EXPORTING | {"dataset", "seed", "seeds"}
NO_TRAINING |= {"plain", "bfloat16"}
SCORING = MACHINE | LOOKING - {"best_epoch"} | {"seed", "plain"}
SCORING |= {"model", "dataset", "correlation"}
CHOICE = (
    "To go on with it, add --resume. To print it, add --rules paper. "
    "To replace it, add --retrain"
)


def only(flags: Settings, allowed: set[str], where: str) -> None:
    for name in flags:
        if name not in allowed:
            raise data.InputError(f"{flag(name)} does not apply {where}")


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    flags = vars(main_parser().parse_args(argv))
    settings = {name: value for name, value in flags.items() if name in OPTIONS}
    with plain_errors():
        if not flags:
            dv.first_run()
        elif "model" in flags:
            with_model(flags, settings)
        elif "sweep" in flags:
            with_sweep(flags, settings)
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
        out = path(results["config"]["out"])
        reports.write_reports(out, results, config, images, model)
    print(api.table(results))
    print(f"L_Div is {results['runs'][0]['l_div']:.2g} on validation images.")
    print(f"\nresults.json and the reports are in {out}")


def with_sweep(flags: Settings, settings: Settings) -> None:
    only(flags, {*OPTIONS, "sweep"}, "to a sweep: give a cell's folder as --out")
    names = [name for name, _ in flags["sweep"]]
    for name in names:
        if names.count(name) > 1 or name in settings:
            raise data.InputError(f"{name} is swept, and given a second time")
    grid = dict(flags["sweep"])
    if "dataset" in grid:  # some settings apply only to some data sets
        settings["dataset"] = grid["dataset"][0]
    found = api.sweep(configure(**settings), grid, reuse=True)
    print(api.table(found))
    print(f"\nresults.csv, sweep.png and a folder for each cell are in {found.out}")


def with_run(flags: Settings, settings: Settings) -> None:
    only(flags, {*OPTIONS, *EXPORTING}, "without --model")
    if "export" in flags:
        files.refuse_existing(flags["export"])  # now, and not after hours of training
    else:
        only(flags, set(OPTIONS), "without --export")
    config = configure(**settings)
    out = config.out
    if asks_to_train(flags, config):
        results = api.run(config, reuse=True)
        print(api.table(results))
        settings = {x: results["config"][x] for x in ("select_by", "labels")}
        print(f"\n{where_it_is(out, settings, 'export' in flags)}")
        settings |= {x: getattr(config, x) for x in ("device", "plain")}
    elif "export" not in flags:
        print(api.table(api.run(config) if config.keep else look.look(config)))

    if "export" in flags:
        way = RULES[flags["rule"]] if "rule" in flags else ""
        method = flags.get("method", "")
        print(export.export(out, settings, flags["export"], method, way))


def asks_to_train(flags: Settings, config: Config) -> bool:
    """Flags that name no recipe never replace the run in --out."""
    stored = store.stored(path(config.out))
    looking = flags.keys() & (LOOKING - {"best_epoch"} | EXPORTING)
    if config.keep:
        return False
    if "out" not in flags or flags.keys() - NO_TRAINING:
        return True
    if looking and "dataset" not in flags:
        return False
    if not looking and "dataset" in flags:
        return True
    if not stored or repeats(stored, config):
        return True
    if looking:
        return False
    raise data.InputError(f"{config.out} holds a run of other settings. {CHOICE}")


def repeats(stored: store.Results, config: Config) -> bool:
    """Whether these are the settings that trained the folder."""
    if "model" in stored or stored["config"]["dataset"] != config.dataset:
        return False
    return not other_settings(stored, Folder.of(config, {}).config.settings())


def where_it_is(out: str, choice: Settings, exporting: bool) -> str:
    """`choice` is how this command's table chose heads."""
    first = store.read_results(out)["config"]
    other = []
    for name, value in choice.items():
        if value != first[name]:
            other += [flag(name), value]
    lines = [f"results.csv, the reports and the models are in {out}"]
    if other:
        lines.append("Those files choose heads as the folder's first command did.")
    if not exporting:
        lines.append(api.how_to_export(out, *other))
    return "\n".join(lines)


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
        print(dataset.source)
        for name in ("train", "val", "test"):
            for (y, a), members in getattr(dataset, name).groups().items():
                group = ", ".join([dataset.classes[y], *dataset.attributes[a : a + 1]])
                print(f"{name:<6}{len(members):>7,}  {group}")
        plots.write(picture, data.draw_groups(dataset))
        print(f"Wrote {picture}")
