"""One model's life: the two files' `fit`, with each epoch saved, and more rows."""

import copy
import math
import pickle
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

import diversevit as dv
from diversevit import ViT, data

from .. import edits
from ..inputs import datasets
from ..methods import blocks, losses, selection
from ..methods.graphs import Graphed
from ..methods.judge import Judge, at_once, judged
from ..methods.replay import Outputs
from ..methods.scores import Scores, lead
from ..methods.selection import Row
from ..settings.config import Config
from . import devices, models, store, threads
from .plan import Images, Method
from .store import Epoch, Run

SEEN = 5000  # the training images on which `blind` and `band` choose
SEEN_BY_MINI = 1000  # or these two rules would take a tenth of its time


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


def leaders(history: list[Epoch]) -> dict[str, Row]:
    """The rows that led on validation images. None, unless every epoch was watched."""
    rows: dict[str, Row] = {}
    for number, epoch in enumerate(history, start=1):
        if "leading" not in epoch:
            return {}
        for name, row in epoch["leading"].items():
            rows[name] = row | {"epoch": number}
    return rows


def best_epochs(history: list[Epoch], by: str) -> dict[str, Row]:
    rows = leaders(history)
    ways = [way for way in ("all", "head") if lead(way, by) in rows]
    return {f"{way}_best_epoch": rows[lead(way, by)] for way in ways}


def training_sample(config: Config, dataset: data.Dataset) -> data.Split:
    n = SEEN_BY_MINI if config.preset == "mini" else SEEN
    return datasets.sample(dataset.train, n)


def scored(run: data.Run, scores: Scores, config: Config, dataset: data.Dataset) -> Run:
    """What `fit` found, and the rows of our rules that choose on validation images."""
    return {
        "seed": config.seed,
        "rows": scores.beside(run, config.labels, config.seed),
        "heads": scores.heads(datasets.suggests(dataset)),
        "selection": {"select_by": config.select_by, "labels": config.labels},
    }


def scored_anew(scores: Scores, config: Config, dataset: data.Dataset) -> Run:
    """A trained model goes through `fit` too, with no epoch left."""
    model = scores.model
    run = dv.fit(
        scores.dataset, model, config, dv.device_of(model), start=config.epochs
    )
    return scored(run, scores, config, dataset)


def record_of(
    method: Method,
    run: data.Run,
    scores: Scores,
    dataset: data.Dataset,
    seen: data.Split,
    early: Tensor | None = None,
) -> Run:
    """`early` are the answers for `seen`, some training images, after one epoch."""
    config, model = method.config, scores.model
    record = scored(run, scores, config, dataset)
    history = cast(list[Epoch], run.history)
    in_training = Outputs(model, Judge.of(seen, at_once=at_once(model)))
    record["rows"] |= best_epochs(history, config.select_by)
    if early is not None:
        record["rows"]["blind"] = scores.row(selection.blind(in_training, early))
    record["rows"]["band"] = scores.row(selection.band(in_training))
    return record | {
        "method": method.name,
        "lam": config.lam,
        "rate": config.lr,
        "device": str(dv.device_of(model)),
        "train": selection.by_class(seen).accuracy(in_training()),
        "history": history,
    }


