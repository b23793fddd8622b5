"""The experiment, seeds by methods: what is stored and may be reused, what is trained, and files.

No program can tell whether a Python object will behave as it did yesterday. So the command reuses a
run only if our source text, the data, the settings and the precision are the same, and `run` never
does unless told to resume.
"""

import functools
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import diversevit as dv
from diversevit import data

from . import datasets, devices, fast, models, page, plots, selection, store, table, training
from .config import FREE, OPTIONS, WEIGHTS, Config, enough_steps, flag, for_own_data
from .losses import BUILT_IN, Loss, Method, methods
from .store import Results, Run, find_run, model_file
from .terminal import progress, some

SOURCES = [Path(dv.__file__), Path(data.__file__), *sorted(Path(__file__).parent.glob("*.py"))]
CODE = store.text_digest([file.read_text(encoding="utf-8") for file in SOURCES])  # as imported


class Images:
    """An experiment's data sets: one, or a collage for each seed, which all its methods share."""

    def __init__(self, config: Config, given: data.Dataset | None, model: Any = None) -> None:
        """A pretrained `model` gives tokens in place of pixels."""
        self.collage = given is None and config.dataset in data.COLLAGES
        self.lock = threading.Lock()
        trunk = model.trunk if models.is_pretrained(model) else None
        size = model.config.image_size if model else config.image_size
        options = {"image_size": size, "crop": config.crop, "trunk": trunk}
        load = functools.partial(datasets.load, config.dataset, config.data, **options)
        self.load = functools.lru_cache(maxsize=3)(load)
        self.first = given or self.load(correlation=config.correlation, seed=config.seed)
        self.weights, self.given = store.weights_digest(model), given is not None
        if config.select_by == "worst-group" and not self.first.attributes:
            raise data.InputError("--select-by worst-group needs the spurious attribute")

    def of(self, config: Config) -> data.Dataset:
        with self.lock:
            settings = {"correlation": config.correlation, "seed": config.seed}
            return self.load(**settings) if self.collage else self.first

    def made_with(self, config: Config) -> dict[str, str]:
        found = {"the code": CODE, "the data": datasets.digest(self.of(config))}
        found["the pretrained weights"] = self.weights
        return found | {"the precision": fast.precision(config)}


def run(
    config: Config,
    *,
    losses: Mapping[str, Callable[..., Any] | Loss] | None = None,
    dataset: data.Dataset | None = None,
    resume: bool = False,
    reuse: bool = False,
) -> Results:
    """Train ERM and each loss for each seed, and keep the old results of `config.out` aside.

    `losses` maps names to penalties of your own. `dataset` stands in for `config.dataset`. `resume`
    takes the folder's runs as they are. `reuse` is the command's rule, for unpatched code only.
    """
    resume = resume or config.resume
    if config.retrain and (config.keep or resume):
        raise data.InputError("--retrain puts aside the saved models that --keep and --resume need")
    if dataset is not None:
        if not isinstance(dataset, data.Dataset):
            raise data.InputError("dataset= takes a data.Dataset: use data.Dataset.of")
        name = re.sub(r"\W+", "-", dataset.source.split(" (")[0])[:40]
        config = for_own_data(config, f"{name}-{datasets.digest(dataset)[:6]}")
    if config.keep:
        return look(config, dataset)
    out = Path(config.out).expanduser()
    resume = resume and (out / "results.json").exists()
    config = as_stored(config) if resume else config
    methods(config, losses or {})  # so that a bad one is refused before any work

    backbone = models.backbone(config) if config.backbone else None
    if dataset is None and config.dataset not in data.COLLAGES:  # before the slow reading
        square = models.shape_for(config, (3, config.image_size, config.image_size), 2)
        devices.step_bytes(backbone.config if backbone else square, config, images=8)
    images = Images(config, dataset, backbone)
    config = config if resume else enough_steps(config, len(images.first.train))
    image = images.first.train.batch(slice(1)).shape[1:]
    shape = backbone.config if backbone else models.shape_for(config, image, 2)
    needed = devices.step_bytes(shape, config, len(images.first.train))
    compared = methods(config, losses or {})
    seeds = range(config.seed, config.seed + config.seeds)
    jobs = [x._replace(config=replace(x.config, seed=seed)) for seed in seeds for x in compared]

    with store.locked(out), devices.exact(config.device):
        stored, warnings = reusable(out, config, jobs, images, resume, reuse)
        if stored:
            images.first = datasets.in_order(images.first, stored["data"]["classes"])
        results = Results(runs=[], ceilings=[]) | stored | described(config, images, warnings)
        results["methods"] = [x.name for x in compared if x.name != "ceiling"]
        todo = [job for job in jobs if not finished(out, results, job)]
        reused = len(jobs) - len(todo)
        print(f"Reusing {reused} stored runs, and training {len(todo)}.", file=sys.stderr)
        store.write_results(out, results)  # so that an unfinished run meets no other settings
        train(out, results, todo, images, *devices.plan(config, needed, len(todo)))
        for job in jobs:
            choose_again(out, find_run(results, job.config.seed, job.name), job.config, images)
        order = [*results["methods"], *(run["method"] for run in results["runs"])]
        results["runs"].sort(key=lambda run: (run["seed"], order.index(run["method"])))
        store.write_results(out, results)
        write_reports(out, results, images)
    return results


