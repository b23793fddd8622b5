"""DiverseViT: train a ViT whose heads read different cues, then prune those that read a shortcut.

After Nicolicioiu, Nicolicioiu, Alexe and Teney, "Learning Diverse Features in Vision Transformers
for Improved Generalization" (2023). Equation numbers are the paper's.

    1. The ViT    attention, and the heads that it is made of        Eq. 1, 2
    2. L_Div      each head's input gradient, and their overlap      Eq. 3 to 7
    3. Pruning    switching heads off, after training
    4. Training
    5. Sel        which head to keep
    6. Table 1    all of it together
    7. The door   checks of input, and the way to the tool in extras/. Not part of the paper

Axes: B images, N tokens (the class token first), D channels, H heads, d channels in one head.
ERM is plain training and Div adds L_Div. The shortcut holds in ID (in-distribution) data, and
not in OOD (out-of-distribution) data.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data

# 1. The ViT ---------------------------------------------------------------------------------------


@dataclass(frozen=True)
class ViTConfig:
    """The shape of a ViT. The defaults are the paper's model."""

    image_size: tuple[int, int] = (64, 32)
    patch_size: int = 4
    dim: int = 64  # D
    depth: int = 6
    heads: int = 4  # H
    head_dim: int = 64  # d
    mlp_dim: int = 128
    classes: int = 2
    channels: int = 3
    stem: bool = False  # embed patches with stride-2 convolutions, not with one linear map
    mean: tuple[float, ...] = (0.0,)  # pixels arrive in 0 to 1, and become (pixel - mean) / std
    std: tuple[float, ...] = (1.0,)
    qkv_bias: bool = False
    eps: float = 1e-5  # of the layer norms
    residual: bool = False  # around the last attention layer: a path that pruning cannot cut


