"""Learning Diverse Features in Vision Transformers (Nicolicioiu et al., 2023).

    1. The ViT    attention, and the heads that it is made of        Eq. 1, 2
    2. L_Div      each head's input gradient, and their overlap      Eq. 3 to 7
    3. Pruning, training, and Sel: which head to keep
    4. Table 1    the paper's settings, then ours, and all of it together
    5. The door   for other programs, and to the tool in extras/. Not part of the paper

Axes: B images, N tokens (the class token first), D channels of a token,
      H heads, d channels of a head, n tokens that ask a query.
"""

import bisect
import importlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if not __package__:
    import data  # data.py must lie beside this file
else:  # installed, or in a subfolder
    data = importlib.import_module(".data", __package__)
if not hasattr(data, "COLLAGES"):
    raise ImportError(f"{data} hides DiverseViT's data.py: rename it, or pip install")

# 1. The ViT ---------------------------------------------------------------------------

Keep = Sequence[int] | None  # the heads that stay, by number. None is all of them
Seen = dict[str, Any] | None  # give a pass a dict, and it notes there what it saw
History = Sequence[dict[str, Any]]  # what was measured after each epoch


@dataclass(frozen=True)
class ViTConfig:
    """The model's shape. The defaults are the authors'."""

    image_size: tuple[int, int] = (64, 32)  # one number stands for a square
    patch_size: int = 4
    dim: int = 64  # D
    depth: int = 6
    heads: int = 4  # H
    head_dim: int = 64  # d
    mlp_dim: int = 0  # 0 stands for twice D
    classes: int = 2
    channels: int = 3
    stem: bool = False  # ours: convolutions before the patches, to learn sooner
    mean: tuple[float, ...] = ()  # pixels in 0 to 1 become (pixel - mean) / std
    std: tuple[float, ...] = ()  # if these are empty, only a stem's pixels are scaled
    qkv_bias: bool = False
    eps: float = 1e-5  # of the layer norms
    residual: bool = False  # around the last attention: a path that pruning cannot cut

    def __post_init__(self) -> None:
        data.plain_numbers(vars(self))
        data.check_whole(1, vars(self), "patch_size", "dim", "depth")
        data.check_whole(1, vars(self), "heads", "head_dim")
        data.check_whole(0, vars(self), "mlp_dim")

    def filled_in(self) -> "ViTConfig":
        """With the fields that follow from others."""
        mean, std = (0.5, 0.25) if self.stem else (0.0, 1.0)
        return replace(
            self,
            image_size=data.sides(self.image_size),
            mlp_dim=self.mlp_dim or 2 * self.dim,
            mean=self.mean or (mean,),
            std=self.std or (std,),
        )


