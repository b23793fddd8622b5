"""Make the experiment's models, save them, and load them again."""

import math
import threading
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import data
from diversevit import QUICK, ViT, ViTConfig
from extras.experiment import authors, devices, pretrained, store
from extras.experiment.controls import WindowedBlock
from extras.experiment.settings import MODEL_SETTINGS, Config

SEEDING = threading.RLock()  # new weights come from PyTorch's one generator, which threads share


class PrunedViT(ViT):
    """An exported model. Unless told otherwise, it answers with the heads in `keep`."""

    keep: list[int]
    crop: bool  # for `data.load_image`

    def features(self, images: Tensor, keep: Sequence[int] | None = None) -> Tensor:
        return super().features(images, self.keep if keep is None else keep)


def shape_for(config: Config, image: Sequence[int], classes: int) -> ViTConfig:
    """The ViT that trains from scratch on images of (channels, height, width)."""
    shape = {name: getattr(config, name) for name in MODEL_SETTINGS}
    shape |= {"mlp_dim": 2 * config.dim, "classes": classes}
    shape |= {"channels": image[0], "image_size": (image[1], image[2])}
    return replace(QUICK if config.stem else ViTConfig(), **shape)


def backbone(config: Config, classes: int = 2) -> ViT:
    """Without the last residual, as in the paper, nothing reaches the classifier past the heads."""
    size = (config.image_size, config.image_size)
    shape = {"image_size": size, "channels": 3, "classes": classes, "residual": False}
    model = ViT.from_pretrained(config.backbone, **shape)
    for weights in model.classifier.parameters():
        nn.init.zeros_(weights)  # or the pretrained heads would bend to suit a random classifier
    return model


def add_windows(model: ViT) -> None:
    model.last = WindowedBlock(model.last, model.config, math.prod(model.trunk.grid))


def build_model(config: Config, dataset: data.Dataset, windows: bool = False) -> ViT:
    """The untrained model. Every method gets the same one from the same seed."""
    classes = len(dataset.classes)
    with SEEDING:
        torch.manual_seed(config.seed)
        if config.backbone:
            model = backbone(config, classes)
        else:
            shape = shape_for(config, dataset.train.batch(slice(1)).shape[1:], classes)
            devices.check_size(shape, config, len(dataset.train))
            model = ViT(shape)
        if windows:
            add_windows(model)
    model.classes = dataset.classes
    return placed(model, config)


def save_model(path: Path, model: ViT, config: Config) -> None:
    about = {"model": asdict(model.config), "config": config.settings(), "classes": model.classes}
    store.write_checkpoint(path, weights=model.state_dict(), **about)


def read_model(path: Path) -> tuple[ViT, dict[str, Any]]:
    """A model on the CPU, and the settings that it was trained with, as far as they are known."""
    saved = store.read_checkpoint(path)
    with data.reading(path), SEEDING:
        saved = authors.converted(saved) if authors.is_theirs(saved) else saved
        saved = saved.get("pruned", saved)  # nested, so that no older program takes it unpruned
        if "model" not in saved:
            raise data.InputError(
                f"{path} is an unfinished run: repeat its command to finish it"
                if "optimizer" in saved
                else f"{path} holds weights, but neither DiverseViT's nor the paper's authors'"
            )
        model = (PrunedViT if "keep" in saved else ViT)(ViTConfig(**saved["model"]))
        if "last.windows" in saved["weights"]:
            add_windows(model)
        if saved["config"].get("backbone"):
            model.trunk = pretrained.CachedTrunk(model.config)
        if isinstance(model, PrunedViT):
            model.keep, model.crop = saved["keep"], saved["config"]["crop"]
        model.load_state_dict(saved["weights"])
        model.classes = saved["classes"]
    return model.eval(), saved["config"]


def load_model(path: str | Path) -> ViT:
    """A model that was saved, exported or published by the paper's authors, ready to classify."""
    return read_model(Path(path).expanduser())[0]


def placed(model: ViT, config: Config) -> ViT:
    device = devices.pick_device(config.device)
    devices.suit(model, device)
    return model.to(device)
