"""Results as a page on which heads can be switched off: report.html, and `explore`."""

import base64
import copy
import io
import itertools
import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from html import escape
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from diversevit import ViT, data

from . import datasets, fast, models, plots, selection, store, table
from .terminal import command

Json = dict[str, Any]  # as page.js reads it
SEEDS, BYTES = 3, 4_500_000  # seeds after the first are shown only while the page stays this small
THUMBNAILS, MAPS = 200, 24  # validation images that are shown, and those with attention maps
NUMBERS = 2_000_000  # the most that a model may bring for finishing its pass in the browser
# Its metadata.csv names nothing, so we know it by its training groups: class, place and size.
WATERBIRDS = [[0, 0, 3498], [0, 1, 184], [1, 0, 56], [1, 1, 1057]]
FILES = (".html", ".css", ".js")
TAIL = ("last.out.", "last.norm2.", "last.mlp.", "norm.", "classifier.")


def packed(values: Tensor) -> bytes:
    return base64.b64encode(zlib.compress(values.numpy(force=True).astype("<f4").tobytes(), 4))


def shown(split: data.Split) -> Tensor:
    """A random sample of the images, with the groups taking turns."""
    generator = torch.Generator().manual_seed(0)
    groups = [x[torch.randperm(len(x), generator=generator)] for x in split.groups().values()]
    turns = torch.cat([torch.arange(len(members)) for members in groups])
    return torch.cat(groups)[turns.argsort(stable=True)[:THUMBNAILS]]


def images_of(dataset: data.Dataset) -> Json:
    val, judge, thumbnails = dataset.val, selection.Judge(dataset.val), []
    for i in shown(val).tolist():
        picture = Image.fromarray((255 * val.picture(i).clip(0, 1)).round().astype("uint8"))
        picture.thumbnail((144, 144))
        picture.save(file := io.BytesIO(), "JPEG", quality=85, subsampling=0, optimize=True)
        name = val.files[i].name if hasattr(val, "files") else f"image {i}"
        thumbnails.append({"index": i, "name": name, "jpeg": base64.b64encode(file.getvalue())})
    found = {"groups": judge.names, "weights": judge.weights.tolist(), "source": dataset.source}
    found |= {"trained": [[*group, len(x)] for group, x in dataset.train.groups().items()]}
    found |= {"classes": dataset.classes, "attributes": dataset.attributes, "shown": thumbnails}
    if dataset.classes == dataset.attributes == ["0", "1"] and found["trained"] == WATERBIRDS:
        found |= {"classes": ["land bird", "waterbird"], "attributes": ["on land", "on water"]}
    return found | {"group": packed(judge.group), "suggests": datasets.suggests(dataset)}


def tail_of(outputs: fast.Outputs) -> Json | None:
    """What page.js needs to finish the pass, if that is small and follows any edit to the model."""
    model, H = outputs.model, outputs.H
    tail = {name: x for name, x in model.state_dict().items() if name.startswith(TAIL)}

    def layer(name: str, x: Tensor) -> Tensor:
        own = tail[f"{name}.weight"], tail[f"{name}.bias"], model.config.eps
        return F.layer_norm(x, x.shape[1:], *own) if "norm" in name else F.linear(x, *own[:2])

    def agrees(keep: range) -> bool:  # step for step as `finish` in page.js
        heads = [tail["heads"][:, i] * (H / len(keep) * (i in keep)) for i in range(H)]
        y = layer("last.out", torch.cat(heads, dim=1)) + tail["residual"]
        y = y + layer("last.mlp.2", F.gelu(layer("last.mlp.0", layer("last.norm2", y))))
        return fast.close(outputs(keep), layer("classifier", layer("norm", y)).cpu(), 1e-5)

    with suppress(Exception):  # after an edit, these steps may not even run
        tail.update(heads=outputs.heads[:, :, 0], residual=outputs.cls[:, 0] * model.last.residual)
        tried = range(1), range(1, 3), range(0, H, 2), range(1, H), range(H)
        if sum(map(torch.numel, tail.values())) <= NUMBERS and all(map(agrees, tried)):
            return {name: packed(x) for name, x in tail.items()}
    return None


@torch.no_grad()
def model_of(model: ViT, val: data.Split, rows: dict[str, store.Row]) -> Json:
    """Its answers for every set of a few heads. Of more, for some sets, and a way to the rest."""
    H, outputs = model.config.heads, fast.Outputs(model, val)
    few = H <= 4 or (H <= 8 and outputs.replays)  # without replays, each set is a whole pass
    sizes = range(1, H + 1) if few else (1, H - 1, H)
    sets = [keep for n in sizes for keep in itertools.combinations(range(H), n)]
    sets += [tuple(row["keep"]) for row in rows.values()]
    answers = {",".join(map(str, keep)): outputs.answers(keep) for keep in sets}
    if "factors" in rows and outputs.replays:
        answers["factors"] = selection.answers(outputs, rows["factors"])
    maps = plots.attention_maps(model, datasets.subset(val, shown(val)[:MAPS]))
    found: Json = {"tail": None if few else tail_of(outputs), "shape": vars(model.config)}
    maps = 99 * maps / maps.amax(dim=(2, 3), keepdim=True).clamp(min=1e-30)
    found |= {"H": H, "sets": [*answers], "answers": packed(torch.stack([*answers.values()]))}
    return found | {"maps": packed(maps.round()), "mapped": maps.shape, "rows": rows}


