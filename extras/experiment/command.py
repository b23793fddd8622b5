"""`python diversevit.py`, or `diversevit`: from flags to the experiment and its table."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from data import InputError
from extras.experiment import export, scoring
from extras.experiment.results import saved_config
from extras.experiment.run import run
from extras.experiment.settings import COLLAGES, OPTIONS, Config, Settings, configure, flag
from extras.experiment.table import table
from extras.experiment.terminal import plain_errors


def path(text: str) -> Path:
    return Path(text).expanduser()


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Train a ViT with and without L_Div on data with a shortcut, and prune it.",
        argument_default=argparse.SUPPRESS,
    )
    recipes = {name: configure(dataset=name) for name in (*COLLAGES, "waterbirds")}
    for name, option in OPTIONS.items():
        defaults = ["none" if option.default == "" else str(option.default)]
        defaults += [
            f"{getattr(recipe, name)} for {dataset}"
            for dataset, recipe in recipes.items()
            if getattr(recipe, name) != option.default and name not in ("dataset", "out")
        ]
        meaning = f"{option.metadata['help']} (default: {', '.join(defaults)})"
        if isinstance(option.default, bool):
            parser.add_argument(flag(name), help=meaning, action=argparse.BooleanOptionalAction)
        else:
            kind, among = type(option.default), option.metadata["among"]
            parser.add_argument(flag(name), help=meaning, type=kind, choices=among)
    add = parser.add_argument_group("trained models").add_argument
    add("--export", type=path, metavar="FILE", help="write a pruned model from the run in --out")
    add("--method", help="whose model to export (default: the best on validation data)")
    add("--rule", type=str.lower, choices=export.WAYS, help="whose heads (default: the same)")
    add("--model", type=path, metavar="FILE", help="score this on --dataset, or --predict with it")
    add("--predict", type=path, metavar="FOLDER", help="classify every image below this folder")
    add("--csv", type=path, metavar="FILE", help="for the answers (default: predictions.csv)")
    return parser


def only(flags: Settings, allowed: set[str], where: str) -> None:
    for name in sorted(flags.keys() - allowed):
        raise InputError(f"{flag(name)} does not apply {where}")


def with_model(flags: Settings, settings: Settings) -> None:
    if "predict" in flags:
        only(flags, {"model", "predict", "csv", "device", "keep"}, "to --predict")
        file = flags.get("csv", Path("predictions.csv"))
        print(export.predict(flags["model"], flags["predict"], file, Config(**settings)))
    elif "dataset" in flags:
        only(flags, {"model", *scoring.SETTINGS}, "to a given --model")
        results = scoring.score(flags["model"], configure(**settings))
        print(
            f"{table(results)}\nL_Div: {results['runs'][0]['l_div']:.2g} on 100 validation images."
        )
        print(f"\nresults.json and the pictures are in {results['config']['out']}")
    else:
        raise InputError("--model needs --dataset to be scored on, or --predict")


def main(argv: Sequence[str] | None = None) -> None:
    """The command. `argv` is a list of flags, such as ["--seeds", "3"]."""
    flags = vars(parser().parse_args(argv))
    settings = {name: value for name, value in flags.items() if name in OPTIONS}
    with plain_errors():
        if "model" in flags:
            return with_model(flags, settings)
        only(flags, {*OPTIONS, "export", "method", "rule"}, "without --model")
        if "export" not in flags:
            only(flags, set(OPTIONS), "without --export")
        config = configure(**settings)
        just_export = "export" in flags and "out" in flags and settings.keys() <= {"out", "seed"}
        if config.keep or just_export:  # the saved run knows its own recipe
            config = saved_config(config)
        if not just_export:
            print(table(run(config)))
            print(f"\nresults.json, report.png and the models are in {config.out}")
        if "export" in flags:
            print(
                export.export(
                    config, flags["export"], flags.get("method", ""), flags.get("rule", "")
                )
            )
