"""What results.json holds. Accuracies are in percent."""

from typing import Any, TypedDict

Digests = dict[str, str]  # what a run was made with, by the name that a message gives it


class Row(TypedDict, total=False):
    """One choice of heads. What needs groups is left out without them."""

    keep: list[int]
    id: float
    ood: float
    worst_group: float
    val: float
    val_worst_group: float
    epoch: int  # for the best epoch's rows


class Epoch(TypedDict, total=False):
    l_erm: float
    l_div: float
    val: float
    seconds: float


class Selection(TypedDict, total=False):
    select_by: str
    labels: int
    code: str


class Run(TypedDict, total=False):
    method: str
    seed: int
    lam: float
    seconds: float
    device: str
    train: float  # on training images, with all heads, and the classes weighted equally
    l_div: float  # of a model that was only scored
    rows: dict[str, Row]
    heads: list[dict[str, float]]
    history: list[Epoch]
    digests: Digests
    selection: Selection


class About(TypedDict, total=False):
    source: str
    digest: str
    classes: list[str]
    attributes: list[str]
    val_size: int
    id: str  # how ID accuracy is measured: on "fresh images", "given images", or "reweighted"


class Results(TypedDict, total=False):
    version: int
    config: dict[str, Any]  # the flags
    paths: dict[str, str]  # those that name files, made absolute
    data: About
    methods: list[str]  # those of the last command, which its table shows
    runs: list[Run]
    ceilings: list[Run]
    unfinished: dict[str, Digests]  # by the name of the .partial.pt
    diverged: bool
    warnings: list[str]  # printed below the table
    model: str  # the file, if a model was scored and nothing trained


def find_run(results: Results, seed: int, method: str) -> Run:
    """The record of a finished run, or an empty one."""
    runs = results["runs"] + results["ceilings"]
    return next((run for run in runs if (run["seed"], run["method"]) == (seed, method)), Run())


def shown_methods(results: Results) -> list[str]:
    return results.get("methods", ["erm", "div"])


def shown_seeds(results: Results) -> range:
    return range(results["config"]["seed"], results["config"]["seed"] + results["config"]["seeds"])


def title(method: str) -> str:
    return {"erm": "ERM", "div": "Div", "ceiling": "Ceiling"}.get(method, method)


OURS = ("on-data", "place", "scores", "windows")
RULES = {"head": "Sel"} | {way: way for way in ("subset", "few", "blind", "band", "chosen")}
