"""One model's life: the two files' training loop with a record of each epoch, then its scores."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

import data
import diversevit
from diversevit import HeadOutputs, ViT
from extras.experiment import fast, methods, models, selection, store, terminal
from extras.experiment.methods import Method, Objective
from extras.experiment.records import Epoch, Row, Run, title
from extras.experiment.selection import Keep
from extras.experiment.settings import Config

Watcher = Callable[[ViT, int], dict[str, Any]]  # from a model and an epoch, to more for its record
SEEN = 5000  # the training images on which `blind` and `band` choose


def train(
    model: ViT,
    split: data.Split,
    config: Config,
    watch: Sequence[Watcher] = (),
    loss: Objective = diversevit.objective,
    resume: Path | None = None,
    *,
    name: str = "",
    tick: Callable[[float], None] | None = None,
) -> list[dict[str, Any]]:
    """Train in place. Returns a record of each epoch, with whatever those in `watch` add.

    `resume` is a file that is written after each epoch, and gone on from if it exists. `tick` is
    told the share done before each step, in place of the line of progress.
    """
    split, optimizer = split.to(model.device), diversevit.adam(model, config)
    history: list[dict[str, Any]] = []
    if resume and resume.exists():
        saved = store.read_checkpoint(resume)
        with data.reading(resume):
            model.load_state_dict(model.state_dict() | saved["weights"])
            optimizer.load_state_dict({**optimizer.state_dict(), "state": saved["optimizer"]})
            history = saved["history"]

    label = f"Seed {config.seed}, {name or ('Div' if config.lam else 'ERM')}"
    line, steps = terminal.Progress(label), max(len(split) // config.batch_size, 1)
    losses: list[Tensor] = []  # L and L_ERM at each step of this epoch

    def check(values: Tensor) -> None:
        if not values.isfinite().all():
            raise FloatingPointError(f"{label}: the loss turned NaN. Try a lower --lr or --lam")

    def watched(*arguments: Any) -> tuple[Tensor, Tensor]:
        (tick or line.show)((len(history) + len(losses) / steps) / config.epochs)
        total, l_erm = loss(*arguments)
        losses.append(torch.stack([total, l_erm]).detach())
        if len(losses) % 10 == 1:  # reading a number makes the processor wait for a GPU
            check(losses[-1])
        return total, l_erm

    probe = split.sample(32).batch(slice(None)).to(model.device)
    with fast.accelerated(model, config):
        for epoch in range(len(history), config.epochs):
            start = time.perf_counter()
            diversevit.train_model(model, split, config, optimizer, [epoch], watched)
            l_div = diversevit.diversity_loss(diversevit.head_gradients(model, probe)[1])
            means = torch.stack(losses).mean(dim=0)
            check(means + l_div)
            record = {"l_erm": means[1].item(), "l_div": l_div.item()}
            for watcher in watch:
                record |= watcher(model, epoch)
            history.append(record | {"seconds": time.perf_counter() - start})
            losses.clear()
            if resume:
                weights, state = model.state_dict(), optimizer.state_dict()["state"]
                if getattr(config, "backbone", ""):  # its frozen trunk is 90% of the weights
                    weights = {k: v for k, v in weights.items() if not k.startswith("trunk.")}
                store.write_checkpoint(resume, weights=weights, optimizer=state, history=history)
    line.close()
    model.eval()
    return history


def evaluate(model: ViT, dataset: data.Dataset, choices: dict[str, Keep]) -> Run:
    """Score each choice of heads, and each head alone. Only this function reads test data."""
    val, test = HeadOutputs(model, dataset.val), HeadOutputs(model, dataset.test)
    id_test = HeadOutputs(model, dataset.id_test) if dataset.id_test else test
    rows = {
        name: cast(Row, dataset.scores(val(keep), test(keep), id_test(keep)) | {"keep": list(keep)})
        for name, keep in choices.items()
    }
    return {"rows": rows, "heads": [dataset.cues(val([i]), test([i])) for i in range(val.H)]}


def leading_epochs(dataset: data.Dataset) -> Watcher:
    """Keeps the rows of an epoch that leads on validation data, as the paper's authors do."""
    best = {"all": -1.0, "head": -1.0}

    def watch(model: ViT, epoch: int) -> dict[str, Any]:
        outputs, val, leading = HeadOutputs(model, dataset.val), dataset.val, {}
        choices = {"all": tuple(range(outputs.H)), "head": diversevit.select_head(outputs, val)}
        for way, keep in choices.items():
            if (accuracy := val.accuracy(outputs(keep))) > best[way]:
                best[way], leading[way] = accuracy, keep
        return {"leading": evaluate(model, dataset, leading)["rows"] if leading else {}}

    return watch


def best_epoch_rows(history: list[dict[str, Any]]) -> dict[str, Row]:
    """None unless every epoch was watched. Takes what the watcher left out of the history."""
    found = [epoch.pop("leading", None) for epoch in history]
    rows = {}
    for way in ("all", "head") if None not in found else ():
        leaders = [led[way] | {"epoch": i} for i, led in enumerate(found, 1) if way in led]
        rows[f"{way}_best_epoch"] = max(leaders, key=lambda row: row["val"])
    return rows


def fit(
    config: Config, dataset: data.Dataset, method: str | Method = "div", **options: Any
) -> tuple[ViT, Run]:
    """Train one model, choose its heads in each way, and score them. `options` go to `train`.

    "div" is Eq. 7 at `config.lam`, and so ERM if that is 0.
    """
    method = methods.method(method, config) if isinstance(method, str) else method
    config, val = method.config, dataset.val
    model = models.build_model(config, dataset, windows=method.name == "windows")
    seen = dataset.train.sample(SEEN)

    def watch(model: ViT, epoch: int) -> dict[str, Any]:
        record: dict[str, Any] = {"val": val.accuracy(HeadOutputs(model, val)())}
        if epoch == 0:
            record |= {"early": HeadOutputs(model, seen)().argmax(dim=1), "drawn": True}
        return record

    watchers = [watch, *options.pop("watch", []), *[leading_epochs(dataset)] * config.best_epoch]
    name = "" if method.name == "div" else title(method.name)
    options = {"loss": method.objective(), "name": name, **options}
    with fast.accelerated(model, config):
        history = train(model, dataset.train, config, watchers, **options)
        if not history[0].pop("drawn", False):  # begun by the first release, on every k-th image
            n = len(dataset.train)
            seen = dataset.train.subset(torch.arange(0, n, math.ceil(n / SEEN)))
        in_training = HeadOutputs(model, seen)
        choices = selection.on_validation(HeadOutputs(model, val), val, config)
        choices["blind"] = selection.select_blind(in_training, seen.labels, history[0].pop("early"))
        choices["band"] = selection.select_band(in_training, seen.labels)
        scores = evaluate(model, dataset, choices)
    scores["rows"] |= best_epoch_rows(history)
    return model, {
        "seed": config.seed,
        "lam": config.lam,
        "seconds": sum(epoch["seconds"] for epoch in history),
        "device": str(model.device),
        "train": data.Split(torch.empty(0), seen.labels).accuracy(in_training(), "balanced"),
        **scores,
        "history": cast(list[Epoch], history),
    }
