"""Make the experiment's models, save and load them, export one, and classify files with it."""

import csv
import io
import pickle
import random
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from diversevit import Keep, Seen, ViT, ViTConfig, data

from . import devices, fast, images, listing, losses, pretrained, store, table
from .config import MODEL, Config
from .terminal import as_text, refuse, some

SEEDING = threading.RLock()  # new weights come from PyTorch's one generator, which threads share


class LoadedViT(ViT):
    """A stored model. An exported one answers with the heads in `keep`, unless told otherwise."""

    keep: list[int] | None = None
    crop = False  # for `data.load_image`

    def forward(self, images: Tensor, keep: Keep = None, seen: Seen = None) -> Tensor:
        if self.config.channels == 1 and images.ndim == 4 and images.shape[1] == 3:
            images = (images * images.new_tensor(pretrained.LUMA).view(3, 1, 1)).sum(1, True)
        return super().forward(images, self.keep if keep is None else keep, seen)


def generators() -> bytes:
    return pickle.dumps([torch.get_rng_state().tolist(), np.random.get_state(), random.getstate()])


def shape_for(config: Config, image: tuple[int, ...], classes: int) -> ViTConfig:
    """The ViT that trains from scratch on images of (channels, height, width)."""
    shape = {name: getattr(config, name) for name in MODEL}
    return ViTConfig((image[1], image[2]), channels=image[0], classes=classes, **shape)


def backbone(config: Config, classes: int = 2) -> ViT:
    """Without the last residual, as in the paper, nothing reaches the classifier past the heads."""
    shape = {"image_size": config.image_size, "channels": 3, "classes": classes, "residual": False}
    with SEEDING:
        model = pretrained.from_pretrained(config.backbone, **shape)
    for weights in model.classifier.parameters():
        nn.init.zeros_(weights)  # or the pretrained heads would bend to suit a random classifier
    model.trunk.requires_grad_(False)
    return devices.placed(model, config.device)


def is_pretrained(model: ViT | None) -> bool:
    return model is not None and isinstance(model.trunk, pretrained.CachedTrunk)


def build(method: losses.Method, dataset: data.Dataset) -> ViT:
    """The untrained model. Every method gets the same one from the same seed."""
    config, classes = method.config, len(dataset.classes)
    with SEEDING:
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(config.seed)
        if config.backbone:
            model = backbone(config, classes)
        else:
            shape = shape_for(config, dataset.train.batch(slice(1)).shape[1:], classes)
            model = devices.placed(ViT(shape), config.device)
    if method.name == "windows":
        losses.add_windows(model)
    model.classes = dataset.classes
    return model


@torch.no_grad()
def check_tokens(model: ViT, split: Any) -> None:
    """A backbone's cached tokens skip the start of the pass, and with it any edit made there."""
    device = model.norm.weight.device
    plain = model.eval().features(split.pixels(slice(4)).to(device))
    with suppress(Exception):  # an edit that expects images may fail on tokens
        if fast.close(plain, model.features(split.batch(slice(4)).to(device)), 1e-2):
            return
    raise data.InputError(
        f"The tokens cached in {split.inputs.path} do not give what model(images) gives. After an "
        "edit to the trunk, delete that file. An edit before the trunk cannot work with a backbone"
    )


def save_model(path: Path, model: ViT, config: Config) -> None:
    about = {"model": asdict(model.config), "config": config.settings(), "classes": model.classes}
    store.write_checkpoint(path, weights=model.state_dict(), **about)


