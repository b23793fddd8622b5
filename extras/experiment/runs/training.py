"""One call of the two files' `fit`.

If they are untouched, the tool builds the model and saves each epoch, to go on from
there. If not, `fit` gets what `table_1` gives it, and the tool only watches.
"""

import copy
import math
import pickle
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import diversevit as dv
from diversevit import ViT, data

from .. import edits
from ..inputs import datasets
from ..methods import blocks, losses, selection
from ..methods.graphs import Graphed
from ..methods.judge import Judge, at_once, judged
from ..methods.replay import Outputs
from ..methods.scores import Scores
from ..settings.config import MODEL
from . import devices, models, records, store, threads, upgrades
from .plan import Images, Method
from .store import Run

SEEN = 5000  # the training images on which `blind` chooses
SEEN_BY_MINI = 1000  # or that rule would take a tenth of its time
SETTINGS = [name for name in vars(dv.Recipe()) if name != "seed"] + ["correlation"]


def effective_rank(x: Tensor) -> float:
    """Along how many directions a token varies from image to image, on average.

    It is e to the entropy of the token's variances along its principal axes (Roy and
    Vetterli, 2007).
    """
    x = x.detach()[:, 1:].cpu().double().transpose(0, 1)  # (patches, B, D)
    x = x - x.mean(dim=1, keepdim=True)
    variances = torch.linalg.eigvalsh(x @ x.mT).clamp(min=0) + 1e-30
    shares = variances / variances.sum(dim=1, keepdim=True)
    return torch.special.entr(shares).sum(dim=1).exp().mean().item()


@dataclass
class OwnLoss:
    """A user's penalty. Its parameters join the optimizer when it first uses them."""

    loss: losses.Loss
    optimizer: torch.optim.Optimizer | None
    first: dict[nn.Parameter, Tensor] = field(default_factory=dict)  # their values

    def __call__(self, model: ViT, *step: Any) -> tuple[Tensor, Tensor]:
        total, l_erm = losses.penalised(self.loss, model, *step)
        for weight in set(losses.parameters_in(total)) - {
            *model.parameters(),
            *self.first,
        }:
            if not self.optimizer:
                problem = "A penalty's own nn.Parameter trains only with unedited files"
                raise data.InputError(f"{problem}: freeze it, or put it in the model")
            self.first[weight] = weight.detach().clone()
            weight.grad = None
            group = {"params": [weight], "lr": self.optimizer.param_groups[0]["lr"]}
            # The fused form takes a parameter's numbers to lie side by side in memory.
            group |= {"weight_decay": 0.0, "fused": False}
            self.optimizer.add_param_group(group)
        return total, l_erm

    def close(self) -> None:
        """A function cannot be copied, and the next model must find it as it was."""
        for weight, before in self.first.items():
            weight.data.copy_(before)


