"""The commands: `python diversevit.py` or `diversevit`, and `python data.py`."""

import argparse
import ast
import importlib
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType

from diversevit import data

from . import datasets, models, plots, run, store
from .config import FLAGS, KINDS, OPTIONS, Config, Settings, configure, flag
from .table import WAYS, table
from .terminal import command, note, plain_errors

RULES = {way.replace("head", "sel"): way for way in WAYS if "epoch" not in way}
READING = {"out", "seed", "keep", "select_by", "labels", "rules", "best_epoch", "device", "data"}
SCORING = READING - {"best_epoch"} | {"model", "dataset", "correlation"}
PRESETS = """The presets: mini is the paper's recipe in miniature, with the control. quick is a
shallower model, trained the modern way, and brief is three epochs of it. In strong the shortcut
nearly always holds, and in complete always. paper is the authors' model and schedule."""


def path(text: str) -> Path:
    return Path(text).expanduser()


def parser(description: str, names: Iterable[str]) -> argparse.ArgumentParser:
    """A flag for each of these settings, with its default for each data set."""
    parser = argparse.ArgumentParser(description=description, argument_default=argparse.SUPPRESS)
    recipes = {name: configure(**with_preset({"dataset": name})) for name in data.COLLAGES}
    recipes |= {"waterbirds": configure(dataset="waterbirds")}
    for name in names:
        option, kind = OPTIONS[name], KINDS[name]
        defaults = ["none" if option.default == "" else str(option.default)]
        defaults += [
            f"{getattr(recipe, name)} for {dataset}"
            for dataset, recipe in recipes.items()
            if getattr(recipe, name) != option.default and name not in ("dataset", "out")
        ]
        meaning = option.metadata.get("help", "see diversevit.py")
        meaning += f" (default: {', '.join(defaults)})"
        if kind is bool:
            parser.add_argument(flag(name), help=meaning, action=argparse.BooleanOptionalAction)
        else:
            kind = kind if kind in (int, float, str) else ast.literal_eval
            among = option.metadata.get("among")
            parser.add_argument(flag(name), help=meaning, type=kind, choices=among)
    return parser


def main_parser() -> argparse.ArgumentParser:
    found = parser("Train a ViT with and without L_Div on a shortcut, and prune it.", FLAGS)
    found.epilog = PRESETS
    add = found.add_argument_group("trained models").add_argument
    add("--export", type=path, metavar="FILE", help="write a pruned model from the run in --out")
    add("--method", help="whose model to export (default: the best on validation data)")
    add("--rule", type=str.lower, choices=RULES, help="whose heads (default: the same)")
    add("--model", type=path, metavar="FILE", help="score this on --dataset, or --predict with it")
    add("--predict", type=path, metavar="FOLDER", help="classify every image below this folder")
    add("--csv", type=path, metavar="FILE", help="for the answers (default: predictions.csv)")
    return found


def with_preset(settings: Settings) -> Settings:
    """On `shapes`, the command's own default is the paper in miniature."""
    on_shapes = settings.get("dataset", "shapes") == "shapes"
    return {"preset": "mini"} | settings if on_shapes else settings


def only(flags: Settings, allowed: set[str], where: str) -> None:
    for name in sorted(flags.keys() - allowed):
        raise data.InputError(f"{flag(name)} does not apply {where}")


def with_model(flags: Settings, settings: Settings) -> None:
    if "predict" in flags:
        only(flags, {"model", "predict", "csv", "device", "keep"}, "to --predict")
        file = flags.get("csv", Path("predictions.csv"))
        print(models.predict(flags["model"], flags["predict"], file, Config(**settings)))
    elif "dataset" in flags:
        only(flags, SCORING, "to a given --model")
        results = run.score(flags["model"], configure(**settings))
        print(f"{table(results)}\nL_Div is {results['runs'][0]['l_div']:.2g} on validation images.")
        print(f"\nresults.json and the reports are in {results['config']['out']}")
    else:
        raise data.InputError("--model needs --dataset to be scored on, or --predict")


def main(argv: Sequence[str] | None = None) -> None:
    """The command. `argv` is a list of flags, such as ["--seeds", "3"]."""
    flags = vars(main_parser().parse_args(argv))
    settings = {name: value for name, value in flags.items() if name in OPTIONS}
    with plain_errors():
        if "model" in flags:
            return with_model(flags, settings)
        only(flags, {*OPTIONS, "export", "method", "rule"}, "without --model")
        if "export" in flags:
            store.refuse_existing(flags["export"])  # now, and not after hours of training
        else:
            only(flags, set(OPTIONS), "without --export")
        reading = "export" in flags and "out" in flags and settings.keys() <= READING
        # A folder that is read or resumed knows its own recipe.
        stored = "out" in flags and path(f"{flags['out']}/results.json").exists()
        stored = stored and (reading or "keep" in flags or flags.get("resume", False))
        config = configure(**settings if stored else with_preset(settings))
        if not reading:
            results = run.run(config, reuse=True)
            print(f"{table(results)}\n\n{what_next(config.out, 'export' in flags)}")
        elif settings.keys() - {"out", "seed", "device", "data"}:
            print(table(results := run.look(config)))
        else:
            results = for_export(config)
        if "export" in flags:
            seed, way = settings.get("seed", results["config"]["seed"]), flags.get("rule", "")
            choice = flags.get("method", ""), RULES[way] if way else "chosen" * bool(config.keep)
            print(models.export(results, path(config.out), seed, flags["export"], *choice))


def for_export(config: Config) -> store.Results:
    """The stored results. Heads that were chosen by plain accuracy are chosen again."""
    run.as_stored(config)
    results = store.read_results(path(config.out))
    if any("plain" in record["selection"] for record in results["runs"]):
        try:
            return run.look(config)
        except data.InputError as error:
            note(f"these heads were chosen by plain accuracy, and cannot be chosen again: {error}")
    return results


def what_next(out: str, exporting: bool) -> str:
    names = (f"pruned{f'-{i}' * (i > 1)}.pt" for i in itertools.count(1))
    name = next(name for name in names if not Path(name).exists())
    export = f"\nTo take the best model away: {command('--out', out, '--export', name)}"
    return f"results.json, the reports and the models are in {out}" + export * (not exporting)


def samples(argv: Sequence[str] | None = None) -> None:
    """Build a data set's cache, and draw samples of each group with their counts."""
    options = parser(samples.__doc__ or "", ["dataset", "data", "correlation", "seed"])
    options.add_argument("--out", type=path, default="runs", help="for samples.png (default: runs)")
    flags = vars(options.parse_args(argv))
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


def exercises() -> ModuleType:
    """The exercises' `check` and `ready`, under one name in a clone and when installed."""
    return importlib.import_module("..exercises.checks", __package__)