class Training:
    """It saves each epoch in the file `unfinished`, and goes on from there."""

    def __init__(
        self, method: Method, images: Images, unfinished: Path, alone: bool = True
    ) -> None:
        """Unless it trains `alone`, it may draw from none of the shared generators."""
        self.method = method
        self.config = config = method.config
        self.unfinished = unfinished
        self.alone = alone
        self.dataset = images.of(config)
        self.device = devices.pick(config.device)
        self.seen = training_sample(config, self.dataset)
        self.made_with = images.made_with(config)
        self.history: list[Any] = []
        with threads.LOCK:
            self.shared = threads.states(self.device)
            threads.seed_all(config.seed, self.device)
            self.model = self.build(images.backbone)
            self.optimizer = dv.adamw(self.model, config)
            self.generators = threads.states(self.device)
            if unfinished.exists():
                self.resume(store.read_checkpoint(unfinished))
            threads.restore(self.generators if alone else self.shared, self.device)
        # The placebo's signs. mps has no generator of its own to give.
        self.signs = torch.Generator(
            self.device if self.device.type == "cuda" else "cpu"
        )
        self.learnt: dict[nn.Parameter, Tensor] = {}  # a penalty's, as they were

    def build(self, backbone: ViT | None) -> ViT:
        """Every method gets the same weights from the same seed."""
        model = models.new(self.config, self.dataset, backbone)
        if self.method.name == "windows":
            blocks.with_windows(model)
        config, loss = self.config, self.method.loss
        if self.method.own and loss and loss.takes_batch:  # which shows it the model
            config = replace(config, plain=True)
            self.made_with |= {"the precision": "float32", "always plain": "yes"}
        return models.for_tool(model, config, pretrained=backbone is not None)

    def resume(self, saved: dict[str, Any]) -> None:
        self.history = saved["history"]
        self.made_with = saved.get("made_with", {})
        self.generators |= saved.get("generators", {})
        if "generator" in saved:  # as releases up to 0.3 stored it
            self.generators["cpu"] = saved["generator"].tolist()
        self.model.load_state_dict(self.model.state_dict() | saved["weights"])
        state = self.optimizer.state_dict() | {"state": saved["optimizer"]}
        self.optimizer.load_state_dict(state)
        if not self.history[0].get("drawn"):  # 0.1 took every k-th image for `early`
            train = self.dataset.train
            index = torch.arange(0, len(train), math.ceil(len(train) / SEEN))
            self.seen = datasets.subset(train, index)

    def objective(self, cleanup: ExitStack) -> losses.Objective:
        method = self.method
        if method.own and method.loss:
            cleanup.callback(self.reset_penalty)
            return partial(self.with_own_penalty, own_copy(method.loss, self.device))
        objective: losses.Objective = losses.eq_7
        if method.loss:
            objective = partial(losses.penalised, method.loss)
        elif self.config.layers == "all" and self.config.lam:
            objective = losses.every_layer
        if method.name == "placebo":
            objective = partial(losses.placebo, objective, self.signs)
        if self.device.type == "cuda" and blocks.takes(self.model, edits.GRAPHS):
            objective = Graphed(objective, self.signs)
            cleanup.callback(objective.close)
        return objective

    def with_own_penalty(self, loss: losses.Loss, *step: Any) -> tuple[Tensor, Tensor]:
        """Its own parameters join the optimizer when it first uses them."""
        total, l_erm = losses.penalised(loss, *step)
        known = {*self.model.parameters(), *self.learnt}
        for weight in losses.parameters_in(total):
            if weight not in known:
                self.learnt[weight] = weight.detach().clone()
                weight.grad = None
                lr = self.optimizer.param_groups[0]["lr"]
                group = {"params": [weight], "lr": lr, "weight_decay": 0.0}
                self.optimizer.add_param_group(group)
        return total, l_erm

    def reset_penalty(self) -> None:
        """A function cannot be copied, and the next model must find it as it was."""
        for weight, before in self.learnt.items():
            weight.data.copy_(before)

    def begin_epoch(self) -> None:
        with threads.LOCK:
            self.signs.manual_seed(self.config.seed * 100_019 + len(self.history) + 1)
        self.began = time.perf_counter()

    def end_epoch(self, measured: dict[str, float]) -> None:
        model, config = self.model, self.config
        if not math.isfinite(measured["l_div"]):
            raise FloatingPointError
        epoch: dict[str, Any] = dict(measured)
        if config.select_by != "mean":  # by which `fit` has measured it
            val = judged(self.dataset, model).val
            epoch["val"] = val.accuracy(dv.predict(model, val))
        sample = datasets.sample(self.seen, min(32, at_once(model))).batch(slice(None))
        seen: dict[str, Any] = {}
        with torch.no_grad():
            model(sample.to(self.device), seen=seen)
        epoch["rank"] = effective_rank(seen["x"])
        if config.best_epoch:
            epoch["leading"] = Scores(model, self.dataset).leading(
                leaders(self.history)
            )
        if not self.history:
            logits = dv.predict(model, Judge.of(self.seen, at_once=at_once(model)))
            epoch |= {"early": logits.argmax(dim=1), "drawn": True}
        epoch["seconds"] = time.perf_counter() - self.began
        self.history.append(epoch)
        self.note_generators()
        if not self.method.own:  # whose state we cannot save
            self.save()
        self.begin_epoch()

    def note_generators(self) -> None:
        with threads.LOCK:
            now = threads.states(self.device)
        if self.alone:
            self.generators = now
        elif now != self.shared:
            raise threads.Drawn

    def save(self) -> None:
        weights = self.model.state_dict()
        if self.config.backbone:  # whose frozen trunk is 90% of the weights
            weights = {k: v for k, v in weights.items() if not k.startswith("trunk.")}
        store.write_checkpoint(
            self.unfinished,
            weights=weights,
            optimizer=self.optimizer.state_dict()["state"],
            generators=self.generators,
            history=self.history,
            made_with=self.made_with,
        )

    def finish(self, tick: Callable[[int], None] = lambda epochs: None) -> Run:
        """`tick` is told the epochs done, before each step."""

        def loss(*step: Any) -> tuple[Tensor, Tensor]:
            tick(len(self.history))
            return objective(*step)

        with ExitStack() as cleanup:
            objective = self.objective(cleanup)
            self.begin_epoch()
            run = dv.fit(
                judged(self.dataset, self.model, self.config.select_by),
                self.model,
                self.config,
                self.device,
                self.end_epoch,
                loss=loss,
                optimizer=self.optimizer,
                start=len(self.history),
            )
        run.history = self.history
        early = self.history[0].pop("early")
        self.history[0].pop("drawn", None)
        scores = Scores(self.model.eval(), self.dataset, self.config.select_by)
        record = record_of(self.method, run, scores, self.dataset, self.seen, early)
        self.note_generators()
        seconds = sum(epoch["seconds"] for epoch in self.history)
        return record | {"seconds": seconds, "made_with": self.made_with}


def own_copy(loss: losses.Loss, device: torch.device) -> losses.Loss:
    """A copy if one can be made, so that no model inherits a penalty's state."""
    with suppress(TypeError, RuntimeError, copy.Error, pickle.PicklingError):
        loss = copy.deepcopy(loss)
        if isinstance(loss.penalty, nn.Module):
            loss.penalty.to(device)
    return loss
