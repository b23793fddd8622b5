"""Results as a page on which heads can be switched off: report.html, and `explore`.

The page is made to be sent on. Of the user's, it holds thumbnails and the names of the
classes, the attributes and the losses. It holds no name of a file or a folder.
"""

import base64
import copy
import inspect
import io
import itertools
import json
import math
import zlib
from collections.abc import Callable
from html import escape
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

import diversevit as dv
from diversevit import ViT, data

from ..files import weights_digest
from ..inputs import datasets
from ..inputs.labels import LEAK
from ..methods.blocks import is_fast
from ..methods.judge import Judge, at_once
from ..methods.replay import Outputs
from ..runs import models, store
from ..runs.store import Results
from ..terminal import command
from . import advice, table

Json = dict[str, Any]  # as the scripts in page/ read it
SEEDS = 3  # the most that are shown,
BYTES = 4_500_000  # and only while the page stays this small
THUMBNAILS = 200  # of validation images
MAPS = 24  # of them, those with attention maps
NUMBERS = 2_000_000  # the most that a model may bring for its last layers
TAIL = ("last.out.", "last.norm2.", "last.mlp.", "norm.", "classifier.")
# Its metadata.csv names nothing, so we know it by its groups: class, place and size.
WATERBIRDS = [[0, 0, 3498], [0, 1, 184], [1, 0, 56], [1, 1, 1057]]
OUR_SOURCES = ("shapes (synthetic", "MNIST-CIFAR (")
BUTTONS = ("all", "head", "subset", "factors", "chosen")  # the rows that it can show
SCRIPTS = ("tools", "scores", "summary", "board", "comparison", "start")


def packed(values: Tensor) -> bytes:
    numbers = values.numpy(force=True).astype("<f4").tobytes()
    return base64.b64encode(zlib.compress(numbers, 4))


def public(source: str) -> str:
    """A data set's name, unless it is that of a user's folder."""
    return source if source.startswith(OUR_SOURCES) else "Your own images"


def shown(split: data.Split) -> Tensor:
    """A random sample of the images, with the groups taking turns."""
    generator = torch.Generator().manual_seed(0)
    groups = list(split.groups().values())
    groups = [x[torch.randperm(len(x), generator=generator)] for x in groups]
    turns = torch.cat([torch.arange(len(members)) for members in groups])
    return torch.cat(groups)[turns.argsort(stable=True)[:THUMBNAILS]]


def thumbnail(split: data.Split, i: int) -> Json:
    pixels = (255 * split.picture(i).clip(0, 1)).round().astype("uint8")
    picture = Image.fromarray(pixels)
    picture.thumbnail((144, 144))
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=85, subsampling=0, optimize=True)
    return {"index": i, "jpeg": base64.b64encode(file.getvalue())}


def images_of(dataset: data.Dataset) -> Json:
    judge = Judge.of(dataset.val)
    group = torch.zeros(len(judge))
    for number, members in enumerate(judge.members.values()):
        group[members] = number
    found: Json = {
        "source": public(dataset.source),
        "classes": dataset.classes,
        "attributes": dataset.attributes,
        "suggests": datasets.suggests(dataset),
        "groups": list(judge.members),
        "weights": judge.weights,
        "group": packed(group),
        "trained": [[*pair, len(x)] for pair, x in dataset.train.groups().items()],
        "shown": [thumbnail(dataset.val, i) for i in shown(dataset.val).tolist()],
    }
    numbered = dataset.classes == dataset.attributes == ["0", "1"]
    if numbered and found["trained"] == WATERBIRDS:
        found["source"] = "Waterbirds"
        found["classes"] = ["land bird", "waterbird"]
        found["attributes"] = ["on land", "on water"]
    return found


def tail_of(outputs: Outputs) -> Json | None:
    """What scores.js needs to finish the pass for any set of heads, if it may."""
    model = outputs.model
    if not outputs.replays:
        return None
    tail = {name: x for name, x in model.state_dict().items() if name.startswith(TAIL)}
    tail["heads"] = outputs.heads[:, :, 0]
    tail["residual"] = outputs.cls[:, 0] * model.last.residual
    if sum(map(torch.numel, tail.values())) > NUMBERS:
        return None
    return {name: packed(x) for name, x in tail.items()}