def finished(out: Path, results: Results, job: Method) -> bool:
    key = job.config.seed, job.name
    return bool(find_run(results, *key)) and model_file(out, *key).exists()


def other_settings(results: Results, settings: dict[str, Any]) -> list[str]:
    """Which of these would train something else than the folder holds."""
    trained = {*results["methods"], *(run["method"] for run in results["runs"])}
    free = FREE | {lam for name, lam in WEIGHTS.items() if name not in trained}
    saved = Config(**{k: v for k, v in results["config"].items() if k in OPTIONS}).settings()
    changed = [name for name in settings if name not in free and settings[name] != saved[name]]
    return [f"{flag(name)} was {saved[name]} and is {settings[name]}" for name in changed]


def as_stored(config: Config) -> Config:
    """The settings that `config.out` was trained with, under the free ones that were asked."""
    out = Path(config.out).expanduser()
    if not (out / "results.json").exists():
        raise data.InputError(f"{out} holds no run: train first, then give its --out")
    results, asked = store.read_results(out), config.asked()
    if "model" in results:
        raise data.InputError(f"{out} holds only the scores of {results['model']}: give --model")
    if changed := other_settings(results, asked):
        raise data.InputError(f"{out} was trained with other settings: {some(changed)}")
    saved = {name: value for name, value in results["config"].items() if name in OPTIONS}
    saved |= {name: path for name, path in results.get("paths", {}).items() if Path(path).is_dir()}
    saved |= {"out": config.out, "device": "auto", "keep": ""}
    return Config(**saved | asked)


def reusable(
    out: Path, config: Config, jobs: list[Method], images: Images, resume: bool, reuse: bool
) -> tuple[Results, list[str]]:
    """What `out` holds for these jobs, and what the table must say of it. The rest is set aside."""
    why = "" if reuse or resume else "run() reuses stored runs only with resume=True"
    why = "--retrain was given" if config.retrain else why
    if why or not (out / "results.json").exists():
        store.set_aside(out, why or "results.json is missing")
        return {}, []
    results, changes, old = store.read_results(out), dict[str, None](), 0
    if own := {job.name for job in jobs if job.name not in BUILT_IN}:
        store.set_aside(out, "A penalty of your own may have changed", own)
        results["runs"] = [run for run in results["runs"] if run["method"] not in own]
    for job in jobs:
        record: Any = find_run(results, job.config.seed, job.name)
        if (partial := model_file(out, job.config.seed, job.name, partial=True)).exists():
            record = store.read_checkpoint(partial)
        if record and config.best_epoch and not has_best_epoch(record, config):
            why = "--best-epoch needs scores from every epoch, which the stored runs lack"
        if record:
            then, now = record.get("made_with", {}), images.made_with(job.config)
            found = [name for name in now if then[name] != now[name]] if then else ["the release"]
            changes, old = changes | dict.fromkeys(found), old + bool(found)
    since = f"{' and '.join(changes)} changed since" if changes else ""
    if resume and why:
        raise data.InputError(f"{why}: leave out --resume")
    if resume:
        return results, [f"RESUMED: {old} of these runs are old, and {since}."] * bool(old)
    changed = ["it held a given model's scores"] * ("model" in results)
    changed = changed or other_settings(results, config.settings())
    if why := some(changed, 3) or why or (since and f"{since} the stored runs"):
        store.set_aside(out, why)
        return {}, []
    return results, []


