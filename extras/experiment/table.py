"""Results as text: the table, and the model that we recommend."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from diversevit import data

from .store import Results, Run, find_run, read_results
from .terminal import some

OURS = ("on-data", "place", "scores", "windows", "erm-warmup")
TITLES = {"erm": "ERM", "div": "Div", "erm-warmup": "ERM + warm-up", "ceiling": "Ceiling"}
# Each way to choose heads: what it adds to a row's name, and what it saw.
WAYS = {
    "all": ("", "nothing"),
    "head": (" + Sel", "{val} val labels"),
    "all_best_epoch": (", best epoch", "{val} val labels, each epoch"),
    "head_best_epoch": (" + Sel, best epoch", "{val} val labels, each epoch"),
    "subset": (" + subset", "{val} val labels"),
    "factors": (" + factors", "{val} val labels"),
    "few": (" + few", "{few} val labels"),
    "blind": (" + blind", "training labels"),
    "band": (" + band", "training labels"),
    "chosen": (" + chosen", "what you saw"),
}
FEW_VALIDATION_IMAGES = 100


def title(method: str) -> str:
    return TITLES.get(method, method)


def row_name(method: str, way: str) -> str:
    return title(method) + WAYS[way][0]


def spread(values: Sequence[float]) -> str:
    """The mean and, of several values, their sample standard deviation."""
    mean = f"{statistics.fmean(values):.1f}"
    return f"{mean} ± {statistics.stdev(values):.1f}" if len(values) > 1 else mean


def interval(differences: Sequence[float]) -> str:
    """The mean of paired differences and, of several, its 95% interval by Student's t."""
    n, mean = len(differences), statistics.fmean(differences)
    if n == 1:
        return f"{mean:+.1f}"
    t = torch.arange(0.00005, 13, 0.0001, dtype=torch.float64)
    area = torch.distributions.StudentT(n - 1).log_prob(t).exp().cumsum(0) * 0.0001
    half = t[area < 0.475][-1].item() * statistics.stdev(differences) / math.sqrt(n)
    return f"{mean:+.1f} [{mean - half:+.1f}, {mean + half:+.1f}]"


def recommended(results: Results, seed: int, method: str = "", way: str = "") -> tuple[Run, str]:
    """The seed's run and rule that do best on validation images that the rule did not see.

    `blind` and `band` can fail with no sign, so they are no candidates. Of equals, the simplest.
    """
    there = {run["method"]: run for run in results["runs"] if run["seed"] == seed}
    method = {"eq6": "div", "Div": "div", "ERM": "erm"}.get(method, method)
    runs = [there[name] for name in ([method] if method else results["methods"]) if name in there]
    ways = [way] if way else ["all", "subset", "head", "factors"]
    if not runs:
        raise data.InputError(f"There is no such run. Seed {seed} has {some(there) or 'none'}")
    if not (found := [(run, x) for x in ways for run in runs if x in run["rows"]]):
        raise data.InputError(f"The run has no row {way!r}" + ": give --keep" * (way == "chosen"))
    rows: list[Any] = [run["rows"][x] for run, x in found]
    key = "val" if results["config"]["select_by"] == "mean" else "val_worst_group"
    key = "held_out" if all("held_out" in row for row in rows) else key
    return found[max(range(len(rows)), key=lambda i: rows[i][key])]


def columns(results: Results) -> dict[str, str]:
    """The figures that could be measured, and their names. Without the attribute, none is OOD."""
    row = find_run(results, results["config"]["seed"], results["methods"][0])["rows"]["all"]
    balanced = results["data"]["attributes"] and "ood" in row
    names = {"id": "ID"} | ({"ood": "OOD"} if balanced else {"test": "test accuracy"})
    names["worst_group"] = "worst group"
    return {key: name for key, name in names.items() if key in row}


