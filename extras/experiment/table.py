"""The table, from results."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from extras.experiment.records import (
    OURS,
    Results,
    Run,
    find_run,
    shown_methods,
    shown_seeds,
    title,
)

COLUMNS = {"id": "ID", "ood": "OOD", "worst_group": "worst group"}
FEW_VALIDATION_IMAGES = 100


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


def ways(results: Results) -> dict[str, tuple[str, str]]:
    """Each way to choose heads: what it adds to a row's name, and what it saw."""
    config, size = results["config"], results["data"]["val_size"]
    oracle = f"{size} OOD labels" + (", groups" if config["select_by"] != "mean" else "")
    return {
        "all": ("", "nothing"),
        "head": (" + Sel", oracle),
        "all_best_epoch": (", best epoch", f"{size} OOD labels, each epoch"),
        "head_best_epoch": (" + Sel, best epoch", f"{size} OOD labels, each epoch"),
        "subset": (" + subset", oracle),
        "few": (" + few", f"{min(config['labels'], size)} OOD labels"),
        "blind": (" + blind", "training labels"),
        "band": (" + band", "training labels"),
        "chosen": (" + chosen", "what you saw"),
    }


def figures(rows: list[Any], columns: list[str]) -> list[str]:
    return [spread([row[key] for row in rows]) for key in columns]


def kept(rows: list[Any]) -> str:
    if len(rows) == 1:
        return ",".join(map(str, rows[0]["keep"]))
    return f"{statistics.fmean(len(row['keep']) for row in rows):.1f}"


def table(results: Results) -> str:
    """The paper's rows, then the other ways to choose heads, then how to read them."""
    seeds, methods = shown_seeds(results), shown_methods(results)
    runs = {name: [find_run(results, seed, name) for seed in seeds] for name in methods}
    columns = [key for key in COLUMNS if key in runs[methods[0]][0]["rows"]["all"]]
    gain = "Div - ERM" if methods == ["erm", "div"] else "gain over ERM" * (len(methods) > 1)
    lines = [["", *(COLUMNS[key] for key in columns), gain, "heads", "selection saw"]]
    unequal, paper_rows = False, 0
    for way, (suffix, saw) in ways(results).items():
        rows: dict[str, list[Any]] = {x: [run["rows"].get(way) for run in runs[x]] for x in methods}
        for method, own in rows.items():
            if way == "chosen" and any(own):
                differing = not all(own) or any(row["keep"] != own[0]["keep"] for row in own)
                unequal, own = unequal or differing, [None] if differing else own
            if not all(own):
                continue
            # A head's number means nothing across models, so chosen heads are not compared.
            paired = method != methods[0] and way != "chosen" and all(rows[methods[0]])
            pairs = zip(own, rows[methods[0]], strict=True) if paired else ()
            gains = [row["ood"] - erm["ood"] for row, erm in pairs]
            name = title(method) + suffix + " *" * (method in OURS)
            lines += [
                [name, *figures(own, columns), interval(gains) if gains else "", kept(own), saw]
            ]
        paper_rows = len(lines) if way == "head" else paper_rows
    ceiling = [find_run(results, seed, "ceiling").get("rows", {}).get("all") for seed in seeds]
    if all(ceiling):  # its ID is at another correlation
        lines.append(["Ceiling", "", *figures(ceiling, columns[1:]), "", kept(ceiling), "nothing"])

    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    text.insert(paper_rows, "")
    which = f"seeds {seeds[0]} to {seeds[-1]}, mean ± standard deviation"
    heading = f"Test accuracy in %, {which if len(seeds) > 1 else f'seed {seeds[0]}'}"
    notes = legend(results, columns, gain)
    notes += ["Ceiling: ERM, all heads, trained without the shortcut (correlation 0.5)."] * all(
        ceiling
    )
    notes += ["chosen: left out, since these seeds were not all given the same heads."] * unequal
    if alarms := [*cautions(results, runs), *results.get("warnings", [])]:
        notes += ["", *alarms]
    return "\n".join([results["data"]["source"], heading, "", *text, "", *notes])


def legend(results: Results, columns: list[str], gain: str) -> list[str]:
    config, notes = results["config"], ["OOD: the plain mean over the test images."]
    meanings = {
        "reweighted": "the test groups' accuracies, weighted by their sizes in training",
        "fresh images": f"the same with the shortcut, at correlation {config['correlation']}",
        "given images": "the same over the images of id_test",
    }
    notes += [f"ID: {meanings[results['data']['id']]}."] * ("id" in columns)
    by = "worst-group" if config["select_by"] != "mean" else "plain"
    notes += [f"Sel (one head) and subset: the best {by} accuracy on the validation split."]
    if gain and config["seeds"] == 1:
        notes += [f"{gain}: in OOD accuracy. One seed is mostly noise: try --seeds 10."]
    elif gain:
        notes += [f"{gain}: in OOD accuracy, paired by seed, with its 95% interval."]
    if ours := [method for method in shown_methods(results) if method in OURS]:
        named = [name + " (a control)" * (name in ("scores", "windows")) for name in ours]
        notes += [f"* Ours, not the paper's: {', '.join(named)}."]
    if config.get("erm_lr", 0) not in (0, config["lr"]):
        rates = f"ERM trained at rate {config['erm_lr']:g} and the rest at {config['lr']:g}"
        notes += [f"{rates}, so a gain is not the loss's alone."]
    return notes


def cautions(results: Results, runs: dict[str, list[Run]]) -> list[str]:
    """What makes the figures no result."""
    found, about = [], results["data"]
    halfway = (100 / len(about["classes"]) + 100) / 2  # from chance to perfect
    for method, own in runs.items():
        if unfit := [run["train"] for run in own if run.get("train", 100) < halfway]:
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
    return found
