"""The flags of the commands, with their help."""

import argparse
import ast
from functools import partial
from pathlib import Path
from typing import Any

from diversevit import data

from .config import CHOICES, KINDS, LOSSES, OPTIONS, flag
from .presets import configure

HELP = {
    "what most people need": {
        "dataset": "shapes, mnist-cifar, waterbirds or a folder of images",
        "preset": f"the recipe that other flags change: {', '.join(CHOICES['preset'])}",
        "seeds": "how many seeds",
        "epochs": "passes over the images; a small folder gets 300 steps",
        "lr": "the highest learning rate",
        "lam": "lambda in Eq. 7; without eq6, of the other losses",
        "loss": f"what to train beside ERM, with commas: {', '.join(LOSSES)}; none",
        "sweep": "train for each of some values, as in lr=1e-3,1e-2; may be repeated",
        "out": "the folder for results",
        "export": "write a pruned model from the run",
    },
    "looking at a stored run": {
        "rules": "print the paper's way to choose heads, or all",
        "keep": "score these heads, such as 0,2",
        "select_by": "what a choice of heads maximises: mean or worst-group",
        "labels": "how many validation labels the rule `few` may ask for",
        "method": "whose model to export (default: the best on validation images)",
        "rule": "whose heads: all, sel, subset, factors, few, blind (as above)",
    },
    "using a model's file": {
        "model": "score this on --dataset, or --predict with it",
        "predict": "classify every image below this folder",
        "csv": "the file for the answers (default: predictions.csv)",
    },
    "the data": {
        "seed": "the first seed; it moves both data and weights",
        "data": "the folder for downloads and caches",
        "correlation": "how often a collage's shortcut gives the label",
        "image_size": "the side that a folder's images are resized to",
        "crop": "keep only the centre of a folder's images, undistorted",
        "augment": "mirror training images, and shift them up to 2 pixels",
    },
    "the model": {
        "backbone": "pretrained weights, of which only the last block trains",
        "patch_size": "the side of a patch",
        "stem": "embed patches with convolutions, and centre the pixels",
        "dim": "D, a token's channels",
        "depth": "how many blocks",
        "heads": "H, the heads of each block",
        "head_dim": "d, a head's channels",
        "mlp_dim": "the MLP's channels; 0 is twice D",
    },
    "training": {
        "batch_size": "images in a step",
        "decay": "weight decay; 0 is plain Adam",
        "schedule": "the rate's course: cycle, steps or constant",
        "warmup": "epochs in which every method's rate rises",
        "erm_lr": "a rate of ERM's own, as the preset `paper` has; 0 is --lr",
        "tuned_lr": "the rate of the control `ERM, tuned`; 0 leaves it out",
        "ceiling": "also train ERM on a collage with no shortcut",
        "best_epoch": "report each row's best epoch, by validation images",
    },
    "the losses": {
        "div_batch": "images of each batch that give gradients",
        "div_until": "the share of training in which the loss acts",
        "lam_on_data": "lambda for on-data",
        "lam_scores": "lambda for scores",
    },
    "the machine, and stored runs": {
        "device": "cpu, cuda or mps; auto takes the fastest",
        "jobs": "models trained side by side; 0 chooses",
        "threads": "the most threads for each, which change its rounding; 0 chooses",
        "bfloat16": "train the trunk in 16 bits on a CPU that has them",
        "plain": "take no short cut, and train as table_1 does",
        "retrain": "train anew, and keep the folder's old results aside",
        "resume": "reuse the folder's runs although the code or data has changed",
    },
}
MEANINGS = {name: text for group in HELP.values() for name, text in group.items()}
NO_FLAGS = ("mean", "std", "qkv_bias", "eps", "residual")
FLAGS = [name for name in OPTIONS if name not in NO_FLAGS]
FILES = {"export": "FILE", "model": "FILE", "predict": "FOLDER", "csv": "FILE"}
# The rules for --rule, and their names in results.json.
RULES = {x: x for x in ("all", "subset", "factors", "few", "blind", "chosen")}
RULES["sel"] = "head"


def path(text: str) -> Path:
    return Path(text).expanduser()


def value_of(name: str, text: str) -> Any:
    """From what is typed for a setting, to its value."""
    kind = KINDS.get(OPTIONS[name].type)
    if text.lower() == "none" and kind != OPTIONS[name].type:
        return None
    try:
        if kind and kind is not bool:
            return kind(text)
        return ast.literal_eval(text.capitalize())  # so that "true" is read too
    except (SyntaxError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is no value for {name}") from None


def swept(text: str) -> tuple[str, list[Any]]:
    """One --sweep, such as "lr=1e-3,1e-2"."""
    name, _, values = text.partition("=")
    name = name.strip(" -").replace("-", "_")
    if name not in FLAGS:
        raise argparse.ArgumentTypeError(f"there is no setting {name!r}")
    if not values:
        raise argparse.ArgumentTypeError(f"give values, as in {name}=A,B")
    return name, [value_of(name, value.strip()) for value in values.split(",")]


def defaults(name: str) -> str:
    """A setting's usual default, and that of each data set that has another."""
    if name in ("dataset", "out"):
        return {
            "dataset": "shapes; mnist-cifar for `paper`",
            "out": "runs/DATASET-PRESET-FLAGS",
        }[name]

    def on(dataset: str) -> str:
        return str(getattr(configure(dataset=dataset), name)) or "none"

    usual = on("a folder")
    others = [x for x in (*data.COLLAGES, "waterbirds") if on(x) != usual]
    return "; ".join([usual, *(f"{on(dataset)} for {dataset}" for dataset in others)])


def add_flag(group: argparse._ActionsContainer, name: str) -> None:
    meaning = MEANINGS.get(name, "see diversevit.py")
    if name in OPTIONS:
        meaning += f" (default: {defaults(name)})"
    add = partial(group.add_argument, flag(name), help=meaning)
    if name in FILES:
        add(type=path, metavar=FILES[name])
    elif name == "sweep":
        add(type=swept, action="append", metavar="NAME=A,B")
    elif name == "rule":
        add(type=str.lower, choices=RULES, metavar="X")
    elif name == "method":
        add(metavar="X")
    elif OPTIONS[name].type is bool:
        add(action=argparse.BooleanOptionalAction)
    else:
        add(type=partial(value_of, name), metavar="X")


def new_parser(description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        usage="%(prog)s [flags]",
        description=description,
        argument_default=argparse.SUPPRESS,
        formatter_class=partial(argparse.HelpFormatter, max_help_position=22),
    )


def main_parser() -> argparse.ArgumentParser:
    parser = new_parser("Train a ViT with and without L_Div, and prune it.")
    parser.epilog = "docs/reference.md has a table of the presets."
    added = [name for name in FLAGS if name not in MEANINGS]  # by a reader's edit
    for title, names in {**HELP, "your own settings": added}.items():
        group = parser.add_argument_group(title)
        for name in names:
            add_flag(group, name)
    return parser