def load_model(path: str | Path) -> LoadedViT:
    """A model that was saved, exported or published by the paper's authors, on the CPU."""
    path = Path(path).expanduser()
    saved = store.read_checkpoint(path)
    with store.reading(path), SEEDING, torch.random.fork_rng(devices=[]):
        saved = pretrained.from_authors(saved) if "vit.pos_embedding" in saved else saved
        saved = saved.get("pruned", saved)  # nested, so that no older program takes it unpruned
        if "history" in saved:
            raise data.InputError(f"{path} is an unfinished run: repeat its command to finish it")
        if not {"model", "weights"} <= saved.keys():
            raise data.InputError(
                f"{path} holds weights, but neither ours nor the paper's authors'"
            )
        model = LoadedViT(ViTConfig(**saved["model"]))
        if "last.windows" in saved["weights"]:
            losses.add_windows(model)
        if saved["config"].get("backbone"):
            model.trunk.__class__ = pretrained.CachedTrunk
        model.load_state_dict(saved["weights"])
        model.classes, model.keep = saved["classes"], saved.get("keep")
        model.crop = saved["config"].get("crop", False)
    return model.eval()


def load_for_files(path: Path, device: str) -> Any:
    model = load_model(path)
    if (channels := model.config.channels) not in (1, 3):
        raise data.InputError(f"{path} takes {channels} channels, which no image file gives")
    return devices.placed(model, device)


def export(results: store.Results, out: Path, seed: int, path: Path, method: str, way: str) -> str:
    """Write the seed's recommended model, or the named one. Says which."""
    store.refuse_existing(path)
    run, way = table.recommended(results, seed, method, way)
    saved, row = store.read_checkpoint(store.model_file(out, seed, run["method"])), run["rows"][way]
    if "factors" in row:  # W_o and the classifier's bias take them in, so the model stays a ViT
        factors = torch.tensor(row["factors"]).repeat_interleave(saved["model"]["head_dim"])
        saved["weights"]["last.out.weight"] *= factors
        saved["weights"]["classifier.bias"] += torch.tensor(row["shift"])
    settings = {"crop": saved["config"]["crop"], "backbone": Path(saved["config"]["backbone"]).name}
    store.write_checkpoint(path, pruned=saved | {"config": settings, "keep": row["keep"]})
    return (
        f"Wrote {path}: {table.row_name(run['method'], way)} of seed {seed}, with heads "
        f"{some(row['keep'], 64, ',')}. It scores {row['val']:.1f}% on validation images, and "
        f"{row.get('ood', row['test']):.1f}% on test images."
    )


@torch.no_grad()
def predict(model_path: Path, folder: Path, path: Path, config: Config) -> str:
    """Write a row for each image below the folder. Those that cannot be read are then named."""
    store.refuse_existing(path)
    model, keep = load_for_files(model_path, config.device), config.chosen if config.keep else None
    if not folder.is_dir():
        raise data.InputError(f"--predict {folder} is not a folder")
    if not (files := listing.images_below(folder)):
        raise data.InputError(f"{folder} holds no images")
    if is_pretrained(model):  # rounded as the table's tokens were
        model.trunk.register_forward_hook(lambda _, __, tokens: tokens.half().float())
    text, problems, names = io.StringIO(), [], iter(files)
    writer = csv.writer(text)
    writer.writerow(["file", "class", "probability"])
    for chunk in images.decoded("Classifying", files, model.config.image_size, model.crop):
        read = {file: x for x, file in zip(chunk, names, strict=False) if isinstance(x, Tensor)}
        problems += [str(x) for x in chunk if not isinstance(x, Tensor)]
        if read:
            pixels = torch.stack([*read.values()]).to(model.norm.weight.device) / 255
            for file, chances in zip(read, model(pixels, keep).softmax(dim=1), strict=True):
                name, label = file.relative_to(folder).as_posix(), model.classes[chances.argmax()]
                label = label if label.lstrip("-").isdecimal() else as_text(label)
                writer.writerow([as_text(name), label, f"{chances.max():.4f}"])
    store.refuse_existing(path)  # again, since classifying can take long
    with store.writing(path) as content:
        content.write(text.getvalue().encode("utf-8-sig"))  # whose mark tells Excel the encoding
    done = f"Wrote {path}, with {len(files) - len(problems):,} images"
    refuse(f"{done}. These could not be read", problems)
    return done
