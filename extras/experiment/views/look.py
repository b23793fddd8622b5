"""A stored run under other choices of heads. Its figures are all stored, or all new."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from diversevit import data

from ..methods.scores import Scores
from ..runs import devices, models, records, store
from ..runs.describe import described
from ..runs.folder import as_stored, changes, refuse_without_images, with_data
from ..runs.given import images_for
from ..runs.plan import Images
from ..runs.store import Results, Run, every_run, model_file
from ..settings.config import LOOKING, Config, Settings, choice_of
from ..terminal import command

MORE = "Of finished models, the folder holds"


def read(out: str, asked: Settings) -> tuple[Results, Config]:
    """A folder's results and its settings, under those `asked`."""
    results = store.stored(Path(out).expanduser())
    if not results:
        raise data.InputError(f"{out} holds no run: train first, naming a --dataset")
    # How the models were trained says nothing of how they are to be scored.
    scoring = {"plain": asked.get("plain", False), "bfloat16": False}
    asked = {name: value for name, value in asked.items() if name not in scoring}
    config = as_stored(results, asked, out)
    results["config"]["out"] = out
    if "seed" not in asked:
        config = replace(config, seed=min(store.seeds_of(results), default=0))
    return results, replace(config, seeds=asked.get("seeds", 1), **scoring)


def narrowed(results: Results, seeds: Sequence[int], methods: Sequence[str]) -> Results:
    """A copy with only these models, which says if there are more."""
    out = results["config"]["out"]
    for seed in seeds:
        if seed not in store.seeds_of(results):
            raise data.InputError(f"Seed {seed} is not trained yet in {out}")
    part = copy.deepcopy(results)
    for runs in (part["runs"], part["ceilings"]):
        runs[:] = [x for x in runs if x["seed"] in seeds and x["method"] in methods]
    more = len(every_run(results)) - len(every_run(part))
    if more:
        part["methods"] = []  # so that nothing looks unfinished
        everything = command("--out", out, "--rules", "paper")
        part["warnings"].append(f"{MORE} {more} more. To print all: {everything}")
    return part


def load_images(
    runs: list[Run], config: Config, dataset: data.Dataset | None = None
) -> Images:
    file = model_file(config.folder, runs[0]["seed"], runs[0]["method"])
    return images_for(models.load_for_tool(file, config), config, dataset)


def needs_scoring(results: Results, config: Config) -> bool:
    choice = choice_of(vars(config))
    return bool(config.keep) or any(x["selection"] != choice for x in results["runs"])


def rescore(results: Results, config: Config, images: Images | None) -> None:
    """Make a `narrowed` copy choose as `config` asks. For that it needs `images`."""
    results["config"] |= {name: getattr(config, name) for name in (*LOOKING, "out")}
    if images is None:
        return

    found = {name for run in results["runs"] for name in changes(run, config, images)}
    changed = sorted(found - {"the precision", "the pretrained weights"})
    if changed:
        now = described(config, images)
        since = f"{' and '.join(changed)} changed since training"
        results["data"] = now["data"]
        kept = [x for x in results["warnings"] if x.startswith(("RESUMED", MORE))]
        results["warnings"] = [*kept, f"Scored anew: {since}.", *now["warnings"]]
        results["ceilings"] = []
    with devices.exact(config.device):
        for run in results["runs"]:
            anew = bool(changed) or run["selection"] != choice_of(vars(config))
            if not anew and not config.keep:
                continue
            own = replace(config, seed=run["seed"])
            file = model_file(own.folder, own.seed, run["method"])
            model = models.load_for_tool(file, own)
            scores = records.scores_for(model, images.of(own), config)
            if anew:
                score_again(run, scores, own, images.of(own), bool(changed))
            if config.keep:
                run["rows"]["chosen"] = scores.row({"keep": config.chosen})


def score_again(
    run: Run, scores: Scores, config: Config, dataset: data.Dataset, changed: bool
) -> None:
    """The models of earlier epochs are gone, so their rows stay or go."""
    before = run["rows"]
    same_epochs = not changed and run["selection"]["select_by"] == config.select_by
    run |= records.scored_anew(scores, config, dataset)
    for way, row in before.items():
        if way in ("blind", "band", "chosen"):  # which did not choose on validation
            run["rows"][way] = scores.row({"keep": row["keep"]})
        elif same_epochs and "epoch" in row:
            run["rows"][way] = row


def look(config: Config, dataset: data.Dataset | None = None) -> Results:
    config = with_data(config, dataset)
    asked = config.asked()
    results, config = read(config.out, asked)
    seeds: Sequence[int] = store.seeds_of(results)
    # With --keep it is one seed, since a head's number means nothing in another.
    if not seeds or asked.keys() & {"seed", "seeds", "keep"}:
        seeds = config.each_seed
    results = narrowed(results, seeds, [*store.methods_of(results), "ceiling"])
    images = None
    if "dataset" in asked or needs_scoring(results, config):
        refuse_without_images(results, asked, config.out)
        images = load_images(results["runs"], config, dataset)
        described(config, images)  # which refuses what cannot be chosen by
    rescore(results, config, images)
    nothing = f"Nothing was trained: these are {config.out}'s models."
    results["warnings"].insert(0, nothing)
    return results
