"""A stored run under other choices of heads. Its figures are all stored, or all new."""

import copy
from dataclasses import replace
from pathlib import Path

from diversevit import data

from ..methods.scores import Scores
from ..runs import devices, models, store, training
from ..runs.describe import described
from ..runs.folder import as_stored, changes, refuse_without_images, with_data
from ..runs.given import images_for
from ..runs.plan import Images
from ..runs.store import Results, Run, find_run, model_file
from ..settings.config import LOOKING, Config, Settings


def read(out: str, asked: Settings) -> tuple[Results, Config]:
    """A folder's results and its settings, under those `asked`."""
    results = store.stored(Path(out).expanduser())
    if not results:
        raise data.InputError(f"{out} holds no run: train first, naming a --dataset")
    # How the models were trained says nothing of how they are to be scored.
    scoring = {"plain": asked.get("plain", False), "bfloat16": False}
    asked = {name: value for name, value in asked.items() if name not in scoring}
    config = as_stored(results, asked, out)
    if "seeds" not in asked and ("seed" in asked or "keep" in asked):
        config = replace(config, seeds=1)  # a head's number means nothing in another
    return results, replace(config, **scoring)


def shown_runs(results: Results, config: Config) -> list[Run]:
    runs = []
    for seed in config.each_seed:
        for method in results["methods"]:
            runs.append(find_run(results, seed, method))
            if not runs[-1]:
                file = model_file(Path(config.out), seed, method)
                raise data.InputError(f"{file} is not trained yet")
    return runs


def load_images(
    runs: list[Run], config: Config, dataset: data.Dataset | None = None
) -> Images:
    out = Path(config.out).expanduser()
    file = model_file(out, runs[0]["seed"], runs[0]["method"])
    return images_for(models.load_for_tool(file, config), config, dataset)


def choice_of(config: Config) -> Settings:
    return {"select_by": config.select_by, "labels": config.labels}


def needs_scoring(results: Results, config: Config) -> bool:
    runs = shown_runs(results, config)
    return bool(config.keep) or any(x["selection"] != choice_of(config) for x in runs)


def shown(results: Results, config: Config, images: Images | None) -> Results:
    """A copy for the table. With `images`, it is scored where `config` needs it."""
    results = copy.deepcopy(results)
    runs = shown_runs(results, config)
    names = [*LOOKING, "seed", "seeds", "out"]
    results["config"] |= {name: getattr(config, name) for name in names}
    if images is None:
        return results

    out = Path(config.out).expanduser()
    found = {name for run in runs for name in changes(run, config, images)}
    changed = sorted(found - {"the precision", "the pretrained weights"})
    if changed:
        now = described(config, images)
        since = f"{' and '.join(changed)} changed since training"
        results["data"] = now["data"]
        resumed = [text for text in results["warnings"] if text.startswith("RESUMED")]
        results["warnings"] = [*resumed, f"Scored anew: {since}.", *now["warnings"]]
        results["ceilings"] = []
    with devices.exact(config.device):
        for run in runs:
            anew = bool(changed) or run["selection"] != choice_of(config)
            if not anew and not config.keep:
                continue
            own = replace(config, seed=run["seed"])
            model = models.load_for_tool(model_file(out, own.seed, run["method"]), own)
            scores = Scores(model, images.of(own), config.select_by)
            if anew:
                score_again(run, scores, own, images.of(own), keep_epochs=not changed)
            if config.keep:
                run["rows"]["chosen"] = scores.row({"keep": config.chosen})
    return results


def score_again(
    run: Run, scores: Scores, config: Config, dataset: data.Dataset, keep_epochs: bool
) -> None:
    """The models of earlier epochs are gone, so their rows can only be kept."""
    before = run["rows"]
    run |= training.scored_anew(scores, config, dataset)
    for way in ("blind", "band", "chosen"):  # which did not choose on validation images
        if way in before:
            run["rows"][way] = scores.row({"keep": before[way]["keep"]})
    if keep_epochs:
        run["rows"] |= training.best_epochs(run["history"], config.select_by)


def look(config: Config, dataset: data.Dataset | None = None) -> Results:
    config = with_data(config, dataset)
    asked = config.asked()
    results, config = read(config.out, asked)
    runs = shown_runs(results, config)
    watched = all(training.leaders(run["history"]) for run in runs)
    if asked.get("best_epoch") and not watched:
        problem = f"{config.out} was trained without --best-epoch"
        raise data.InputError(f"{problem}: train it with that")
    images = None
    if "dataset" in asked or needs_scoring(results, config):
        refuse_without_images(results, asked, config.out)
        images = load_images(runs, config, dataset)
        described(config, images)  # which refuses what cannot be chosen by
    results = shown(results, config, images)
    results["warnings"].insert(
        0, f"Nothing was trained: these are {config.out}'s models."
    )
    return results
