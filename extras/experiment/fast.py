"""Faster forms of the plain blocks, with the same weights, outputs and gradients."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diversevit import QUICK, Block, Trunk, ViT
from extras.experiment.settings import Config


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Eq. 1 by PyTorch's fused kernel, which stores no N × N matrix and has no second gradient."""
    if q.is_cpu and q.dtype == torch.bfloat16 and k.shape[2] < 256:  # here fusing is slower
        return (q / math.sqrt(q.shape[-1]) @ k.mT).softmax(dim=-1) @ v
    return F.scaled_dot_product_attention(q, k, v)


def fused(block: Block, tokens: Tensor) -> Tensor:
    x = block.norm1(tokens)
    maps = (block.q, block.k, block.v)
    q, k, v = (w(x).unflatten(2, (block.H, block.d)).transpose(1, 2) for w in maps)
    tokens = tokens + block.out(attention(q, k, v).transpose(1, 2).flatten(2))
    return tokens + block.mlp(block.norm2(tokens))


def folded(block: Block, tokens: Tensor) -> Tensor:
    """Two linear maps for four, which pays at the paper's d = D.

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


def query_side(block: Block, x: Tensor, bias: Tensor | float = 0) -> tuple[list[Tensor], Tensor]:
    """`Block.attend` without K and V: q (x W_k)ᵀ = (q W_kᵀ) xᵀ, and a (x W_v) = (a x) W_v.

    A key bias would shift all scores alike, which softmax ignores. `bias` is added to the scores.
    """
    H, d = block.H, block.d
    q = block.q(x[:, 0]).unflatten(1, (H, d))  # (B, H, d)
    w_k, w_v = (w.weight.unflatten(0, (H, d)) for w in (block.k, block.v))  # (H, d, D)
    scores = torch.einsum("BHd,HdD->BHD", q, w_k) @ x.mT / math.sqrt(d)  # (B, H, N)
    weights = (scores + bias).softmax(dim=-1)
    heads = torch.einsum("BHD,HdD->BHd", weights @ x, w_v)
    if block.v.bias is not None:
        heads = heads + block.v.bias.view(H, d)
    return list(heads.unbind(dim=1)), weights


def agrees(block: Block, plain: Callable[..., Any], form: Callable[..., Any]) -> bool:
    """Whether a form still does what the plain block does, which a reader may have edited."""
    generator, training = torch.Generator().manual_seed(0), block.training
    x = 3 * torch.randn(2, 7, block.q.in_features, generator=generator)
    found = []
    with torch.inference_mode(False), torch.enable_grad():
        x = x.to(block.q.weight).clone().requires_grad_()
        block.train()
        for function in (plain, form):
            y = function(x)
            y = y if isinstance(y, Tensor) else torch.cat([*y[0], y[1].flatten(1)], dim=1)
            weights = [x, *(weight for weight in block.parameters() if weight.requires_grad)]
            grads = torch.autograd.grad(y.sin().sum(), weights, materialize_grads=True)
            found.append([y.detach(), torch.cat([grad.flatten() for grad in grads])])
        block.train(training)
    return all((a - b).norm() <= 1e-4 * a.norm() for a, b in zip(*found, strict=True))


def has_bfloat16(config: Config, device: torch.device) -> bool:
    """Only on a CPU that has instructions for it: on others it is slower."""
    supported = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)
    return getattr(config, "bfloat16", False) and device.type == "cpu" and supported()


def precision(config: Config, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast("cpu", torch.bfloat16) if has_bfloat16(config, device) else nullcontext()


def in_16_bits(trunk: Trunk, images: Tensor) -> Tensor:
    """The trunk alone, and only in training: L_Div's tiny gradients need float32."""
    with torch.autocast("cpu", torch.bfloat16, enabled=trunk.training):
        return type(trunk).forward(trunk, images)


Swap = tuple[nn.Module, str, Callable[..., Any]]  # a module, one of its methods, and a stand-in


def checked_form(block: Block, name: str, form: Callable[..., Any]) -> list[Swap]:
    faster = partial(form, block)
    return [(block, name, faster)] if agrees(block, getattr(block, name), faster) else []


def trunk_forms(trunk: Trunk) -> list[Swap]:
    shape, swaps = trunk.config, []
    form = folded if shape.head_dim == shape.dim and not shape.qkv_bias else fused
    for block in trunk.blocks:
        swaps += checked_form(block, "forward", form) if isinstance(block, Block) else []
    return swaps


@contextmanager
def swapped(swaps: list[Swap]) -> Iterator[None]:
    swaps = [swap for swap in swaps if swap[1] not in vars(swap[0])]  # those not yet in place
    for module, name, form in swaps:
        setattr(module, name, form)
    try:
        yield
    finally:
        for module, name, _ in swaps:
            delattr(module, name)


def forms(model: ViT, config: Config) -> list[Swap]:
    """None for the two files' own model in float32: there they gain little, and the plain blocks
    give `table_1`'s numbers digit for digit.
    """
    rough = has_bfloat16(config, model.device)
    if not rough and replace(model.config, image_size=QUICK.image_size) == QUICK:
        return []
    swaps = checked_form(model.last, "attend", query_side) if type(model.last) is Block else []
    if not getattr(config, "backbone", ""):  # whose trunk has run already
        swaps += trunk_forms(model.trunk)
        swaps += [(model.trunk, "forward", partial(in_16_bits, model.trunk))] * rough
    return swaps


def accelerated(model: ViT, config: Config) -> AbstractContextManager[None]:
    """Within this, the model runs the faster forms."""
    return swapped(forms(model, config))
