"""Short cuts through `model(images)`. Each is first compared with it, on a real batch."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diversevit as dv
from diversevit import Block, Keep, Seen, ViT, data

from . import datasets, devices
from .config import Config

Swap = tuple[nn.Module, str, Callable[..., Any]]  # a module, one of its methods, and a stand-in


@contextmanager
def swapped(swaps: Sequence[Swap]) -> Iterator[None]:
    before = [vars(module).get(name) for module, name, _ in swaps]
    for module, name, form in swaps:
        setattr(module, name, form)
    try:
        yield
    finally:
        for (module, name, _), old in zip(swaps, before, strict=True):
            setattr(module, name, old) if old else delattr(module, name)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Eq. 1 by PyTorch's fused kernel, which stores no N × N matrix and has no second gradient."""
    if q.is_cpu and q.dtype == torch.bfloat16 and k.shape[2] < 256:  # here fusing is slower
        return (q / math.sqrt(q.shape[-1]) @ k.mT).softmax(dim=-1) @ v
    return F.scaled_dot_product_attention(q, k, v)


def fused(block: Block, x: Tensor, asking: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """`Block.attention` for all heads at once, without the weights."""
    projected = block.q(asking), block.k(x), block.v(x)
    q, k, v = (each.unflatten(2, (block.H, block.d)).transpose(1, 2) for each in projected)
    return [attention(q, k, v).transpose(1, 2).flatten(2)], []  # concatenated already


def folded(block: Block, tokens: Tensor) -> Tensor:
    """`Block.forward` with two linear maps for four, which pays at the paper's d = D.

    Q_i K_iᵀ = (x W_q W_kᵀ) xᵀ and (a V_i) W_o = (a x)(W_v W_o), so multiply the weights first.
    Then x itself is every head's keys and values, and the heads are just more queries.
    """
    x, H = block.norm1(tokens), block.H
    B, N, D = x.shape
    w_q, w_k, w_v = (w.weight.unflatten(0, (H, D)) for w in (block.q, block.k, block.v))
    w_qk = (w_k.mT @ w_q).flatten(0, 1)
    w_vo = torch.einsum("OHd,HdD->OHD", block.out.weight.unflatten(1, (H, D)), w_v).flatten(1)
    heads = attention(F.linear(x, w_qk).view(B, 1, N * H, D), x[:, None], x[:, None])
    tokens = tokens + F.linear(heads.reshape(B, N, H * D), w_vo, block.out.bias)
    return tokens + block.mlp(block.norm2(tokens))


def query_side(
    block: Block, x: Tensor, asking: Tensor, bias: Tensor | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """`Block.attention` for few queries, without K and V: q (x W_k)ᵀ = (q W_kᵀ) xᵀ, and
    a (x W_v) = (a x) W_v. Softmax ignores a key's bias. `bias[i]` is added to head i's scores.
    """
    queries = (block.q(asking) / math.sqrt(block.d)).split(block.d, dim=2)
    heads, weights = [], []
    for i, (q, w_k) in enumerate(zip(queries, block.k.weight.split(block.d), strict=True)):
        weights.append((q @ w_k @ x.mT + (0 if bias is None else bias[i])).softmax(dim=-1))
        heads.append(block.project(block.v, weights[i] @ x, i))
    return heads, weights


def close(plain: Tensor, other: Tensor, tolerance: float = 1e-3) -> bool:
    return plain.shape == other.shape and bool((plain - other).norm() <= tolerance * plain.norm())


def agrees(model: ViT, swaps: Sequence[Swap], images: Tensor) -> bool:
    """Whether the swaps keep the outputs and gradients of a model that a reader may have edited."""
    training, buffers = model.training, [buffer.clone() for buffer in model.buffers()]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    images = images[: max(at_once(model), 2)]

    def computed() -> list[Tensor]:
        with torch.no_grad():
            scored = model.eval().features(images)
        with torch.enable_grad():
            logits, seen = recorded(model.train(), images)
            total = logits.sin().sum() + seen["features"].sin().sum()  # a classifier may be all 0
            grads = torch.autograd.grad(total, weights, materialize_grads=True)
        return [scored, logits, torch.cat([grad.flatten() for grad in grads])]

    def restored(found: list[Tensor]) -> list[Tensor]:
        for buffer, old in zip(model.train(training).buffers(), buffers, strict=True):
            buffer.copy_(old)
        return found

    plain = restored(computed())
    with suppress(Exception), swapped(swaps):  # after an edit, a form may not even run
        return all(map(close, plain, restored(computed())))
    return bool(restored([]))


def precision(config: Config) -> str:
    """bfloat16 only on a CPU that has instructions for it: on others it is slower."""
    supported = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    wanted = config.bfloat16 and not config.backbone and devices.pick(config.device).type == "cpu"
    return "bfloat16" if wanted and supported else "float32"


def forms(model: ViT, config: Config) -> list[Swap]:
    """None where `table_1` can do the same run, so that the two agree digit for digit."""
    in_table_1 = dict.fromkeys(data.COLLAGES, "quick") | {"shapes": "mini"}
    if config.preset == in_table_1.get(config.dataset) and precision(config) == "float32":
        return []
    swaps: list[Swap] = [(model.last, "attention", partial(query_side, model.last))]
    swaps *= type(model.last) is Block
    shape = model.config
    blocks: Any = model.trunk.blocks if config.layers == "last" else ()
    for block in blocks:
        if shape.head_dim == shape.dim and not shape.qkv_bias:
            swaps.append((block, "forward", partial(folded, block)))
        else:
            swaps.append((block, "attention", partial(fused, block)))
    return swaps


def checked(model: ViT, swaps: list[Swap], images: Tensor) -> list[Swap]:
    return swaps if swaps and agrees(model, swaps, images) else []


def in_two(block: Block, n: int, tokens: Tensor, keep: Keep = None, seen: Seen = None) -> Tensor:
    """`Block.forward`, but `seen` gets only the first n images, and so Eq. 4 skips the rest."""
    forward = type(block).forward
    return torch.cat([forward(block, tokens[:n], keep, seen), forward(block, tokens[n:], keep)])


def few_gradients(model: ViT, config: Config, images: Tensor) -> list[Swap]:
    """For `objective`, if it still reads the gradients of only the first `div_batch` images."""
    twin, few = copy.deepcopy(model), replace(config, div_batch=2, lam=1)
    twin.classifier.weight.data[0, 0] += 1  # if it were all 0, every gradient would be
    images = images[:4]
    step = partial(dv.objective, twin, images, images.new_zeros(len(images)).long(), few)
    with suppress(Exception):  # after an edit, the form may not even run
        plain = torch.sub(*step())  # L_Div
        with swapped([(twin.last, "forward", partial(in_two, twin.last, 2))]):
            if close(plain, torch.sub(*step())) and config.div_batch < config.batch_size:
                return [(model.last, "forward", partial(in_two, model.last, config.div_batch))]
    return []


def rounding(model: ViT, config: Config) -> list[Swap]:
    """16 bits for the trunk alone, and only in training: L_Div's tiny gradients need float32."""
    plain = model.trunk.forward

    def in_16_bits(images: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=model.training):
            return plain(images)

    return [(model.trunk, "forward", in_16_bits)] if precision(config) == "bfloat16" else []


def replayed(model: ViT, images: Tensor, tokens: Tensor, heads: list[Tensor], keep: Keep) -> Tensor:
    """`model(images, keep)`, with what its trunk and its last attention gave before."""
    done: list[Swap] = [(model.trunk, "forward", lambda _: tokens)]
    with swapped([*done, (model.last, "attention", lambda *_, **__: (heads, []))]):
        return type(model).forward(model, images, keep)


def recorded(model: ViT, images: Tensor, keep: Keep = None) -> tuple[Tensor, dict[str, Any]]:
    """The logits of `model(images, keep)`, and what it saw, with the trunk's `tokens`."""
    seen: dict[str, Any] = {}
    with model.trunk.register_forward_hook(lambda _, __, tokens: seen.update(tokens=tokens)):
        return type(model).forward(model, images, keep, seen), seen


def at_once(model: ViT) -> int:
    """How many images a plain pass can take, since each head holds an N × N matrix for each."""
    return max(2**25 // (model.config.heads * math.prod(model.trunk.grid) ** 2), 1)


def predict(model: ViT, split: data.Split, keep: Keep = None) -> Tensor:
    """The two files' `predict`, in bounded memory however large the images are."""
    trunk, n = model.trunk.forward, at_once(model)
    in_parts = model.trunk, "forward", lambda x: torch.cat([*map(trunk, x.split(n))])
    with swapped([in_parts] if n < len(split) else []):
        return dv.predict(model, split, keep)


class Outputs:
    """`outputs(keep)` is `predict(model, split, keep)`, with the trunk run once for all of them."""

    @torch.no_grad()
    def __init__(self, model: ViT, split: data.Split) -> None:
        self.model, self.split, self.H = model.eval(), split, model.config.heads
        self.known: dict[tuple[int, ...], Tensor] = {}
        parts = []

        def recording(images: Tensor, keep: Keep = None) -> Tensor:
            logits, seen = recorded(model, images, keep)
            parts.append((seen["tokens"][:, :1].clone(), torch.stack(seen["heads"], dim=1)))
            return logits

        with swapped([(model, "forward", recording)]):
            self.whole = predict(model, split)
        self.replays = False
        with suppress(Exception):  # after an edit, the class token may not be enough to go on from
            self.cls, self.heads = map(torch.cat, zip(*parts, strict=True))
            self.image = split.batch(slice(1)).to(self.cls.device)
            few = datasets.subset(split, torch.arange(min(len(split), 32)))
            alone = close(predict(model, few, [0]), self.replay([0])[: len(few)], 1e-4)
            self.replays = alone and close(self.whole, self.replay(None), 1e-4)

    def replay(self, keep: Keep, factors: Tensor | None = None, among: Any = slice(None)) -> Tensor:
        """The logits of the images `among`, with each head multiplied by its factor."""
        heads = self.heads[among]  # (images, H, 1, d)
        heads = heads if factors is None else heads * factors.to(heads)[:, None, None]
        return replayed(self.model, self.image, self.cls[among], [*heads.unbind(1)], keep).cpu()

    @torch.no_grad()
    def __call__(self, keep: Keep = None) -> Tensor:
        if keep is None or sorted(keep) == list(range(self.H)):
            return self.whole
        return self.replay(keep) if self.replays else predict(self.model, self.split, keep)

    def answers(self, keep: tuple[int, ...]) -> Tensor:
        if keep not in self.known:
            self.known[keep] = self(keep).argmax(dim=1)
        return self.known[keep]
