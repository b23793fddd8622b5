"""Learning Diverse Features in Vision Transformers (Nicolicioiu et al., 2023), with its equations.

    1. The ViT    attention, and the heads that it is made of        Eq. 1, 2
    2. L_Div      each head's input gradient, and their overlap      Eq. 3 to 7
    3. Pruning, training, and Sel: which head to keep
    4. Table 1    all of it together
    5. The door   the way to the tool in extras/. Not part of the paper

Axes: B images, N tokens (the class token first), D channels, H heads, d channels in one head.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if not __package__:
    import data
else:  # installed, the two files are one package
    from diversevit import data  # type: ignore[no-redef]

# 1. The ViT ---------------------------------------------------------------------------------------

Keep = Sequence[int] | None  # the heads that stay, by number. None is all of them
Seen = dict[str, Any] | None  # give a pass a dict, and it notes there what it saw on the way


@dataclass(frozen=True)
class ViTConfig:  # the defaults are the paper's model
    image_size: tuple[int, int] = (64, 32)
    patch_size: int = 4
    dim: int = 64  # D
    depth: int = 6
    heads: int = 4  # H
    head_dim: int = 64  # d
    mlp_dim: int = 128
    classes: int = 2
    channels: int = 3
    stem: bool = False  # not in the paper: embed patches by stride-2 convolutions, to learn sooner
    mean: tuple[float, ...] = (0.0,)  # pixels arrive in 0 to 1, and become (pixel - mean) / std
    std: tuple[float, ...] = (1.0,)
    qkv_bias: bool = False
    eps: float = 1e-5  # of the layer norms
    residual: bool = False  # around the last attention layer: a path that pruning cannot cut


class Block(nn.Module):
    """A transformer block: attention, then an MLP, each after a layer norm."""

    def __init__(self, config: ViTConfig, last: bool = False) -> None:
        super().__init__()
        D, self.H, self.d, hidden = config.dim, config.heads, config.head_dim, config.mlp_dim
        self.last, self.residual = last, config.residual or not last
        self.norm1, self.norm2 = nn.LayerNorm(D, config.eps), nn.LayerNorm(D, config.eps)
        self.q, self.k, self.v = (nn.Linear(D, self.H * self.d, config.qkv_bias) for _ in range(3))
        self.out = nn.Linear(self.H * self.d, D)  # W_o
        self.mlp = nn.Sequential(nn.Linear(D, hidden), nn.GELU(), nn.Linear(hidden, D))

    def attention(self, x: Tensor, asking: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Eq. 1: h_i = softmax(Q_i K_iᵀ / √d) V_i, for each of the n tokens in `asking`."""
        heads, weights = [], []
        for i in range(self.H):
            Q = self.project(self.q, asking, i)  # (B, n, d)
            K, V = self.project(self.k, x, i), self.project(self.v, x, i)  # (B, N, d)
            weights.append(torch.softmax(Q @ K.mT / math.sqrt(self.d), dim=-1))  # (B, n, N)
            heads.append(weights[i] @ V)  # (B, n, d): a weighted mean of the values
        return heads, weights

    def project(self, linear: nn.Linear, x: Tensor, i: int) -> Tensor:
        own = slice(i * self.d, (i + 1) * self.d)  # head i's channels of linear(x)
        return F.linear(x, linear.weight[own], None if linear.bias is None else linear.bias[own])

    def forward(self, tokens: Tensor, keep: Keep = None, seen: Seen = None) -> Tensor:
        """Eq. 2: output = concat(h_1 … h_H) W_o, one linear map that mixes the heads."""
        n = 1 if self.last else tokens.shape[1]  # the classifier reads the class token alone
        x = self.norm1(tokens)  # (B, N, D)
        heads, weights = self.attention(x, x[:, :n])
        if seen is not None:
            seen.update(x=x, heads=heads, attention=weights)
        y = self.out(torch.cat(heads if keep is None else prune(heads, keep), dim=2))  # (B, n, D)
        y = y + tokens[:, :n] if self.residual else y
        return y + self.mlp(self.norm2(y))


