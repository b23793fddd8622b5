"""Runs of models that the tool did not train: a given file's, and `table_1`'s."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import diversevit as dv
from diversevit import ViT, data

from ..inputs import datasets
from ..methods.judge import judged
from ..methods.scores import Scores
from ..methods.selection import Row
from ..settings.config import Config
from ..settings.presets import configure
from . import devices, models, store, threads, training
from .describe import described
from .folder import Folder
from .plan import Images, Method
from .run import opened
from .store import Results, Run, model_file


def images_for(
    model: models.LoadedViT, config: Config, given: data.Dataset | None = None
) -> Images:
    """The images as a stored model takes them, with its order of the classes."""
    if given is None and config.dataset not in data.COLLAGES:
        check_channels(model)
    config = replace(config, crop=model.crop)
    backbone = model if model.pretrained else None
    images = Images(config, given, backbone, model.config.image_size)
    images.first = datasets.in_order(images.first, model.classes)
    return images


def check_channels(model: ViT) -> None:
    channels = model.config.channels
    if channels not in (1, 3):
        problem = f"The model takes {channels} channels, which no image file gives"
        raise data.InputError(problem)


def own_row(model: models.LoadedViT, dataset: data.Dataset) -> Row:
    """The scores of `model(images)`, with an export's own choice of heads."""
    row = judged(dataset, model).scores(lambda split: dv.predict(model, split))
    return cast(Row, row) | {"keep": model.keep or []}


@contextmanager
def scored(path: Path, config: Config) -> Iterator[tuple[Results, Images, ViT]]:
    """Store the rows of a given model. The caller may write its reports meanwhile."""
    if "out" not in config.asked():
        name = Path(config.dataset).resolve().name
        config = replace(config, out=f"runs/{name}-{path.stem}")
    config = replace(config, seeds=1)
    out = Path(config.out).expanduser()
    model = models.load_for_tool(path, config)
    images = images_for(model, config)
    results = described(config, images)
    with store.locked(out), devices.exact(config.device):
        stored = store.stored(out)
        if stored and "model" not in stored:
            held = f"{out} holds the results of training"
            raise data.InputError(f"{held}: give another --out")
        store.refuse_others(out, store.REPORTS, stored.get("files", []))

        own: dict[str, Row] = {}
        if model.keep:
            own["exported"] = own_row(model, images.first)
            results["saw"] = {"exported": model.saw}
            if model.saw == "not recorded" and len(model.keep) == model.config.heads:
                results["saw"]["all"] = model.saw  # its weights may hold factors
        model.before_export()
        scores = Scores(model, images.first, config.select_by)
        run = training.scored_anew(scores, config, images.first)
        if config.keep:
            own["chosen"] = scores.row({"keep": config.chosen})
        run["rows"] |= own
        model.trunk.requires_grad_(False)  # or autograd would hold every block
        sample = datasets.sample(images.first.val, 32).batch(slice(None))
        _, grads = dv.head_gradients(model, sample.to(dv.device_of(model)))
        run |= {"method": "model", "l_div": dv.diversity_loss(grads).item()}

        results |= {"model": path.name, "methods": ["model"], "files": store.REPORTS}
        results |= {"runs": [run], "ceilings": []}
        if stored:
            store.set_aside(out, stored, "The folder held other scores")
        store.write_results(out, results)
        yield results, images, model


@contextmanager
def adopted(
    runs: dict[str, list[data.Run]], out: Path, **arguments: Any
) -> Iterator[Folder]:
    """Store the runs that `table_1(**arguments)` returned."""
    call = inspect.signature(dv.table_1).bind(**arguments)
    call.apply_defaults()
    settings = call.arguments
    settings |= settings.pop("changes")
    settings |= {"dataset": settings.pop("name"), "data": settings.pop("cache")}
    settings["device"] = settings["device"] or "auto"
    folder = Folder.of(configure(out=out, plain=True, **settings), {})
    fast = replace(folder.config, plain=False)

    def task(job: Method, _: object) -> Run:
        config, dataset = job.config, folder.images.of(job.config)
        run = copy.copy(runs[job.title][config.seed - fast.seed])
        with threads.LOCK:
            model = models.new(config, dataset, None)
        model.load_state_dict(run.model.state_dict())
        model.classes = dataset.classes
        models.save_model(model_file(out, *job.key), model, config)

        scores = Scores(models.for_tool(model, fast).eval(), dataset)
        heads = {"all": list(range(config.heads)), "head": run.keep}
        more: Any = {way: scores.row({"keep": heads[way]}) for way in heads}
        run.rows = {way: more[way] | run.rows[way] for way in heads}
        seen = training.training_sample(config, dataset)
        record = training.record_of(job, run, scores, dataset, seen)
        return record | {"made_with": folder.images.made_with(config)}

    with opened([folder], reuse=False):
        tasks = [partial(task, job) for job in folder.jobs()]
        at_a_time = devices.jobs_for(fast, folder.step_bytes, len(tasks))
        for record in threads.side_by_side(tasks, at_a_time, 1, folder.device):
            folder.add(record)
        yield folder
