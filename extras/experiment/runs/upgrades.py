"""From the formats of earlier releases to today's. Each function changes its input."""

import re
from typing import Any

from ..settings.config import MODEL, choice_of

Json = dict[str, Any]
BALANCED = ("shapes", "mnist-cifar", "waterbirds")  # in `val` and `test`


def results_1_to_2(results: Json) -> None:
    """Version 1 has plain means, which are the weighted ones on balanced data."""
    config = results["config"]
    config["mlp_dim"] = 2 * config["dim"]
    config["mean"], config["std"] = (
        ([0.5], [0.25]) if config["stem"] else ([0.0], [1.0])
    )
    results.setdefault("methods", ["erm", "div"])
    unbalanced = results["data"]["attributes"] and config["dataset"] not in BALANCED
    for run in results["runs"] + results["ceilings"]:
        run.setdefault("selection", choice_of(config))
        for row in run["rows"].values():
            row["test"] = row["ood"]
            if unbalanced:
                del row["ood"]
        if unbalanced:
            run["selection"]["plain"] = True  # so its heads are chosen again
    results["files"] = ["report.png"]  # it wrote no page
    results["version"] = 2


def results_2_to_3(results: Json) -> None:
    """Version 2 does not list its files, and its `mini` implies the warm-up control."""
    config, about = results["config"], results["data"]
    results.setdefault("warnings", [])
    if "erm-warmup" in results["methods"]:
        config["loss"] += ",warm-up"
    runs = results["runs"] + results["ceilings"]
    for run in runs:
        run.get("selection", {}).pop("code", None)
        if "history" in run:
            is_erm = run["method"] in ("erm", "ceiling")
            run["rate"] = (is_erm and config.get("erm_lr")) or config["lr"]

    models = {(run["seed"], run["method"]) for run in runs}
    methods = results["methods"] + (["ceiling"] if config.get("ceiling") else [])
    for seed in range(config["seed"], config["seed"] + config["seeds"]):
        models |= {(seed, method) for method in methods}
    results.setdefault("files", ["report.png", "report.html"])
    results["files"] += [f"heads-{method}.png" for method in results["methods"]]
    if "model" not in results:
        for seed, method in sorted(models):
            stem = f"seed{seed}-{method}"
            results["files"] += [f"{stem}.pt", f"{stem}.partial.pt"]

    about["in_memory"] = "in memory)" in about["source"]
    about["guess"] = 100 / len(about["classes"])
    about["val_is_complete"] = config["dataset"] in BALANCED  # or else it is unknown
    results["version"] = 3


def without_place(loss: str) -> str:
    return re.sub(r"(?i)place\b", "", loss)


def results_3_to_4(results: Json) -> None:
    """Version 3 has no settings for each model, and may ask for `place` or `layers`."""
    config = results["config"]
    config["loss"] = without_place(config.get("loss", "eq6"))
    results["methods"] = [name for name in results["methods"] if name != "place"]
    if config.get("layers") == "last":  # "all" stays, so that training can refuse it
        del config["layers"]
    others = {
        "erm-tuned": {"schedule": "cycle"},
        "erm-warmup": {"warmup": config.get("warmup") or config["epochs"] / 5},
        "ceiling": {"correlation": 1 / len(results["data"]["classes"])},
    }
    for run in results["runs"] + results["ceilings"]:
        if "rate" in run:
            lam = run.get("lam", config["lam"] if run["method"] == "div" else 0)
            run["settings"] = {"lam": lam, "lr": run["rate"]}
            run["settings"] |= others.get(run["method"], {})
            if config["backbone"]:  # which had a shape of its own
                run["settings"] |= dict.fromkeys(MODEL)
    results["version"] = 4


def unfinished_history(history: list[Json], by: str) -> None:
    """Up to 0.4, an epoch noted the rows in which it was `leading`, not the best."""
    suffix, figure = ("", "val") if by == "mean" else (f", {by}", "val_worst_group")
    best = {}
    for number, epoch in enumerate(history, start=1):
        for name, row in epoch.pop("leading", {}).items():
            for way in ("all", "head"):
                if name == way + suffix:
                    choice = {"epoch": number, "best_val": row[figure]}
                    best[f"{way}_best_epoch"] = row | choice
    history[-1].setdefault("best", best)


def study_1_to_2(study: Json) -> None:
    """Version 1 names no method."""
    for run in study["runs"]:
        settings = run["settings"] = {"dataset": "mnist-cifar"} | run["settings"]
        run["method"] = settings.get("loss", "eq6").replace("eq6", "div")
        if settings.get("lam") == 0:
            run["method"] = "erm"
        run["made"] = f"{run.pop('data')} on {run.pop('device')}"
    study["version"] = 2


def sweep_2_to_3(sweep: Json) -> None:
    """Version 2 has no recipe, and its `paper` runs on `shapes`, with one rate."""
    for run in sweep["runs"]:
        if run["settings"].get("preset") == "paper":
            run["settings"] = {"dataset": "shapes", "erm_lr": 0.0} | run["settings"]
    first, *others = [run["settings"] for run in sweep["runs"]] or [{}]
    names = [x for x in first if any(other.get(x) != first[x] for other in others)]
    seeds = [run["seed"] for run in sweep["runs"]]
    recipe = {name: first[name] for name in first if name not in names}
    recipe |= {"seed": min(seeds, default=0), "seeds": len(set(seeds))}
    if "loss" in recipe:
        recipe["loss"] = without_place(recipe["loss"])
    sweep |= {"version": 3, "names": names, "recipe": recipe}
    sweep.setdefault("warnings", [])
