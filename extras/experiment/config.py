"""The experiment's settings: their meanings, presets and limits. Each is read once, here."""

import math
import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import diversevit as dv
from diversevit import QUICK, Recipe, ViTConfig, data

Settings = dict[str, Any]  # some of Config's fields, by name

LOSSES = ("eq6", "on-data", "place", "scores", "windows")
WEIGHTS = {"on-data": "lam_on_data", "place": "lam_place", "scores": "lam_scores"}  # their λ
MODEL = [name for name in vars(QUICK) if name not in ("image_size", "classes", "channels")]
# These change which runs are made, or where, or how their heads are chosen; not what is trained.
FREE = {"dataset", "data", "out", "seed", "seeds", "device", "jobs", "threads", "loss", "ceiling"}
FREE |= {"retrain", "resume", "keep", "select_by", "labels", "best_epoch", "rules"}
LEAST_STEPS = 300  # for users' data, whatever its size
ANY = 2**31 - 1


def of(shape: ViTConfig, recipe: Recipe) -> Settings:
    return {name: getattr(shape, name) for name in MODEL} | vars(recipe)


PRESETS: dict[str, Settings] = {
    "mini": of(dv.MINI, dv.MINI_RECIPE) | dict(seeds=3),
    "quick": {},
    "brief": dict(epochs=3, lr=4e-3, lam=1.0),
    "strong": dict(loss="eq6,on-data", depth=1, batch_size=100, epochs=20, lam=1.0),
    "complete": dict(loss="eq6,place,windows", depth=1, heads=16, head_dim=8, div_batch=25)
    | dict(batch_size=100, lr=4e-3, epochs=6, augment=False),
    "paper": of(ViTConfig(), dv.PLAIN_ADAM)
    | dict(epochs=100, batch_size=80, div_batch=80, best_epoch=True),
}
# What a preset changes for one data set alone.
PRESETS_FOR: dict[tuple[str, str], Settings] = {
    ("mini", "mnist-cifar"): dict(stem=False, depth=3, epochs=12, lr=3e-3),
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
BACKBONE: Settings = dict(image_size=224, epochs=3, batch_size=64, lr=1e-4, div_batch=8)
BACKBONE |= dict(lam=0.01, lam_on_data=0.1)


def option(default: Any, meaning: str, within: Any = None, *, among: Any = None) -> Any:
    return field(default=default, metadata={"help": meaning, "within": within, "among": among})


@dataclass(frozen=True)
class Config(Recipe, ViTConfig):
    """The experiment. It inherits every field of the two files, and `configure` fills it in."""

    dataset: str = option("shapes", f"{', '.join(data.COLLAGES)}, waterbirds or a folder")
    preset: str = option("quick", "the recipe that other flags change", among=list(PRESETS))
    loss: str = option("eq6", f"what to train beside ERM, with commas: {', '.join(LOSSES)}; none")
    data: str = option(data.CACHE, "the folder for downloads and caches")
    out: str = option("", "the folder for results; if none, runs/DATASET-PRESET-FLAGS")
    retrain: bool = option(False, "train anew, and keep the folder's old results aside")
    resume: bool = option(False, "reuse the folder's runs although the code or data has changed")
    seed: int = option(Recipe.seed, "the first seed; it moves both data and weights", (0, ANY))
    seeds: int = option(1, "how many seeds", (1, 10_000))
    device: str = option("auto", "cpu, cuda or mps; auto takes the fastest there is")
    jobs: int = option(0, "models trained side by side; 0 fills a CPU's cores", (0, 256))
    threads: int = option(0, "threads for each, which change its rounding; 0 chooses", (0, 256))
    correlation: float = option(0.9, "how often a collage's easy cue agrees with the label", (0, 1))
    image_size: Any = option(64, "the side that a folder's images are resized to", (1, 2048))
    crop: bool = option(False, "keep only the centre of a folder's images, undistorted")
    backbone: str = option("", "pretrained weights, of which only the last block trains")
    patch_size: int = option(QUICK.patch_size, "the side of a patch", (1, 256))
    stem: bool = option(QUICK.stem, "embed patches with convolutions, and centre the pixels")
    dim: int = option(QUICK.dim, "D, a token's channels; the MLP grows with it", (1, 4096))
    depth: int = option(QUICK.depth, "how many blocks", (1, 64))
    heads: int = option(QUICK.heads, "H, the heads of each block", (1, 64))
    head_dim: int = option(QUICK.head_dim, "d, a head's channels", (1, 1024))
    epochs: int = option(Recipe.epochs, "passes; a small folder gets 300 steps", (1, 100_000))
    batch_size: int = option(Recipe.batch_size, "images in a step", (2, ANY))
    lr: float = option(Recipe.lr, "AdamW's highest learning rate", (0, ANY))
    erm_lr: float = option(0.0, "another rate for ERM, as the paper has; 0 is --lr", (0, ANY))
    decay: float = option(Recipe.decay, "weight decay; 0 is plain Adam", (0, ANY))
    schedule: str = option(Recipe.schedule, "the rate's course: cycle, steps or constant")
    warmup: float = option(Recipe.warmup, "epochs in which every method's rate rises", (0, ANY))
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
    select_by: str = option("mean", "what a choice maximises", among=["mean", "worst-group"])
    rules: str = option("paper", "the ways to choose heads to print", among=["paper", "all"])
    keep: str = option("", "heads such as 0,2 to score on the saved models, without training")
    ceiling: bool = option(False, "also train ERM at correlation 0.5, which has no shortcut")
    # Not a setting: those that nobody asked for, which may still follow the data.
    filled_in: tuple[tuple[str, Any], ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in OPTIONS:
            object.__setattr__(self, name, checked(name, getattr(self, name)))
        if unknown := [name for name in self.losses if name not in LOSSES]:
            raise data.InputError(f"--loss takes {', '.join(LOSSES)} or none, not {unknown[0]!r}")
        try:  # the two files know the schedules, and a reader may add one
            dv.learning_rate(self, 0)
        except KeyError:
            raise data.InputError(f"--schedule {self.schedule} is not in learning_rate") from None

    @property
    def losses(self) -> list[str]:
        names = self.loss.lower().replace("_", "-").replace(",", " ").split()
        return [name for name in dict.fromkeys(names) if name != "none"]

    @property
    def chosen(self) -> tuple[int, ...]:
        """The heads that a person typed: "0,2" or "2 0"."""
        words = self.keep.strip("[]() ").replace(",", " ").split()
        heads = {int(word) for word in words if word.isdecimal()}
        if not words or len(heads) < len(words):
            wanted = "head numbers such as 0,2, each once"
            raise data.InputError(f"--keep takes {wanted}, not {self.keep!r}")
        return tuple(sorted(heads))

    def settings(self) -> Settings:
        return {name: getattr(self, name) for name in OPTIONS}

    def asked(self) -> Settings:
        """The settings that someone gave, to `configure` or later to `dataclasses.replace`."""
        return dict(item for item in self.settings().items() if item not in self.filled_in)


OPTIONS = {x.name: x for x in fields(Config) if x.name not in ("filled_in", "classes", "channels")}
KINDS = {name: type(x.default) if x.type is Any else x.type for name, x in OPTIONS.items()}
FLAGS = [name for name in OPTIONS if name not in ("mean", "std", "qkv_bias", "eps", "residual")]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(name: str, value: Any) -> Any:
    """The value as the plain type of its setting, so that it can be stored and compared."""
    kind: Any = KINDS[name]
    within, among = (OPTIONS[name].metadata.get(limit) for limit in ("within", "among"))
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and PyTorch's numbers
    if kind not in (str, int, float, bool):
        return tuple(value) if isinstance(value, list) else value
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif name in ("loss", "keep") and isinstance(value, list | tuple | set | range | int):
        value = str(value) if isinstance(value, int) else ",".join(map(str, value))
    elif value is None and not OPTIONS[name].default:
        value = kind()
    fits = isinstance(value, str if kind is str else int | float)
    if fits and within and not within[0] <= value <= within[1]:
        raise data.InputError(
            f"{flag(name)} must be from {within[0]} to {within[1]:,}, not {value}"
        )
    if not fits or (kind is not float and kind(value) != value):
        raise data.InputError(f"{flag(name)} must be of type {kind.__name__}, not {value!r}")
    if among and value not in among:
        raise data.InputError(f"{flag(name)} must be one of {', '.join(among)}, not {value}")
    return kind(value)


def configure(**settings: Any) -> Config:
    """The quick recipe, changed to suit the data set, then by the preset, then by `settings`."""
    for name in settings.keys() - OPTIONS.keys():
        raise data.InputError(f"There is no setting {name!r}: `diversevit --help` lists them")
    asked = Config(**settings)
    given = {name: getattr(asked, name) for name in settings}
    recipe = of(QUICK, Recipe()) | DATASETS.get(asked.dataset, {})
    if asked.dataset not in data.COLLAGES:  # a mirror image may belong to another class
        recipe |= {"augment": False} | (BACKBONE if (recipe | given).get("backbone") else {})
    for_dataset = PRESETS_FOR.get((asked.preset, asked.dataset), {})
    recipe |= PRESETS[asked.preset] | for_dataset
    recipe["mlp_dim"] = max(recipe["mlp_dim"] * (recipe | given)["dim"] // recipe["dim"], 1)
    if (stem := (for_dataset | given).get("stem")) is not None:
        recipe |= {x: getattr(QUICK if stem else ViTConfig, x) for x in ("mean", "std")}
    if "lam" in given and "eq6" not in asked.losses:
        recipe |= {WEIGHTS[name]: asked.lam for name in asked.losses if name in WEIGHTS}
    recipe["out"] = default_out(asked, given)
    config = Config(**recipe | given)
    refuse_unused(config, given)
    filled_in = tuple(item for item in config.settings().items() if item[0] not in given)
    return replace(config, filled_in=filled_in)


def default_out(asked: Config, given: Settings) -> str:
    """A folder of its own for each recipe: runs/shapes-quick, runs/shapes-quick-lam3.0."""
    words = [Path(asked.dataset).resolve().name, asked.preset]
    for name in sorted(given.keys() - {"preset", *FREE}):
        if isinstance(given[name], bool):
            words.append(name if given[name] else f"no-{name}")
        else:
            words.append(f"{name}{Path(str(given[name])).name}")
    return "runs/" + "-".join(words)


def refuse_unused(config: Config, given: Settings) -> None:
    """A setting that would change nothing is a misunderstanding, and its results would mislead."""
    unused = {lam: f"to --loss {x}" for x, lam in WEIGHTS.items() if x not in config.losses}
    unused |= {} if "eq6" in config.losses else {"layers": "to --loss eq6"}
    if config.dataset in data.COLLAGES:
        unused |= dict.fromkeys(["backbone", "image_size", "crop"], "to folders and to waterbirds")
    else:
        unused |= dict.fromkeys(["correlation", "ceiling"], "to shapes and mnist-cifar")
        if config.backbone and config.preset != "quick":
            raise data.InputError(f"--preset {config.preset} is no recipe for a backbone")
        if config.backbone:
            unused |= dict.fromkeys([*MODEL, "augment", "layers"], "without a backbone")
    for name, where in unused.items():
        if name in given:
            raise data.InputError(f"{flag(name)} applies only {where}")


def for_own_data(config: Config, name: str) -> Config:
    """The settings for a data set that was handed to `run`, in place of those for `shapes`."""
    asked = config.asked()
    for setting in ("correlation", "ceiling", "backbone", "image_size", "crop"):
        if config.filled_in and setting in asked:
            raise data.InputError(f"{flag(setting)} does not apply to a data set in memory")
    return config if "dataset" in asked else configure(**asked, dataset=name)


def enough_steps(config: Config, n: int) -> Config:
    """For n training images of a user's own: smaller batches and more epochs, unless given."""
    if config.dataset in (*data.COLLAGES, "waterbirds"):
        return config
    asked = config.asked()
    B = asked.get("batch_size", min(config.batch_size, max(8, n // 10)))
    epochs = asked.get("epochs", max(config.epochs, math.ceil(LEAST_STEPS / max(n // B, 1))))
    return replace(config, batch_size=B, epochs=epochs)