def has_best_epoch(record: Run, config: Config) -> bool:
    return bool(selection.best_epochs(record["history"], config.select_by))


def described(config: Config, images: Images, warnings: list[str]) -> Results:
    """The parts of results.json that say what its table shows."""
    dataset, named = images.first, config.dataset in (*data.COLLAGES, "waterbirds")
    paths = dict(
        dataset="" if named else config.dataset, data=config.data, backbone=config.backbone
    )
    folders = {name: Path(path).expanduser().resolve() for name, path in paths.items() if path}
    same = "given images" if images.given else "fresh images"
    lacking = {
        "test": "OOD is left out, and so is ID if that group was trained on",
        "val": "the choice of heads cannot see how they do there",
    }
    for split, meaning in lacking.items():
        if groups := selection.missing(dataset, getattr(dataset, split)):
            warnings = [*warnings, f"{split} has no image of {some(groups)}, so {meaning}."]
    return {
        "version": store.RESULTS_VERSION,
        "config": config.settings() | {"retrain": False, "resume": False},
        "paths": {name: str(folder) for name, folder in folders.items() if folder.is_dir()},
        "data": {
            "source": dataset.source,
            "classes": dataset.classes,
            "attributes": dataset.attributes,
            "val_size": len(dataset.val),
            "id": same if dataset.id_test else "reweighted",
        },
        "warnings": warnings + getattr(dataset, "warnings", []),
    }


def train(
    out: Path, results: Results, todo: list[Method], images: Images, jobs: int, threads: int
) -> None:
    ours = [job for job in todo if job.name in BUILT_IN]
    own = [job for job in todo if job.name not in BUILT_IN]
    kinds = {job.name: job for job in ours if jobs > 1}.values()
    jobs = 1 if any(training.draws_random_numbers(job, images.first) for job in kinds) else jobs
    done = Counter[tuple[int, str]]()  # each job's finished epochs

    def task(job: Method, stop_here: Callable[[], None]) -> Run:
        config, key = job.config, (job.config.seed, job.name)

        def tick(epochs: int) -> None:
            stop_here()
            bar.update(epochs - done[key])
            done[key] = epochs

        partial = model_file(out, *key, partial=True)
        try:
            about = {"made_with": images.made_with(config)}
            model, record = training.fit(job, images.of(config), partial, tick, **about)
        except FloatingPointError:
            failed = f"Seed {config.seed}, {table.title(job.name)}: the loss turned NaN"
            raise FloatingPointError(f"{failed}. Try a lower --lr or --lam") from None
        tick(config.epochs)
        models.save_model(model_file(out, *key), model, config)
        return record | {"selection": {"select_by": config.select_by, "labels": config.labels}}

    with progress("Training", sum(job.config.epochs for job in todo), "epoch") as bar:
        for group, at_a_time in ((own, 1), (ours, jobs)):  # a faulty penalty fails at once
            tasks = [functools.partial(task, job) for job in group]
            with closing(devices.side_by_side(tasks, at_a_time, threads)) as records:
                for record in records:
                    key = record["seed"], record["method"]
                    runs = results["ceilings"] if key[1] == "ceiling" else results["runs"]
                    old = find_run(results, *key)  # whose model had been deleted
                    runs[:] = [run for run in runs if run is not old] + [record]
                    store.write_results(out, results)
                    model_file(out, *key, partial=True).unlink()


def choose_again(out: Path, record: Run, config: Config, images: Images) -> None:
    """Score `--keep`, or a changed way to choose heads, on the saved model."""
    present = {"select_by": config.select_by, "labels": config.labels}
    stale = present != {k: v for k, v in record["selection"].items() if k != "code"}
    if not stale and not config.keep:
        return
    model = models.load_model(model_file(out, config.seed, record["method"]))
    scores = selection.Scores(devices.placed(model, config.device), images.of(config))
    if config.keep:
        record["rows"]["chosen"] = scores.row({"keep": list(config.chosen)})
    if stale:
        rows = {way: row for way, row in record["rows"].items() if "epoch" not in row}
        record["rows"] = {way: scores.row(row) for way, row in rows.items()}
        record["rows"] |= scores.on_validation(config)
        record["rows"] |= selection.best_epochs(record["history"], config.select_by)
        record["selection"] = present


