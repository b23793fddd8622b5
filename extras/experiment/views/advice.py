"""The method and the rule that we recommend, from all seeds' validation images."""

import statistics
from typing import NamedTuple

from diversevit import data

from ..runs.store import Results, find_run, methods_of
from ..terminal import some
from . import table

# `blind` can fail with no sign. Of equals, the first here is taken.
CANDIDATES = ["all", "subset", "head", "factors"]
Choice = tuple[str, str]  # a method, and a way to choose heads


class Advice(NamedTuple):
    best: Choice
    rival: Choice | None  # of another method, if the two cannot be told apart
    usable: bool
    doubts: list[str]


def method_named(results: Results, name: str) -> str:
    """From its name in a file, in the table or for --loss."""
    name = {"eq6": "div", "warm-up": "erm-warmup"}.get(name, name).casefold()
    for method in methods_of(results):
        if name in (method.casefold(), table.title(results, method).casefold()):
            return method
    stored = some(methods_of(results), 20) or "none"
    raise data.InputError(f"There is no finished run of {name!r}, but of {stored}")


def recommended(results: Results, seed: int, way: str = "") -> Advice:
    """The best mean over the seeds, of the methods whose model of this seed is fitted.

    A row's `score` is on images that its choice of heads did not see. With a `way`,
    only the method is chosen.
    """
    doubts = []
    ways = [way] if way else CANDIDATES
    if not way and not results["data"]["val_is_complete"]:
        ways = ["all"]
        doubts.append("All heads stay, since val is not known to hold every class.")
    runs = {method: find_run(results, seed, method) for method in methods_of(results)}
    rows = [(x, y) for y in ways for x in runs if y in runs[x].get("rows", {})]
    if not rows:
        advice = ": give --keep" if way == "chosen" else ""
        raise data.InputError(f"The run has no row {way!r}{advice}")
    fitted = [row for row in rows if table.is_fitted(results, runs[row[0]])]

    def mean(choice: Choice, key: str = "score") -> float:
        return statistics.fmean(data.column(table.rows_of(results, *choice), key))

    best, *rest = sorted(fitted or rows, key=mean, reverse=True)
    margin = table.margin(results)
    if not fitted or mean(best, "val") <= results["data"]["guess"] + margin:
        why = "none clearly beats always naming one class, on validation images"
        if not fitted:
            why = f"none of seed {seed} has fitted its training images"
        return Advice(best, None, False, [f"No model is usable: {why}.", *doubts])

    rival = next((row for row in rest if row[0] != best[0]), best)
    theirs = {x["seed"]: x["score"] for x in table.rows_of(results, *rival)}
    ours = table.rows_of(results, *best)
    always = all(x["score"] > theirs.get(x["seed"], 0) for x in ours)
    if rival == best or (always and mean(best) - mean(rival) >= margin):
        return Advice(best, None, True, doubts)
    names = " and ".join(f'"{table.row_name(results, *x)}"' for x in (best, rival))
    doubts.append(f"Validation images cannot tell {names} apart. Either will do.")
    return Advice(best, rival, True, doubts)