def attention_maps(model: ViT, split: data.Split) -> Tensor:
    """The last block's mean attention on the patches, (images, H, rows, columns)."""
    maps = []

    def note(block: dv.Block, args: Any, kwargs: dict[str, Any], _: Tensor) -> None:
        seen: dict[str, Any] = {}  # of our own: a subclass may not pass one on
        block.forward(args[0], None, seen, *args[3:], **kwargs)
        maps.append(torch.stack(seen["attention"], dim=1).mean(dim=2).cpu())

    with model.last.register_forward_hook(note, with_kwargs=True):
        dv.predict(model, Judge.of(split, at_once=at_once(model.config)))
    weights = torch.cat(maps)
    patches = math.prod(model.trunk.grid)
    if weights.shape[2] - patches in (0, 1):
        return weights[:, :, -patches:].unflatten(2, model.trunk.grid)
    return weights[:, :, None]  # an edit has added tokens, or dropped some


def model_of(model: ViT, val: data.Split, rows: data.Rows) -> Json:
    """Its answers for every set of a few heads. Of more, for some sets."""
    H = model.config.heads
    outputs = Outputs(
        model, Judge.of(val, at_once=at_once(model.config)), is_fast(model)
    )
    every_set = H <= 4 or (H <= 8 and outputs.replays)
    sizes = range(1, H + 1) if every_set else (1, H - 1, H)
    sets = [keep for n in sizes for keep in itertools.combinations(range(H), n)]
    sets += [tuple(row["keep"]) for row in rows.values()]
    answers = {",".join(map(str, keep)): outputs(keep).argmax(dim=1) for keep in sets}
    if "factors" in rows:
        answers["factors"] = outputs.of(rows["factors"]).argmax(dim=1)

    maps = attention_maps(model, datasets.subset(val, shown(val)[:MAPS]))
    maps = 99 * maps / maps.amax(dim=(2, 3), keepdim=True).clamp(min=1e-30)
    shape = {x: getattr(model.config, x) for x in ("patch_size", "image_size", "eps")}
    return {
        "id": weights_digest(model.last)[:4],
        "H": H,
        "shape": shape,
        "rows": rows,
        "sets": list(answers),
        "answers": packed(torch.stack(list(answers.values()))),
        "tail": None if every_set else tail_of(outputs),
        "maps": packed(maps.round()),
        "mapped": maps.shape,
    }


def filled(**content: Any) -> str:
    folder = Path(__file__).with_name("page")
    css = (folder / "page.css").read_text("utf-8")
    js = "\n".join((folder / f"{name}.js").read_text("utf-8") for name in SCRIPTS)
    stored = json.dumps(content, default=bytes.decode)
    stored = stored.replace("<", "\\u003c")  # so that no name ends the script
    return (
        (folder / "page.html").read_text("utf-8").format(css=css, js=js, content=stored)
    )


def without_names(results: Results) -> Results:
    results = copy.deepcopy(results)
    results["data"]["source"] = public(results["data"]["source"])
    warnings = results.get("warnings", [])
    results["warnings"] = [f"{LEAK}." if x.startswith(LEAK) else x for x in warnings]
    return results


def summary(results: Results) -> Json:
    """The test table and the advice. Each figure that the advice rests on is in it."""
    found = advice.recommended(results, store.seeds_of(results)[0])
    choices = [(x, y) for x in store.methods_of(results) for y in BUTTONS]
    advised = [found.best, found.rival] if found.usable else []
    choices = [x for x in choices if x[1] in ("all", "head") or x in advised]
    shown = table.columns(results) | {"score": "validation score"}
    return found._asdict() | {
        "name": next(iter(table.named(results, [found.best]))),
        "lines": data.lines_of(table.named(results, choices), shown),
        "differences": table.differences(results, ["all", "head"]),
        "legend": table.legend(results),
        "cautions": table.cautions(results),
        "seeds": len(store.seeds_of(results)),
        "watched": results["config"].get("best_epoch"),
        "by": results["config"]["select_by"],
    }