class Trunk(nn.Module):
    """Everything before the last block: images (B, C, height, width) to tokens (B, N, D)."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config, D, patch, width = config, config.dim, config.patch_size, config.channels
        self.embed = nn.Sequential()
        while config.stem and patch % 2 == 0:
            patch //= 2
            conv = nn.Conv2d(width, width := max(D // patch, 1), 3, stride=2, padding=1, bias=False)
            self.embed.extend([conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True)])
        self.embed.append(nn.Conv2d(width, D, patch, stride=patch))  # one linear map of each patch
        self.grid = [math.ceil(side / config.patch_size) for side in config.image_size]
        self.cls = nn.Parameter(torch.randn(1, 1, D))
        self.position = nn.Parameter(torch.randn(1, 1 + math.prod(self.grid), D))
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.depth - 1)))
        self.mean = nn.Buffer(torch.tensor(config.mean).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(config.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != tuple(self.config.image_size) or not images.is_floating_point():
            raise data.InputError(f"Expected a batch of {self.config.image_size} floats in 0 to 1")
        below, right = (-side % self.config.patch_size for side in self.config.image_size)
        images = F.pad((images - self.mean) / self.std, (0, right, 0, below))  # to whole patches
        patches = self.embed(images).flatten(2).transpose(1, 2)  # (B, N - 1, D)
        tokens = torch.cat([self.cls.expand(images.shape[0], 1, -1), patches], dim=1)
        return self.blocks(tokens + self.position)


class ViT(nn.Module):
    """`model(images)` gives logits, and `model(images, keep=[2])` those of head 2 alone."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config, self.classes = config, [str(i) for i in range(config.classes)]
        self.trunk = Trunk(config)
        self.last = Block(config, last=True)  # L_Div and pruning act on this block's heads
        self.norm = nn.LayerNorm(config.dim, config.eps)
        self.classifier = nn.Linear(config.dim, config.classes)

    def forward(self, images: Tensor, keep: Keep = None, seen: Seen = None) -> Tensor:
        """The one way from images to logits: every loss and every score comes through here."""
        tokens = self.trunk(images)  # (B, N, D)
        features = self.norm(self.last(tokens, keep, seen)[:, 0])  # (B, D), of the class token
        if seen is not None:
            seen.update(features=features)
        return self.classifier(features)

    def features(self, images: Tensor, keep: Keep = None) -> Tensor:
        self(images, keep, seen := dict[str, Tensor]())
        return seen["features"]

    @staticmethod
    def from_pretrained(name_or_folder: Any, **changes: Any) -> "ViT":
        return data.tool("pretrained").from_pretrained(name_or_folder, **changes)


# 2. L_Div -----------------------------------------------------------------------------------------


def by_head(logits: Tensor, heads: list[Tensor], x: Tensor) -> Tensor:
    """Eq. 3: ∇x = ∂p*/∂x says which changes to x, an attention's input, move the top logit p*.
    Eq. 4: ∇x_i = (∂p*/∂h_i)(∂h_i/∂x) is the part that flows through head i. The parts sum to ∇x.
    """
    top = logits.max(dim=1).values.sum()  # each image's p* depends on its own x alone
    # create_graph makes these gradients differentiable, so that a loss on them trains the weights.
    at_heads = torch.autograd.grad(top, heads, create_graph=True)  # ∂p*/∂h_i
    grads = []
    for head, at_head in zip(heads, at_heads, strict=True):
        (grad,) = torch.autograd.grad(head, x, grad_outputs=at_head, create_graph=True)
        grads.append(grad)  # ∇x_i, (B, N, D)
    return torch.stack(grads, dim=1)


def head_gradients(model: ViT, images: Tensor) -> tuple[Tensor, Tensor]:
    """One pass: its logits, and Eq. 4 at the last block, (B, H, N, D)."""
    if not model.last.norm1.weight.requires_grad:  # or autograd would not follow a frozen model's x
        images = images.detach().requires_grad_()
    seen: dict[str, Any] = {}
    with torch.enable_grad(), torch.autocast(images.device.type, enabled=False):  # ∇x_i is tiny
        logits = model(images, seen=seen)
        return logits, by_head(logits, seen["heads"], seen["x"])


def cosines(grads: Tensor) -> Tensor:
    """Eq. 5: c_nij, the cosine between ∇x_i and ∇x_j at token n, (B, N, H, H).

    It is ±1 where two heads respond to the same change of that token, and 0 at right angles.
    """
    grads = grads.float() if grads.dtype == torch.float16 else grads  # where the floor would be 0
    units = F.normalize(grads, dim=3, eps=1e-12).transpose(1, 2)  # (B, N, H, D), of length 1
    return units @ units.mT


def diversity_loss(grads: Tensor) -> Tensor:
    """Eq. 6: L_Div = (1/N) Σ_{i≠j} Σ_n c_nij², how much the heads overlap. A mean over images."""
    other_heads = 1 - torch.eye(grads.shape[1], device=grads.device)
    return (cosines(grads).square() * other_heads).sum(dim=(2, 3)).mean()


