"""The experiment's settings: their meanings, presets and limits. Each is a flag."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import data
from data import InputError
from diversevit import QUICK, RECIPES, Recipe

Settings = dict[str, Any]  # some of Config's fields, by name

COLLAGES = tuple(RECIPES)
LOSSES = ("eq6", "on-data", "place", "scores", "windows")
WEIGHTS = {"on-data": "lam_on_data", "place": "lam_place", "scores": "lam_scores"}  # their λ
MODEL_SETTINGS = ("patch_size", "stem", "dim", "depth", "heads", "head_dim")
# These change which runs are made, or where, or how their heads are chosen; not what is trained.
FREE = {"dataset", "data", "out", "seed", "seeds", "device", "jobs", "threads", "retrain", "loss"}
FREE |= {"ceiling", "keep", "select_by", "labels", "best_epoch"}
LEAST_STEPS = 300  # for users' data, whatever its size

PRESETS: dict[str, Settings] = {
    "quick": {},
    "brief": dict(epochs=3, lr=4e-3, lam=1.0),
    "strong": dict(loss="eq6,on-data", depth=1, batch_size=100, epochs=20, lam=1.0),
    "complete": dict(loss="eq6,place,windows", depth=1, heads=16, head_dim=8, div_batch=25)
    | dict(batch_size=100, lr=4e-3, epochs=6, augment=False),
    "paper": dict(patch_size=4, stem=False, depth=6, heads=4, head_dim=64, augment=False)
    | dict(epochs=100, batch_size=80, lr=1e-3, decay=0.0, schedule="steps", lam=6.25, div_batch=80)
    | dict(best_epoch=True),
}
# What a preset changes for one data set alone.
PRESETS_FOR: dict[tuple[str, str], Settings] = {
    ("strong", "shapes"): dict(correlation=0.99, epochs=12, augment=False)
    | dict(lr=4e-3, div_batch=50, lam=0.1),
    ("strong", "mnist-cifar"): dict(correlation=0.98, heads=8, lam=0.01),
    ("complete", "shapes"): dict(correlation=1.0),
    ("complete", "mnist-cifar"): dict(correlation=1.0),
}
WATERBIRDS = dict(backbone="facebook/dinov2-small", crop=True)
FOLDER = dict(augment=False)  # a mirror image may belong to another class
BACKBONE: Settings = dict(image_size=224, epochs=3, batch_size=64, lr=1e-4, div_batch=8)
BACKBONE |= dict(lam=0.01, lam_on_data=0.1)

ANY = 2**31 - 1


def option(default: Any, meaning: str, within: Any = None, *, among: Any = None) -> Any:
    return field(default=default, metadata={"help": meaning, "within": within, "among": among})


@dataclass(frozen=True)
class Config(Recipe):
    """The experiment. `configure` fills in a preset."""

    dataset: str = option("shapes", "shapes (synthetic), mnist-cifar, waterbirds or a folder")
    preset: str = option("quick", "the recipe that other flags change", among=list(PRESETS))
    loss: str = option("eq6", f"what to train beside ERM, with commas: {', '.join(LOSSES)}; none")
    data: str = option(data.CACHE, "the folder for downloads and caches")
    out: str = option("", "the folder for results; if none, runs/DATASET-PRESET-FLAGS")
    retrain: bool = option(False, "train anew, and keep the folder's old results aside")
    seed: int = option(Recipe.seed, "the first seed; it moves both data and weights", (0, ANY))
    seeds: int = option(1, "how many seeds", (1, 10_000))
    device: str = option("auto", "cpu, cuda or mps; auto takes the fastest there is")
    jobs: int = option(0, "models trained side by side; 0 fills a CPU's cores", (0, 256))
    threads: int = option(0, "threads for each; 0 is one, or half the cores if it is big", (0, 256))
    correlation: float = option(0.9, "how often a collage's easy cue agrees with the label")
    image_size: int = option(64, "the side that a folder's images are resized to", (1, 2048))
    crop: bool = option(False, "keep only the centre of a folder's images, undistorted")
    backbone: str = option("", "pretrained weights, of which only the last block trains")
    patch_size: int = option(QUICK.patch_size, "the side of a patch", (1, 256))
    stem: bool = option(QUICK.stem, "embed patches with convolutions, and centre the pixels")
    dim: int = option(QUICK.dim, "D, a token's channels; the MLP has twice as many", (1, 4096))
    depth: int = option(QUICK.depth, "how many blocks", (1, 64))
    heads: int = option(QUICK.heads, "H, the heads of each block", (1, 64))
    head_dim: int = option(QUICK.head_dim, "d, a head's channels", (1, 1024))
    epochs: int = option(Recipe.epochs, "passes over the training images", (1, 100_000))
    batch_size: int = option(Recipe.batch_size, "images in a step", (2, ANY))
    lr: float = option(Recipe.lr, "AdamW's highest learning rate", (0, ANY))
    erm_lr: float = option(0.0, "another rate for ERM, as the paper has; 0 is --lr", (0, ANY))
    decay: float = option(Recipe.decay, "weight decay; 0 is plain Adam", (0, ANY))
    schedule: str = option(Recipe.schedule, "the rate's course", among=["cycle", "steps"])
    augment: bool = option(Recipe.augment, "mirror training images, and shift them up to 2 pixels")
    lam: float = option(Recipe.lam, "lambda in Eq. 7; without eq6, of the other losses", (0, ANY))
    lam_on_data: float = option(1.0, "lambda for on-data", (0, ANY))
    lam_place: float = option(10.0, "lambda for place", (0, ANY))
    lam_scores: float = option(1.0, "lambda for scores", (0, ANY))
    div_batch: int = option(Recipe.div_batch, "images of each batch that give gradients", (1, ANY))
    layers: str = option("last", "the attention layers that Eq. 6 acts on", among=["last", "all"])
    bfloat16: bool = option(True, "train the trunk in 16 bits on a CPU that has them")
    best_epoch: bool = option(False, "also score the epoch that is best on validation data")
    labels: int = option(16, "how many validation labels `few` may ask for", (1, ANY))
    select_by: str = option("mean", "what Sel and subset maximise", among=["mean", "worst-group"])
    keep: str = option("", "heads such as 0,2 to score on the saved models, without training")
    ceiling: bool = option(False, "also train ERM at correlation 0.5, which has no shortcut")
    # Not a flag: the settings that nobody asked for, which may still follow the data.
    filled_in: tuple[tuple[str, Any], ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in OPTIONS:
            object.__setattr__(self, name, checked(name, getattr(self, name)))
        if unknown := [name for name in self.losses if name not in LOSSES]:
            raise InputError(f"--loss takes {', '.join(LOSSES)} or none, not {unknown[0]!r}")

    @property
    def losses(self) -> list[str]:
        names = self.loss.lower().replace("_", "-").replace(",", " ").split()
        return [name for name in dict.fromkeys(names) if name != "none"]

    @property
    def chosen(self) -> tuple[int, ...]:
        """The heads that a person typed: "0,2" or "2 0"."""
        words = self.keep.strip("[]() ").replace(",", " ").split()
        if not words or not all(word.isdecimal() for word in words):
            raise InputError(f"--keep takes head numbers such as 0,2, not {self.keep!r}")
        return tuple(sorted({int(word) for word in words}))

    def settings(self) -> Settings:
        return {name: getattr(self, name) for name in OPTIONS}

    def asked(self) -> Settings:
        """The settings that someone gave, to `configure` or later to `dataclasses.replace`."""
        return dict(item for item in self.settings().items() if item not in self.filled_in)


OPTIONS = {option.name: option for option in fields(Config) if option.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(name: str, value: Any) -> Any:
    """The value as the plain type of its setting, so that it can be stored and compared."""
    kind: Any = type(OPTIONS[name].default)
    limits = OPTIONS[name].metadata
    value = value.item() if hasattr(value, "item") else value  # NumPy's and PyTorch's numbers
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif name in ("loss", "keep") and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    elif value is None and not OPTIONS[name].default:
        value = kind()
    if not isinstance(value, str if kind is str else int | float):
        raise InputError(f"{flag(name)} must be of type {kind.__name__}, not {value!r}")
    if limits["within"] and not limits["within"][0] <= value <= limits["within"][1]:
        least, most = limits["within"]
        raise InputError(f"{flag(name)} must be from {least} to {most:,}, not {value}")
    if limits["among"] and value not in limits["among"]:
        raise InputError(f"{flag(name)} must be one of {', '.join(limits['among'])}, not {value}")
    if kind is not float and kind(value) != value:
        raise InputError(f"{flag(name)} must be of type {kind.__name__}, not {value!r}")
    return kind(value)


def configure(**settings: Any) -> Config:
    """The quick recipe, changed to suit the data set, then by the preset, then by `settings`."""
    asked = Config(**settings)
    given = {name: getattr(asked, name) for name in settings if name in OPTIONS}
    recipe: Settings = {"out": default_out(asked, given, settings)}
    recipe |= vars(RECIPES[asked.dataset]) if asked.dataset in COLLAGES else FOLDER
    recipe |= WATERBIRDS if asked.dataset == "waterbirds" else {}
    recipe |= BACKBONE if (recipe | given).get("backbone") else {}
    recipe |= PRESETS[asked.preset] | PRESETS_FOR.get((asked.preset, asked.dataset), {})
    config = Config(**recipe | given)
    refuse_unused(config, given)
    if "lam" in given and "eq6" not in config.losses:
        weights: Settings = {WEIGHTS[x]: config.lam for x in config.losses if x in WEIGHTS}
        config = replace(config, **weights | given)
    filled_in = tuple(item for item in config.settings().items() if item[0] not in given)
    return replace(config, filled_in=filled_in)


def default_out(asked: Config, given: Settings, as_typed: Settings) -> str:
    """A folder of its own for each recipe: runs/shapes-quick, runs/shapes-quick-lam3.0."""

    def named(values: Settings, without: set[str]) -> str:
        words = [Path(asked.dataset).resolve().name, asked.preset]
        for name in sorted(given.keys() - {"preset", *without}):
            if isinstance(values[name], bool):
                words.append(name if values[name] else f"no-{name}")
            else:
                words.append(f"{name}{Path(str(values[name])).name}")
        return "runs/" + "-".join(words)

    # Format 1's first folders were also named after the choice of heads, and `lam=3` was "lam3".
    older = named(as_typed, FREE - {"select_by", "labels"})
    return older if Path(older, "results.json").exists() else named(given, FREE)


def refuse_unused(config: Config, given: Settings) -> None:
    """A setting that would change nothing is a misunderstanding, and its results would mislead."""
    unused: dict[str, str] = {}
    if config.dataset in COLLAGES:
        unused |= dict.fromkeys(["backbone", "image_size", "crop"], "to folders and to waterbirds")
    else:
        unused |= dict.fromkeys(["correlation", "ceiling"], "to shapes and mnist-cifar")
        if config.backbone and config.preset != "quick":
            raise InputError(
                f"--preset {config.preset} trains from scratch, and is no recipe for a backbone"
            )
        if config.backbone:
            unused |= dict.fromkeys([*MODEL_SETTINGS, "augment", "layers"], "without a backbone")
    unused |= {lam: f"to --loss {x}" for x, lam in WEIGHTS.items() if x not in config.losses}
    unused |= {} if "eq6" in config.losses else {"layers": "to --loss eq6"}
    for name, where in unused.items():
        if name in given:
            raise InputError(f"{flag(name)} applies only {where}")


def for_own_data(config: Config, dataset: data.Dataset) -> Config:
    """The settings for a data set that was handed to `run`, in place of those for `shapes`."""
    asked = config.asked()
    for name in ("correlation", "ceiling", "backbone", "image_size", "crop"):
        if config.filled_in and name in asked:
            raise InputError(f"{flag(name)} does not apply to a data set in memory")
    if "dataset" in asked:  # then its recipe is wanted
        return config
    name = re.sub(r"\W+", "-", dataset.source.split(" (")[0])[:40]
    return configure(**asked, dataset=f"{name}-{dataset.digest[:6]}")


def enough_steps(config: Config, n: int) -> Config:
    """For n training images of a user's own: smaller batches and more epochs, unless given."""
    if config.dataset in (*COLLAGES, "waterbirds"):
        return config
    asked = config.asked()
    B = asked.get("batch_size", min(config.batch_size, max(8, n // 10)))
    epochs = asked.get("epochs", max(config.epochs, math.ceil(LEAST_STEPS / max(n // B, 1))))
    return replace(config, batch_size=B, epochs=epochs)
