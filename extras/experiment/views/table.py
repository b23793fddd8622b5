"""Results as text."""

import math
import statistics
from typing import Any

from diversevit import data

from ..runs.plan import TITLES
from ..runs.store import Results, Run, find_run, seeds_of
from ..terminal import some

BASELINES = ("erm-tuned", "erm-warmup", "placebo")  # the controls for Div
CONTROLS = (*BASELINES, "scores", "windows")
OURS = (*CONTROLS, "on-data", "place")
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
    "exported": (" as exported", ""),
}
FEW_VALIDATION_IMAGES = 100


def title(results: Results, method: str) -> str:
    return (TITLES | results.get("titles", {})).get(method, method)


def row_name(results: Results, method: str, way: str) -> str:
    return title(results, method) + WAYS[way][0]


def saw(results: Results, way: str) -> str:
    size = results["data"]["val_size"]
    usual = WAYS[way][1].format(val=size, few=min(results["config"]["labels"], size))
    return results.get("saw", {}).get(way, usual)


def runs_of(results: Results, method: str) -> list[Run]:
    return [find_run(results, seed, method) for seed in seeds_of(results)]


def rows_of(results: Results, method: str, way: str) -> list[Any]:
    """One row for each seed, or none."""
    rows = [run.get("rows", {}).get(way) for run in runs_of(results, method)]
    if not all(rows):
        return []
    if way == "chosen" and len({str(row and row["keep"]) for row in rows}) > 1:
        return []  # as a folder of release 0.3 may hold
    return rows


def columns(results: Results) -> dict[str, str]:
    """The figures that could be measured. Without the attribute, none is OOD."""
    row = rows_of(results, results["methods"][0], "all")[0]
    names = {key: name for key, name in data.COLUMNS.items() if key in row}
    if results["data"]["attributes"] and "ood" in row:
        return names
    names = {"id": "ID", "test": "test accuracy", "worst_group": "worst group"}
    return {key: name for key, name in names.items() if key in row}


def main_column(results: Results) -> str:
    return "ood" if "ood" in columns(results) else "test"


def shown_ways(results: Results, rules: str) -> list[str]:
    config = results["config"]
    ways = list(WAYS)
    if (rules or config.get("rules")) != "all":
        ways = [*ways[:4], "chosen", "exported"]
    return [way for way in ways if config.get("best_epoch") or "epoch" not in way]


def table(results: Results, rules: str = "") -> str:
    """All heads and Sel or, with `rules="all"`, every way to choose heads."""
    methods, seeds = results["methods"], seeds_of(results)
    if not all(all(runs_of(results, method)) for method in methods):
        out = results["config"]["out"]
        raise data.InputError(f"{out} is unfinished: repeat its command")
    ways = shown_ways(results, rules)
    lines = [["", "rate", *columns(results).values(), "heads", "selection saw"]]
    for method in methods:
        lines += [line(results, method, x) for x in ways if rows_of(results, method, x)]
    if rows_of(results, "ceiling", "all"):
        lines.append(line(results, "ceiling", "all"))
    if "model" in results:  # which has no rate
        lines = [[name, *rest] for name, _, *rest in lines]

    which = f"seed {seeds[0]}"
    if len(seeds) > 1:
        which = f"seeds {seeds[0]} to {seeds[-1]}, mean ± standard deviation"
    parts = [
        f"{results['data']['source']}\nTest accuracy in %, {which}",
        data.aligned(lines),
        differences(results, ways),
        "\n".join(legend(results)),
        "\n".join(cautions(results)),
    ]
    return "\n\n".join(filter(None, parts))


def line(results: Results, method: str, way: str) -> list[str]:
    rows = rows_of(results, method, way)
    name = row_name(results, method, way)
    if method in OURS:
        name += " *"
    rate = runs_of(results, method)[0].get("rate", math.nan)
    figures = {key: data.spread([row[key] for row in rows]) for key in columns(results)}
    if method == "ceiling":
        figures["id"] = ""  # which is at another correlation
    kept = f"{statistics.fmean(len(row['keep']) for row in rows):.1f}"
    if len(rows) == 1:
        kept = some(rows[0]["keep"], 64, ",")
    return [name, f"{rate:g}", *figures.values(), kept, saw(results, way)]