def objective(model: ViT, images: Tensor, labels: Tensor, recipe: "Recipe") -> tuple[Tensor, ...]:
    """Eq. 7: L = L_ERM + λ L_Div. Be right, with heads that differ. Returns L and L_ERM."""
    logits, grads = head_gradients(model, images) if recipe.lam else (model(images), None)
    l_erm = F.cross_entropy(logits, labels)
    l_div = 0 if grads is None else diversity_loss(grads[: recipe.div_batch])
    return l_erm + recipe.lam * l_div, l_erm


# 3. Pruning, training and Sel ---------------------------------------------------------------------


def prune(heads: list[Tensor], keep: Sequence[int]) -> list[Tensor]:
    """At test time, zero the heads not in `keep`. Scale the rest so that their sum stays as big."""
    H, kept = len(heads), np.asarray(keep)
    if kept.ndim != 1 or kept.dtype.kind != "i" or len(set(kept) & set(range(H))) < len(kept):
        raise data.InputError(f"keep must list heads from 0 to {H - 1}, each once, not {keep!r}")
    return [head * (H / len(kept) if i in kept else 0) for i, head in enumerate(heads)]


@dataclass(frozen=True)
class Recipe:
    """How to train. ERM, which is plain training, and Div differ in `lam` alone."""

    seed: int = 0
    epochs: int = 16
    batch_size: int = 100
    lr: float = 2e-3  # the highest learning rate
    decay: float = 0.05  # weight decay
    schedule: str = "cycle"  # the rate rises and falls; or the paper's "steps"; or "constant"
    warmup: float = 0.0  # the epochs over which the rate rises from 0 to the schedule's
    augment: bool = True
    lam: float = 0.1  # λ in Eq. 7
    div_batch: int = 10  # how many images of each batch estimate L_Div


def learning_rate(recipe: Recipe, done: float) -> float:
    """The rate when a share `done` of training lies behind."""
    cycle = max(min(0.04 + done / 0.25, (1 - done) / 0.75, 1), 0)
    steps = 0.1 ** ((done >= 0.7) + (done >= 0.8))
    warm = min(done * recipe.epochs / recipe.warmup, 1) if recipe.warmup else 1
    return recipe.lr * {"cycle": cycle, "steps": steps, "constant": 1}[recipe.schedule] * warm


def training(
    model: ViT, split: data.Split, recipe: Recipe, loss: Any = objective, resume: Any = None
) -> Iterator[float]:
    """Descend on Eq. 7. Loop over this: it pauses after each epoch, with that epoch's L_ERM."""
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=recipe.decay, fused=True)
    device, B = model.norm.weight.device, min(recipe.batch_size, len(split))
    split, steps = split.to(device), len(split) // B  # the rest wait for the next shuffle
    for epoch in range(resume(optimizer) if resume else 0, recipe.epochs):  # the tool can resume
        generator = torch.Generator().manual_seed(recipe.seed * 100_003 + epoch)
        order = torch.randperm(len(split), generator=generator).to(split.labels.device)
        l_erms = []
        model.train()
        for step, batch in enumerate(order[: steps * B].split(B), start=epoch * steps):
            images = split.batch(batch, augment=generator if recipe.augment else None).to(device)
            optimizer.param_groups[0]["lr"] = learning_rate(recipe, step / (recipe.epochs * steps))
            optimizer.zero_grad()
            total, l_erm = loss(model, images, split.labels[batch].to(device), recipe)
            total.backward()
            optimizer.step()
            l_erms.append(l_erm.detach())
        if not math.isfinite(mean := torch.stack(l_erms).mean().item()):
            raise FloatingPointError("The loss turned NaN. Try a lower lr or lam")
        model.eval()
        yield mean


@torch.no_grad()
def predict(model: ViT, split: data.Split, keep: Keep = None) -> Tensor:
    """The logits of every image of a split."""
    batches = (split.batch(slice(i, i + 100)) for i in range(0, len(split), 100))
    return torch.cat([model(images.to(model.norm.weight.device), keep) for images in batches]).cpu()


def select_head(alone: list[Tensor], val: data.Split) -> int:
    """Sel: the head whose logits alone do best on labelled OOD images. So Sel is an oracle."""
    return max(range(len(alone)), key=lambda i: val.accuracy(alone[i]))