class Block(nn.Module):
    """A transformer block: attention, then an MLP, each after a layer norm."""

    def __init__(self, config: ViTConfig, residual: bool = True) -> None:
        super().__init__()
        D, H, d = config.dim, config.heads, config.head_dim
        self.H, self.d = H, d
        self.residual = residual
        self.norm1 = nn.LayerNorm(D, config.eps)
        self.norm2 = nn.LayerNorm(D, config.eps)
        self.q = nn.Linear(D, H * d, config.qkv_bias)
        self.k = nn.Linear(D, H * d, config.qkv_bias)
        self.v = nn.Linear(D, H * d, config.qkv_bias)
        self.out = nn.Linear(H * d, D)  # W_o
        self.mlp = nn.Sequential(
            nn.Linear(D, config.mlp_dim),
            nn.GELU(),
            nn.Linear(config.mlp_dim, D),
        )

    def attention(self, x: Tensor, asking: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Eq. 1: h_i = softmax(Q_i K_iᵀ / √d) V_i. Returns each h_i and its softmax."""
        queries = self.q(asking).split(self.d, dim=2)  # H of (B, n, d)
        keys = self.k(x).split(self.d, dim=2)  # H of (B, N, d)
        values = self.v(x).split(self.d, dim=2)  # H of (B, N, d)
        heads, weights = [], []
        for i, (Q, K, V) in enumerate(zip(queries, keys, values, strict=True)):
            weights.append(torch.softmax(Q @ K.mT / math.sqrt(self.d), dim=-1))
            heads.append(weights[i] @ V)  # (B, n, d): a weighted mean of the values
        return heads, weights

    def forward(
        self, tokens: Tensor, keep: Keep = None, seen: Seen = None, n: int | None = None
    ) -> Tensor:
        """Eq. 2: output = concat(h_1 … h_H) W_o, for the first n tokens or for all."""
        x = self.norm1(tokens)  # (B, N, D)
        if seen is not None:
            x.requires_grad_()  # for Eq. 3, even if the layers before it are frozen
        heads, weights = self.attention(x, asking=x[:, :n])
        if seen is not None:
            seen.update(tokens=tokens, x=x, heads=heads, attention=weights)
        if keep is not None:
            heads = prune(heads, keep)
        y = self.out(torch.cat(heads, dim=2))  # (B, n, D)
        if self.residual:
            y = y + tokens[:, :n]
        return y + self.mlp(self.norm2(y))


def patch_embedding(config: ViTConfig) -> nn.Sequential:
    """One linear map of each patch. Before it, a stem halves the image step by step."""
    layers = nn.Sequential()
    patch = config.patch_size
    channels = config.channels
    while config.stem and patch % 2 == 0:
        patch //= 2
        wider = max(config.dim // patch, 1)
        layers.append(nn.Conv2d(channels, wider, 3, stride=2, padding=1, bias=False))
        layers.append(nn.BatchNorm2d(wider))
        layers.append(nn.ReLU(inplace=True))
        channels = wider
    layers.append(nn.Conv2d(channels, config.dim, patch, stride=patch))
    return layers


class Trunk(nn.Module):
    """All before the last block: images (B, C, height, width) to tokens (B, N, D)."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config = config
        self.grid = [math.ceil(side / config.patch_size) for side in config.image_size]
        N = 1 + math.prod(self.grid)
        self.embed = patch_embedding(config)
        self.cls = nn.Parameter(torch.randn(1, 1, config.dim))
        self.position = nn.Parameter(torch.randn(1, N, config.dim))
        self.blocks = nn.Sequential(*[Block(config) for _ in range(config.depth - 1)])
        self.mean = nn.Buffer(torch.tensor(config.mean).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(config.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        size = self.config.image_size
        if images.shape[2:] != size or not images.is_floating_point():
            raise data.InputError(f"Expected a batch of {size} floats in 0 to 1")
        images = (images - self.mean) / self.std
        below, right = [-side % self.config.patch_size for side in size]
        images = F.pad(images, (0, right, 0, below))  # to whole patches
        patches = self.embed(images).flatten(2).mT  # (B, N - 1, D)
        cls = self.cls.expand(images.shape[0], 1, -1)
        tokens = torch.cat([cls, patches], dim=1) + self.position
        return self.blocks(tokens)


class ViT(nn.Module):
    """`model(images)` gives logits, and `model(images, keep=[2])` those of head 2."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config = config = config.filled_in()
        self.classes = [str(i) for i in range(config.classes)]
        self.trunk = Trunk(config)
        # L_Div and pruning act on this block's heads alone, as in the authors' code.
        self.last = Block(config, config.residual)
        self.norm = nn.LayerNorm(config.dim, config.eps)
        self.classifier = nn.Linear(config.dim, config.classes)

    def forward(self, images: Tensor, keep: Keep = None, seen: Seen = None) -> Tensor:
        """The one way from images to logits."""
        tokens = self.trunk(images)  # (B, N, D)
        # The classifier reads the class token alone, so no other need ask a query.
        pooled = self.last(tokens, keep, seen, n=1)[:, 0]  # (B, D)
        features = self.norm(pooled)
        if seen is not None:
            seen.update(features=features)
        return self.classifier(features)

    def features(self, images: Tensor, keep: Keep = None) -> Tensor:
        """What the classifier reads, (B, D)."""
        seen: dict[str, Any] = {}
        self(images, keep, seen)
        if any(x.requires_grad for x in [images, *self.parameters()]):
            return seen["features"]
        return seen["features"].detach()  # only `seen` had asked for a gradient

    @staticmethod
    def from_pretrained(name_or_folder: str | Path, **changes: Any) -> "ViT":
        return data.tool().from_pretrained(name_or_folder, **changes)


# 2. L_Div -----------------------------------------------------------------------------


def by_head(logits: Tensor, heads: list[Tensor], x: Tensor) -> Tensor:
    """Each head's gradient at x, the input of an attention layer. (B, H, N, D).

    Eq. 3: ∇x = ∂p*/∂x says which changes to x move the top logit p*.
    Eq. 4: ∇x_i = (∂p*/∂h_i)(∂h_i/∂x) is the part of it that flows through head i.
    """
    top = logits.max(dim=1).values.sum()  # each image's p* depends on its own x alone
    # With create_graph, a loss on these gradients can train the weights.
    at_heads = torch.autograd.grad(top, heads, create_graph=True)  # ∂p*/∂h_i
    grads = []
    for head, at_head in zip(heads, at_heads, strict=True):
        (grad,) = torch.autograd.grad(head, x, grad_outputs=at_head, create_graph=True)
        grads.append(grad)  # ∇x_i, (B, N, D)
    return torch.stack(grads, dim=1)


def cosines(grads: Tensor) -> Tensor:
    """Eq. 5: c_nij, the cosine between ∇x_i and ∇x_j at token n. (B, N, H, H).

    It is ±1 where two heads respond to the same change, and 0 at right angles.
    """
    units = F.normalize(data.widened(grads), dim=3).transpose(1, 2)  # (B, N, H, D)
    return units @ units.mT


def diversity_loss(grads: Tensor) -> Tensor:
    """Eq. 6: L_Div = (1/N) Σ_{i≠j} Σ_n c_nij², as a mean over the images."""
    other_heads = 1 - torch.eye(grads.shape[1], device=grads.device)
    return (cosines(grads).square() * other_heads).sum(dim=(2, 3)).mean()


def l_div(logits: Tensor, seen: dict[str, Any], recipe: "Recipe") -> Tensor:
    """Eq. 3 to 6 in a row, from what one pass saw in the last block."""
    grads = by_head(logits, seen["heads"], seen["x"])
    return diversity_loss(grads[: recipe.div_batch])


@data.full_gradients()
def objective(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    recipe: "Recipe",
    penalty: Callable[..., Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Eq. 7: L = L_ERM + λ L_Div. Be right, with heads that differ. Gives L, L_ERM."""
    seen: dict[str, Any] = {}
    logits = model(images, seen=seen)
    l_erm = F.cross_entropy(logits, labels)
    if recipe.lam == 0:  # this is ERM: plain training
        return l_erm, l_erm
    penalty = penalty or l_div
    return l_erm + recipe.lam * penalty(logits, seen, recipe), l_erm


# 3. Pruning, training and Sel ---------------------------------------------------------


def prune(heads: list[Tensor], keep: Sequence[int]) -> list[Tensor]:
    """Zero the heads not in `keep`. Scale the rest, so that the sum stays as big."""
    H = len(heads)
    kept = data.head_numbers(keep, H)
    scales = [H / len(kept) if i in kept else 0 for i in range(H)]
    return [scale * head for scale, head in zip(scales, heads, strict=True)]


@dataclass(frozen=True)
class Recipe:
    """How to train. ERM is the same recipe with `lam` at 0."""

    seed: int = 0
    epochs: int = 16
    batch_size: int = 100
    lr: float = 2e-3  # the highest learning rate
    decay: float = 0.05  # weight decay
    schedule: str = "cycle"  # see `learning_rate`
    warmup: float = 0.0  # the epochs over which the rate rises from 0
    augment: bool = True
    lam: float = 0.1  # λ in Eq. 7
    div_batch: int = 10  # how many images of each batch estimate L_Div
    div_until: float = 1.0  # the share of training in which L_Div acts
    erm_lr: float = 0.0  # a rate of ERM's own. 0 gives it `lr`
    tuned_lr: float = 0.0  # the rate of our control, "ERM, tuned". 0 leaves it out
    best_epoch: bool = False  # report each row's best epoch, in place of the last

    def __post_init__(self) -> None:
        data.plain_numbers(vars(self))
        data.check_whole(0, vars(self), "seed")
        data.check_whole(1, vars(self), "epochs", "div_batch")
        data.check_whole(2, vars(self), "batch_size")  # for batch norm
        data.check_up_to(math.inf, vars(self), "lr", "erm_lr", "tuned_lr")
        data.check_up_to(math.inf, vars(self), "warmup", "decay", "lam")
        data.check_up_to(1, vars(self), "div_until")
        learning_rate(self, done=0)  # which names an unknown schedule


def learning_rate(recipe: Recipe, done: float) -> float:
    """The rate when a share `done` of training lies behind."""
    if recipe.schedule == "steps":  # the authors': a tenth at 70%, and again at 80%
        drops = bisect.bisect([0.7, 0.8], done)  # how many of them lie behind
        share = 0.1**drops
    elif recipe.schedule == "cycle":  # up for a quarter of training, then down to 0
        share = min(0.04 + done / 0.25, 1, (1 - done) / 0.75)
    elif recipe.schedule == "constant":
        share = 1
    else:
        known = "cycle, steps or constant"
        raise data.InputError(f"schedule must be {known}, not {recipe.schedule!r}")
    epoch = done * recipe.epochs
    if epoch < recipe.warmup:
        share *= epoch / recipe.warmup
    return recipe.lr * max(share, 0)


def adamw(model: nn.Module, recipe: Recipe) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), weight_decay=recipe.decay, fused=True)


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def training(
    model: ViT,
    split: data.Split,
    recipe: Recipe,
    loss: Callable[..., tuple[Tensor, Tensor]] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    start: int = 0,
) -> Iterator[float]:
    """Descend on Eq. 7. Loop over this: it pauses after each epoch, with its L_ERM.

    To go on after a stop, give the `optimizer` and the epoch at which to `start`.
    """
    loss = loss or objective
    optimizer = optimizer or adamw(model, recipe)
    device = device_of(model)
    split = split.to(device)
    B = min(recipe.batch_size, len(split))
    steps = len(split) // B  # the images left over wait for the next shuffle
    for epoch in range(start, recipe.epochs):
        generator = torch.Generator().manual_seed(recipe.seed * 100_003 + epoch)
        order = torch.randperm(len(split), generator=generator).to(split.labels.device)
        l_erms = []
        model.train()
        for step in range(steps):
            done = (epoch * steps + step) / (recipe.epochs * steps)
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(recipe, done)
            if recipe.lam and done >= recipe.div_until:
                recipe = replace(recipe, lam=0)

            batch = order[step * B : (step + 1) * B]
            images = split.batch(batch).to(device)
            labels = split.labels[batch].to(device)
            if recipe.augment:
                images = data.augmented(images, generator)

            optimizer.zero_grad()
            total, l_erm = loss(model, images, labels, recipe)
            total.backward()
            optimizer.step()
            l_erms.append(l_erm.detach())
        model.eval()
        mean = torch.stack(l_erms).mean().item()
        if not math.isfinite(mean):
            raise FloatingPointError("The loss turned NaN. Try a lower lr or lam")
        yield mean


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while, so that batch norm learns nothing from what is scored."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def predict(model: ViT, split: data.Split, keep: Keep = None) -> Tensor:
    """The logits of every image of a split."""
    device = device_of(model)
    with torch.no_grad(), evaluating(model):
        logits = [model(images.to(device), keep) for images in split.batches()]
    return torch.cat(logits).cpu()


def each_head(model: ViT, split: data.Split) -> list[Tensor]:
    """The logits of each head when it is kept alone."""
    return [predict(model, split, [i]) for i in range(model.config.heads)]


def select_heads(alone: list[Tensor], val: data.Split) -> list[int]:
    """Sel: keep the head whose logits alone do best on labelled OOD images.

    Training had no such labels, so Sel is called an oracle.
    """
    ranked = sorted(range(len(alone)), key=lambda i: -val.accuracy(alone[i]))
    return ranked[:1]


def score(model: ViT, dataset: data.Dataset, keep: Keep = None) -> data.Row:
    """A row of Table 1: the model with these heads, on test images."""
    return dataset.scores(lambda split: predict(model, split, keep))


def best_so_far(model: ViT, dataset: data.Dataset, history: History) -> data.Rows:
    """Each row from the epoch at which it did best on validation images, till now."""
    best = dict(history[-1]["best"]) if history else {}
    val = dataset.val
    sel = select_heads(each_head(model, val), val)
    for way, keep in [("all_best_epoch", None), ("head_best_epoch", sel)]:
        accuracy = val.accuracy(predict(model, val, keep))
        if way not in best or accuracy > best[way]["best_val"]:
            choice = {"best_val": accuracy, "epoch": len(history) + 1, "keep": keep}
            best[way] = score(model, dataset, keep) | choice
    return best


def shape_for(dataset: data.Dataset, shape: ViTConfig) -> ViTConfig:
    """The same model, for these images and classes."""
    _, channels, height, width = dataset.train.batch(slice(1)).shape
    size = (height, width)
    classes = len(dataset.classes)
    return replace(shape, image_size=size, channels=channels, classes=classes)


def is_small(shape: ViTConfig, recipe: Recipe) -> bool:
    """A second thread gains such a model little, and makes it crawl on a busy CPU."""
    N = math.prod(shape.image_size) / shape.patch_size**2
    return recipe.batch_size * N * shape.dim * shape.depth < 300_000


@data.kept_threads()
def fit(
    dataset: data.Dataset,
    model: ViT | ViTConfig,
    recipe: Recipe,
    device: str | torch.device = "cpu",
    after_epoch: Callable[[ViT, History], None] | None = None,
    history: History = (),
    **options: Any,
) -> data.Run:
    """Train a model, choose its head on validation images, score it on test images.

    To go on after a stop, give the `history`. Other `options` go to `training`.
    """
    if isinstance(model, ViTConfig):
        torch.default_generator.manual_seed(recipe.seed)  # the same for every method
        model = ViT(shape_for(dataset, model))
    model.to(device)
    model.classes = dataset.classes
    if is_small(model.config, recipe):
        torch.set_num_threads(1)
    val = dataset.val

    history = list(history)
    for l_erm in training(model, dataset.train, recipe, start=len(history), **options):
        _, grads = head_gradients(model, val.batch(slice(32)).to(device))
        epoch: dict[str, Any] = {"l_erm": l_erm, "l_div": diversity_loss(grads).item()}
        epoch["val"] = val.accuracy(predict(model, val))
        if recipe.best_epoch:
            epoch["best"] = best_so_far(model, dataset, history)
        history.append(epoch)
        if after_epoch:
            after_epoch(model, history)

    alone = each_head(model, val)
    keep = select_heads(alone, val)
    rows = {"all": score(model, dataset), "head": score(model, dataset, keep)}
    if recipe.best_epoch:
        rows |= history[-1]["best"]
    cues = [val.cues(logits) for logits in alone]
    return data.Run(rows, keep, model, history, cues, dataset)


# 4. Table 1 ---------------------------------------------------------------------------

CORRELATION = 0.9  # how often the shortcut gives the label in training

# `paper` runs on MNIST-CIFAR. "Code" marks what we take from the authors' code.
PAPER_MODEL = ViTConfig()  # code: six blocks of four heads, on patches of 4 × 4
PAPER_RECIPE = Recipe(
    epochs=100,  # code
    batch_size=80,  # code
    lr=1e-3,  # code
    erm_lr=1e-4,  # code. So ERM and Div differ in the rate as well as in the loss
    decay=0.0,  # code: plain Adam
    schedule="steps",  # code
    augment=False,  # code
    lam=6.25,  # code: it has 100, and divides Eq. 6 by H² = 16
    div_batch=80,  # the whole batch
    best_epoch=True,  # code: OOD validation images choose each row's epoch too
)
# `mini` is ours, and runs on `shapes`: a miniature, at a rate that often stalls ERM.
MINI_MODEL = ViTConfig(patch_size=8, stem=True, depth=2, head_dim=16)
MINI_RECIPE = Recipe(
    epochs=5,
    batch_size=64,
    lr=6e-3,
    decay=0.0,
    schedule="steps",
    augment=False,
    lam=4.0,
    div_batch=16,
    tuned_lr=3e-3,
)
# `quick` is ours, and runs on other images: longer, and trained the modern way.
QUICK_MODEL = ViTConfig(patch_size=8, stem=True, depth=2, head_dim=16)
QUICK_RECIPE = Recipe()


def methods(recipe: Recipe) -> dict[str, Recipe]:
    """What the table compares."""
    erm = replace(recipe, lam=0, lr=recipe.erm_lr or recipe.lr)
    found = {"ERM": erm, "Div": recipe}
    if recipe.tuned_lr:  # ours: does a well-chosen rate do as much as L_Div?
        found["ERM, tuned"] = replace(erm, lr=recipe.tuned_lr, schedule="cycle")
    return found


def names_for(name: str, preset: str) -> tuple[str, str]:
    """The data set and the preset. If one is left empty, it follows from the other."""
    if preset == "paper":
        return name or "mnist-cifar", preset
    if name in ("", "shapes"):
        return "shapes", preset or "mini"
    return name, preset or "quick"


def settings_for(name: str, preset: str, **changes: Any) -> tuple[ViTConfig, Recipe]:
    """A preset's model and recipe, with some fields changed."""
    presets = {
        "paper": (PAPER_MODEL, PAPER_RECIPE),
        "mini": (MINI_MODEL, MINI_RECIPE),
        "quick": (QUICK_MODEL, QUICK_RECIPE),
    }
    if preset not in presets:
        raise data.InputError(f"The presets are {', '.join(presets)}, not {preset!r}")
    shape, recipe = presets[preset]
    if (name, preset) == ("shapes", "quick"):  # which is learnt sooner
        recipe = replace(recipe, epochs=5, batch_size=64)
    for field, value in changes.items():
        if field in ("image_size", "channels", "classes"):
            raise data.InputError(f"{field} is taken from the images")
        elif field in vars(shape):
            shape = replace(shape, **{field: value})
        elif field in vars(recipe):
            recipe = replace(recipe, **{field: value})
        else:
            raise data.InputError(f"There is no setting {field!r}")
    return shape, recipe


@torch.random.fork_rng(devices=[])  # the caller's random numbers go on as before
def table_1(
    name: str = "",
    cache: str | Path = data.CACHE,
    seed: int = 0,
    seeds: int = 1,
    correlation: float = CORRELATION,
    device: str | None = None,
    preset: str = "",
    **changes: Any,
) -> dict[str, list[data.Run]]:
    """Train each method, and print the table. `changes` are of ViTConfig and Recipe.

    table_1("mnist-cifar", preset="paper", seeds=10)   the paper's own experiment
    table_1("shapes", preset="mini", seeds=3)          our miniature of it
    """
    data.check_whole(1, {"seeds": seeds}, "seeds")
    name, preset = names_for(name, preset)
    shape, recipe = settings_for(name, preset, seed=seed, **changes)
    if recipe.erm_lr and "lr" in changes:
        print(f"ERM keeps its own rate, erm_lr={recipe.erm_lr:g}, whatever lr is.")
    device = device or best_device()
    datasets = [data.make(name, correlation, seed + i, cache) for i in range(seeds)]

    runs: dict[str, list[data.Run]] = {method: [] for method in methods(recipe)}
    print(f"Training {seeds * len(runs)} models on {device}. Their OOD accuracy:")
    progress = data.progress(seeds * len(runs) * recipe.epochs)
    for each, dataset in enumerate(datasets, start=seed):
        for method, own in methods(replace(recipe, seed=each)).items():
            run = fit(dataset, shape, own, device, progress)
            runs[method].append(run)
            print(f"Seed {each}, {method}: {run}", flush=True)

    print(f"\n{dataset.source}, with a shortcut that holds in {100 * correlation:g}%\n")
    rates = {method: own.lr for method, own in methods(recipe).items()}
    paper = (name, preset) == ("mnist-cifar", "paper")
    unchanged = (shape, replace(recipe, seed=0)) == settings_for(name, preset)
    print(data.table(runs, rates, paper, unchanged and correlation == CORRELATION))
    print(READING)
    if recipe.best_epoch:
        print(data.BEST_EPOCH)
    return runs


READING = """
The shortcut holds in ID images, as in training, and is no help in OOD images: a model
that takes it has a high ID, an OOD near chance, and a worst group near 0.
Rows with Sel keep what `select_heads` chooses. The paper's rule is the one head that
does best on labelled OOD validation images."""


def first_run() -> None:
    """What `python diversevit.py` does."""
    settings: dict[str, Any] = {"name": "shapes", "seeds": 3}
    runs = table_1(**settings)
    folder = Path("runs/first-run")
    folder.mkdir(parents=True, exist_ok=True)
    if data.HAS_TOOL:  # which first moves an earlier run's files aside
        data.tool().keep_runs(runs, folder, TEXT, **settings)
    data.draw_runs(runs).savefig(folder / "figure-2.png")
    print(f"What each head reads: {folder / 'figure-2.png'}")


# 5. The door --------------------------------------------------------------------------


@data.full_gradients()
def head_gradients(model: ViT, images: Tensor) -> tuple[Tensor, Tensor]:
    """For whoever wants to look: the logits, and Eq. 4 at the last block."""
    if "last" not in dict(model.named_children()) or model._compiled_call_impl:
        raise data.InputError("Eq. 4 needs the ViT itself, not wrapped or compiled")
    seen: dict[str, Any] = {}
    logits = model(images, seen=seen)
    return logits, by_head(logits, seen["heads"], seen["x"])


def best_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:  # as on a GPU that this torch has no kernels for
        print(f"Using the CPU, since the GPU says: {str(error).splitlines()[0]}")
        return "cpu"
    return "cuda"


TEXT = data.text_of(globals())
TOOL = ["configure", "run", "sweep", "table", "main", "load_model", "explore"]
TOOL += ["Loss", "Batch", "draw_method", "exercises"]
__all__ = ["ViT", "ViTConfig", "Recipe", "data", "table_1"]
__all__ += ["head_gradients", "diversity_loss", "prune"]
if data.HAS_TOOL:
    __all__ += TOOL
if TYPE_CHECKING:  # where an editor finds these names: in a clone, or when installed
    from extras.experiment.api import *  # noqa: F403, I001
    from diversevit.extras.experiment.api import *  # type: ignore  # noqa: F403


def __getattr__(name: str) -> Any:
    if name not in TOOL:
        raise AttributeError(f"diversevit has no {name!r}")
    return getattr(data.tool(), name)


if __name__ == "__main__":
    if sys.argv[1:]:
        data.tool().main(text=TEXT)
    else:
        first_run()
