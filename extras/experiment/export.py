"""A pruned model to take away, and its answers for a folder of images."""

import csv
import io
from pathlib import Path

import torch
from torch import Tensor

from data import InputError
from extras.experiment import fast, listing, models, rows, store
from extras.experiment.pretrained import CachedTrunk
from extras.experiment.records import RULES, Run, find_run, shown_methods, title
from extras.experiment.results import model_file
from extras.experiment.settings import Config
from extras.experiment.terminal import as_text, refuse, some

WAYS = {"all": "all"} | {name.lower(): way for way, name in RULES.items()}  # by --rule's names
HEADER = ["file", "class", "probability"]


def export(config: Config, path: Path, method: str = "", rule: str = "") -> str:
    """Write the seed's model that did best on validation data, unless it is named. Says which."""
    out = Path(config.out).expanduser()
    results = store.read_results(out)
    names = [{"eq6": "div", "Div": "div", "ERM": "erm"}.get(method, method)] if method else []
    runs = [find_run(results, config.seed, name) for name in names or shown_methods(results)]
    if not all(runs):
        there = sorted({run["method"] for run in results["runs"] if run["seed"] == config.seed})
        raise InputError(
            f"{out} has no such run. At seed {config.seed} it has {some(there) or 'none'}"
        )
    rule = rule or "chosen" * bool(config.keep)
    ways = [WAYS[rule]] if rule else ["subset", "head", "all"]
    found = [(run, way) for way in ways for run in runs if way in run["rows"]]
    if not found:
        raise InputError(f"{out} has no chosen heads: give them with --keep")

    def score(choice: tuple[Run, str]) -> float:
        row = choice[0]["rows"][choice[1]]
        return row["val"] if results["config"]["select_by"] == "mean" else row["val_worst_group"]

    run, way = max(found, key=score)
    if path.exists() and not is_exported(path):
        raise InputError(f"{path} exists, and is no exported model: give another name")
    saved = store.read_checkpoint(model_file(out, config.seed, run["method"]))
    settings = {"crop": saved["config"]["crop"], "backbone": Path(saved["config"]["backbone"]).name}
    row = run["rows"][way]
    store.write_checkpoint(path, pruned=saved | {"config": settings, "keep": row["keep"]})
    name = title(run["method"]) + (f" + {RULES[way]}" if way in RULES else "")
    return (
        f"Wrote {path}: {name} of seed {config.seed}, with heads {some(row['keep'], 64, ',')}. "
        f"It scores {row['val']:.1f}% on validation images, and {row['ood']:.1f}% on test images."
    )


def is_exported(path: Path) -> bool:
    try:
        return "pruned" in store.read_checkpoint(path)
    except InputError:
        return False


@torch.no_grad()
def predict(model_path: Path, folder: Path, path: Path, config: Config) -> str:
    """Write a row for each image below the folder. Those that cannot be read are then named."""
    model, trained = models.read_model(model_path)
    model, keep = models.placed(model, config), config.chosen if config.keep else None
    if not folder.is_dir():
        raise InputError(f"--predict {folder} is not a folder")
    if not (files := listing.images_below(folder)):
        raise InputError(f"{folder} holds no images")
    if path.exists() and b"probability" not in path.read_bytes().partition(b"\n")[0]:
        raise InputError(f"{path} exists, and holds no predictions: give another name")

    def probabilities(pixels: Tensor) -> Tensor:
        images = pixels.to(model.device) / 255
        if model.config.channels == 1:
            luma = images.new_tensor([0.299, 0.587, 0.114]).view(3, 1, 1)
            images = (images * luma).sum(dim=1, keepdim=True)
        if isinstance(model.trunk, CachedTrunk):  # rounded as the table's cached tokens were
            images = model.trunk(images).half().float().as_subclass(rows.Tokens)
        return model(images, keep).softmax(dim=1)

    text, problems, names = io.StringIO(), [], iter(files)
    writer = csv.writer(text)
    writer.writerow(HEADER)
    size, crop = model.config.image_size, trained.get("crop", False)
    with fast.swapped(fast.trunk_forms(model.trunk)):
        for chunk in rows.decoded("Classifying images", files, size, crop):
            read = [
                (file, x) for x, file in zip(chunk, names, strict=False) if isinstance(x, Tensor)
            ]
            problems += [str(x) for x in chunk if not isinstance(x, Tensor)]
            answers = list(probabilities(torch.stack([x for _, x in read]))) if read else []
            for (file, _), answer in zip(read, answers, strict=True):
                name, label = (
                    file.relative_to(folder).as_posix(),
                    model.classes[int(answer.argmax())],
                )
                label = label if label.lstrip("-").isdecimal() else as_text(label)
                writer.writerow([as_text(name), label, f"{answer.max():.4f}"])
    with store.writing(path) as content:
        content.write(text.getvalue().encode("utf-8-sig"))  # whose mark tells Excel the encoding
    done = f"Wrote {path}, with {len(files) - len(problems):,} images"
    refuse(f"{done}. These could not be read", problems)
    return done
