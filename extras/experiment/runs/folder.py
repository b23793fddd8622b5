"""A run's folder: one data set and one recipe. What it holds, and what may be reused.

No program can tell whether a Python object will behave as it did yesterday. So the
command reuses a run only if our source, the data, the settings and the precision are
the same, and `run` only if it is told to resume.
"""

import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diversevit import data

from .. import files
from ..inputs import datasets
from ..settings.config import (
    FREE,
    LAMBDAS,
    Config,
    Settings,
    choice_of,
    flag,
    from_stored,
)
from ..settings.presets import enough_steps, for_own_data
from ..terminal import some
from . import devices, models, store
from .describe import described
from .plan import Images, Method, Penalties, methods
from .store import Results, Run, find_run, model_file, partial_file

# What a later command asks of these leaves the folder's own as they are.
FIRST_GIVEN = ("select_by", "labels", "rules", "device", "jobs", "threads")
PLAN = ("seed", "seeds", "loss", "ceiling")  # and of these, unless it trains something
MIXED = "MIXED: some models of your loss are older, and it may have changed since."


def other_settings(results: Results, settings: Settings) -> list[str]:
    """Which of these would train something else than the folder holds."""
    trained = {*results["methods"], *store.methods_of(results)}
    free = FREE | {lam for name, lam in LAMBDAS.items() if name not in trained}
    saved = from_stored(results["config"])
    # A stored run may spell out what today's settings leave to follow.
    spelled = vars(saved) | vars(saved.shape().filled_in())
    return [
        f"{flag(name)} was {getattr(saved, name)} and is {value}"
        for name, value in settings.items()
        if name not in free and value not in (getattr(saved, name), spelled[name])
    ]


def as_stored(results: Results, asked: Settings, out: str) -> Config:
    """The settings that a folder was trained with, under the free ones `asked`."""
    if "model" in results:
        only = f"holds only the scores of {results['model']}"
        raise data.InputError(f"{out} {only}: repeat its command, with --model")
    changed = other_settings(results, asked)
    if changed:
        raise data.InputError(f"{out} was trained with other settings: {some(changed)}")
    paths = {
        name: x for name, x in results.get("paths", {}).items() if Path(x).is_dir()
    }
    here = {"out": out, "device": "auto", "jobs": 0, "keep": ""}
    return from_stored(results["config"] | paths | here | asked)


def refuse_without_images(results: Results, asked: Settings, out: str) -> None:
    if results["data"]["in_memory"] and "dataset" not in asked:
        advice = "give them again, as in run(config, dataset=...)"
        raise data.InputError(f"{out} had its images from Python: {advice}")


def with_data(config: Config, dataset: data.Dataset | None) -> Config:
    """The settings for a data set that is handed over in Python."""
    if dataset is None:
        return config
    if not isinstance(dataset, data.Dataset):
        raise data.InputError("dataset= takes a data.Dataset: use data.Dataset.of")
    name = re.sub(r"\W+", "-", dataset.source.split(" (")[0])[:40]
    return for_own_data(config, f"{name}-{datasets.digest(dataset)[:6]}")


def config_of(run: Run, config: Config, classes: int) -> Config:
    """The settings that say which images a stored model had."""
    correlation = 1 / classes if run["method"] == "ceiling" else config.correlation
    return replace(config, seed=run["seed"], correlation=correlation)


def changes(run: Run, config: Config, images: Images) -> list[str]:
    """What is no longer as it was when a model was trained."""
    then = run.get("made_with")
    if not then:
        return ["the release"]
    if "always plain" in then:
        config = replace(config, plain=True)
    now = images.made_with(config_of(run, config, len(images.first.classes)))
    return [name for name in now if then[name] != now[name]]