# 4. Table 1 ---------------------------------------------------------------------------------------

# MINI is the paper's recipe in miniature. QUICK is shallower and trained the modern way.
QUICK = ViTConfig(patch_size=8, stem=True, mean=(0.5,), std=(0.25,), depth=2, head_dim=16)
MINI = replace(QUICK, depth=6, head_dim=64)
PLAIN_ADAM = Recipe(lr=1e-3, decay=0.0, schedule="steps", augment=False, lam=6.25)
MINI_RECIPE = replace(PLAIN_ADAM, epochs=5, batch_size=64, div_batch=32)


def control(recipe: Recipe) -> Recipe:
    """Ours, not the paper's: ERM with a warm-up. Is steadier training all that L_Div gives?"""
    return replace(recipe, lam=0, warmup=recipe.warmup or recipe.epochs / 5)


def fit(dataset: data.Dataset, shape: ViTConfig, recipe: Recipe, device: str) -> data.Run:
    """Train one model, choose its head on validation images, and score it on test images."""
    torch.manual_seed(recipe.seed)  # every method starts from the same weights
    model, val, history = ViT(shape).to(device), dataset.val, []
    for l_erm in training(model, dataset.train, recipe):
        l_div = diversity_loss(head_gradients(model, val.batch(slice(32)).to(device))[1]).item()
        history.append({"l_erm": l_erm, "l_div": l_div, "val": val.accuracy(predict(model, val))})
    alone = [predict(model, val, [i]) for i in range(shape.heads)]
    shortcut = data.Split(val.inputs, val.labels if val.spurious is None else val.spurious)
    cues = [(val.accuracy(logits), shortcut.accuracy(logits)) for logits in alone]
    pruned = partial(predict, model, keep=[select_head(alone, val)])
    rows = {"all": dataset.scores(partial(predict, model)), "head": dataset.scores(pruned)}
    return data.Run(rows, model, history, cues)


def table_1(
    name: str = "shapes", cache: Any = data.CACHE, seed: int = 0, seeds: int = 1, **changes: Any
) -> dict[str, list[data.Run]]:
    """Print the paper's table. `changes` are fields of ViTConfig and Recipe, or the `device`."""
    device = changes.pop("device", None) or ("cuda" if torch.cuda.is_available() else "cpu")
    shape, div = (MINI, MINI_RECIPE) if name == "shapes" else (QUICK, Recipe())
    shape = replace(shape, **{k: changes.pop(k) for k in vars(shape) if k in changes})
    recipes = {"ERM": replace(div := replace(div, **changes), lam=0), "Div": div}
    recipes |= {"ERM + warm-up": control(div)} if name == "shapes" else {}
    runs: dict[str, list[data.Run]] = {method: [] for method in recipes}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # their number changes the rounding, which training magnifies
    for each in range(seed, seed + seeds):
        dataset = data.COLLAGES[name](0.9, each, cache)
        shape = replace(shape, image_size=dataset.train.picture(0).shape[:2])
        for method, recipe in recipes.items():
            print(f"Seed {each}: training {method} on {device}")
            runs[method].append(fit(dataset, shape, replace(recipe, seed=each), device))
    torch.set_num_threads(threads)
    print(f"\n{dataset.source}\n{'Test accuracy in %':22}{'ID':14}{'OOD':14}worst group")
    form = "{:.1f} ± {:.1f}" if seeds > 1 else "{:.1f}"  # the mean, and the standard deviation
    for way, suffix in (("all", ""), ("head", " + Sel")):
        for method, own in runs.items():
            columns = np.array([list(run.rows[way].values()) for run in own]).T
            cells = [form.format(x.mean(), x.std(ddof=seeds > 1)) for x in columns]
            print(f"{method + suffix:22}" + "".join(cell.ljust(14) for cell in cells))
    return runs


# 5. The door --------------------------------------------------------------------------------------

DOOR = dict(configure="config", run="run", table="table", main="cli", load_model="models")
DOOR |= dict(Loss="losses", Batch="losses", draw_method="diagram", explore="page", exercises="cli")
__all__ = ["ViT", "ViTConfig", "Recipe", "head_gradients", "diversity_loss", "prune", "table_1"]
__all__ += ["data", *(DOOR if data.HAS_TOOL else ())]
__getattr__ = partial(data.fetch, DOOR)  # each of these names comes from its module in the tool

if __name__ == "__main__":
    data.tool("cli").main() if data.HAS_TOOL or sys.argv[1:] else table_1(seeds=3)
