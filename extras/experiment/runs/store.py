"""What a run keeps on disk, and which files of its folder are its own.

results.json     `Results`
seed0-erm.pt     `model` (the ViTConfig), `config`, `classes` and `weights`
….partial.pt     an unfinished model, with its optimizer and history
an export        as a model, with `keep` and what chose it, all under `pruned`
mnist-cifar.npz  {train,test}_{digits,vehicles,digit_labels,vehicle_labels} in uint8
rows-v1-…        a folder's pixels, or a backbone's tokens, as bare rows

A run's `rows` have one entry for each way to choose heads. That holds the heads to
`keep`, and those of these accuracies in % that can be measured:

id, worst_group        on test images
ood                    on them, with the attribute's values even within each class
test                   the plain mean over them
val, val_worst_group   on validation images, weighted as `ood` is
held_out               what the choice maximised, by cross-validation

The rule `factors` adds `factors`, one for each head, and a `shift` for each logit.
A row of a best epoch adds that `epoch`, and the accuracy `best_val` that chose it.
"""

import itertools
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict, cast

import filelock
import torch

from diversevit import data

from .. import files
from ..settings.config import Settings
from ..terminal import note, some
from . import upgrades

VERSION = 1  # of checkpoints and exports
RESULTS_VERSION = 4
RESULTS = "results.json"
SWEEP = "sweep.json"
DIVERGED = "LEFT OUT"
REPORTS = ["results.csv", "report.png", "report.html"]


class Run(TypedDict, total=False):
    """One model."""

    method: str
    seed: int
    rate: float
    seconds: float
    device: str
    train: float  # on training images, with all heads and the classes weighted equally
    settings: Settings  # of its model and recipe, in place of the folder's
    rows: data.Rows
    left_out: str  # a rule that it has no row for, and why
    heads: list[dict[str, float]]
    history: list[dict[str, Any]]  # of `fit`, with `seconds` and the `rank` of x
    made_with: dict[str, str]  # digests of the code and the data, and the precision
    selection: Settings  # by which its heads were chosen


class About(TypedDict, total=False):
    source: str
    classes: list[str]
    attributes: list[str]
    val_size: int
    guess: float  # the validation accuracy of always naming the commonest class
    val_is_complete: bool  # it has every class
    in_memory: bool  # the images were handed over in Python
    id: str  # ID accuracy is of "fresh images", of "given images", or "reweighted"


class Results(TypedDict, total=False):
    version: int
    config: Settings
    paths: dict[str, str]  # the settings that name folders, made absolute
    files: list[str]  # those in its folder that the run may write and move
    data: About
    methods: list[str]  # those that the last command to train asked for
    titles: dict[str, str]  # their names in the table, where the two differ
    runs: list[Run]
    ceilings: list[Run]
    warnings: list[str]  # printed below the table
    model: str  # the file, if a model was scored and nothing trained
    saw: dict[str, str]  # then: what its own choice of heads had seen


def every_run(results: Results) -> list[Run]:
    return results["runs"] + results["ceilings"]


def find_run(results: Results, seed: int, method: str) -> Run:
    """The record of a finished model, or an empty one."""
    for run in every_run(results):
        if (run["seed"], run["method"]) == (seed, method):
            return run
    return Run()


def diverged(results: Results) -> bool:
    """Of a sweep's cell."""
    return any(text.startswith(DIVERGED) for text in results.get("warnings", []))


def seeds_of(results: Results) -> list[int]:
    return sorted({run["seed"] for run in results["runs"]})


def methods_of(results: Results) -> list[str]:
    """Those that have a finished model."""
    return list(dict.fromkeys(run["method"] for run in results["runs"]))


def unfinished(results: Results) -> list[str]:
    """The methods that lack a seed which the last command to train asked for."""
    first = results["config"]["seed"]
    seeds = range(first, first + results["config"]["seeds"])
    return [
        method
        for method in results["methods"]
        if not all(find_run(results, seed, method) for seed in seeds)
    ]


def model_file(out: Path, seed: int, method: str) -> Path:
    return out / f"seed{seed}-{method}.pt"


def partial_file(out: Path, seed: int, method: str) -> Path:
    return out / f"seed{seed}-{method}.partial.pt"


def write_checkpoint(path: Path, **content: Any) -> None:
    with files.writing(path) as file:
        torch.save({"version": VERSION, **content}, file)


def read_checkpoint(path: Path) -> dict[str, Any]:
    with files.reading(path):
        content = torch.load(path, map_location="cpu", weights_only=True)
        data.check_version(path, content.get("version", 1), VERSION)
    return content


def write_results(out: Path, results: Results) -> None:
    files.write(out / RESULTS, json.dumps(results, indent=1, allow_nan=False).encode())


def read_results(out: str | Path) -> Results:
    path = Path(out, RESULTS).expanduser()
    with files.reading(path):
        results = json.loads(path.read_bytes())
        ours = {"version", "config", "data", "runs", "ceilings"}
        if not (isinstance(results, dict) and ours <= results.keys()):
            raise data.InputError(f"{path} is another program's: give another --out")
        data.check_version(path, results["version"], RESULTS_VERSION)
        if results["version"] == 1:
            upgrades.results_1_to_2(results)
        if results["version"] == 2:
            upgrades.results_2_to_3(results)
        if results["version"] == 3:
            upgrades.results_3_to_4(results)
    return cast(Results, results)


def stored(out: Path) -> Results:
    """What the folder holds, which may be nothing."""
    if (out / SWEEP).exists():
        raise data.InputError(f"{out} holds a sweep: give a cell's folder as --out")
    return read_results(out) if (out / RESULTS).exists() else Results()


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


def refuse_others(out: Path, needed: Iterable[str], own: Iterable[str]) -> None:
    """Before any work: we need some names that the folder's other files have."""
    taken = [name for name in sorted({*needed} - {*own}) if (out / name).exists()]
    if taken:
        problem = f"{out} holds {some(taken)}, which no run of ours wrote"
        raise data.InputError(f"{problem}: move that, or give another --out")


def set_aside(out: Path, results: Results, why: str, only: Iterable[str] = ()) -> None:
    """Move a run into a new old-N/, or copy it there and remove `only` some files."""
    folders = (out / f"old-{i}" for i in itertools.count(1))
    old = next(folder for folder in folders if not folder.exists())
    old.mkdir()
    # results.json goes last, so that a stop leaves no model without it.
    for name in [*results["files"], RESULTS]:
        if Path(name).name != name or not (out / name).is_file():
            continue
        if only and name not in only:
            shutil.copy(out / name, old)
        else:
            files.move(out / name, old / name)
    note(f"{why}. The old results are now in {old}")
