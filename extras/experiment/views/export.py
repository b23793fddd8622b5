"""Write one pruned model, load it again, and score it."""

from dataclasses import replace
from pathlib import Path

import torch

from diversevit import data

from .. import edits, files
from ..inputs import datasets
from ..methods.selection import Row
from ..runs import devices, given, models, store
from ..runs.plan import Images
from ..runs.store import Results, Run, find_run, model_file
from ..settings.config import Config, Settings
from ..terminal import some
from . import advice, look, table


def export(out: str, asked: Settings, path: Path, method: str, way: str) -> str:
    """The recommended model, or the named one, of the first seed or the asked one."""
    files.refuse_existing(path)
    results, config = look.read(out, asked)
    seed, seeds = config.seed, store.seeds_of(results)
    if method:
        results["methods"] = [advice.method_named(results, method)]
    if seed in seeds and not config.keep and "seeds" not in asked:  # they all advise
        config = replace(config, seed=seeds[0], seeds=len(seeds))
    for name in results["methods"]:
        if not all(find_run(results, x, name) for x in config.each_seed):
            if not (method and find_run(results, seed, name)):
                raise data.InputError(unfinished(results, name, out))
            config = replace(config, seed=seed, seeds=1)

    pictures, gone = images_at_hand(results, config, asked)
    choosing = config.keep or asked.keys() & {"select_by", "labels"}
    named = config.keep and method  # which leaves nothing to choose
    if not pictures and choosing and not named and look.needs_scoring(results, config):
        hint = ". Give --method too" if config.keep else ""
        raise data.InputError(f"No heads can be scored, since {gone}{hint}")
    results = look.shown(results, config, pictures)

    way = way or ("chosen" if config.keep else "")
    doubts: list[str] = []
    if named and way == "chosen":
        run = find_run(results, seed, results["methods"][0])
        row = Row(keep=config.chosen)
    else:
        method, way, _, doubts = advice.recommended(results, way)
        run = find_run(results, seed, method)
        row = run["rows"][way]

    write(path, Path(out).expanduser(), run, row, table.saw(results, way))
    try:
        model = models.load_for_tool(path, config)
        scores = f"It has no figure, since {gone}."
        if pictures:
            with devices.exact(config.device):
                own = given.own_row(model, pictures.of(replace(config, seed=seed)))
            scores = in_words(own, table.columns(results))
    except BaseException:
        path.unlink()
        raise
    name = table.row_name(results, run["method"], way)
    heads = some(row["keep"], 64, ",")
    lines = [f"Wrote {path}: {name} of seed {seed}, with heads {heads}.", scores]
    anew = [text for text in results["warnings"] if text.startswith("Scored anew")]
    return "\n".join(lines + anew + doubts)


def unfinished(results: Results, method: str, out: str) -> str:
    finished = dict.fromkeys(run["method"] for run in results["runs"])
    return (
        f"{table.title(results, method)} has not finished in {out}, for every seed "
        f"asked. Repeat the command that trains it, or name one with --method and "
        f"--seed. There are models of {some(finished) or 'no method'}"
    )


def images_at_hand(
    results: Results, config: Config, asked: Settings
) -> tuple[Images | None, str]:
    """The run's images, or why they are not there."""
    if "dataset" not in asked:
        if results["data"]["in_memory"]:
            return None, "its images were handed over in Python"
        if not datasets.at_hand(config.dataset, config.data):
            return None, "its images are gone"
    return look.load_images(look.shown_runs(results, config), config), ""


def write(path: Path, out: Path, run: Run, row: Row, saw: str) -> None:
    saved = store.read_checkpoint(model_file(out, run["seed"], run["method"]))
    weights = saved["weights"]
    data.head_numbers(row["keep"], saved["model"]["heads"])
    if "factors" in row:  # W_o and the classifier's bias take them in
        if edits.REPLAY not in edits.short_cuts():
            problem = "Fitted factors cannot follow your edit to the model"
            raise data.InputError(f"{problem}: give another --rule")
        saved["unscaled"] = {name: weights[name].clone() for name in models.FOLDED}
        factors = torch.tensor(row["factors"])
        d = saved["model"]["head_dim"]
        weights["last.out.weight"] *= factors.repeat_interleave(d)
        weights["classifier.bias"] += torch.tensor(row["shift"])
    # Of the run's settings, only these are passed on.
    backbone = Path(saved["config"]["backbone"]).name
    saved["config"] = {"crop": saved["config"]["crop"], "backbone": backbone}
    store.write_checkpoint(path, pruned=saved | {"keep": row["keep"], "saw": saw})


def in_words(row: Row, columns: dict[str, str]) -> str:
    values: dict[str, object] = dict(row)
    figures = [f"{name} {values[key]:.1f}%" for key, name in columns.items()]
    return (
        f"The file scores {row['val']:.1f}% on validation images. "
        f"On test images: {', '.join(figures)}."
    )