def differences(results: Results, ways: list[str]) -> str:
    """Each method against ERM, Div against its controls, and what Sel adds."""
    first, *others = methods = results["methods"]
    pairs = []
    for method in others:
        # A head's number means nothing across models, so chosen heads have no pair.
        pairs += [((method, way), (first, way)) for way in ways if way != "chosen"]
        if method not in OURS:
            for control in (name for name in others if name in BASELINES):
                pairs += [((method, way), (control, way)) for way in list(WAYS)[:4]]
    pairs += [((method, "head"), (method, "all")) for method in methods]

    main = main_column(results)
    lines = [[f"difference in {columns(results)[main]}", "mean", "seeds above 0"]]
    for pair in pairs:
        above, below = [[row[main] for row in rows_of(results, *x)] for x in pair]
        if above and below and pair[0][1] in ways:
            name = " - ".join(f"({row_name(results, *x)})" for x in pair)
            lines.append([name, *data.difference(above, below)])
    seeds = len(seeds_of(results))
    note = "Brackets hold the 95% interval, paired by seed."
    if seeds == 1:
        note = "One seed decides nothing: try --seeds 10."
    elif seeds < data.ENOUGH_SEEDS:
        note = f"From --seeds {data.ENOUGH_SEEDS} on, each gets its 95% interval."
    return f"{data.aligned(lines)}\n{note}"


def legend(results: Results) -> list[str]:
    config, shown = results["config"], columns(results)
    same = {
        "reweighted": "the test groups' accuracies, weighted by their training sizes",
        "fresh images": f"the shortcut holds in {100 * config['correlation']:g}%"
        + ("" if "model" in results else ", as in training"),
        "given images": "the plain mean over id_test",
    }
    meanings = {
        "id": f"ID: {same[results['data']['id']]}.",
        "ood": "OOD: within each class, the shortcut's values weigh the same, "
        "so it cannot help.",
        "test": "Test accuracy: the plain mean over the test images. "
        "If a shortcut holds there, it helps.",
        "worst_group": "Worst group: the worst pairing of class and shortcut.",
    }
    notes = [meanings[key] for key in shown]
    by = "accuracy" if config["select_by"] == "mean" else "worst-group accuracy"
    notes.append(f"Sel: only the head with the best {by} on validation images is kept.")

    ours = [
        title(results, method) + (" (a control)" if method in CONTROLS else "")
        for method in results["methods"]
        if method in OURS
    ]
    if ours:
        notes.append(f"* Ours, not the paper's: {'; '.join(ours)}.")
    if "erm-tuned" in results["methods"]:
        notes.append("ERM, tuned has a rate and a schedule of its own.")
        if config["lr"] >= 2 * config["tuned_lr"]:
            notes[-1] += " The rate that ERM shares is too high for it."
    if rows_of(results, "ceiling", "all"):
        notes.append("Ceiling: ERM, trained with no shortcut.")
    if config.get("warmup"):
        notes.append(f"Every method had a warm-up of {config['warmup']:g} epochs.")
    if config.get("erm_lr", 0) not in (0, config["lr"]):
        notes.append("ERM had another rate, so a gain is not the loss's alone.")

    places = set()
    for method in results["methods"]:
        for run in runs_of(results, method):
            precision = run.get("made_with", {}).get("the precision")
            if "device" in run:
                places.add(" in ".join(filter(None, [run["device"], precision])))
    if places:
        notes.append(f"Trained on {some(sorted(places))}.")
    return notes


def unfit(results: Results, method: str) -> list[float]:
    """The training accuracies that lie nearer to chance than to perfect."""
    halfway = (100 / len(results["data"]["classes"]) + 100) / 2
    accuracies = [run.get("train", 100) for run in runs_of(results, method)]
    return [accuracy for accuracy in accuracies if accuracy < halfway]


def margin(results: Results) -> float:
    """How far an accuracy on the validation images may be off, at 95%."""
    return 98 / math.sqrt(results["data"]["val_size"])


def cautions(results: Results) -> list[str]:
    """What makes the figures no result."""
    found = []
    seeds = len(seeds_of(results))
    for method in results["methods"]:
        low = unfit(results, method)
        if low:
            where = f" in {len(low)} of {seeds} seeds" if seeds > 1 else ""
            found.append(
                f"NOT FITTED: {title(results, method)} gets only "
                f"{statistics.fmean(low):.0f}% of its own training images right"
                f"{where}. Try more --epochs, or another --lr."
            )
    n = results["data"]["val_size"]
    if n < FEW_VALIDATION_IMAGES:
        found.append(
            f"The validation split is too small to choose heads from: on {n} images, "
            f"an accuracy is uncertain by up to {margin(results):.0f} points. "
            "Give it 100 or more."
        )
    return found + results.get("warnings", [])
