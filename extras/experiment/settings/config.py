"""The experiment's settings: the two files' own, and the tool's."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import diversevit as dv
from diversevit import CORRELATION, Recipe, ViTConfig, data

Settings = dict[str, Any]  # some of Config's fields, by name

LOSSES = ("eq6", "warm-up", "placebo", "on-data", "scores", "windows")
LAMBDAS = {"on-data": "lam_on_data", "scores": "lam_scores"}
FROM_IMAGES = ("image_size", "classes", "channels")
MODEL = [x.name for x in fields(ViTConfig) if x.name not in FROM_IMAGES]
# These change where the work is done, or what is shown of a trained model.
MACHINE = {"data", "out", "device", "jobs", "threads"}
CHOOSING = ("select_by", "labels")
LOOKING = {*CHOOSING, "keep", "rules"}
# And these change which models there are. None of the three kinds changes a model.
FREE = MACHINE | LOOKING | {"dataset", "seed", "seeds", "loss", "ceiling"}
FREE |= {"retrain", "resume"}

CHOICES = {
    "preset": ("mini", "quick", "brief", "strong", "complete", "paper"),
    "select_by": ("mean", "worst-group"),
    "rules": ("paper", "all"),
}
HIGHEST = {
    "seed": 2**31 - 1,
    "seeds": 10_000,
    "jobs": 256,
    "threads": 256,
    "image_size": 2048,
    "patch_size": 256,
    "dim": 4096,
    "depth": 64,
    "heads": 64,
    "head_dim": 1024,
    "epochs": 100_000,
}


@dataclass(frozen=True)
class Config(Recipe, ViTConfig):
    """An experiment. `configure` fills it in, and `--help` explains each field."""

    dataset: str = "shapes"
    preset: str = "quick"
    loss: str = "eq6"
    data: str = data.CACHE
    out: str = ""
    retrain: bool = False
    resume: bool = False
    seeds: int = 1
    device: str = "auto"
    jobs: int = 0
    threads: int = 0
    plain: bool = False
    bfloat16: bool = True
    correlation: float = CORRELATION
    image_size: int = 64  # type: ignore[assignment]
    crop: bool = False
    backbone: str = ""
    lam_on_data: float = 1.0
    lam_scores: float = 1.0
    labels: int = 16
    select_by: str = "mean"
    rules: str = "paper"
    keep: str = ""
    ceiling: bool = False
    # Not a setting: those that nobody asked for, which may still follow the data.
    unasked: tuple[tuple[str, Any], ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        data.plain_numbers(vars(self))
        vars(self).update({name: checked(name, vars(self)[name]) for name in OPTIONS})
        Recipe.__post_init__(self)
        ViTConfig.__post_init__(self)
        data.check_whole(1, vars(self), "seeds", "image_size", "labels")
        data.check_whole(0, vars(self), "jobs", "threads")
        data.check_up_to(1, vars(self), "correlation")
        data.check_up_to(float("inf"), vars(self), *LAMBDAS.values())
        for name, most in HIGHEST.items():
            if getattr(self, name) > most:
                raise data.InputError(f"{name} must be at most {most:,}")
        for name in self.losses:
            if name not in LOSSES:
                known = ", ".join(LOSSES)
                raise data.InputError(f"--loss takes {known} or none, not {name!r}")

    @property
    def losses(self) -> list[str]:
        names = self.loss.lower().replace("_", "-").replace(",", " ").split()
        return [name for name in dict.fromkeys(names) if name != "none"]

    @property
    def chosen(self) -> list[int]:
        """The heads that a person typed: "0,2" or "2 0"."""
        words = self.keep.strip("[]() ").replace(",", " ").split()
        heads = {int(word) for word in words if word.isdecimal()}
        if not words or len(heads) < len(words):
            wanted = "head numbers such as 0,2, each once"
            raise data.InputError(f"--keep takes {wanted}, not {self.keep!r}")
        return sorted(heads)

    @property
    def each_seed(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    @property
    def folder(self) -> Path:
        return Path(self.out).expanduser()

    def shape(self) -> ViTConfig:
        """The model, but for what is taken from the images."""
        return dv.ViTConfig(**{name: getattr(self, name) for name in MODEL})

    def settings(self) -> Settings:
        return {name: getattr(self, name) for name in OPTIONS}

    def asked(self) -> Settings:
        """Those that were given, to `configure` or later to `dataclasses.replace`."""
        settings = self.settings().items()
        return dict(item for item in settings if item not in self.unasked)


NO_OPTIONS = ("unasked", "classes", "channels")
OPTIONS = {x.name: x for x in fields(Config) if x.name not in NO_OPTIONS}
# The types that a setting is read as. A reader's own setting may also be None.
KINDS: dict[Any, type] = {kind: kind for kind in (str, int, float, bool)}
KINDS |= {kind | None: kind for kind in KINDS}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def choice_of(settings: Settings) -> Settings:
    """Those by which heads are chosen."""
    return {name: settings[name] for name in CHOOSING if name in settings}


def from_stored(settings: Settings) -> Config:
    """A field that an edit once added, and that is gone again, is left out."""
    return Config(**{name: x for name, x in settings.items() if name in OPTIONS})


def checked(name: str, value: Any) -> Any:
    """The value as the plain type of its setting, to be stored and compared."""
    kind = KINDS.get(OPTIONS[name].type)
    if kind is None or (value is None and kind != OPTIONS[name].type):
        return tuple(value) if isinstance(value, list) else value

    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif name == "keep" and isinstance(value, int):
        value = str(value)
    elif name in ("loss", "keep") and isinstance(value, list | tuple | set | range):
        value = ",".join(map(str, value))
    elif value is None and not OPTIONS[name].default:
        value = kind()

    is_number = isinstance(value, int | float)
    fits: dict[type, bool] = {
        str: isinstance(value, str),
        float: is_number,
        int: is_number and value % 1 == 0,
        bool: is_number and value in (0, 1),
    }
    if not fits[kind]:
        raise data.InputError(f"{name} must be of type {kind.__name__}, not {value!r}")
    if name in CHOICES and value not in CHOICES[name]:
        known = ", ".join(CHOICES[name])
        raise data.InputError(f"{name} must be one of {known}, not {value!r}")
    return kind(value)
