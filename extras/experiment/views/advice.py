"""The method and the rule that we recommend, from all seeds' validation images."""

import statistics
from typing import NamedTuple

from diversevit import data

from ..runs.store import Results
from ..terminal import some
from . import table

# `blind` and `band` can fail with no sign. Of equals, the first here is taken.
CANDIDATES = ["all", "subset", "head", "factors"]


class Advice(NamedTuple):
    method: str
    way: str
    usable: bool
    doubts: list[str]


def method_named(results: Results, name: str) -> str:
    """From its name in a file, in the table or for --loss."""
    name = {"eq6": "div", "warm-up": "erm-warmup"}.get(name, name)
    stored = dict.fromkeys(
        [*results["methods"], *(x["method"] for x in results["runs"])]
    )
    for method in stored:
        if name.casefold() in (
            method.casefold(),
            table.title(results, method).casefold(),
        ):
            return method
    raise data.InputError(f"There is no such run as {name!r}, but {some(stored, 20)}")


def validation(results: Results, method: str, way: str) -> list[float]:
    """For each seed, its score on images that the choice of heads did not see."""
    by = "val" if results["config"]["select_by"] == "mean" else "val_worst_group"
    return [row.get("held_out", row[by]) for row in table.rows_of(results, method, way)]


def recommended(results: Results, way: str = "") -> Advice:
    """The best mean over the seeds. With a `way`, only the method is chosen."""
    doubts = []
    ways = [way] if way else CANDIDATES
    if not way and not results["data"]["val_is_complete"]:
        ways = ["all"]
        doubts.append("All heads stay, since val is not known to hold every class.")
    rows = [(method, x) for x in ways for method in results["methods"]]
    scores = {row: validation(results, *row) for row in rows}
    means = {row: statistics.fmean(own) for row, own in scores.items() if own}
    if not means:
        advice = ": give --keep" if way == "chosen" else ""
        raise data.InputError(f"The run has no row {way!r}{advice}")
    best, *rest = sorted(means, key=lambda row: -means[row])
    method, way = best

    margin = table.margin(results)
    accuracy = statistics.fmean(row["val"] for row in table.rows_of(results, *best))
    usable = accuracy > results["data"]["guess"] + margin
    if not usable:
        doubts.append(
            f"No model is usable: the best gets {accuracy:.1f}% on validation images, "
            f"and always naming one class gets {results['data']['guess']:.1f}%."
        )
    rivals = [row for row in rest if row[0] != method]
    if usable and rivals:
        lead = means[best] - means[rivals[0]]
        pairs = zip(scores[best], scores[rivals[0]], strict=True)
        if lead < margin or not all(own > other for own, other in pairs):
            names = [table.title(results, x) for x in (method, rivals[0][0])]
            doubts.append(
                f"“{names[0]}” and “{names[1]}” cannot be told apart: the lead is "
                f"{lead:.1f} points on validation images. To count, it must be "
                f"{margin:.1f} or more, and hold in every seed."
            )
    return Advice(method, way, usable, doubts)