def filled(**content: Any) -> str:
    text, css, js = (Path(__file__).with_suffix(x).read_text("utf-8") for x in FILES)
    stored = json.dumps(content, default=bytes.decode).replace("<", "\\u003c")  # no </script>
    return text.format(css=css, js=js, content=stored)


def html(results: store.Results, load: Callable[[int, str], tuple[ViT, data.Dataset]]) -> str:
    """The page of these results. `load(seed, method)` gives a run's model and its data."""
    config, methods, paths = results["config"], results["methods"], results.get("paths", {})
    seeds = range(config["seed"], config["seed"] + config["seeds"])
    records = {(s, method): store.find_run(results, s, method) for s in seeds for method in methods}
    scoring = ["--model", results.get("model"), "--dataset", config["dataset"], "--seed", seeds[0]]
    scoring += ["--correlation", config["correlation"]] * (config["dataset"] in data.COLLAGES)
    scoring += ["--data", config["data"]] * (config["data"] != data.CACHE)
    images, runs, last = list[Json](), list[Json](), None
    for n, seed in enumerate(seeds[:SEEDS]):
        if n and len(str(images)) + len(str(runs)) * (n + 1) / n > BYTES:
            break
        best, way = table.recommended(results, seed)
        for method in methods:
            (model, dataset), record = load(seed, method), records[seed, method]
            images += [] if dataset.val is last else [images_of(dataset)]
            rows, last = {k: v for k, v in record["rows"].items() if "epoch" not in v}, dataset.val
            run = {**record, "title": plots.marked(method), "recommended": way * (record is best)}
            flags = ["--out", config["out"], "--seed", seed, "--method", method]
            run |= {"command": command(*scoring if "model" in results else flags)}
            runs.append(run | {"images": len(images) - 1} | model_of(model, last, rows))
    texts = [table.table(results), *table.cautions(results, [*records.values()])]
    for folder in sorted(map(Path, paths.values()), reverse=True):  # the page may be passed on
        texts = [text.replace(str(folder), folder.name) for text in texts]
    scores = [{"seed": s, "method": m, "rows": x["rows"]} for (s, m), x in records.items()]
    in_memory = config["dataset"] not in (*data.COLLAGES, "waterbirds") and "dataset" not in paths
    about = {"texts": texts, "columns": table.columns(results), "by": config["select_by"]}
    about |= {"scored": results.get("model"), "inMemory": in_memory, "out": config["out"]}
    return filled(images=images, runs=runs, records=scores, **about)


def of_model(model: ViT, dataset: data.Dataset) -> str:
    """The page of one model, however it was trained."""
    model, rows = copy.deepcopy(model), dict[str, store.Row]()  # the caller's stays in its mode
    if (n := model.config.classes) != len(dataset.classes):
        raise data.InputError(f"The model has {n} classes, and the data {len(dataset.classes)}")
    if isinstance(model, models.LoadedViT):  # which may be exported, and keep only some heads
        dataset, keep, model.keep = datasets.in_order(dataset, model.classes), model.keep, None
        rows = {"exported": {"keep": sorted(keep)}} if keep else {}
    run = {"title": "Your model", "images": 0} | model_of(model, dataset.val, rows)
    return filled(images=[images_of(dataset)], runs=[run])


def inline(text: str) -> SimpleNamespace:
    """What a notebook shows as this page, in a frame that keeps its styles and scripts in."""
    frame = 'title="The heads" sandbox="allow-scripts" style="width:100%;height:80vh;border:0"'
    return SimpleNamespace(_repr_html_=lambda: f'<iframe {frame} srcdoc="{escape(text)}"></iframe>')


def explore(source: Any, dataset: data.Dataset | None = None) -> SimpleNamespace:
    """Show a run's page in a notebook. Give its folder or its results, or a ViT and a data set."""
    if isinstance(source, ViT) and isinstance(dataset, data.Dataset):
        return inline(of_model(source, dataset))
    if dataset is not None or not isinstance(source, str | Path | dict):
        raise data.InputError("explore takes a run's folder or results, or a ViT and a Dataset")
    out = Path(source["config"]["out"] if isinstance(source, dict) else source)
    if not (file := out.expanduser() / "report.html").exists():
        store.read_results(file.parent)  # which says so if this is no run at all
        raise data.InputError(f"{file} is missing. Write it: {command('--out', out, '--resume')}")
    return inline(file.read_text("utf-8"))
