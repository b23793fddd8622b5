"""From the settings that someone gave, to all of them."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import diversevit as dv
from diversevit import Recipe, ViTConfig, data

from .config import FREE, LAMBDAS, MODEL, OPTIONS, Config, Settings, flag

LEAST_STEPS = 300  # for users' data, whatever its size


def of(shape: ViTConfig, recipe: Recipe) -> Settings:
    return {name: getattr(shape, name) for name in MODEL} | vars(recipe)


PAPER_RECIPE = Recipe(
    epochs=100,
    batch_size=80,
    lr=1e-3,
    decay=0.0,
    schedule="steps",
    augment=False,
    lam=6.25,
    div_batch=80,
)


def preset(name: str) -> Settings:
    """What it changes in `quick`. The two files are read now: they may be reloaded."""
    presets: dict[str, Settings] = {
        "mini": of(dv.MINI_MODEL, dv.MINI_RECIPE) | dict(seeds=3),
        "quick": {},
        "brief": dict(epochs=3, lr=4e-3, lam=1.0),
        "strong": dict(loss="eq6,on-data", depth=1, batch_size=100, epochs=20, lam=1.0),
        "complete": dict(loss="eq6,place,windows", depth=1, heads=16, head_dim=8)
        | dict(div_batch=25, batch_size=100, lr=4e-3, epochs=6, augment=False),
        "paper": of(ViTConfig(), PAPER_RECIPE) | dict(best_epoch=True),
    }
    return presets[name]


# What a preset changes for one data set alone.
PRESETS_FOR: dict[tuple[str, str], Settings] = {
    ("strong", "shapes"): dict(correlation=0.99, epochs=12, augment=False)
    | dict(lr=4e-3, div_batch=50, lam=0.1),
    ("strong", "mnist-cifar"): dict(correlation=0.98, heads=8, lam=0.01),
    ("complete", "shapes"): dict(correlation=1.0),
    ("complete", "mnist-cifar"): dict(correlation=1.0),
}
DATASETS: dict[str, Settings] = {
    "shapes": dict(epochs=5, batch_size=64),
    "waterbirds": dict(backbone="facebook/dinov2-small", crop=True),
}
BACKBONE: Settings = dict(image_size=224, epochs=3, batch_size=64, lr=1e-4)
BACKBONE |= dict(div_batch=8, lam=0.01, lam_on_data=0.1)


def configure(**settings: Any) -> Config:
    """The quick recipe, changed by the data set, by the preset, then by `settings`.

    The preset is `mini` on `shapes`, and `quick` elsewhere.
    """
    for name in settings:
        if name not in OPTIONS:
            raise data.InputError(f"There is no setting {name!r}: --help lists them")
    asked = Config(**settings)
    given = {name: getattr(asked, name) for name in settings}
    name = given.get("preset", "mini" if asked.dataset == "shapes" else "quick")

    recipe = of(dv.QUICK_MODEL, dv.QUICK_RECIPE) | DATASETS.get(asked.dataset, {})
    if asked.dataset not in data.COLLAGES:
        recipe["augment"] = False  # a mirror image may belong to another class
        if (recipe | given).get("backbone"):
            recipe |= BACKBONE
    recipe |= preset(name) | PRESETS_FOR.get((name, asked.dataset), {})
    if "lam" in given and "eq6" not in asked.losses:
        recipe |= {LAMBDAS[x]: asked.lam for x in asked.losses if x in LAMBDAS}
    recipe["preset"] = name
    recipe["out"] = f"runs/{Path(asked.dataset).resolve().name}-{name}"
    for setting in sorted(given.keys() - {"preset", *FREE}):
        recipe["out"] += "-" + word(setting, given[setting])

    config = Config(**recipe | given)
    refuse_unused(config, given)
    unasked = [item for item in config.settings().items() if item[0] not in given]
    return replace(config, unasked=tuple(unasked))


def word(name: str, value: object) -> str:
    """A setting in a folder's name, such as lam3.0 or no-augment."""
    if isinstance(value, bool):
        return name if value else f"no-{name}"
    return f"{name}{Path(str(value)).name}"


def refuse_unused(config: Config, given: Settings) -> None:
    """A setting that would change nothing is a misunderstanding, and would mislead."""
    applies = {}
    for loss, lam in LAMBDAS.items():
        if loss not in config.losses:
            applies[lam] = f"to --loss {loss}"
    if "eq6" not in config.losses:
        applies["layers"] = "to --loss eq6"
    if config.dataset in data.COLLAGES:
        for name in ("backbone", "image_size", "crop"):
            applies[name] = "to folders and to waterbirds"
    else:
        for name in ("correlation", "ceiling"):
            applies[name] = "to shapes and mnist-cifar"
        if config.backbone:
            if config.preset != "quick":
                raise data.InputError(f"{config.preset} is no recipe for a backbone")
            for name in (*MODEL, "augment", "layers"):
                applies[name] = "without a backbone"
    for name, where in applies.items():
        if name in given:
            raise data.InputError(f"{flag(name)} applies only {where}")


def for_own_data(config: Config, name: str) -> Config:
    """The settings for a data set handed to `run`, in place of those for `shapes`."""
    asked = config.asked()
    for setting in ("correlation", "ceiling", "backbone", "image_size", "crop"):
        if config.unasked and setting in asked:
            raise data.InputError(f"{setting} does not apply to a data set in memory")
    return configure(**{"dataset": name} | asked) if config.unasked else config


def enough_steps(config: Config, n: int) -> Config:
    """For n training images of a user's own: smaller batches and more epochs."""
    if config.dataset in (*data.COLLAGES, "waterbirds"):
        return config
    asked = config.asked()
    B = asked.get("batch_size", min(config.batch_size, max(8, n // 10)))
    needed = math.ceil(LEAST_STEPS / max(n // B, 1))
    epochs = asked.get("epochs", max(config.epochs, needed))
    return replace(config, batch_size=B, epochs=epochs)
