"""CSV files: the rows of a run or a sweep, and a model's answers for a folder."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

import diversevit as dv
from diversevit import data

from .. import files
from ..inputs import images, listing
from ..methods.judge import Judge, at_once
from ..runs import given, models
from ..runs.store import Results, Run, every_run
from ..runs.sweep import Sweep
from ..settings.config import MACHINE, Config
from ..terminal import as_text, refuse
from . import table

NO_COLUMNS = MACHINE | {"seed", "seeds", "retrain", "resume", "keep", "rules"}
NO_COLUMNS |= {"loss", "ceiling"}  # which are of a command, and not of a model
RULES = {"all": "all heads", "head": "Sel"}
RULES |= {f"{way}_best_epoch": f"{name}, best epoch" for way, name in RULES.items()}


def write(path: Path, rows: Iterable[dict[str, object]]) -> None:
    rows = list(rows)
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: 0 for row in rows for name in row}))
    writer.writeheader()
    for row in rows:
        writer.writerow({name: cell(value) for name, value in row.items()})
    files.write(path, text.getvalue().encode("utf-8-sig"))  # whose mark Excel needs


def cell(value: object) -> object:
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value))
    if isinstance(value, str) and not value.lstrip("-").isdecimal():
        return as_text(value)
    return value


def rows_of(
    results: Results, runs: list[Run], first: Sequence[str] = ()
) -> list[dict[str, object]]:
    """One for each model and rule, with that model's settings. Those `first` lead."""
    config = results["config"]
    names = [name for name in config if name not in NO_COLUMNS]
    if "model" in results:  # whose recipe we do not know
        names = ["dataset", "select_by", "labels"]
    paths = {x: Path(path).name for x, path in results.get("paths", {}).items()}
    figures = table.columns(results) | {"val": "validation"}
    rows = []
    for run in runs:
        method, settings = run["method"], config | run.get("settings", {}) | paths
        for way, scores in run["rows"].items():
            row = {name: settings[name] for name in first}
            row["method"] = table.title(results, method)
            row["rule"] = RULES.get(way, way)
            row["name"] = table.row_name(results, method, way)
            row["seed"] = run["seed"]
            row["rate"] = run.get("rate")
            row |= {y: round(scores[x], 4) for x, y in figures.items() if x in scores}
            row["kept heads"] = scores.get("keep")
            row["selection saw"] = table.saw(results, way)
            row["epoch"] = scores.get("epoch", len(run.get("history", [])) or None)
            rows.append(row | {name: settings[name] for name in names})
    return rows


def rows_of_sweep(found: Sweep) -> list[dict[str, object]]:
    """A model that several cells share stands once."""
    rows = []
    listed: list[Run] = []
    for cell in found.cells:
        runs = [run for run in every_run(cell) if run not in listed]
        listed += runs
        rows += rows_of(cell, runs, found.names)
    return rows


def predict(model_path: Path, folder: Path, path: Path, config: Config) -> str:
    """Write a row for each image below the folder, and then name the unreadable."""
    files.refuse_existing(path)
    model = models.load_for_tool(model_path, config)
    given.check_channels(model)
    keep = config.chosen if config.keep else None
    if not folder.is_dir():
        raise data.InputError(f"--predict {folder} is not a folder")
    found = listing.images_below(folder)
    if not found:
        raise data.InputError(f"{folder} holds no images")
    if model.pretrained:  # rounded as the table's tokens were
        model.trunk.register_forward_hook(lambda _, __, tokens: tokens.half().float())

    rows: list[dict[str, object]] = []
    problems: list[str] = []
    size = model.config.image_size
    for read in images.decoded("Classifying", found, size, model.crop, problems):
        if not read:
            continue
        pixels = torch.stack(list(read.values()))
        unlabelled = data.Split(pixels, torch.zeros(len(read)))
        judge = Judge.of(unlabelled, at_once=at_once(model.config))
        logits = dv.predict(model, judge, keep)
        for file, chances in zip(read, logits.softmax(dim=1), strict=True):
            name = file.relative_to(folder).as_posix()
            label = model.classes[chances.argmax()]
            chance = f"{chances.max():.4f}"
            rows.append({"file": name, "class": label, "probability": chance})
    files.refuse_existing(path)  # again, since classifying can take long
    write(path, rows)
    done = f"Wrote {path}, with {len(rows):,} images"
    refuse(f"{done}. These could not be read", sorted(problems))
    return done
