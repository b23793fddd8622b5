"""Which models an experiment compares, and the images that they share."""

import functools
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

import diversevit as dv
from diversevit import ViT, ViTConfig, data

from .. import edits
from ..files import weights_digest
from ..inputs import datasets
from ..methods.losses import OURS, Loss
from ..settings.config import FREE, LAMBDAS, LOSSES, Config
from . import devices

Penalties = Mapping[str, Callable[..., Tensor] | Loss]
TITLES = {"erm": "ERM", "div": "Div", "erm-tuned": "ERM, tuned"}
TITLES |= {"erm-warmup": "ERM + warm-up", "ceiling": "Ceiling"}
TAKEN = (*TITLES, *LOSSES, "model", "place")  # which stored runs may hold


class Method(NamedTuple):
    name: str  # in files
    title: str  # in tables
    config: Config  # with its own λ, rate and seed
    loss: Loss | None = None  # None is Eq. 7 as the paper has it
    own: bool = False  # a user's penalty

    @property
    def key(self) -> tuple[int, str]:
        return self.config.seed, self.name

    def identity(self) -> str:
        """The same for two methods that would train the same model."""
        idle = FREE - {"seed", "dataset"} | {"erm_lr", "tuned_lr", *LAMBDAS.values()}
        if self.config.lam == 0:
            idle |= {"div_batch", "div_until"}
        settings = {k: v for k, v in self.config.settings().items() if k not in idle}
        return repr([self.name, settings])


def methods(config: Config, own: Penalties, classes: int = 2) -> list[Method]:
    """Those of the two files, then ours, then the user's."""
    found: list[Method] = []
    for title, recipe in dv.methods(config).items():
        name = "-".join(re.findall(r"[\w.]+", title.lower()))
        if name in [method.name for method in found]:
            raise data.InputError(
                f"Two methods would be stored as {name!r}: rename one"
            )
        if name != "div" or "eq6" in config.losses:
            found.append(Method(name, title, replace(config, **vars(recipe))))
    erm = replace(found[0].config, lam=0)

    for name in config.losses:
        if name == "warm-up":
            warm = replace(erm, lr=config.lr, warmup=config.warmup or config.epochs / 5)
            found.append(Method("erm-warmup", TITLES["erm-warmup"], warm))
        elif name == "placebo":
            found.append(Method(name, name, config))
        elif name in OURS:
            lam = getattr(config, LAMBDAS[name]) if name in LAMBDAS else 0
            found.append(Method(name, name, replace(config, lam=lam), OURS[name]))

    if not isinstance(own, Mapping):
        raise data.InputError('Give each loss a name: losses={"mine": penalty}')
    for name, given in own.items():
        check_name(name, [*TAKEN, *(method.name for method in found)])
        if not callable(given) and not isinstance(given, Loss):
            problem = f"must be a function, not {given!r:.40}"
            raise data.InputError(f"The loss {name!r} {problem}")
        loss = given if isinstance(given, Loss) else Loss(given)
        lam = config.lam if loss.lam is None else loss.lam
        found.append(Method(name, name, replace(config, lam=lam), loss, own=True))

    if config.ceiling:
        no_shortcut = replace(erm, correlation=1 / classes)
        found.append(Method("ceiling", TITLES["ceiling"], no_shortcut))
    return found


def check_name(name: str, taken: list[str]) -> None:
    pattern = r"\w[\w .=+-]{0,39}(?<!\.partial)"
    if not isinstance(name, str) or not re.fullmatch(pattern, name):
        advice = "use up to 40 letters, digits, -_.=+"
        raise data.InputError(f"{name!r} will name files: {advice}")
    if name.casefold() in [other.casefold() for other in taken]:
        raise data.InputError(f"The name {name!r} is taken: give your loss another")


class Images:
    """An experiment's data: one data set, or a collage for each seed."""

    def __init__(
        self,
        config: Config,
        given: data.Dataset | None = None,
        backbone: ViT | None = None,
        size: tuple[int, int] | None = None,
    ) -> None:
        """A `backbone` gives tokens in place of pixels. `size` is a stored model's."""
        self.backbone = backbone
        self.weights = weights_digest(backbone)
        self.in_memory = given is not None
        self.collage = not given and config.dataset in data.COLLAGES
        self.lock = threading.RLock()
        self.digests: dict[object, str] = {}
        load = functools.partial(
            datasets.load,
            config.dataset,
            config.data,
            image_size=size or config.image_size,
            crop=config.crop,
            trunk=backbone.trunk if backbone else None,
        )
        self.given: dict[int, data.Dataset] = {}  # collages that are made, by seed
        self.load = functools.lru_cache(maxsize=3)(load)
        self.first = given or self.load(
            correlation=config.correlation, seed=config.seed
        )

    def shape(self, config: Config) -> ViTConfig:
        """Of the model that takes them."""
        if self.backbone:
            return self.backbone.config
        return dv.shape_for(self.first, config.shape())

    def of(self, config: Config) -> data.Dataset:
        if not self.collage:
            return self.first
        if config.seed in self.given:
            return self.given[config.seed]
        with self.lock:
            return self.load(correlation=config.correlation, seed=config.seed)

    def made_with(self, config: Config) -> dict[str, str]:
        key = (config.correlation, config.seed) if self.collage else None
        with self.lock:
            if key not in self.digests:
                self.digests[key] = datasets.digest(self.of(config))
        return {
            "the code": self.code,
            "the data": self.digests[key],
            "the pretrained weights": self.weights,
            "the precision": devices.precision(config),
        }

    @functools.cached_property
    def code(self) -> str:
        return edits.code_digest()
