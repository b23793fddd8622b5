"""One model's life: the two files' training loop with a record of each epoch, then its scores."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import diversevit as dv
from diversevit import ViT, data

from . import datasets, fast, models, selection, store
from .losses import Method
from .store import Epoch, Run

SEEN = 5000  # the training images on which `blind` and `band` choose
SEEN_BY_MINI = 1000  # or these two rules, which it does not print, would take a tenth of its time


def effective_rank(x: Tensor) -> float:
    """Along how many directions a token varies from image to image: e to the entropy of its
    variances along its principal axes (Roy and Vetterli, 2007). A mean over the patches.
    """
    x = x.detach()[:, 1:].cpu().double().transpose(0, 1)  # (patches, B, D)
    variances = torch.linalg.svdvals(x - x.mean(dim=1, keepdim=True)).square() + 1e-30
    shares = variances / variances.sum(dim=1, keepdim=True)
    return torch.special.entr(shares).sum(dim=1).exp().mean().item()


def draws_random_numbers(method: Method, dataset: data.Dataset) -> bool:
    """Try a step. After an edit such as dropout, threads would share the one generator."""
    model = models.build(method, dataset)
    check_short_cuts(model, method, dataset.train, dataset.train.batch(slice(4)))
    before, step = models.generators(), replace(method.config, epochs=1)
    list(dv.training(model, datasets.sample(dataset.train, 4), step, method.objective()))
    return models.generators() != before


def check_short_cuts(model: ViT, method: Method, split: data.Split, images: Tensor) -> None:
    """Refuse where there is no plain pass to fall back on, and an edit would be lost."""
    if method.config.backbone:
        models.check_tokens(model, split)
    if method.name == "windows":
        images = images.to(model.norm.weight.device)
        plain, ours = (partial(x, model.last) for x in (dv.Block.attention, fast.query_side))
        with fast.swapped([(model.last, "attention", plain)]):
            if not fast.agrees(model, [(model.last, "attention", ours)], images):
                raise data.InputError("--loss windows cannot follow your edit to Block.attention")


def fit(
    method: Method,
    dataset: data.Dataset,
    unfinished: Path | None = None,
    tick: Callable[[int], None] = lambda _: None,
    **about: Any,
) -> tuple[ViT, Run]:
    """Train one model, choose its heads in each way, and score them.

    `unfinished` is written after each epoch, with `about`, and gone on from if it exists. `tick` is
    told the epochs done before each step.
    """
    config, objective = method.config, method.objective()
    model = models.build(method, dataset)
    seen = datasets.sample(dataset.train, SEEN_BY_MINI if config.preset == "mini" else SEEN)
    saved = store.read_checkpoint(unfinished) if unfinished and unfinished.exists() else {}
    history: list[Any] = saved.get("history", [])
    about = {"made_with": saved.get("made_with", {})} if saved else about
    if saved and unfinished:
        with store.reading(unfinished), models.SEEDING:
            model.load_state_dict(model.state_dict() | saved["weights"])
            torch.set_rng_state(saved.get("generator", torch.get_rng_state()))
        if not history[0].get("drawn"):  # the first release's `early` is of every k-th image
            n = len(dataset.train)
            seen = datasets.subset(dataset.train, torch.arange(0, n, math.ceil(n / SEEN)))
    optimizers = []

    def resume(optimizer: torch.optim.Optimizer) -> int:
        optimizers.append(optimizer)
        if saved:
            optimizer.load_state_dict({**optimizer.state_dict(), "state": saved["optimizer"]})
        return len(history)

    def loss(*arguments: Any) -> tuple[Tensor, ...]:
        tick(len(history))
        with fast.swapped(fewer):
            return objective(*arguments)

    device = model.norm.weight.device
    probe = datasets.sample(dataset.train, config.batch_size).batch(slice(None)).to(device)
    check_short_cuts(model, method, dataset.train, probe)
    swaps, start = fast.checked(model, fast.forms(model, config), probe), time.perf_counter()
    is_div = objective is dv.objective and config.lam
    fewer = fast.few_gradients(model, config, probe) if swaps and is_div else []
    with ExitStack() as faster:
        faster.enter_context(fast.swapped(swaps + fast.rounding(model, config)))
        for l_erm in dv.training(model, dataset.train, config, loss, resume):
            faster.close()  # an edit may show only once the weights have grown, so look again
            swaps = fast.checked(model, swaps, probe[:8])
            faster.enter_context(fast.swapped(swaps + fast.rounding(model, config)))
            record = {"l_erm": l_erm, **measured(model, dataset, config.best_epoch, history)}
            if not history:
                record |= {"early": fast.predict(model, seen).argmax(dim=1), "drawn": True}
            history.append(record | {"seconds": time.perf_counter() - start})
            start = time.perf_counter()
            if unfinished:
                frozen = ("trunk.",) if config.backbone else ()  # which is 90% of the weights
                weights = {k: v for k, v in model.state_dict().items() if not k.startswith(frozen)}
                state = {"optimizer": optimizers[0].state_dict()["state"], "history": history}
                about["generator"] = torch.get_rng_state()
                store.write_checkpoint(unfinished, weights=weights, **state, **about)

        in_training = fast.Outputs(model, seen)

    scores = selection.Scores(model, dataset)  # by the plain pass, as a stored model will be
    history[0].pop("drawn", None)
    rows = scores.on_validation(config) | selection.best_epochs(history, config.select_by)
    rows["blind"] = scores.row(selection.blind(in_training, history[0].pop("early")))
    rows["band"] = scores.row(selection.band(in_training))
    return model, {
        "method": method.name,
        "seed": config.seed,
        "lam": config.lam,
        "seconds": sum(epoch["seconds"] for epoch in history),
        "device": str(device),
        "train": selection.by_class(seen).accuracy(in_training()),
        "rows": rows,
        "heads": scores.heads(),
        "history": history,
        "made_with": about.get("made_with", {}),
    }


def measured(model: ViT, dataset: data.Dataset, best_epoch: bool, history: list[Epoch]) -> Epoch:
    """What is recorded after each epoch."""
    images = datasets.sample(dataset.train, 32).batch(slice(None)).to(model.norm.weight.device)
    logits, seen = fast.recorded(model, images)
    l_div = dv.diversity_loss(dv.by_head(logits, seen["heads"], seen["x"])).item()
    if not math.isfinite(l_div):
        raise FloatingPointError
    scores = selection.Scores(model, dataset) if best_epoch else None
    val = scores.val() if scores else fast.predict(model, dataset.val)
    found: Epoch = {"l_div": l_div, "val": selection.Judge(dataset.val).accuracy(val)}
    found["rank"] = effective_rank(seen["x"])
    return found | {"leading": scores.leading(history)} if scores else found