def html(
    results: Results, load: Callable[[store.Run], tuple[ViT, data.Dataset] | None]
) -> str:
    """The page of these results. `load` gives a run's model and its data."""
    results = without_names(results)
    images: list[Json] = []
    runs: list[Json] = []
    last = None
    for n, seed in enumerate(store.seeds_of(results)[:SEEDS]):
        if n and len(str(images)) + len(str(runs)) * (n + 1) / n > BYTES:
            break
        for record in (run for run in results["runs"] if run["seed"] == seed):
            loaded = load(record)
            if not loaded:
                continue
            model, dataset = loaded
            if dataset.val is not last:
                images.append(images_of(dataset))
            last = dataset.val
            method = record["method"]
            rows = {way: row for way, row in record["rows"].items() if way in BUTTONS}
            run = {"method": method, "seed": seed, "history": record.get("history")}
            run |= {"title": table.title(results, method), "images": len(images) - 1}
            run["control"] = method in table.BASELINES
            runs.append(run | model_of(model, dataset.val, rows))
    return filled(
        images=images,
        runs=runs,
        results=summary(results),
        program="diversevit" if data.__package__ else "python diversevit.py",
        scored="model" in results,
    )


def of_model(model: ViT, dataset: data.Dataset) -> str:
    """The page of a user's model. Every figure comes from `model(images, keep)`."""
    if model.config.classes != len(dataset.classes):
        counts = f"{model.config.classes} classes, and the data {len(dataset.classes)}"
        raise data.InputError(f"The model has {counts}")
    try:
        inspect.signature(model.forward).bind("images", "keep")
    except TypeError:
        raise data.InputError("explore needs a forward(images, keep)") from None
    rows: data.Rows = {}
    if isinstance(model, models.LoadedViT):
        dataset = datasets.in_order(dataset, model.classes)
        if model.keep and not model.unscaled:
            rows["exported"] = {"keep": sorted(model.keep)}
    run = {"title": "Your model", "images": 0} | model_of(model, dataset.val, rows)
    if getattr(model, "unscaled", None):
        run["title"] = "Your model, without its fitted factors,"
    return filled(images=[images_of(dataset)], runs=[run])


def inline(text: str) -> SimpleNamespace:
    """What a notebook shows, in a frame that keeps the page's styles and scripts in."""
    style = "width:100%;height:720px;border:0"
    frame = f'title="The heads" sandbox="allow-scripts" style="{style}"'
    hint = "No page below? Run this cell again, or trust the notebook."
    html = f'<small>{hint}</small><iframe {frame} srcdoc="{escape(text)}"></iframe>'
    return SimpleNamespace(_repr_html_=lambda: html)


def folder_of(results: Results) -> Path:
    """Where these very results lie. A later run may have set them aside."""

    def models_of(found: Results) -> set[str]:
        return {repr(run.get("history", run["heads"])) for run in found.get("runs", [])}

    out = Path(results["config"]["out"]).expanduser()
    for folder in (out, *sorted(out.glob("old-*"))):
        if models_of(store.stored(folder)) >= models_of(results):
            return folder
    problem = f"{out} no longer holds these results"
    raise data.InputError(f"{problem}. For what it holds now, give the folder")


def explore(
    source: ViT | Results | str | Path, dataset: data.Dataset | None = None
) -> SimpleNamespace:
    """Show the page of a run's folder or results, or of a ViT and a data set."""
    # After %autoreload, the tool's `ViT` and the file's are two classes.
    if isinstance(source, ViT | dv.ViT) and isinstance(dataset, data.Dataset):
        return inline(of_model(source, dataset))
    if dataset is not None or not isinstance(source, str | Path | dict):
        wanted = "a run's folder or results, or a ViT and a Dataset"
        raise data.InputError(f"explore takes {wanted}")
    out = folder_of(source) if isinstance(source, dict) else Path(source).expanduser()
    store.read_results(out)  # which says so if this is no run at all
    file = out / "report.html"
    if not file.exists():
        again = command("--out", out, "--resume")
        raise data.InputError(f"{file} is missing. Write it: {again}")
    return inline(file.read_text("utf-8"))
