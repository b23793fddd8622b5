"""The simplest rivals of our losses. They use no input gradient."""

import math

import torch
from torch import Tensor

import diversevit
from extras.experiment import fast
from extras.experiment.losses import Batch, class_centred


def scores_loss(grads: Tensor, batch: Batch) -> Tensor:
    """For `on-data`: the mean squared correlation of two heads' scores, within each class."""
    logits = batch.head_logits()  # (B, H, classes)
    H = logits.shape[1]
    scores = class_centred(logits - logits.mean(dim=2, keepdim=True), batch.labels)
    by_head = scores.transpose(0, 1).reshape(1, H, 1, -1)
    return diversevit.diversity_loss(by_head) / max(H * (H - 1), 1)


class WindowedBlock(diversevit.Block):
    """For `place`: no loss, but each head may attend only to its own run of the patches."""

    def __init__(self, block: diversevit.Block, shape: diversevit.ViTConfig, patches: int) -> None:
        with torch.random.fork_rng(devices=[]):
            super().__init__(shape)
        self.load_state_dict(block.state_dict())
        windows = torch.full((self.H, 1 + patches), -math.inf)
        for i in range(self.H):
            first = i * patches // self.H
            windows[i, 1 + first : 1 + max((i + 1) * patches // self.H, first + 1)] = 0
        self.windows = torch.nn.Buffer(windows)

    def attend(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        return fast.query_side(self, x, self.windows)