def look(config: Config, dataset: data.Dataset | None = None) -> Results:
    """Choose heads again on a folder's saved models, whatever has changed since. Never trains."""
    out, asked = Path(config.out).expanduser(), config.asked()
    config = replace(as_stored(config), seeds=asked.get("seeds", 1))  # the seed that is drawn
    with store.locked(out), devices.exact(config.device):
        results = store.read_results(out)
        seeds = range(config.seed, config.seed + config.seeds)
        records = {(s, x): find_run(results, s, x) for s in seeds for x in results["methods"]}
        for key, record in records.items():
            if not record:
                raise data.InputError(f"{model_file(out, *key)} is not trained yet")
            if asked.get("best_epoch") and not has_best_epoch(record, config):
                raise data.InputError(f"{out} was trained without --best-epoch: train it with that")
        model = models.load_model(model_file(out, config.seed, results["methods"][0]))
        images = Images(config, dataset, devices.placed(model, config.device))
        images.first = datasets.in_order(images.first, results["data"]["classes"])
        if models.is_pretrained(model):
            models.check_tokens(model, images.first.val)
        for record in results["runs"]:  # every seed, since the folder names one way to choose
            keep = config.keep if (record["seed"], record["method"]) in records else ""
            choose_again(out, record, replace(config, seed=record["seed"], keep=keep), images)
        results["config"] |= {"select_by": config.select_by, "labels": config.labels}
        store.write_results(out, results)  # which goes on describing its last training
    return results | described(config, images, [f"Nothing was trained: these are {out}'s models."])


def score(path: Path, config: Config) -> Results:
    """The rows and the pictures of a given model, without training."""
    model = models.load_for_files(path, config.device)
    if "out" not in config.asked():
        config = replace(config, out=f"runs/{Path(config.dataset).resolve().name}-{path.stem}")
    out = Path(config.out).expanduser()
    images = Images(replace(config, crop=model.crop), None, model)
    dataset = images.first = datasets.in_order(images.first, model.classes)
    keep, model.keep = config.chosen if config.keep else model.keep, None
    if models.is_pretrained(model):
        models.check_tokens(model, dataset.val)
    with store.locked(out), devices.exact(config.device):
        if (out / "results.json").exists() and "model" not in store.read_results(out):
            raise data.InputError(f"{out} holds the results of training: give another --out")
        scores = selection.Scores(model, dataset)
        rows = scores.on_validation(config)
        rows |= {"chosen": scores.row({"keep": [*keep]})} if keep else {}
        sample = datasets.sample(dataset.val, 32).batch(slice(None)).to(model.norm.weight.device)
        model.trunk.requires_grad_(False)  # or autograd would hold every block's attention
        l_div = dv.diversity_loss(dv.head_gradients(model, sample)[1]).item()
        record = Run(method="model", seed=config.seed, l_div=l_div, rows=rows, heads=scores.heads())
        results = described(config, images, [])
        results |= {"model": path.name, "methods": ["model"], "runs": [record], "ceilings": []}
        store.set_aside(out, "The folder held other scores")
        store.write_results(out, results)
        write_reports(out, results, images, model)
    return results


def write_reports(out: Path, results: Results, images: Images, given: Any = None) -> None:
    config = Config(**results["config"])

    @functools.lru_cache(maxsize=len(results["methods"]))
    def load(seed: int, method: str) -> tuple[dv.ViT, data.Dataset]:
        model = given or models.load_model(model_file(out, seed, method))
        return devices.placed(model, config.device), images.of(replace(config, seed=seed))

    shown = [load(config.seed, method)[0] for method in results["methods"]]
    plots.write(out / "report.png", plots.draw_report(results, shown, images.first))
    with store.writing(out / "report.html") as file:
        file.write(page.html(results, load).encode())
