"""A folder of results: what in it may be reused, and what must be kept apart."""

import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import filelock

import data
from data import InputError
from extras.experiment import store
from extras.experiment.records import Results
from extras.experiment.settings import COLLAGES, FREE, OPTIONS, WEIGHTS, Config, flag
from extras.experiment.terminal import note

RETRAIN = "--retrain trains anew, and keeps the old results aside"


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """The system frees the lock however the program ends."""
    out.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(out / ".lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"Another command is using {out}: wait, or give another --out") from None
    try:
        yield
    finally:
        lock.release()


def model_file(out: Path, seed: int, method: str, partial: bool = False) -> Path:
    return out / f"seed{seed}-{method}{'.partial' * partial}.pt"


def set_aside(out: Path, results: Results | None = None, methods: Collection[str] = ()) -> None:
    """Move the folder's results, or only those of some methods, into a new old-N/ inside it."""
    files = [*out.glob("seed*-*.pt"), *out.glob("heads-*.png")]
    if methods:
        stems = {method + ending for method in methods for ending in ("", ".partial")}
        files = [file for file in files if file.stem.split("-", 1)[1] in stems]
    else:
        files += [*out.glob("report.png"), *out.glob("results.json")]
    if not files and not methods:
        return
    old = next(path for i in itertools.count(1) if not (path := out / f"old-{i}").exists())
    old.mkdir()
    if results:
        store.write_results(old, results)
        results["runs"] = [run for run in results["runs"] if run["method"] not in methods]
        store.write_results(out, results)
    for file in files:
        file.rename(old / file.name)
    note(f"the old results{' of ' * bool(methods)}{', '.join(methods)} are now in {old}")


def differences(results: Results, config: Config, digest: str, out: Path) -> list[str]:
    """How the folder's recipe and data differ from these."""
    trained = {file.name.split("-", 1)[1].split(".")[0] for file in out.glob("seed*-*.pt")}
    trained |= {run["method"] for run in results["runs"]}
    # A loss that has not been trained here may still come at any λ.
    free = FREE | {lam for name, lam in ({"div": "lam"} | WEIGHTS).items() if name not in trained}
    found = [
        f"{flag(name)} {saved} there, {getattr(config, name)} now"
        for name, option in OPTIONS.items()
        if name not in free
        and (saved := results["config"].get(name, option.default)) != getattr(config, name)
    ]
    found += ["the scores of a given model"] if "model" in results else []
    return found + ["other images or labels"] * (results["data"]["digest"] != digest)


def with_earlier_defaults(config: Config, results: Results, out: Path) -> Config:
    """Runs without digests are older than the defaults that follow the amount of data."""
    if all("digests" in run for run in results["runs"]) and "methods" in results:
        return config
    unasked = sorted({"epochs", "batch_size"} & dict(config.filled_in).keys())
    earlier = {
        x: results["config"][x] for x in unasked if results["config"][x] != getattr(config, x)
    }
    if earlier:
        recipe = " and ".join(f"{flag(name)} {value}" for name, value in earlier.items())
        note(f"{out} was trained with {recipe}, so this command goes on with that. {RETRAIN}")
    return replace(config, **earlier)


def stored_results(out: Path, config: Config, digest: str) -> tuple[Results | None, Config]:
    """What `out` holds for these settings and images, and the settings to go on with."""
    if config.retrain:
        set_aside(out)
    trained = any(out.glob("seed*-*.pt"))
    if not (out / "results.json").exists():
        if trained:
            raise InputError(f"{out} holds models but no results.json. {RETRAIN}")
        return None, config
    results = store.read_results(out)
    if not (trained or results["runs"]):  # a start that came to nothing
        return None, config
    if config.dataset not in COLLAGES and results["data"]["digest"] == digest:
        config = with_earlier_defaults(config, results, out)
    if changed := differences(results, config, digest, out):
        if not results.get("diverged"):
            raise InputError(
                f"{out} holds other results ({'; '.join(changed)}). "
                f"Give another --out; or {RETRAIN}"
            )
        set_aside(out)  # its last command advised these other settings
        return None, config
    return results, config


def described(config: Config, dataset: data.Dataset, built: bool) -> Results:
    """The parts of results.json that say what its table shows."""
    files = {
        name: Path(getattr(config, name)).expanduser() for name in ("dataset", "data", "backbone")
    }
    named = config.dataset in (*COLLAGES, "waterbirds")
    wanted = {"dataset": not named, "data": True, "backbone": config.backbone}
    fresh = "fresh images" if built else "given images"
    return {
        "version": store.FORMAT_VERSION,
        "config": config.settings() | {"retrain": False},
        "paths": {k: str(v.resolve()) for k, v in files.items() if wanted[k] and v.is_dir()},
        "data": {
            "source": dataset.source,
            "digest": dataset.digest,
            "classes": dataset.classes,
            "attributes": dataset.attributes,
            "val_size": len(dataset.val),
            "id": fresh if dataset.id_test else "reweighted",
        },
    }


def saved_config(config: Config) -> Config:
    """The settings in `config.out`, for the one seed that its report shows, under those asked."""
    out = Path(config.out).expanduser()
    if not (out / "results.json").exists():
        raise InputError(f"{out} holds no run: train first, then repeat its flags or its --out")
    results = store.read_results(out)
    saved = {name: value for name, value in results["config"].items() if name in OPTIONS}
    saved |= {name: path for name, path in results.get("paths", {}).items() if Path(path).is_dir()}
    saved |= {"out": config.out, "device": "auto", "seeds": 1, "keep": ""}
    return Config(**saved | config.asked())
