"""Runs of models that the tool did not train: a given file's, and `table_1`'s."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import diversevit as dv
from diversevit import ViT, data

from ..inputs import datasets
from ..methods.judge import judged
from ..settings.config import OPTIONS, Config
from ..settings.presets import configure
from . import devices, models, records, store
from .describe import described
from .folder import Folder
from .plan import Images
from .store import Results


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


def own_row(model: models.LoadedViT, dataset: data.Dataset) -> data.Row:
    """The scores of `model(images)`, with an export's own choice of heads."""
    return dv.score(model, judged(dataset, model.config)) | {"keep": model.keep or []}


@contextmanager
def scored(path: Path, config: Config) -> Iterator[tuple[Results, Images, ViT]]:
    """Store the rows of a given model. The caller may write its reports meanwhile."""
    if "out" not in config.asked():
        name = Path(config.dataset).resolve().name
        config = replace(config, out=f"runs/{name}-{path.stem}")
    config = replace(config, seeds=1, best_epoch=False)
    out = config.folder
    model = models.load_for_tool(path, config)
    images = images_for(model, config)
    results = described(config, images)
    with store.locked(out), devices.exact(config.device):
        stored = store.stored(out)
        if stored and "model" not in stored:
            held = f"{out} holds the results of training"
            raise data.InputError(f"{held}: give another --out")
        store.refuse_others(out, store.REPORTS, stored.get("files", []))

        own: data.Rows = {}
        if model.keep:
            own["exported"] = own_row(model, images.first)
            results["saw"] = {"exported": model.saw}
            if model.saw == "not recorded" and len(model.keep) == model.config.heads:
                results["saw"]["all"] = model.saw  # its weights may hold factors
        model.before_export()
        scores = records.scores_for(model, images.first, config)
        run = records.scored_anew(scores, config, images.first)
        if config.keep:
            own["chosen"] = scores.row({"keep": config.chosen})
        run["rows"] |= own
        run["method"] = "model"

        results |= {"model": path.name, "methods": ["model"], "files": store.REPORTS}
        results |= {"runs": [run], "ceilings": []}
        if stored:
            store.set_aside(out, stored, "The folder held other scores")
        store.write_results(out, results)
        yield results, images, model


def adopted(runs: dict[str, list[data.Run]], out: Path, **arguments: Any) -> Folder:
    """A folder that takes the runs of `table_1(**arguments)`, and trains none."""
    call = inspect.signature(dv.table_1).bind(**arguments)
    call.apply_defaults()
    given = call.arguments | call.arguments["changes"]
    given |= {"dataset": given["name"], "data": given["cache"], "out": out}
    settings = {x: given[x] for x in OPTIONS if given.get(x) not in (None, "")}
    folder = Folder.of(configure(**settings, plain=True, jobs=2), {})
    first = folder.config.seed
    for title, own in runs.items():
        for seed, run in enumerate(own, start=first):
            folder.fitted[seed, title] = run
            folder.images.given[seed] = datasets.as_collage(run.dataset)
    folder.images.first = folder.images.given[first]
    if folder.fitted.keys() != {(job.config.seed, job.title) for job in folder.jobs()}:
        raise data.InputError("They are not the models that `methods` lists")
    return folder