@dataclass(eq=False)
class Folder:
    """An experiment, and the folder that it trains into."""

    config: Config
    images: Images
    own: Penalties
    step_bytes: int
    resume: bool
    wanted: bool = True  # or it is only held, by a sweep that now asks for other cells
    results: Results = field(default_factory=Results)
    # Models that `table_1` has trained already, by seed and title.
    fitted: dict[tuple[int, str], data.Run] = field(default_factory=dict)

    @staticmethod
    def of(
        config: Config,
        own: Penalties,
        dataset: data.Dataset | None = None,
        resume: bool = False,
        known: dict[str, Images] | None = None,
    ) -> "Folder":
        """Refuses what cannot be trained, and writes nothing. `known` shares data."""
        resume = resume or config.resume
        if config.retrain and resume:
            raise data.InputError("--retrain puts aside the models that --resume needs")
        config = with_data(config, dataset)
        stored = store.stored(config.folder)
        resume = resume and bool(stored)
        if resume:
            refuse_without_images(stored, config.asked(), config.out)
            config = as_stored(stored, config.asked(), config.out)
        methods(config, own)

        known = {} if known is None else known
        key = repr([config.dataset, config.backbone, config.image_size, config.crop])
        if key not in known:
            backbone = models.backbone(config) if config.backbone else None
            if dataset is None and config.dataset not in data.COLLAGES:
                size = config.image_size, config.image_size  # before the slow reading
                square = replace(config.shape(), image_size=size)
                devices.step_bytes(backbone.config if backbone else square, config, 8)
            known[key] = Images(config, dataset, backbone)
        images = known[key]
        n = len(images.first.train)
        if not resume:
            config = enough_steps(config, n)
        needed = devices.step_bytes(images.shape(config), config, n)
        described(config, images)
        return Folder(config, images, own, needed, resume)

    @property
    def out(self) -> Path:
        return self.config.folder

    def jobs(self) -> list[Method]:
        """Every method, for every seed. They choose heads as the folder did."""
        choice = choice_of(self.results.get("config", {}))
        classes = len(self.images.first.classes)
        configs = [
            replace(self.config, seed=x, **choice) for x in self.config.each_seed
        ]
        return [job for config in configs for job in methods(config, self.own, classes)]

    def finished(self, job: Method) -> bool:
        exists = model_file(self.out, *job.key).exists()
        return exists and bool(find_run(self.results, *job.key))

    def open(self, reuse: bool) -> None:
        """Keep what may be reused, and set the rest aside. Hold the lock for this."""
        out = self.out
        jobs = self.jobs() if self.wanted else []
        stored = store.stored(out)
        needed = list(store.REPORTS)
        for job in jobs:
            needed += [model_file(out, *job.key).name, partial_file(out, *job.key).name]
        store.refuse_others(out, needed, stored.get("files", []))
        if stored and self.fitted:  # beside which `first_run` has drawn its picture
            stored["files"].append("figure-2.png")

        kept = Results(runs=[], ceilings=[], files=[], titles={})
        warnings: list[str] = []
        if stored:
            why, warnings = self.outdated(stored, reuse)
            if why:
                store.set_aside(out, stored, why)
            else:
                kept |= stored
                kept["runs"] = self.without_own(stored, jobs)
                warnings += self.mixed(kept)
                classes = stored["data"]["classes"]
                self.images.first = datasets.in_order(self.images.first, classes)

        self.results = results = kept | described(self.config, self.images)
        titles = {job.name: job.title for job in jobs if job.name != "ceiling"}
        before = kept.get("config", {})
        staying = [*FIRST_GIVEN]
        if all(map(self.finished, jobs)):
            staying += [*PLAN, "layers"]
        elif "layers" in before:
            problem = f"{out} was trained with --layers all, which is gone"
            raise data.InputError(f"{problem}: no model can join it. Change --out")
        else:
            results["methods"] = list(titles)
        results["config"] |= {name: before[name] for name in staying if name in before}
        results["titles"] = kept["titles"] | titles
        results["files"] = sorted({*kept["files"], *needed})
        results["warnings"] = warnings + results["warnings"]
        if jobs or (results["runs"] and not store.diverged(kept)):
            self.save(stored)
        else:
            self.results = kept

    def save(self, before: Results | None = None) -> None:
        results = self.results
        order = [*results["titles"], *store.methods_of(results)]
        results["runs"].sort(key=lambda run: (run["seed"], order.index(run["method"])))
        results["ceilings"].sort(key=lambda run: run["seed"])
        if files.text_digest(results) != files.text_digest(before):
            for name in store.REPORTS:  # which would show what is no longer so
                files.move(self.out / name, None)
            store.write_results(self.out, results)

    def outdated(self, stored: Results, reuse: bool) -> tuple[str, list[str]]:
        """Why the stored models are trained anew, or what the table must say."""
        if self.config.retrain:
            return "--retrain was given", []
        if not (reuse or self.resume):
            return "Nothing asked to resume the stored runs", []
        if "model" in stored:
            return "it held a given model's scores", []
        settings = [] if self.resume else other_settings(stored, self.config.settings())
        if settings:
            return some(settings, 3), []

        runs = store.every_run(stored) + self.unfinished(stored)
        found = [changes(run, self.config, self.images) for run in runs]
        names = dict.fromkeys(name for own in found for name in own)
        since = f"{' and '.join(names)} changed since"
        if not names:
            return "", []
        if not self.resume:
            return f"{since} the stored runs", []
        if "the data" in names and self.is_other_data(stored):
            held = f"{self.out} holds a run on {stored['data']['source']}"
            raise data.InputError(f"{held}, and no other can join it: change --out")
        old = sum(map(bool, found))
        return "", [f"RESUMED: {old} of these runs are old, and {since}."]

    def is_other_data(self, stored: Results) -> bool:
        """And not the same data set, changed."""
        now = described(self.config, self.images)
        names = [
            x.get("paths", {}).get("dataset", x["config"]["dataset"])
            for x in (stored, now)
        ]
        return names[0] != names[1]

    def unfinished(self, stored: Results) -> list[Run]:
        runs: list[Any] = []
        for name in stored["files"]:
            match = re.fullmatch(r"seed(\d+)-(.*)\.partial\.pt", name)
            if match and (self.out / name).exists():
                made = store.read_checkpoint(self.out / name).get("made_with")
                runs.append(dict(seed=int(match[1]), method=match[2], made_with=made))
        return runs

    def without_own(self, stored: Results, jobs: list[Method]) -> list[Run]:
        """A penalty of the user's own may have changed, so its jobs train anew."""
        own = [find_run(stored, *job.key) for job in jobs if job.own]
        names = [model_file(self.out, x["seed"], x["method"]).name for x in own if x]
        if names:
            why = "A penalty of your own may have changed"
            store.set_aside(self.out, stored, why, only=names)
        return [run for run in stored["runs"] if run not in own]

    def mixed(self, kept: Results) -> list[str]:
        """A warning that lasts until all of a penalty's models are trained anew."""
        if self.own:
            return [MIXED] if self.own.keys() & store.methods_of(kept) else []
        return [text for text in kept["warnings"] if text == MIXED]

    def add(self, run: Run, source: Path) -> None:
        """Record a finished model, whose file is here or at `source`."""
        key = run["seed"], run["method"]
        if source != model_file(self.out, *key):
            shutil.copyfile(source, model_file(self.out, *key))
        runs = self.results["ceilings" if run["method"] == "ceiling" else "runs"]
        old = find_run(self.results, *key)  # whose model had been deleted
        runs[:] = [other for other in runs if other is not old] + [run]
        self.save()
        files.move(partial_file(self.out, *key), None)
