"""A step as one CUDA graph: its small kernels take longer to launch than to run."""

import threading

import torch
from torch import Tensor

from diversevit import Recipe, ViT

from .losses import Objective

CAPTURE = threading.RLock()  # against other captures, and uses of the generators


class Graphed:
    """An objective for `training`, which records its first step and replays it after.

    A replay holds the backward pass too. So it sets the weights' gradients itself, and
    the loss that it returns leads nowhere. The thread needs a CUDA stream of its own.
    """

    def __init__(self, objective: Objective, generator: torch.Generator) -> None:
        self.objective = objective
        self.generator = generator  # the only one that the objective may draw from
        self.recipe: Recipe | None = None

    def __call__(
        self, model: ViT, images: Tensor, labels: Tensor, recipe: Recipe
    ) -> tuple[Tensor, Tensor]:
        if recipe is not self.recipe:  # at the start, and when `div_until` is reached
            self.recipe = recipe
            self.weights = [x for x in model.parameters() if x.requires_grad]
            self.images = images.clone()
            self.labels = labels.clone()
            with CAPTURE:
                self.capture(model, recipe)
        self.images.copy_(images)
        self.labels.copy_(labels)
        self.graph.replay()
        for weight, grad in zip(self.weights, self.grads, strict=True):
            weight.grad = grad
        l_erm = self.l_erm.clone()
        return l_erm.detach().requires_grad_(), l_erm

    def step(self, model: ViT, recipe: Recipe) -> None:
        total, l_erm = self.objective(model, self.images, self.labels, recipe)
        grads = torch.autograd.grad(total, self.weights, materialize_grads=True)
        flat = torch.cat([grad.flatten() for grad in grads])
        parts = flat.split([weight.numel() for weight in self.weights])
        self.grads = list(map(Tensor.view_as, parts, self.weights))
        self.l_erm = l_erm.detach()

    def capture(self, model: ViT, recipe: Recipe) -> None:
        # The libraries set themselves up in a first step, which must leave no trace.
        buffers = [buffer.clone() for buffer in model.buffers()]
        state = self.generator.get_state()
        self.step(model, recipe)
        draws = not torch.equal(
            self.generator.get_state(), state
        )  # as the placebo does
        self.generator.set_state(state)
        for buffer, before in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(before)

        self.graph = torch.cuda.CUDAGraph()
        if draws and torch.__version__ < "2.14":  # later ones register it themselves
            self.graph.register_generator_state(self.generator)
        stream = torch.cuda.current_stream()
        with torch.cuda.graph(self.graph, None, stream, "thread_local"):
            self.step(model, recipe)

    def close(self) -> None:
        with CAPTURE:
            vars(self).clear()
