"""Blocks that compute what `Block` does in fewer steps, and a model built of them."""

import math
from collections.abc import Iterator
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diversevit as dv
from diversevit import Block, Trunk, ViT, ViTConfig, data

Heads = tuple[list[Tensor], list[Tensor]]  # what `Block.attention` returns
Layer = TypeVar("Layer", bound=nn.Module)
MOST_TOKENS = 2**25  # numbers of the trunk's output that may be held for one split


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Eq. 1 by PyTorch's fused kernel, which stores no N × N matrix."""
    if k.shape[2] < 256 and (q.is_cuda or q.dtype == torch.bfloat16):  # it is slower
        return (q / math.sqrt(q.shape[-1]) @ k.mT).softmax(dim=-1) @ v
    return F.scaled_dot_product_attention(q, k, v)


class FusedBlock(Block):
    """For the trunk, which is never pruned or differentiated twice: all heads at once.

    If d = D, two linear maps do for four. Q_i K_iᵀ = (x W_q W_kᵀ) xᵀ, and
    (a V_i) W_o = (a x)(W_v W_o), so the weights are multiplied first. Then x itself is
    every head's keys and values, and the heads are just more queries.
    """

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        x = self.norm1(tokens)
        if self.d == x.shape[2] and self.q.bias is None:
            y = tokens + self.folded(x)
        else:
            y = tokens + self.fused(x)
        return y + self.mlp(self.norm2(y))

    def fused(self, x: Tensor) -> Tensor:
        projected = self.q(x), self.k(x), self.v(x)
        q, k, v = [p.unflatten(2, (-1, self.d)).transpose(1, 2) for p in projected]
        return self.out(attention(q, k, v).transpose(1, 2).flatten(2))

    def folded(self, x: Tensor) -> Tensor:
        B, N, D = x.shape
        w_q, w_k, w_v = [w.weight.view(-1, D, D) for w in (self.q, self.k, self.v)]
        w_qk = (w_k.mT @ w_q).flatten(0, 1)
        w_vo = torch.einsum("OHd,HdD->OHD", self.out.weight.view(D, -1, D), w_v)
        queries = F.linear(x, w_qk).view(B, 1, -1, D)
        heads = attention(queries, x[:, None], x[:, None]).reshape(B, N, -1)
        return F.linear(heads, w_vo.flatten(1), self.out.bias)


class LastBlock(Block):
    """For few queries, K and V need not be made.

    q (x W_k)ᵀ = (q W_kᵀ) xᵀ, and a (x W_v) = (a x) W_v. Softmax ignores a key's bias.
    """

    def attention(self, x: Tensor, asking: Tensor) -> Heads:
        queries = (self.q(asking) / math.sqrt(self.d)).split(self.d, dim=2)
        w_k = self.k.weight.split(self.d)
        w_v = self.v.weight.split(self.d)
        heads, weights = [], []
        for i, q in enumerate(queries):
            weights.append(self.masked(q @ w_k[i] @ x.mT, i).softmax(dim=-1))
            head = F.linear(weights[i] @ x, w_v[i])
            if self.v.bias is not None:
                head = head + self.v.bias.split(self.d)[i]
            heads.append(head)
        return heads, weights

    def masked(self, scores: Tensor, i: int) -> Tensor:
        return scores


class WindowedBlock(Block):
    """For the loss `windows`: each head attends only to its own run of patches."""

    def __init__(self, config: ViTConfig, residual: bool) -> None:
        super().__init__(config, residual)
        H = config.heads
        grid = [math.ceil(side / config.patch_size) for side in config.image_size]
        patches = math.prod(grid)
        self.own = []
        self.windows = nn.Buffer(torch.full((H, 1 + patches), -math.inf))
        for i in range(H):
            first = i * patches // H
            last = max((i + 1) * patches // H, first + 1)
            self.own.append(slice(1 + first, 1 + last))
            self.windows[i, self.own[i]] = 0

    def attention(self, x: Tensor, asking: Tensor) -> Heads:
        heads, weights = [], []
        for i, own in enumerate(self.own):
            every_head, every_weight = super().attention(x[:, own], asking)
            heads.append(every_head[i])
            weights.append(F.pad(every_weight[i], (own.start, x.shape[1] - own.stop)))
        return heads, weights


class FastWindowedBlock(LastBlock, WindowedBlock):
    def masked(self, scores: Tensor, i: int) -> Tensor:
        return scores + self.windows[i]


class ToolTrunk(Trunk):
    """Only the tool's own models have it. It lets tokens, (B, N, D), pass."""

    rounds = False  # to bfloat16, but only here and in training: Eq. 4 needs float32

    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config)
        self.known: dict[int, tuple[data.Split, list[Tensor]]] = {}

    def train(self, mode: bool = True) -> "ToolTrunk":
        if mode:
            self.known.clear()
        return super().train(mode)

    def tokens(self, split: data.Split, batches: Iterator[Tensor]) -> Iterator[Tensor]:
        """For scoring. Until it trains again, it passes each split only once."""
        if len(split) * self.position.numel() > MOST_TOKENS:
            return batches
        if id(split) not in self.known:
            with torch.no_grad(), dv.evaluating(self):
                self.known[id(split)] = split, [self(x.to(self.cls)) for x in batches]
        return iter(self.known[id(split)][1])

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim == 3:
            return images
        if not (self.rounds and self.training):
            return super().forward(images)
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(images)


def rebuilt(old: nn.Module, new: Layer) -> Layer:
    """A new layer, with the old one's weights and mode."""
    new.to(next(old.parameters())).train(old.training)
    new.load_state_dict(new.state_dict() | old.state_dict())
    return new


def with_windows(model: ViT) -> ViT:
    with torch.random.fork_rng(devices=[]):
        windowed = WindowedBlock(model.config, model.config.residual)
    model.last = rebuilt(model.last, windowed)
    return model


@torch.random.fork_rng(devices=[])
def taking_tokens(model: ViT) -> ViT:
    model.trunk = rebuilt(model.trunk, ToolTrunk(model.trunk.config))
    return model


@torch.random.fork_rng(devices=[])
def faster(model: ViT, bfloat16: bool = False) -> ViT:
    """Give a plain model the faster blocks. Its weights stay."""
    config = model.config
    trunk = ToolTrunk(config)
    trunk.rounds = bfloat16
    trunk.blocks = nn.Sequential(*[FusedBlock(config) for _ in trunk.blocks])
    model.trunk = rebuilt(model.trunk, trunk)
    kind = FastWindowedBlock if type(model.last) is WindowedBlock else LastBlock
    model.last = rebuilt(model.last, kind(config, config.residual))
    return model


def is_fast(model: nn.Module) -> bool:
    """No model is that comes from a user, or from edited files."""
    return isinstance(model.last, LastBlock)
