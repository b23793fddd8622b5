"""From the settings that someone gave, to all of them."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import diversevit as dv
from diversevit import data

from .config import FREE, LAMBDAS, MODEL, OPTIONS, Config, Settings, flag

LEAST_STEPS = 300  # for users' data, whatever its size

# What each changes in the two files' preset of that name, or else in their `quick`.
PRESETS: dict[str, Settings] = {
    "mini": dict(seeds=3),
    "brief": dict(epochs=3, lr=4e-3, lam=1.0),
    "strong": dict(loss="eq6,on-data", depth=1, batch_size=100, epochs=20, lam=1.0),
    "complete": dict(loss="eq6,windows", depth=1, heads=16, head_dim=8)
    | dict(div_batch=25, batch_size=100, lr=4e-3, epochs=6, augment=False),
}
# What a preset changes for one data set alone.
PRESETS_FOR: dict[tuple[str, str], Settings] = {
    ("strong", "shapes"): dict(correlation=0.99, epochs=12, augment=False)
    | dict(lr=4e-3, div_batch=50, lam=0.1),
    ("strong", "mnist-cifar"): dict(correlation=0.98, heads=8, lam=0.01),
    ("complete", "shapes"): dict(correlation=1.0),
    ("complete", "mnist-cifar"): dict(correlation=1.0),
}
WATERBIRDS: Settings = dict(backbone="facebook/dinov2-small", crop=True)
BACKBONE: Settings = dict(image_size=224, epochs=3, batch_size=64, lr=1e-4)
BACKBONE |= dict(div_batch=8, lam=0.01, lam_on_data=0.1)


def configure(**settings: Any) -> Config:
    """A preset's settings, changed by the data set, and then by `settings`."""
    for name in settings:
        if name not in OPTIONS:
            raise data.InputError(f"There is no setting {name!r}: --help lists them")
    asked = Config(**settings)
    given = {name: getattr(asked, name) for name in settings}
    dataset, name = dv.names_for(given.get("dataset", ""), given.get("preset", ""))

    shape, base = dv.settings_for(
        dataset, name if name in ("paper", "mini") else "quick"
    )
    recipe = {x: getattr(shape, x) for x in MODEL} | vars(base)
    if dataset == "waterbirds":
        recipe |= WATERBIRDS
    if dataset not in data.COLLAGES:
        recipe["augment"] = False  # a mirror image may belong to another class
        if (recipe | given).get("backbone"):
            recipe |= BACKBONE
    recipe |= PRESETS.get(name, {}) | PRESETS_FOR.get((name, dataset), {})
    if "lam" in given and "eq6" not in asked.losses:
        recipe |= {LAMBDAS[x]: asked.lam for x in asked.losses if x in LAMBDAS}
    recipe |= {"dataset": dataset, "preset": name}
    recipe["out"] = f"runs/{Path(dataset).resolve().name}-{name}"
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
    if config.dataset in data.COLLAGES:
        for name in ("backbone", "image_size", "crop"):
            applies[name] = "to folders and to waterbirds"
    else:
        for name in ("correlation", "ceiling"):
            applies[name] = "to shapes and mnist-cifar"
        if config.backbone:
            if config.preset != "quick":
                raise data.InputError(f"{config.preset} is no recipe for a backbone")
            for name in (*MODEL, "augment"):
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