def table(results: Results | str | Path, rules: str = "") -> str:
    """The paper's rows and the controls' or, with `rules="all"`, every way to choose heads.

    `results` may be the folder that holds them.
    """
    results = results if isinstance(results, dict) else read_results(Path(results).expanduser())
    config, methods, size = results["config"], results["methods"], results["data"]["val_size"]
    seeds = range(config["seed"], config["seed"] + config["seeds"])
    runs = {x: [find_run(results, seed, x) for seed in seeds] for x in [*methods, "ceiling"]}
    if not all(run for name in methods for run in runs[name]):
        raise data.InputError(f"{config['out']} is unfinished: repeat its command")
    shown, main = columns(results), "ood" if "ood" in columns(results) else "test"

    def rows(method: str, way: str) -> list[Any]:
        found: list[Any] = [run.get("rows", {}).get(way) for run in runs[method]]
        same = all(found) and (way != "chosen" or len({str(row["keep"]) for row in found}) == 1)
        return found if same else []

    def gain(above: list[Any], below: list[Any]) -> str:
        differences = [a[main] - b[main] for a, b in zip(above, below, strict=False)]
        return interval(differences) if differences else ""

    def line(method: str, way: str) -> list[str]:
        own, saw = rows(method, way), WAYS[way][1].format(val=size, few=min(config["labels"], size))
        # A head's number means nothing across models, so chosen heads are not compared.
        paired = method not in (methods[0], "ceiling") and way != "chosen"
        figures = [spread([row[key] for row in own]) for key in shown]
        figures[0] = "" if method == "ceiling" else figures[0]  # its ID is at another correlation
        kept = f"{statistics.fmean(len(row['keep']) for row in own):.1f}"
        kept = some(own[0]["keep"], 64, ",") if len(own) == 1 else kept
        name = row_name(method, way) + " *" * (method in OURS)
        return [name, *figures, gain(own, rows(methods[0], way)) if paired else "", kept, saw]

    ways = list(WAYS) if (rules or config.get("rules")) == "all" else [*list(WAYS)[:4], "chosen"]
    ways = [way for way in ways[2:] if config.get("best_epoch") or "epoch" not in way]
    first = [(x, way) for way in ("all", "head") for x in methods if x != "erm-warmup"]
    control = [(x, way) for way in ("all", "head") for x in methods if x == "erm-warmup"]
    others = [(x, way) for way in ways for x in methods] + [("ceiling", "all")]
    blocks = [[line(*x) for x in block if rows(*x)] for block in (first, control, others)]
    header = ["", *shown.values(), "gain over ERM" * (len(methods) > 1), "heads", "selection saw"]
    blocks[0].insert(0, header)
    widths = [max(map(len, column)) for column in zip(*sum(blocks, []), strict=True)]
    text = ["\n".join("  ".join(map(str.ljust, x, widths)).rstrip() for x in b) for b in blocks]

    pairs = [f"{gain(rows(x, 'head'), rows(x, 'all'))} to {title(x)}" for x in methods[:2]]
    notes = [f"Sel adds {' and '.join(pairs)}."]
    if {"div", "erm-warmup"} <= set(methods):
        both = [gain(rows("div", way), rows("erm-warmup", way)) for way in ("all", "head")]
        notes += [f"Div - the warm-up: {both[0]} with all heads, and {both[1]} with Sel."]
    if len(seeds) > 1:
        notes += [f"Differences are in {shown[main]}, paired by seed, with their 95% intervals."]
    else:
        notes += [f"Differences are in {shown[main]}. One seed decides nothing: try --seeds 10."]
    if any("chosen" in run["rows"] for run in runs[methods[0]]) and not rows(methods[0], "chosen"):
        notes += ["chosen: left out, since these seeds were not all given the same heads."]
    notes += ["Ceiling: ERM, trained at correlation 0.5."] * bool(rows("ceiling", "all"))
    which = f"seeds {seeds[0]} to {seeds[-1]}, mean ± standard deviation"
    heading = f"Test accuracy in %, {which if len(seeds) > 1 else f'seed {seeds[0]}'}"
    trained = [run for name in methods for run in runs[name]]
    parts = [f"{results['data']['source']}\n{heading}", *text, "\n".join(notes)]
    parts += ["\n".join(legend(results, trained)), "\n".join(cautions(results, trained))]
    return "\n\n".join(filter(None, parts))


def legend(results: Results, runs: list[Run]) -> list[str]:
    config, shown = results["config"], columns(results)
    same = {
        "reweighted": "the test groups' accuracies, weighted by their sizes in training",
        "fresh images": f"the shortcut holds in {100 * config['correlation']:g}%, as in training",
        "given images": "the plain mean over id_test",
    }
    meanings = {
        "id": f"ID: {same[results['data']['id']]}.",
        "ood": "OOD: within each class, the shortcut's values weigh the same, so it cannot help.",
        "test": "Test accuracy: the plain mean, which a shortcut raises if it holds there too.",
    }
    notes = [meanings[key] for key in shown if key in meanings]
    by = "worst-group accuracy" if config["select_by"] != "mean" else "accuracy"
    notes += [f"Sel: only the head with the best {by} on validation (val) images is kept."]
    controls = ("scores", "windows", "erm-warmup")
    ours = [title(x) + " (a control)" * (x in controls) for x in results["methods"] if x in OURS]
    notes += [f"* Ours, not the paper's: {', '.join(ours)}."] * bool(ours)
    if config.get("warmup"):
        notes += [f"Every method had a warm-up of {config['warmup']:g} epochs."]
    if config.get("erm_lr", 0) not in (0, config["lr"]):
        rates = f"ERM trained at rate {config['erm_lr']:g} and the rest at {config['lr']:g}"
        notes += [f"{rates}, so a gain is not the loss's alone."]
    made = [
        (x["device"], x.get("made_with", {}).get("the precision")) for x in runs if "device" in x
    ]
    places = {f"{device} in {precision}" if precision else device for device, precision in made}
    return notes + [f"Trained on {some(sorted(places))}."] * bool(places)


def cautions(results: Results, runs: list[Run]) -> list[str]:
    """What makes the figures no result."""
    found, about = [], results["data"]
    halfway = (100 / len(about["classes"]) + 100) / 2  # from chance to perfect
    for method in results["methods"]:
        own = [run.get("train", 100) for run in runs if run["method"] == method]
        if unfit := [accuracy for accuracy in own if accuracy < halfway]:
            where = f" in {len(unfit)} of {len(own)} seeds" * (len(own) > 1)
            found.append(
                f"NOT FITTED: {title(method)} gets only {statistics.fmean(unfit):.0f}% of its "
                f"own training images right{where}. Try more --epochs, or another --lr."
            )
    if (n := about["val_size"]) < FEW_VALIDATION_IMAGES:
        found.append(
            f"The validation split is too small to choose heads from: on {n} images, an accuracy "
            f"is uncertain by up to {98 / math.sqrt(n):.0f} points. Give it 100 or more."
        )
    return found + results.get("warnings", [])
