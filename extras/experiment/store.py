"""What we keep on disk: its formats and their versions, whole writes, and a folder's lock.

results.json     `Results`. A `method` is erm, div, erm-warmup or a loss's name
seed0-erm.pt     `model` (the ViTConfig), `config`, `classes`, `weights`. Unfinished: .partial.pt
an export        the same and `keep`, all under `pruned`
mnist-cifar.npz  {train,test}_{digits,vehicles,digit_labels,vehicle_labels} in uint8, and `source`
rows-v1-…        a folder's pixels (12 kB an image at 64 × 64) or tokens (197 kB with DINOv2-small)
"""

import hashlib
import io
import itertools
import json
import os
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import filelock
import torch

from diversevit import data

from .terminal import note

VERSION = 1  # of checkpoints, exported models and the image caches
RESULTS_VERSION = 2  # version 1 did not balance the attribute in `ood` and `val`


class Row(TypedDict, total=False):
    """One choice of heads. Accuracies are in percent. One that cannot be measured is left out."""

    keep: list[int]
    factors: list[float]  # of the rule `factors`: one for each head,
    shift: list[float]  # and one for each class's logit
    id: float
    ood: float  # on test images, with the attribute's values weighted equally within each class
    test: float  # the plain mean over them
    worst_group: float
    val: float  # weighted as `ood` is
    val_worst_group: float
    held_out: float  # what the choice maximised, by cross-validation on validation images
    epoch: int  # for the best epoch's rows


class Epoch(TypedDict, total=False):
    l_erm: float
    l_div: float
    val: float
    rank: float  # the effective rank of x, the last attention's input
    seconds: float
    leading: dict[str, Row]  # with --best-epoch: the rows in which this epoch led so far


class Run(TypedDict, total=False):
    method: str
    seed: int
    lam: float
    seconds: float
    device: str
    train: float  # on training images, with all heads, and the classes weighted equally
    l_div: float  # of a model that was only scored
    rows: dict[str, Row]
    heads: list[dict[str, float]]
    history: list[Epoch]
    made_with: dict[str, str]  # digests of the code and the data, and the precision
    selection: dict[str, Any]  # the settings by which its heads were chosen


class About(TypedDict, total=False):
    source: str
    classes: list[str]
    attributes: list[str]
    val_size: int
    id: str  # how ID accuracy is measured: on "fresh images", "given images", or "reweighted"


class Results(TypedDict, total=False):
    version: int
    config: dict[str, Any]  # the settings
    paths: dict[str, str]  # those that name files, made absolute
    data: About
    methods: list[str]  # those of the last command, which its table shows
    runs: list[Run]
    ceilings: list[Run]
    warnings: list[str]  # printed below the table
    model: str  # the file, if a model was scored and nothing trained


def find_run(results: Results, seed: int, method: str) -> Run:
    """The record of a finished run, or an empty one."""
    runs = results["runs"] + results["ceilings"]
    return next((run for run in runs if (run["seed"], run["method"]) == (seed, method)), Run())


def model_file(out: Path, seed: int, method: str, partial: bool = False) -> Path:
    return out / f"seed{seed}-{method}{'.partial' * partial}.pt"