class Block(nn.Module):
    """A transformer block: attention, then an MLP, each after a layer norm."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        D, self.H, self.d = config.dim, config.heads, config.head_dim
        self.norm1, self.norm2 = nn.LayerNorm(D, config.eps), nn.LayerNorm(D, config.eps)
        self.q, self.k, self.v = (nn.Linear(D, self.H * self.d, config.qkv_bias) for _ in range(3))
        self.out = nn.Linear(self.H * self.d, D)  # W_o
        hidden = config.mlp_dim
        self.mlp = nn.Sequential(nn.Linear(D, hidden), nn.GELU(), nn.Linear(hidden, D))

    def attention(self, x: Tensor, asking: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 1: h_i = softmax(Q_i K_iᵀ / √d) V_i. Returns the heads, and the softmax's weights.

        Each of the n tokens in `asking` gets, from each head, a weighted mean of x's values.
        """
        Q, K, V = (
            projected.unflatten(2, (self.H, self.d)).transpose(1, 2)  # (B, H, tokens, d)
            for projected in (self.q(asking), self.k(x), self.v(x))
        )
        weights = torch.softmax(Q @ K.mT / math.sqrt(self.d), dim=-1)  # (B, H, n, N)
        return weights @ V, weights  # (B, H, n, d)

    def forward(self, tokens: Tensor) -> Tensor:
        """Eq. 2: output = concat(h_1 … h_H) W_o, one linear map that mixes the heads."""
        x = self.norm1(tokens)  # (B, N, D)
        heads, _ = self.attention(x, asking=x)
        tokens = tokens + self.out(heads.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.norm2(tokens))

    def attend(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """For the last block: H heads (B, d), and their weights (B, H, N).

        The classifier reads the class token alone, so no other token needs to ask.
        """
        heads, weights = self.attention(x, asking=x[:, :1])
        return list(heads[:, :, 0].unbind(dim=1)), weights[:, :, 0]


class Trunk(nn.Module):
    """Everything before the last block: images (B, C, height, width) to tokens (B, N, D)."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config, D, patch = config, config.dim, config.patch_size
        layers: list[nn.Module] = []
        width = config.channels
        while config.stem and patch % 2 == 0:  # not in the paper: it learns far sooner
            patch //= 2
            conv = nn.Conv2d(width, max(D // patch, 1), 3, stride=2, padding=1, bias=False)
            width = conv.out_channels
            layers += [conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        self.embed = nn.Sequential(*layers, nn.Conv2d(width, D, patch, stride=patch))
        self.grid = [math.ceil(side / config.patch_size) for side in config.image_size]
        self.cls = nn.Parameter(torch.randn(1, 1, D))
        self.position = nn.Parameter(torch.randn(1, 1 + math.prod(self.grid), D))
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.depth - 1)))
        self.mean = nn.Buffer(torch.tensor(config.mean).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(config.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        check_images(images, self)
        below, right = (-side % self.config.patch_size for side in self.config.image_size)
        images = (images - self.mean).div_(self.std)
        if below or right:  # fill up to whole patches
            images = F.pad(images, (0, right, 0, below))
        patches = self.embed(images).flatten(2).transpose(1, 2)  # (B, N - 1, D)
        tokens = torch.cat([self.cls.expand(images.shape[0], 1, -1), patches], dim=1)
        return self.blocks(tokens + self.position)


class ViT(nn.Module):
    """`model(images)` gives logits, and `model(images, keep=[2])` those of head 2 alone."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config = config
        self.classes = [str(i) for i in range(config.classes)]  # their names
        self.trunk = Trunk(config)
        self.last = Block(config)  # L_Div and pruning act on this block's heads
        self.norm = nn.LayerNorm(config.dim, config.eps)
        self.classifier = nn.Linear(config.dim, config.classes)

    def forward(self, images: Tensor, keep: Sequence[int] | None = None) -> Tensor:
        return self.classifier(self.features(images, keep))

    def features(self, images: Tensor, keep: Sequence[int] | None = None) -> Tensor:
        """What the classifier reads, (B, D)."""
        tokens = self.trunk(images)
        heads, _ = self.last.attend(self.last.norm1(tokens))
        return self.merge(heads, tokens[:, 0], keep)

    def merge(self, heads: list[Tensor], cls: Tensor, keep: Sequence[int] | None = None) -> Tensor:
        """Eq. 2 and the rest of the last block, for the class token."""
        heads = heads if keep is None else prune(heads, keep)
        y = self.last.out(torch.cat(heads, dim=1))  # (B, D)
        y = y + cls if self.config.residual else y
        return self.norm(y + self.last.mlp(self.last.norm2(y)))

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @staticmethod
    def from_pretrained(name_or_folder: str | Path, **changes: Any) -> ViT:
        """A Hugging Face ViT or DINOv2 with a new classifier. `changes` are ViTConfig fields."""
        return data.tool("pretrained").from_pretrained(name_or_folder, **changes)


# 2. L_Div -----------------------------------------------------------------------------------------


@torch.enable_grad()
def token_gradients(model: ViT, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """From the trunk's tokens: the logits, and each head's share of the gradient, (B, H, N, D).

    Eq. 3: ∇x = ∂p*/∂x says which changes to x, the last attention's input, move the top logit p*.
    Eq. 4: ∇x_i = (∂p*/∂h_i)(∂h_i/∂x) is the part that flows through head i. The parts sum to ∇x.
    """
    x = model.last.norm1(tokens).requires_grad_()
    heads, _ = model.last.attend(x)
    logits = model.classifier(model.merge(heads, tokens[:, 0]))
    top = logits.max(dim=1).values.sum()  # each image's p* depends on its own x alone

    # create_graph makes these gradients differentiable, so that a loss on them trains the weights.
    at_heads = torch.autograd.grad(top, heads, create_graph=True)  # ∂p*/∂h_i, H of (B, d)
    grads = []
    for head, at_head in zip(heads, at_heads, strict=True):
        (grad,) = torch.autograd.grad(head, x, grad_outputs=at_head, create_graph=True)
        grads.append(grad)  # ∇x_i, (B, N, D)
    return logits, torch.stack(grads, dim=1)


@torch.enable_grad()
def head_gradients(model: ViT, images: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 3 and 4 from images: the logits, and each head's gradient, (B, H, N, D)."""
    if torch.is_inference_mode_enabled():
        raise data.InputError("inference_mode allows no gradients: use torch.no_grad() instead")
    return token_gradients(model, model.trunk(images))


def cosines(grads: Tensor) -> Tensor:
    """Eq. 5: c_nij, the cosine between ∇x_i and ∇x_j at token n, (B, N, H, H).

    It is ±1 where two heads respond to the same change of that token, and 0 at right angles.
    """
    by_token = grads.transpose(1, 2)  # (B, N, H, D)
    dots = by_token @ by_token.mT
    lengths = dots.diagonal(dim1=2, dim2=3).clamp(min=1e-24).sqrt()  # no less than 1e-12
    return dots / lengths[..., :, None] / lengths[..., None, :]


def diversity_loss(grads: Tensor) -> Tensor:
    """Eq. 6: L_Div = (1/N) Σ_{i≠j} Σ_n c_nij², how much the heads overlap. A mean over images."""
    other_heads = 1 - torch.eye(grads.shape[1], dtype=grads.dtype, device=grads.device)
    return (cosines(grads).square() * other_heads).sum(dim=(2, 3)).mean()


def objective(model: ViT, images: Tensor, labels: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Eq. 7: L = L_ERM + λ L_Div. Be right, with heads that differ. Returns L and L_ERM."""
    if recipe.lam == 0:  # ERM
        l_erm = F.cross_entropy(model(images), labels)
        return l_erm, l_erm
    tokens = model.trunk(images)
    # Eq. 6 is a mean over images, so a part of a shuffled batch estimates it without bias.
    logits, grads = token_gradients(model, tokens[: recipe.div_batch])
    if len(logits) < len(labels):  # L_ERM takes the whole batch
        heads, _ = model.last.attend(model.last.norm1(tokens))
        logits = model.classifier(model.merge(heads, tokens[:, 0]))
    l_erm = F.cross_entropy(logits, labels)
    return l_erm + recipe.lam * diversity_loss(grads), l_erm


# 3. Pruning ---------------------------------------------------------------------------------------


def prune(heads: list[Tensor], keep: Sequence[int]) -> list[Tensor]:
    """Zero the heads not in `keep`, and scale the rest by H / kept so that their sum stays as big.

    This is done at test time only, and changes no weight.
    """
    H = len(heads)
    kept = head_numbers(keep, H)
    return [head * (H / len(kept) if i in kept else 0) for i, head in enumerate(heads)]


# 4. Training --------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Recipe:
    """How to train. ERM and Div differ in `lam` alone."""

    seed: int = 0
    epochs: int = 16
    batch_size: int = 100
    lr: float = 2e-3  # the highest learning rate
    decay: float = 0.05  # weight decay
    schedule: str = "cycle"  # the rate rises and falls; or the paper's "steps"
    augment: bool = True
    lam: float = 0.1  # λ in Eq. 7
    div_batch: int = 10  # how many images of each batch estimate L_Div


def learning_rate(recipe: Recipe, done: float) -> float:
    """The rate when a share `done` of training lies behind."""
    if recipe.schedule == "steps":
        return recipe.lr * 0.1 ** ((done >= 0.7) + (done >= 0.8))
    return recipe.lr * min(0.04 + done / 0.25, (1 - done) / 0.75, 1)


def adam(model: ViT, recipe: Recipe) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), weight_decay=recipe.decay, fused=True)


def train_model(
    model: ViT,
    split: data.Split,
    recipe: Recipe,
    optimizer: torch.optim.Optimizer,
    epochs: Iterable[int],
    loss: Callable[..., tuple[Tensor, Tensor]] = objective,
) -> None:
    """Descend on Eq. 7 for the given epochs: all of the recipe's, or some to look in between."""
    B = min(recipe.batch_size, len(split))
    steps = len(split) // B  # whole batches; the rest wait for the next shuffle
    model.train()
    for epoch in epochs:
        generator = torch.Generator().manual_seed(recipe.seed * 100_003 + epoch)
        order = torch.randperm(len(split), generator=generator)
        for step, batch in enumerate(order[: steps * B].split(B), start=epoch * steps):
            images = split.batch(batch, augment=generator if recipe.augment else None)
            labels = split.labels[batch]
            optimizer.param_groups[0]["lr"] = learning_rate(recipe, step / (recipe.epochs * steps))
            optimizer.zero_grad()
            total, _ = loss(model, images.to(model.device), labels.to(model.device), recipe)
            total.backward()
            optimizer.step()
    model.eval()


# 5. Sel -------------------------------------------------------------------------------------------


class HeadOutputs:
    """Runs a split through the trunk and the heads once. `outputs(keep)` then gives its logits."""

    @torch.no_grad()
    def __init__(self, model: ViT, split: data.Split) -> None:
        self.model, self.H = model.eval(), model.config.heads
        outputs, class_tokens = [], []
        for start in range(0, len(split), 100):
            tokens = model.trunk(split.batch(slice(start, start + 100)).to(model.device))
            outputs.append(torch.stack(model.last.attend(model.last.norm1(tokens))[0]))
            class_tokens.append(tokens[:, 0].clone())
        self.heads, self.cls = torch.cat(outputs, dim=1), torch.cat(class_tokens)

    @torch.no_grad()
    def __call__(self, keep: Sequence[int] | None = None) -> Tensor:
        parts = zip(self.heads.split(4096, dim=1), self.cls.split(4096), strict=True)
        features = [self.model.merge(list(heads), cls, keep) for heads, cls in parts]
        return self.model.classifier(torch.cat(features)).cpu()


def select_head(outputs: HeadOutputs, val: data.Split, by: str = "mean") -> tuple[int, ...]:
    """Sel: keep the one head that does best alone on labelled OOD images. An oracle."""
    return max(((i,) for i in range(outputs.H)), key=lambda keep: val.accuracy(outputs(keep), by))


# 6. Table 1 ---------------------------------------------------------------------------------------

# Far smaller than the paper's model, so that it trains in seconds.
QUICK = ViTConfig(patch_size=8, stem=True, mean=(0.5,), std=(0.25,), depth=2, head_dim=16)
RECIPES = {"shapes": Recipe(epochs=5, batch_size=64), "mnist-cifar": Recipe()}


def table_1(name: str = "shapes", cache: str | Path = data.CACHE, seed: int = 0) -> None:
    """Train ERM and Div on "shapes" or "mnist-cifar", and print the paper's four rows."""
    dataset = data.collages(name, cache, correlation=0.9, seed=seed)
    div = replace(RECIPES[name], seed=seed)
    height, width, _ = dataset.train.picture(0).shape
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # their number changes the rounding, which training magnifies

    unpruned, pruned = {}, {}
    for method, recipe in {"ERM": replace(div, lam=0), "Div": div}.items():
        torch.manual_seed(seed)  # both start from the same weights
        model = ViT(replace(QUICK, image_size=(height, width)))
        train_model(model, dataset.train, recipe, adam(model, recipe), range(recipe.epochs))
        splits = (dataset.val, dataset.test, dataset.id_test or dataset.test)
        val, test, id_test = (HeadOutputs(model, split) for split in splits)
        keep = select_head(val, dataset.val)
        unpruned[method] = dataset.scores(val(), test(), id_test())
        pruned[f"{method} + Sel"] = dataset.scores(val(keep), test(keep), id_test(keep))
    torch.set_num_threads(threads)

    print(f"{dataset.source}\nTest accuracy in %, seed {seed}. One seed is mostly noise.\n")
    print(f"{'':11}ID    OOD   worst group")
    for method, row in (unpruned | pruned).items():
        print(f"{method:11}{row['id']:<6.1f}{row['ood']:<6.1f}{row['worst_group']:.1f}")


# 7. The door --------------------------------------------------------------------------------------


def check_images(images: Tensor, trunk: Trunk) -> None:
    shape, dtype = (trunk.config.channels, *trunk.config.image_size), trunk.position.dtype
    if images.shape[1:] != shape:
        raise data.InputError(f"Expected a batch of {shape} images, not {tuple(images.shape)}")
    if not images.is_floating_point() or images.dtype.itemsize > dtype.itemsize:
        fix = f".to({dtype})" if images.is_floating_point() else " / 255"
        raise data.InputError(f"Expected {dtype} in 0 to 1, not {images.dtype}: use images{fix}")


def head_numbers(keep: Any, H: int) -> set[int]:
    given = [i.item() if hasattr(i, "item") else i for i in keep]
    mask = any(isinstance(i, bool) for i in given) or len(given) == H > 2 and set(given) <= {0, 1}
    if mask or not given or not set(given) <= set(range(H)):
        raise data.InputError(f"keep must list heads from 0 to {H - 1} by number, not {keep!r}")
    return set(given)


__all__ = ["ViT", "ViTConfig", "data", "diversity_loss", "head_gradients", "prune", "table_1"]
__all__ += ["Loss", "configure", "load_model", "main", "run", "table"]  # the tool's

if TYPE_CHECKING:
    from extras.experiment.door import *


def __getattr__(name: str) -> Any:
    """The tool's names, such as `run`, are fetched on first use."""
    return data.from_tool("door", name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if __name__ == "__main__":
    if data.TOOL.exists():  # the same four rows and more, with flags and pictures
        data.tool("command").main()
    elif sys.argv[1:]:
        sys.exit(f"Error: a flag {data.INSTALL}")
    else:
        table_1()
