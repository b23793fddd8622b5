"""Find, with no GPU, where an answer would mix a tensor on the CPU with inputs on a GPU.

The meta device holds no values, so it would stop at `labels.unique()` or `.item()`. Here the answer
runs on the CPU as ever, and each tensor that would be on the GPU carries a flag.
"""

import inspect
import traceback
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .feedback import Answer

MOVES = ("to", "type_as", "cpu", "as_tensor")  # which may return their argument itself
FOLLOW_FIRST = ("__getitem__", "__setitem__", "copy_", "expand_as", "reshape_as", "view_as")


def tensors(things: Any) -> list[Any]:
    found = [x.parameters() if isinstance(x, nn.Module) else [x] for x in tree_leaves(things)]
    return [x for some in found for x in some if isinstance(x, Tensor)]


def on_gpu(tensor: Tensor) -> bool:
    return hasattr(tensor, "would_be_on_gpu")


class PretendGPU(torch.overrides.TorchFunctionMode):
    """Call it in the answer's place. `crashes` then says what would have gone wrong."""

    def __init__(self, answer: Answer) -> None:
        super().__init__()
        self.__wrapped__, self.crashes = answer, list[str]()
        self.file = getattr(getattr(inspect.unwrap(answer), "__code__", None), "co_filename", "")

    def __call__(self, *arguments: Any) -> Any:
        for tensor in tensors(arguments):
            tensor.would_be_on_gpu = True
        with self:
            result = self.__wrapped__(*arguments)
        self.crashes += ["it returns" for x in tensors(result) if x.ndim and not on_gpu(x)]
        return result

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs := kwargs or {})), func.__name__
        used = tensors((args, kwargs))
        there = any(map(on_gpu, used))
        # A single number may stay on the CPU, unless it is written to.
        stray = [x for x in used if not on_gpu(x) and (x.ndim or x is result)]
        if name in FOLLOW_FIRST:  # these cross devices, but a GPU's index cannot pick from the CPU
            there = on_gpu(args[0])
            index = tensors(args[1]) if name.endswith("item__") else []
            mixed = not there and any(on_gpu(x) and x.ndim for x in index)
        else:
            mixed = there and bool(stray) and name not in (*MOVES, "new_tensor")
        if mixed:
            lines = [x.line for x in traceback.extract_stack() if x.filename == self.file]
            self.crashes.append(f"`{lines[-1]}` uses" if lines and lines[-1] else "it uses")
        placed = name == "to" and any(isinstance(x, str | torch.device) for x in args)
        there = name != "cpu" and (there or placed or kwargs.get("device") is not None)
        result = result.clone() if name in MOVES and on_gpu(result) != there else result
        for tensor in tensors(result) * there:
            tensor.would_be_on_gpu = True
        return result