def text_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def weights_digest(module: torch.nn.Module | None) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values() if module else ():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a library raises on a bad file into a message that names the file."""
    try:
        yield
    except data.InputError:
        raise
    except FileNotFoundError:
        raise data.InputError(f"{path} is missing") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:150]}"
        what = kind_of(path) or f"truncated, damaged or of another kind ({cause})"
        raise data.InputError(f"{path} is {what}") from error


def kind_of(path: Path) -> str:
    """What a file really is, if it is one that people get in place of the one they wanted."""
    if not path.is_file():
        return "a folder" * path.is_dir()
    with path.open("rb") as file:
        start = file.read(200).lstrip().lower()
    kinds = {
        "empty": not start,
        "a Git LFS pointer: fetch the file itself with `git lfs pull`": b"git-lfs" in start[:30],
        "a web page: download the file itself": start.startswith((b"<!doctype html", b"<html")),
        "a PDF document": start.startswith(b"%pdf"),
        "a HEIC photo: convert it to JPEG": start[4:11] in (b"ftyphei", b"ftypmif"),
        "a safetensors file: give its folder as --backbone": start[8:10] == b'{"'
        and path.suffix != ".safetensors",
    }
    if zipfile.is_zipfile(path) and path.suffix != ".npz":
        with zipfile.ZipFile(path) as archive:
            names = " ".join(archive.namelist())
        kinds["an Excel workbook"] = "xl/workbook" in names
        kinds["a whole pickled model, or another program's checkpoint"] = "data.pkl" in names
        kinds["a zip archive: unpack it"] = True
    return next((kind for kind, found in kinds.items() if found), "")


def check_version(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise data.InputError(
            f"{path} has format version {version}, newer than this program's {newest}: "
            "upgrade DiverseViT"
        )


@contextmanager
def writing(path: Path) -> Iterator[io.BytesIO]:
    """Write a file whole or not at all: a kill or a full disk leaves the old one in place."""
    content = io.BytesIO()
    yield content
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        temporary.write_bytes(content.getbuffer())
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(f"Could not write {path}: {error.strerror}") from error
    finally:
        temporary.unlink(missing_ok=True)


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise data.InputError(f"{path} exists, and is kept: give another name, or delete it")


def write_checkpoint(path: Path, **content: Any) -> None:
    with writing(path) as file:
        torch.save({"version": VERSION, **content}, file)


def read_checkpoint(path: Path) -> dict[str, Any]:
    with reading(path):
        content = torch.load(path, map_location="cpu", weights_only=True)
        check_version(path, content.get("version", 1), VERSION)
    return content


def write_results(out: Path, results: Results) -> None:
    with writing(out / "results.json") as file:
        file.write(json.dumps(results, indent=1, allow_nan=False).encode())


def read_results(out: Path) -> Results:
    path = Path(out, "results.json")
    with reading(path):
        results: Results = json.loads(path.read_bytes())
        check_version(path, results["version"], RESULTS_VERSION)
        return from_version_1(results) if results["version"] == 1 else results


def from_version_1(results: Results) -> Results:
    """Its accuracies are plain means, which are the balanced ones on our own three data sets."""
    config = results["config"]
    config |= {"mlp_dim": 2 * config["dim"]}
    config |= {"mean": [0.5], "std": [0.25]} if config["stem"] else {"mean": [0.0], "std": [1.0]}
    results.setdefault("methods", ["erm", "div"])
    ours = config["dataset"] in ("shapes", "mnist-cifar", "waterbirds")
    unbalanced = results["data"]["attributes"] and not ours
    for run in results["runs"] + results["ceilings"]:
        run.setdefault("selection", {name: config[name] for name in ("select_by", "labels")})
        run["selection"] |= {"plain": True} if unbalanced else {}  # so they are chosen again
        for row in run["rows"].values():
            row["test"] = row.pop("ood") if unbalanced else row["ood"]
        for way in ("all", "head"):
            if best := run["rows"].get(f"{way}_best_epoch"):
                for i, epoch in enumerate(run["history"], 1):
                    epoch.setdefault("leading", {}).update(
                        {way: best} if i == best["epoch"] else {}
                    )
    results["version"] = RESULTS_VERSION
    return results


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """The system frees the lock however the program ends."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(out / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        message = f"Another command is using {out}: wait, or give another --out"
        raise data.InputError(message) from None
    with held:
        yield


def set_aside(out: Path, why: str, methods: Collection[str] = ()) -> None:
    """Move the folder's results, or only the models of some methods, into a new old-N/ in it."""
    files = list(out.glob("seed[0-9]*-*.pt"))
    if methods:
        files = [x for x in files if x.stem.split("-", 1)[1].removesuffix(".partial") in methods]
    else:
        files += [*out.glob("heads-*.png"), *out.glob("report.png"), *out.glob("report.html")]
        files += out.glob("results.json")  # last, so that a stop leaves no model without it
    if files:
        old = next(path for i in itertools.count(1) if not (path := out / f"old-{i}").exists())
        old.mkdir()
        if methods:
            write_results(old, read_results(out))
        for file in files:
            file.rename(old / file.name)
        note(f"{why}. The old results are now in {old}, and these are new")
