"""DiverseViT: train a ViT whose heads read different cues, then prune those that read a shortcut.

After Nicolicioiu, Nicolicioiu, Alexe and Teney, "Learning Diverse Features in Vision Transformers
for Improved Generalization" (2023). Equation numbers are the paper's.

    1. Config     the model's shape and the experiment's settings
    2. Model      a ViT whose last layer lays its heads open     Eq. 1, 2
    3. L_Div      each head's input gradient, and their overlap  Eq. 3 to 6
    4. Training                                                  Eq. 7
    5. Selection  which heads to keep, with many labels, a few or none
    6. Experiment ERM beside Div, seed by seed
    7. Report and command

Axes: B images, N tokens (the class token first), D channels, H heads, d channels in one head.
ERM is plain training and Div adds L_Div. The shortcut holds in ID (in-distribution) data, and
not in OOD (out-of-distribution) data.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import data  # the file beside this one
else:
    from . import data  # the same file, installed as diversevit.data

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

__all__ = ["ViT", "ViTConfig", "configure", "data", "diversity_loss", "head_gradients"]
__all__ += ["load_model", "main", "run"]

Record = dict[str, Any]  # settings, or a part of results.json

# 1. Config ----------------------------------------------------------------------------------------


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


def option(default: Any, meaning: str, *, least: float | None = None, among: Any = None) -> Any:
    return field(default=default, metadata={"help": meaning, "least": least, "among": among})


PRESETS: dict[str, Record] = {
    "quick": {},
    "brief": dict(epochs=3, lr=4e-3, lam=1.0),  # on MNIST-CIFAR, here L_Div can be seen to help
    "paper": dict(patch_size=4, stem=False, depth=6, heads=4, head_dim=64, augment=False)
    | dict(epochs=100, batch_size=80, lr=1e-3, decay=0.0, schedule="steps", lam=6.25, div_batch=80),
}
SHAPES = dict(epochs=5, batch_size=64)
WATERBIRDS = dict(backbone="facebook/dinov2-small", crop=True)
FOLDER = dict(augment=False)  # a mirror image may belong to another class
BACKBONE = dict(image_size=224, epochs=3, batch_size=64, lr=1e-4, lam=0.01, div_batch=8)


@dataclass(frozen=True)
class Config:
    """The experiment. Each field is a flag; `configure` fills in a preset."""

    dataset: str = option("shapes", "shapes (synthetic), mnist-cifar, waterbirds or a folder")
    preset: str = option("quick", "the recipe that other flags change", among=list(PRESETS))
    data: str = option(data.CACHE, "the folder for downloads and caches")
    out: str = option("", "the folder for results; if none, runs/DATASET-PRESET-FLAGS")
    seed: int = option(0, "the first seed; it moves both data and weights", least=0)
    seeds: int = option(1, "how many seeds", least=1)
    device: str = option("auto", "cpu, cuda or mps; auto takes the fastest there is")
    correlation: float = option(0.9, "how often a collage's easy cue agrees with the label")
    image_size: int = option(64, "the side that a folder's images are resized to", least=1)
    crop: bool = option(False, "keep only the centre of a folder's images, undistorted")
    backbone: str = option("", "pretrained weights, of which only the last block trains")
    patch_size: int = option(8, "the side of a patch", least=1)
    stem: bool = option(True, "embed patches with convolutions, and centre the pixels")
    dim: int = option(64, "D, a token's channels; the MLP has twice as many", least=1)
    depth: int = option(2, "how many blocks", least=1)
    heads: int = option(4, "H, the heads of each block", least=1)
    head_dim: int = option(16, "d, a head's channels", least=1)
    epochs: int = option(16, "passes over the training images", least=1)
    batch_size: int = option(100, "images in a step", least=2)
    lr: float = option(2e-3, "AdamW's highest learning rate", least=0)
    decay: float = option(0.05, "weight decay; 0 is plain Adam", least=0)
    schedule: str = option("cycle", "the rate rises and falls, or drops", among=["cycle", "steps"])
    augment: bool = option(True, "mirror training images, and shift them up to 2 pixels")
    lam: float = option(0.1, "lambda, the weight of L_Div in Eq. 7", least=0)
    div_batch: int = option(10, "how many images of each batch estimate L_Div", least=1)
    bfloat16: bool = option(True, "train the trunk in 16 bits on a CPU that has them")
    labels: int = option(16, "how many validation labels `few` may ask for", least=1)
    select_by: str = option("mean", "what Sel and subset maximise", among=["mean", "worst-group"])
    keep: str = option("", "heads such as 0,2 to score on the saved models, without training")
    ceiling: bool = option(False, "also train ERM at correlation 0.5, which has no shortcut")

    def __post_init__(self) -> None:
        data.check_settings(self)


def configure(**settings: Any) -> Config:
    """The quick recipe, changed to suit the data set, then by the preset, then by `settings`."""
    settings = {name: str(v) if isinstance(v, Path) else v for name, v in settings.items()}
    asked = Config(**settings)
    folder = asked.dataset not in data.COLLAGES
    recipe: Record = {"out": data.default_out(asked.dataset, asked.preset, settings)}
    recipe |= SHAPES if asked.dataset == "shapes" else FOLDER if folder else {}
    recipe |= WATERBIRDS if asked.dataset == "waterbirds" else {}
    recipe |= BACKBONE if (recipe | settings).get("backbone") else {}
    recipe |= PRESETS[asked.preset]
    data.refuse_unused(recipe | settings, settings)
    return Config(**recipe | settings)


# 2. Model -----------------------------------------------------------------------------------------


def attention_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Eq. 1: h_i = softmax(Q_i K_iᵀ / √d) V_i, for all heads at once, each (B, H, N, d)."""
    if q.is_cpu and q.dtype == torch.bfloat16 and k.shape[2] < 256:  # here fusing is slower
        return (q / math.sqrt(q.shape[-1]) @ k.mT).softmax(dim=-1) @ v
    return F.scaled_dot_product_attention(q, k, v)  # the line above, fused


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        D, self.H, self.d = config.dim, config.heads, config.head_dim
        self.norm1, self.norm2 = nn.LayerNorm(D, config.eps), nn.LayerNorm(D, config.eps)
        self.q, self.k, self.v = (nn.Linear(D, self.H * self.d, config.qkv_bias) for _ in range(3))
        self.out = nn.Linear(self.H * self.d, D)  # W_o
        hidden = config.mlp_dim
        self.mlp = nn.Sequential(nn.Linear(D, hidden), nn.GELU(), nn.Linear(hidden, D))

    def forward(self, tokens: Tensor) -> Tensor:
        """Eq. 2: output = concat(h_1 … h_H) W_o. Then the MLP."""
        x = self.norm1(tokens)  # (B, N, D)
        if self.d == x.shape[2] and self.q.bias is None:
            tokens = tokens + self.folded(x)
        else:
            maps = (self.q, self.k, self.v)
            q, k, v = (w(x).unflatten(2, (self.H, self.d)).transpose(1, 2) for w in maps)
            tokens = tokens + self.out(attention_heads(q, k, v).transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.norm2(tokens))

    def folded(self, x: Tensor) -> Tensor:
        """The same output with two linear maps for four, which pays at the paper's d = D.

        Q_i K_iᵀ = (x W_q W_kᵀ) xᵀ and (a V_i) W_o = (a x)(W_v W_o), so multiply the weights first.
        Then x itself is every head's keys and values, and the heads are just more queries.
        """
        B, N, D = x.shape
        w_q, w_k, w_v = (w.weight.view(self.H, D, D) for w in (self.q, self.k, self.v))
        w_qk = (w_k.mT @ w_q).flatten(0, 1)
        w_vo = torch.einsum("OHd,HdD->OHD", self.out.weight.view(D, self.H, D), w_v).flatten(1)
        queries = F.linear(x, w_qk).view(B, 1, N * self.H, D)
        heads = attention_heads(queries, x[:, None], x[:, None])
        return F.linear(heads.reshape(B, N, self.H * D), w_vo, self.out.bias)

    def attend(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """Eq. 1 for the class token alone: H outputs (B, d), and the attention (B, H, N).

        The classifier reads no other token, so the last layer needs this one query q. Then
        q (x W_k)ᵀ = (q W_kᵀ) xᵀ and a (x W_v) = (a x) W_v, so K and V are never formed. A key
        bias would shift all scores alike, which softmax ignores.
        """
        q = self.q(x[:, 0]).unflatten(1, (self.H, self.d))  # (B, H, d)
        w_k, w_v = (w.weight.unflatten(0, (self.H, self.d)) for w in (self.k, self.v))  # (H, d, D)
        scores = torch.einsum("BHd,HdD->BHD", q, w_k) @ x.mT / math.sqrt(self.d)  # (B, H, N)
        attention = scores.softmax(dim=-1)
        heads = torch.einsum("BHD,HdD->BHd", attention @ x, w_v)
        if self.v.bias is not None:
            heads = heads + self.v.bias.view(self.H, self.d)
        return list(heads.unbind(dim=1)), attention


class Trunk(nn.Module):
    """Everything before the last block: images (B, C, height, width) to tokens (B, N, D)."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config, D, patch = config, config.dim, config.patch_size
        layers: list[nn.Module] = []
        width = config.channels
        while config.stem and patch % 2 == 0:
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
        if images.shape[1:] == self.position.shape[1:]:
            return images  # tokens from an earlier pass may stand in for their images
        shape = (self.config.channels, *self.config.image_size)
        if images.shape[1:] != shape:
            raise data.InputError(f"Expected a batch of {shape} images, not {tuple(images.shape)}")
        below, right = (-side % self.config.patch_size for side in shape[1:])
        images = (images - self.mean).div_(self.std)
        if below or right:  # fill up to whole patches
            images = F.pad(images, (0, right, 0, below))
        patches = self.embed(images).flatten(2).transpose(1, 2)  # (B, N - 1, D)
        tokens = torch.cat([self.cls.expand(len(images), 1, -1), patches], dim=1)
        return self.blocks(tokens + self.position)


class ViT(nn.Module):
    """`model(images)` gives logits, and `model(images, keep=[2])` those of head 2 alone."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config = config
        self.classes = [str(i) for i in range(config.classes)]  # their names
        self.trunk = Trunk(config)
        self.last = Block(config)
        self.norm = nn.LayerNorm(config.dim, config.eps)
        self.classifier = nn.Linear(config.dim, config.classes)

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def forward(self, images: Tensor, keep: Sequence[int] | None = None) -> Tensor:
        return self.classifier(self.features(images, keep))

    def features(self, images: Tensor, keep: Sequence[int] | None = None) -> Tensor:
        """What the classifier reads, (B, D)."""
        tokens = self.trunk(images)
        heads, _ = self.last.attend(self.last.norm1(tokens))
        return self.merge(heads, tokens[:, 0], keep)

    def merge(self, heads: list[Tensor], cls: Tensor, keep: Sequence[int] | None = None) -> Tensor:
        """Eq. 2 and the rest of the last block. Pruning zeroes heads, and rescales by H / kept."""
        if keep is not None:
            H, kept = len(heads), {int(i) for i in keep}
            if not kept or not kept <= set(range(H)):
                raise data.InputError(f"keep must name heads from 0 to {H - 1}, not {list(keep)}")
            heads = [h * (H / len(kept) if i in kept else 0) for i, h in enumerate(heads)]
        y = self.last.out(torch.cat(heads, dim=1))  # (B, D)
        y = y + cls if self.config.residual else y
        return self.norm(y + self.last.mlp(self.last.norm2(y)))

    @staticmethod
    def from_pretrained(name_or_folder: str | Path, **changes: Any) -> ViT:
        """A Hugging Face ViT or DINOv2 with a new classifier. `changes` are ViTConfig fields."""
        size = changes.get("image_size", (224, 224))
        shape, weights = data.read_pretrained(str(name_or_folder), size)
        shape["residual"] = True
        model = ViT(ViTConfig(**shape | changes))
        last = f"trunk.blocks.{model.config.depth - 1}."
        with torch.no_grad(), data.reading(Path(name_or_folder)):
            for key, parameter in model.named_parameters():
                if not key.startswith("classifier"):
                    parameter.copy_(weights[key.replace("last.", last)])
        return model.eval()


# 3. L_Div -----------------------------------------------------------------------------------------


@torch.enable_grad()
def head_gradients(model: ViT, images: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and each head's share of the input gradient, (B, H, N, D).

    Eq. 3: ∇x = ∂p*/∂x, where p* is the top logit and x the last attention layer's input.
    Eq. 4: ∇x_i = (∂p*/∂h_i)(∂h_i/∂x), the part that flows through head i. The parts sum to ∇x.
    """
    tokens = model.trunk(images)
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


def cosines(grads: Tensor) -> Tensor:
    """Eq. 5: c_nij, the cosine between ∇x_i and ∇x_j at token n, (B, N, H, H)."""
    by_token = grads.transpose(1, 2)  # (B, N, H, D)
    dots = by_token @ by_token.mT
    lengths = dots.diagonal(dim1=2, dim2=3).clamp(min=1e-24).sqrt()  # no less than 1e-12
    return dots / lengths[..., :, None] / lengths[..., None, :]


def diversity_loss(grads: Tensor) -> Tensor:
    """Eq. 6: L_Div = (1/N) Σ_{i≠j} Σ_n c_nij², averaged over the batch."""
    other_heads = 1 - torch.eye(grads.shape[1], dtype=grads.dtype, device=grads.device)
    return (cosines(grads).square() * other_heads).sum(dim=(2, 3)).mean()


# 4. Training --------------------------------------------------------------------------------------


def objective(model: ViT, images: Tensor, labels: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """Eq. 7: L = L_ERM + λ L_Div. Returns L and L_ERM. With λ = 0 this is ERM, at no extra cost."""
    with precision(config, images.device):  # of the trunk alone: L_Div's tiny gradients need more
        tokens = model.trunk(images)
    if config.lam == 0:
        l_erm = F.cross_entropy(model(tokens), labels)
        return l_erm, l_erm
    # Eq. 6 is a mean over images, so a part of a shuffled batch estimates it without bias.
    logits, grads = head_gradients(model, tokens[: config.div_batch])
    l_erm = F.cross_entropy(logits if len(logits) == len(labels) else model(tokens), labels)
    return l_erm + config.lam * diversity_loss(grads), l_erm


def precision(config: Config, device: torch.device) -> AbstractContextManager[Any]:
    """Compute in bfloat16 on a CPU that has instructions for it; on others it is slower."""
    has_it = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return torch.autocast("cpu", torch.bfloat16) if has_it and config.bfloat16 else nullcontext()


def learning_rate(config: Config, done: float) -> float:
    """The rate when a share `done` of training lies behind."""
    if config.schedule == "steps":
        return config.lr * 0.1 ** ((done >= 0.7) + (done >= 0.8))
    return config.lr * min(0.04 + done / 0.25, (1 - done) / 0.75, 1)


def train(
    model: ViT,
    split: data.Split,
    config: Config,
    watch: Sequence[Callable[[ViT, int], Record]] = (),
    loss: Callable[[ViT, Tensor, Tensor, Config], tuple[Tensor, Tensor]] = objective,
    resume: Path | None = None,
) -> list[Record]:
    """Train in place. Returns a record of each epoch, with whatever those in `watch` add.

    `resume` is a file that is written after each epoch, and gone on from if it exists.
    """
    device = model.device
    split, labels = split.to(device), split.labels.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=config.decay, fused=True)
    history: list[Record] = []
    if resume and resume.exists():
        saved = data.read_checkpoint(resume)
        model.load_state_dict(saved["weights"])
        optimizer.load_state_dict({**optimizer.state_dict(), "state": saved["optimizer"]})
        history = saved["history"]

    B = min(config.batch_size, len(split))
    steps = len(split) // B  # whole batches; the rest wait for the next shuffle
    label = f"Seed {config.seed}, {'Div' if config.lam else 'ERM'}"
    for t in data.progress(label, range(len(history) * steps, config.epochs * steps)):
        epoch, i = divmod(t, steps)
        if i == 0:
            model.train()
            start, sums = time.perf_counter(), torch.zeros(2, device=device)
            generator = torch.Generator().manual_seed(config.seed * 100_003 + epoch)
            order = torch.randperm(len(split), generator=generator).to(device)
        batch = order[i * B : (i + 1) * B]
        images = split.batch(batch, augment=generator if config.augment else None).to(device)
        optimizer.param_groups[0]["lr"] = learning_rate(config, t / (config.epochs * steps))
        optimizer.zero_grad()
        total, l_erm = loss(model, images, labels[batch], config)
        total.backward()
        optimizer.step()
        sums += torch.stack([total, l_erm]).detach()
        # Reading a number makes the processor wait for a GPU, so look only now and then.
        if (i % 10 == 0 or i == steps - 1) and not sums.isfinite().all():
            raise FloatingPointError(f"{label}: the loss turned NaN. Try a lower --lr or --lam")
        if i == steps - 1:
            model.eval()
            _, grads = head_gradients(model, split.batch(order[:32]).to(device))
            record = {"l_erm": sums[1].item() / steps, "l_div": diversity_loss(grads).item()}
            for watcher in watch:
                record |= watcher(model, epoch)
            history.append(record | {"seconds": time.perf_counter() - start})
            if resume:
                weights, state = model.state_dict(), optimizer.state_dict()["state"]
                data.write_checkpoint(resume, weights=weights, optimizer=state, history=history)
    model.eval()
    return history


# 5. Selection -------------------------------------------------------------------------------------

Keep = tuple[int, ...]  # a choice of heads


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


def search(score: Callable[[Keep], float], H: int) -> Keep:
    """The set of heads with the highest score; of equals, the largest."""
    if H <= 8:
        sets = [keep for n in range(1, H + 1) for keep in itertools.combinations(range(H), n)]
    else:  # too many to try: add one head at a time, always the one that helps most
        sets = [max(((i,) for i in range(H)), key=score)]
        while rest := [i for i in range(H) if i not in sets[-1]]:
            sets.append(max((tuple(sorted([*sets[-1], i])) for i in rest), key=score))
    return max(reversed(sets), key=score)


def select_head(outputs: HeadOutputs, val: data.Split, by: str = "mean") -> Keep:
    """Sel: the one head that does best on labelled OOD images. The paper's oracle."""
    return max(((i,) for i in range(outputs.H)), key=lambda keep: val.accuracy(outputs(keep), by))


def select_subset(outputs: HeadOutputs, val: data.Split, by: str = "mean") -> Keep:
    """The set of heads that does best on the same labels."""
    return search(lambda keep: val.accuracy(outputs(keep), by), outputs.H)


def disputed(outputs: HeadOutputs, K: int, seed: int) -> Tensor:
    """K images worth a label: a random draw from the half on which the heads disagree most."""
    votes = torch.stack([outputs([i]).softmax(dim=1) for i in range(outputs.H)])
    ranked = votes.var(dim=0, correction=0).sum(dim=1).argsort(descending=True, stable=True)
    half = ranked[: max(len(ranked) // 2, K)]
    return half[torch.randperm(len(half), generator=torch.Generator().manual_seed(seed))[:K]]


def select_few(outputs: HeadOutputs, asked: Tensor, labels: Tensor) -> Keep:
    """The set that gives the labels of the `asked` images most probability; accuracy would tie."""

    def probability(keep: Keep) -> float:
        return outputs(keep)[asked].softmax(dim=1).gather(1, labels[:, None]).mean().item()

    return search(probability, outputs.H)


def select_blind(outputs: HeadOutputs, labels: Tensor, early: Tensor) -> Keep:
    """No OOD labels. Assumes that the shortcut is learnt first, so that the training images which
    the `early` model got wrong are those on which it fails. They count as much as all the rest.
    """
    guessed = data.Split(torch.empty(0), labels, spurious=(early == labels).long())
    return search(lambda keep: guessed.accuracy(outputs(keep), "balanced"), outputs.H)


# 6. Experiment ------------------------------------------------------------------------------------


def build_model(config: Config, dataset: data.Dataset) -> ViT:
    """The untrained model. ERM and Div get the same one from the same seed."""
    torch.manual_seed(config.seed)
    if config.backbone:
        model = backbone(config, len(dataset.classes))
    else:
        size = dataset.train.batch(slice(1)).shape
        shape = {name: getattr(config, name) for name in data.MODEL_SETTINGS}
        shape |= {"mean": (0.5,), "std": (0.25,)} if config.stem else {}
        shape |= {"mlp_dim": 2 * config.dim, "classes": len(dataset.classes)}
        model = ViT(ViTConfig((size[2], size[3]), **shape))
    model.classes = dataset.classes
    return model.to(data.pick_device(config.device))


def fit(config: Config, dataset: data.Dataset, **options: Any) -> tuple[ViT, Record]:
    """Train one model, choose its heads in each way, and score them. `options` go to `train`."""
    model = build_model(config, dataset)
    seen, val = dataset.train.sample(5000), dataset.val

    def watch(model: ViT, epoch: int) -> Record:
        early = {"early": HeadOutputs(model, seen)().argmax(dim=1)} if epoch == 0 else {}
        return early | {"val": val.accuracy(HeadOutputs(model, val)())}

    history = train(model, dataset.train, config, [watch, *options.pop("watch", [])], **options)
    outputs = HeadOutputs(model, val)
    asked = disputed(outputs, config.labels, config.seed)
    choices = {
        "all": tuple(range(outputs.H)),
        "head": select_head(outputs, val, config.select_by),
        "subset": select_subset(outputs, val, config.select_by),
        "few": select_few(outputs, asked, val.labels[asked]),
        "blind": select_blind(HeadOutputs(model, seen), seen.labels, history[0].pop("early")),
    }
    seconds = sum(epoch["seconds"] for epoch in history)
    about = {"seed": config.seed, "seconds": seconds, "device": str(model.device)}
    return model, about | evaluate(model, dataset, choices) | {"history": history}


def evaluate(model: ViT, dataset: data.Dataset, choices: dict[str, Keep]) -> Record:
    """Score each choice of heads, and each head alone. Only this function reads test data."""
    val, test = HeadOutputs(model, dataset.val), HeadOutputs(model, dataset.test)
    id_test = HeadOutputs(model, dataset.id_test) if dataset.id_test else test
    rows = {
        name: dataset.scores(val(keep), test(keep), id_test(keep)) | {"keep": list(keep)}
        for name, keep in choices.items()
    }
    return {"rows": rows, "heads": [dataset.cues(val([i]), test([i])) for i in range(val.H)]}


def run(config: Config) -> Record:
    """The experiment: ERM and Div for each seed that `config.out` lacks. Returns its results."""
    out, device = Path(config.out).expanduser(), data.pick_device(config.device)
    trunk = backbone(config).trunk.to(device) if config.backbone else None
    dataset = data.load_for(config, trunk)
    results = data.open_results(out, asdict(config), dataset)
    for seed in range(config.seed, config.seed + config.seeds):
        div = replace(config, seed=seed)
        settings = {"erm": replace(div, lam=0), "div": div}
        settings |= {"ceiling": replace(div, lam=0, correlation=0.5)} if config.ceiling else {}
        for method, setting in settings.items():
            path, partial = out / f"seed{seed}-{method}.pt", out / f"seed{seed}-{method}.partial.pt"
            record = data.find_run(results, seed, method)
            if record and not config.keep:
                continue
            anew = config.dataset in data.COLLAGES and (seed != config.seed or method == "ceiling")
            images = data.load_for(setting) if anew else dataset
            if record:
                choice = {"chosen": data.chosen_heads(config.keep)}
                record["rows"] |= evaluate(load_model(path).to(device), images, choice)["rows"]
            elif config.keep:
                raise data.InputError(f"{path} is not trained yet: run without --keep first")
            else:
                data.write_results(out, results)  # so that `partial` meets no other settings
                model, record = fit(setting, images, resume=partial)
                save_model(path, model, setting)
                runs = results["ceilings" if method == "ceiling" else "runs"]
                runs.append({"method": method} | record)
            data.write_results(out, results)
            partial.unlink(missing_ok=True)
    data.write_results(out, results)  # even if nothing trained: it names the report's seed
    models = [load_model(out / f"seed{config.seed}-{method}.pt") for method in ("erm", "div")]
    data.write_figure(out / "report.png", draw_report(results, models, dataset))
    return results


def save_model(path: Path, model: ViT, config: Config) -> None:
    about = {"model": asdict(model.config), "config": asdict(config), "classes": model.classes}
    data.write_checkpoint(path, weights=model.state_dict(), **about)


def load_model(path: str | Path) -> ViT:
    """A model that `run` saved, on the CPU and ready to classify."""
    saved = data.read_checkpoint(Path(path))
    with data.reading(Path(path)):
        model = ViT(ViTConfig(**saved["model"]))
        model.load_state_dict(saved["weights"])
        model.classes = saved["classes"]
    return model.eval()


def backbone(config: Config, classes: int = 2) -> ViT:
    """Without the last residual, as in the paper, nothing reaches the classifier past the heads."""
    size = (config.image_size, config.image_size)
    model = ViT.from_pretrained(config.backbone, image_size=size, classes=classes, residual=False)
    for weights in model.classifier.parameters():
        nn.init.zeros_(weights)  # or the pretrained heads would bend to suit a random classifier
    return model


# 7. Report and command ----------------------------------------------------------------------------


def table(results: Record) -> str:
    """The paper's four rows, then the other ways to choose heads."""
    config, size = results["config"], results["data"]["val_size"]
    oracle = f"{size} OOD labels" + (", groups" if config["select_by"] != "mean" else "")
    ways = {
        "all": ("", "nothing"),
        "head": (" + Sel", oracle),
        "subset": (" + subset", oracle),
        "few": (" + few", f"{min(config['labels'], size)} OOD labels"),
        "blind": (" + blind", "training labels"),
        "chosen": (" + chosen", "what you saw"),
    }

    def rows(method: str, way: str) -> list[Any]:
        seeds = range(config["seed"], config["seed"] + config["seeds"])
        return [data.find_run(results, seed, method).get("rows", {}).get(way) for seed in seeds]

    lines: list[Any] = []
    for way, (suffix, saw) in ways.items():
        erm, div = rows("erm", way), rows("div", way)
        if all(erm + div):
            gains = [d["ood"] - e["ood"] for e, d in zip(erm, div, strict=True)]
            gains = [] if way == "chosen" else gains  # a head's number means nothing across models
            lines += [("ERM" + suffix, erm, [], saw), ("Div" + suffix, div, gains, saw)]
    if all(ceiling := rows("ceiling", "all")):
        lines.append(("Ceiling", ceiling, [], "nothing"))
    return data.format_table(results, lines)


def draw_heads(axis: Axes, heads: list[Record], title: str) -> None:
    """Figure 2, on validation images: whoever picks heads from it has seen no test label."""
    for cue, name, offset in (("robust", "real cue", -0.2), ("spurious", "shortcut", 0.2)):
        if f"val_{cue}" in heads[0]:
            heights = [head[f"val_{cue}"] for head in heads]
            bars = axis.bar([i + offset for i in range(len(heads))], heights, 0.4, label=name)
            axis.bar_label(bars, fmt="%.0f", fontsize=8)
    axis.set(title=title, xlabel="head", xticks=range(len(heads)), ylim=(0, 125))
    axis.set(ylabel="accuracy of the head alone, %", yticks=range(0, 101, 25))
    axis.legend(loc="upper center", ncols=2, frameon=False)


@torch.no_grad()
def draw_attention(panel: Figure | SubFigure, model: ViT, split: data.Split) -> None:
    """Where each head looks: in one image, and on average over 100."""
    split = split.sample(100)
    tokens = model.trunk(split.batch(slice(None)).to(model.device))
    attention = model.last.attend(model.last.norm1(tokens))[1].cpu()
    maps = attention[:, :, 1:].unflatten(2, model.trunk.grid).numpy()  # (B, H, rows, columns)
    picture = split.picture(0)
    extent = (0, picture.shape[1], picture.shape[0], 0)
    axes = panel.subplots(2, 1 + model.config.heads, subplot_kw={"xticks": [], "yticks": []})
    axes[0, 0].imshow(picture)
    axes[1, 0].axis("off")
    axes[1, 0].text(0.5, 0.5, f"mean of\n{len(split)} images", ha="center", va="center")
    for i, (one, mean) in enumerate(axes[:, 1:].T):
        one.set_title(f"head {i}", fontsize=10)
        one.imshow(maps[0, i], extent=extent, cmap="magma", vmin=0)
        mean.imshow(maps[:, i].mean(axis=0), extent=extent, cmap="magma", vmin=0)


def draw_report(results: Record, models: list[ViT], dataset: data.Dataset) -> Figure:
    """For the first seed: Figure 2, each head's attention, and the training curves."""
    from matplotlib.figure import Figure  # slow to import, so only when it is needed

    seed = results["config"]["seed"]
    figure = Figure(figsize=(max(11, 1.3 * models[0].config.heads), 9), layout="constrained")
    figure.suptitle(f"{dataset.source}, seed {seed}, on OOD validation images")
    *rows, bottom = figure.subfigures(3, squeeze=False, height_ratios=[4, 4, 3]).flat
    titles = {"l_erm": "L_ERM in training", "l_div": "L_Div in training", "val": "OOD accuracy, %"}
    curves = dict(zip(titles, bottom.subplots(1, 3), strict=True))
    for name, model, row, colour in zip(("ERM", "Div"), models, rows, ("C7", "C2"), strict=True):
        record = data.find_run(results, seed, name.lower())
        left, right = row.subfigures(1, 2)
        draw_heads(left.subplots(), record["heads"], f"{name}: what each head reads")
        right.suptitle(f"{name}: where each head looks (bright is more)")
        draw_attention(right, model, dataset.val)
        for key, axis in curves.items():
            values = [epoch[key] for epoch in record["history"]]
            axis.plot(range(1, len(values) + 1), values, ".-", color=colour, label=name)
            axis.set(title=titles[key], xlabel="epoch")
            axis.locator_params("x", integer=True)
    curves["l_div"].legend()
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    """The command. Its flags are the fields of `Config`."""
    settings = data.parse_flags(Config, configure, argv)
    with data.plain_errors():
        config = configure(**settings)
        if config.keep:  # the saved run knows its own recipe
            config = Config(**data.saved_settings(config.out) | settings)
        print(table(run(config)))
        print(f"\nresults.json, report.png and the models are in {config.out}")


if __name__ == "__main__":
    main()