class Training:
    def __init__(self, method: Method, images: Images, unfinished: Path) -> None:
        self.method = method
        self.config = config = method.config
        self.images = images
        self.unfinished = unfinished
        self.dataset = images.of(config)
        self.device = devices.pick(config.device)
        shape = images.shape(config)
        self.judged = judged(self.dataset, shape, config.select_by)
        n = SEEN_BY_MINI if config.preset == "mini" else SEEN
        self.seen = Judge.of(
            datasets.sample(self.dataset.train, n), at_once=at_once(shape)
        )
        self.made_with = images.made_with(config)
        self.untouched = edits.untouched()
        self.optimizer: torch.optim.Optimizer | None = None
        # The placebo's signs. mps has no generator of its own to give.
        self.signs = torch.Generator(
            self.device if self.device.type == "cuda" else "cpu"
        )

    def build(self) -> ViT:
        """Every method gets the same weights from the same seed."""
        config, loss, backbone = self.config, self.method.loss, self.images.backbone
        model = models.new(config, self.dataset, backbone)
        if self.method.name == "windows":
            blocks.with_windows(model)
        if self.method.own and loss and loss.takes_batch:  # which shows it the model
            config = replace(config, plain=True)
            self.made_with |= {"the precision": "float32", "always plain": "yes"}
        return models.for_tool(model, config, pretrained=backbone is not None)

    def resume(self, model: ViT, optimizer: torch.optim.Optimizer) -> list[Any]:
        """The history of the epochs that are done."""
        if self.method.own or not self.unfinished.exists():
            return []
        saved = store.read_checkpoint(self.unfinished)
        history = saved["history"]
        upgrades.unfinished_history(history, self.config.select_by)
        if (
            self.config.best_epoch and not history[-1]["best"]
        ):  # as 0.2 may have left it
            return []
        self.made_with = saved.get("made_with", {})
        model.load_state_dict(model.state_dict() | saved["weights"])
        optimizer.load_state_dict(
            optimizer.state_dict() | {"state": saved["optimizer"]}
        )
        # Up to 0.2, `early` may be of other images.
        if not self.made_with and len(self.seen) < len(self.dataset.train):
            history[0].pop("early", None)
        return history

    def loss(self, cleanup: ExitStack) -> losses.Objective | None:
        """None leaves it to `training`."""
        method = self.method
        if method.own and method.loss:
            own = OwnLoss(own_copy(method.loss, self.device), self.optimizer)
            cleanup.callback(own.close)
            return own
        loss: losses.Objective | None = losses.eq_7 if self.untouched else None
        if method.loss:
            loss = partial(losses.penalised, method.loss)
        elif method.name == "placebo":
            loss = partial(losses.placebo, self.signs)
        if loss and not devices.is_plain(self.config) and self.device.type == "cuda":
            loss = Graphed(loss, self.signs)
            cleanup.callback(loss.close)
        return loss

    def begin_epoch(self, done: int) -> None:
        with threads.LOCK:
            self.signs.manual_seed(self.config.seed * 100_019 + done + 1)
        self.began = time.perf_counter()

    @torch.no_grad()
    def note(self, model: ViT, history: dv.History) -> None:
        """Add what the tool measures to the newest epoch."""
        epoch = history[-1]
        if not math.isfinite(epoch["l_div"]):
            raise FloatingPointError
        sample = datasets.sample(self.seen.source, min(32, self.seen.at_once))
        seen: dict[str, Any] = {}
        with dv.evaluating(model):
            model(sample.batch(slice(None)).to(self.device), seen=seen)
        epoch["rank"] = effective_rank(seen["x"])
        if len(history) == 1:
            epoch["early"] = dv.predict(model, self.seen).argmax(dim=1)
        epoch["seconds"] = time.perf_counter() - self.began

    def save(self, model: ViT, history: dv.History) -> None:
        assert self.optimizer
        weights = model.state_dict()
        if self.config.backbone:  # whose frozen trunk is 90% of the weights
            weights = {k: v for k, v in weights.items() if not k.startswith("trunk.")}
        store.write_checkpoint(
            self.unfinished,
            weights=weights,
            optimizer=self.optimizer.state_dict()["state"],
            history=history,
            made_with=self.made_with,
        )

    def after_epoch(self, bar: tqdm, model: ViT, history: dv.History) -> None:
        if self.untouched:
            self.note(model, history)
            if not self.method.own:  # whose state we cannot save
                self.save(model, history)
        else:
            with threads.kept_generators(self.device):
                self.note(model, history)
            bar.update(1)
        self.begin_epoch(len(history))

    def fit(self, bar: tqdm, stop_here: Callable[[], None]) -> data.Run:
        """`bar` counts epochs."""
        config, dataset = self.config, self.judged
        steps = max(len(dataset.train) // config.batch_size, 1)

        def step(loss: losses.Objective, *given: Any) -> tuple[Tensor, Tensor]:
            stop_here()
            bar.update(1 / steps)
            return loss(*given)

        model: Any = config.shape()
        options: dict[str, Any] = {}
        with threads.LOCK:
            threads.seed_all(config.seed, self.device)
            if self.untouched or config.backbone or self.method.name == "windows":
                model = self.build()
        if self.untouched:
            self.optimizer = options["optimizer"] = dv.adamw(model, config)
            options["history"] = self.resume(model, self.optimizer)
            bar.total -= len(options["history"])
            if blocks.is_fast(model) and not config.backbone:
                for split in (dataset.val, dataset.test, dataset.id_test):
                    if isinstance(split, Judge):
                        split.trunk = model.trunk

        with ExitStack() as cleanup:
            loss = self.loss(cleanup)
            if loss:
                options["loss"] = partial(step, loss) if self.untouched else loss
            self.begin_epoch(len(options.get("history", [])))
            after_epoch = partial(self.after_epoch, bar)
            return dv.fit(dataset, model, config, self.device, after_epoch, **options)

    def record(self, run: data.Run, file: Path) -> Run:
        """Store the model that `fit` gave back, and add our rules' rows to its own."""
        config = self.config
        model: Any = run.model
        models.save_model(file, model, config)
        scores = Scores(model, self.judged)
        record = records.scored(run, scores, config, self.dataset)
        in_training = Outputs(model, self.seen, scores.val.replays)
        if "early" in run.history[0]:
            blind = selection.blind(in_training, run.history[0]["early"])
            record["rows"]["blind"] = scores.row(blind)
        by_class = Judge.of(data.Split(self.seen.inputs, self.seen.labels), "balanced")
        settings = {name: getattr(config, name) for name in SETTINGS}
        passing = ("early", "drawn", "best")
        return record | {
            "method": self.method.name,
            "rate": config.lr,
            "settings": settings | {x: getattr(model.config, x) for x in MODEL},
            "device": str(dv.device_of(model)),
            "train": by_class.accuracy(in_training()),
            "history": [{x: y[x] for x in y if x not in passing} for y in run.history],
            "seconds": sum(epoch.get("seconds", 0) for epoch in run.history),
            "made_with": self.made_with,
        }


def own_copy(loss: losses.Loss, device: torch.device) -> losses.Loss:
    """A copy if one can be made, so that no model inherits a penalty's state."""
    with suppress(TypeError, RuntimeError, copy.Error, pickle.PicklingError):
        loss = copy.deepcopy(loss)
        if isinstance(loss.penalty, nn.Module):
            loss.penalty.to(device)
    return loss
