"""Build the experiment's models, save them, and load them again."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import diversevit as dv
from diversevit import Keep, Seen, ViT, ViTConfig, data

from ..files import reading
from ..inputs import authors, datasets, pretrained
from ..methods import blocks
from ..settings.config import Config
from . import devices, store, threads


class LoadedViT(ViT):
    """A stored model. An export answers with its own heads, unless given others."""

    keep: list[int] | None = None
    crop = False  # for `data.load_image`
    pretrained = False
    saw = ""  # what an export's choice of heads had seen
    unscaled: dict[str, Tensor] | None = None  # its weights without fitted factors

    def forward(
        self, images: Tensor, keep: Keep = None, seen: Seen = None, *, own: bool = True
    ) -> Tensor:
        if keep is not None and self.unscaled and own:
            unscaled = {name: x.to(images) for name, x in self.unscaled.items()}
            arguments = (images, keep, seen), {"own": False}
            return torch.func.functional_call(self, unscaled, *arguments)
        if self.config.channels == 1 and images.ndim == 4 and images.shape[1] == 3:
            luma = images.new_tensor(pretrained.LUMA).view(3, 1, 1)
            images = (images * luma).sum(dim=1, keepdim=True)
        if keep is None and self.keep and len(self.keep) < self.config.heads:
            keep = self.keep
        return super().forward(images, keep, seen)

    def before_export(self) -> None:
        """Forget an export's choice, and be the model that was trained."""
        self.load_state_dict(self.unscaled or {}, strict=False)
        self.keep = self.unscaled = None


def for_tool(model: ViT, config: Config, pretrained: bool = False) -> ViT:
    """A model that no user will see, with the short cuts, on its device."""
    with threads.LOCK:
        if not devices.is_plain(config):
            blocks.faster(model, devices.precision(config) == "bfloat16")
        elif pretrained:
            on_cached_tokens(model)
    if pretrained:
        model.trunk.requires_grad_(False)
    return devices.placed(model, config.device)


@torch.no_grad()
def on_cached_tokens(model: ViT) -> None:
    """Let it take its trunk's output in place of images, if that changes no logit."""
    size = (2, model.config.channels, *model.config.image_size)
    images = torch.rand(size, generator=torch.Generator().manual_seed(0))
    with dv.evaluating(model):
        expected = model(images)
    blocks.taking_tokens(model)
    with dv.evaluating(model), suppress(IndexError, RuntimeError, ValueError):
        if model(model.trunk(images)).allclose(expected, 1e-4, 1e-4):
            return
    raise data.InputError(
        "A backbone trains on cached tokens, which would skip your edit. "
        "Make it in Trunk.forward, in Block, or after the trunk"
    )


def backbone(config: Config) -> ViT:
    """Without the last residual, nothing reaches the classifier past the heads."""
    cache = datasets.cache_for(config.dataset, config.data)
    folder = pretrained.folder_of(config.backbone, cache)
    shape = {"image_size": config.image_size, "channels": 3, "residual": False}
    model = pretrained.from_pretrained(folder, classes=2, **shape)
    for_tool(model, config, pretrained=True)
    for weights in model.classifier.parameters():
        nn.init.zeros_(weights)  # or the heads would bend to suit a random classifier
    return model


def new(config: Config, dataset: data.Dataset, start: ViT | None) -> ViT:
    """A plain model for the data, with new weights or with those of a backbone."""
    if start is None:
        return ViT(dv.shape_for(dataset, config.shape()))
    model = ViT(replace(start.config, classes=len(dataset.classes)))
    weights = start.state_dict()
    for name, own in model.classifier.state_dict(prefix="classifier.").items():
        weights[name] = torch.zeros_like(own)
    model.load_state_dict(weights)
    return model


def save_model(path: Path, model: ViT, config: Config) -> None:
    about = {"model": asdict(model.config), "config": config.settings()}
    weights = model.state_dict()
    store.write_checkpoint(path, weights=weights, classes=model.classes, **about)


@torch.inference_mode(False)  # or autograd could never use its weights
def load_model(path: str | Path) -> LoadedViT:
    """A model that we saved or exported, or the paper's authors did. On the CPU."""
    path = Path(path).expanduser()
    saved = store.read_checkpoint(path)
    with reading(path), threads.LOCK, threads.kept_generators(torch.device("cpu")):
        if "vit.pos_embedding" in saved:
            saved = authors.from_authors(saved)
        # An export is nested, so that no older program takes it for unpruned.
        saved = saved.get("pruned", saved)
        if "history" in saved:
            advice = "repeat its command to finish it"
            raise data.InputError(f"{path} is an unfinished run: {advice}")
        if not {"model", "weights"} <= saved.keys():
            whose = "neither ours nor the paper's authors'"
            raise data.InputError(f"{path} holds weights, but {whose}")
        model = built_from(saved, path)
    model.classes = saved["classes"]
    model.crop = saved["config"].get("crop", False)
    model.pretrained = bool(saved["config"].get("backbone"))
    model.keep = saved.get("keep")
    if model.keep:
        model.saw = saved.get("saw", "not recorded")
        model.unscaled = saved.get("unscaled")
        if len(model.keep) < model.config.heads:
            # So that a plain ViT refuses this state_dict: it would use every head.
            model.pruned_to_heads = nn.Buffer(torch.tensor(model.keep))
    return model.eval()


def built_from(saved: dict[str, Any], path: Path) -> LoadedViT:
    try:
        model = LoadedViT(ViTConfig(**saved["model"]))
        if "last.windows" in saved["weights"]:
            blocks.with_windows(model)
        model.load_state_dict(saved["weights"])
    except (TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        problem = f"{path} does not fit the ViT of diversevit.py. Was that edited?"
        raise data.InputError(f"{problem} {cause}") from error
    return model


def load_for_tool(path: Path, config: Config) -> LoadedViT:
    model = load_model(path)
    for_tool(model, config, model.pretrained)
    return model
