"""A run as text. It shows every model that its results hold."""

import math
import statistics
from collections.abc import Iterable

from diversevit import data

from ..runs.plan import TITLES
from ..runs.store import Results, Run, every_run, methods_of, seeds_of, unfinished
from ..settings.config import FREE, from_stored
from ..settings.presets import configure
from ..terminal import some

BASELINES = ("erm-tuned", "erm-warmup", "placebo")  # the controls for Div
# Only stored runs have the loss `place`, and the rule `band`.
OURS = (*BASELINES, "on-data", "scores", "windows", "place")
OUR_RULES = ("subset", "factors", "few", "blind", "band")
BEST = "_best_epoch"
# What each way to choose heads saw.
SAW = {"all": "nothing", "few": "{few} val labels", "chosen": "what you saw"}
SAW |= dict.fromkeys(["head", "subset", "factors"], "{val} val labels")
SAW |= dict.fromkeys(["all" + BEST, "head" + BEST], "{val} val labels, each epoch")
SAW |= dict.fromkeys(["blind", "band"], "training labels")
INTERVALS = "A few seeds decide nothing. From five on, brackets hold the 95% interval."
FEW_VALIDATION_IMAGES = 100
NO_CHANGE = FREE - {"select_by"} | {"plain", "bfloat16"}  # to the paper's experiment


def title(results: Results, method: str) -> str:
    return (TITLES | results.get("titles", {})).get(method, method)


def mark(method: str) -> str:
    return " *" if method in OURS else ""


def name_of(title: str, way: str, watched: bool) -> str:
    """If every epoch was `watched`, a row says which one it is of."""
    name = data.row_name(title, way.removesuffix(BEST))
    if way.endswith(BEST):
        return f"{name}, best epoch"
    return f"{name}, last epoch" if watched else name


def row_name(results: Results, method: str, way: str) -> str:
    watched = results["config"].get("best_epoch", False)
    return name_of(title(results, method), way, watched)


def saw(results: Results, way: str) -> str:
    size = results["data"]["val_size"]
    few = min(results["config"]["labels"], size)
    usual = SAW.get(way, "see your `fit`").format(val=size, few=few)
    return results.get("saw", {}).get(way, usual)


def runs_of(results: Results, method: str) -> list[Run]:
    return [run for run in every_run(results) if run["method"] == method]


def rows_of(results: Results, method: str, way: str) -> list[data.Row]:
    """One for each seed, with what a table says beside its figures."""
    by = "val" if results["config"]["select_by"] == "mean" else "val_worst_group"
    runs = [run for run in runs_of(results, method) if way in run["rows"]]
    keeps = [run["rows"][way].get("keep", []) for run in runs]
    if way == "chosen" and len(set(map(str, keeps))) > 1:
        return []  # as a folder of release 0.3 may hold
    rows = []
    for run, keep in zip(runs, keeps, strict=True):
        row = run["rows"][way] | {"seed": run["seed"], "saw": saw(results, way)}
        row["rate"] = f"{run.get('rate', 0):g}"
        row["heads"] = some(keep, 64, ",")
        if len(runs) > 1 and keep:
            row["heads"] = f"{statistics.fmean(map(len, keeps)):.1f}"
        row["score"] = row.get("held_out", row.get(by))
        if method == "ceiling":
            row["id"] = ""  # which is at another correlation
        rows.append(row)
    return rows


def named(results: Results, choices: Iterable[tuple[str, str]]) -> data.Named:
    """The rows of these methods, each with a way to choose heads."""
    found = {}
    seeds = len(seeds_of(results))
    for method, way in choices:
        rows = rows_of(results, method, way)
        name = row_name(results, method, way) + mark(method)
        if rows and len(rows) < seeds:
            name += f" ({len(rows)} of {seeds} seeds)"
        if rows:
            found[name] = rows
    return found


def paired(above: list[data.Row], below: list[data.Row], key: str) -> list[str]:
    """The difference in a figure, over the seeds that both have."""
    other = {row["seed"]: row[key] for row in below if key in row}
    pairs = [(x[key], other[x["seed"]]) for x in above if x["seed"] in other]
    if not pairs:
        return []
    return data.difference(*zip(*pairs, strict=True))


def columns_of(figures: Iterable[str], has_ood: bool) -> dict[str, str]:
    names = {"id": "ID", "ood": "OOD", "test": "test accuracy"} | data.COLUMNS
    del names["test" if has_ood else "ood"]
    return {key: name for key, name in names.items() if key in figures}


def columns(results: Results) -> dict[str, str]:
    """The figures that could be measured. Without the attribute, none is OOD."""
    row = results["runs"][0]["rows"]["all"]
    return columns_of(row, bool(results["data"]["attributes"]) and "ood" in row)


def shown_ways(ways: Iterable[str], rules: str, best_epoch: bool) -> list[str]:
    """Every way, or those of the two files: all heads first, and then Sel."""
    every = dict.fromkeys(ways)
    if rules == "all":
        return list(every)
    own = [way for way in every if way not in OUR_RULES and not way.endswith(BEST)]
    return [way + BEST if best_epoch and way + BEST in every else way for way in own]


def table(results: Results, rules: str = "") -> str:
    """All heads and Sel or, with `rules="all"`, every way to choose heads."""
    config = from_stored(results["config"])
    if not results["runs"]:
        raise data.InputError(f"{config.out} is unfinished: repeat its command")
    ways = [way for run in results["runs"] for way in run["rows"]]
    ways = shown_ways(ways, rules or config.rules, config.best_epoch)
    choices = [(method, way) for method in methods_of(results) for way in ways]
    rows = named(results, [*choices, ("ceiling", ways[0])])
    gains = data.markdown(differences(results, ways))
    notes = legend(results)
    if ways[0].endswith(BEST):  # which one sentence says for all rows
        notes.append(f"{data.BEST_EPOCH} A row of the last epoch says so.")
        rows = {name.replace(", best epoch", ""): own for name, own in rows.items()}

    shown = columns(results) | {"heads": "heads", "saw": "selection saw"}
    if "model" not in results:
        shown = {"rate": "rate"} | shown
    top = data.markdown(data.lines_of(rows, shown))
    paper = (config.dataset, config.preset) == ("mnist-cifar", "paper")
    if paper and ways == ["all" + BEST, "head" + BEST]:
        usual = configure(preset="paper")
        changed = {x for x, y in config.settings().items() if y != getattr(usual, x)}
        top = data.beside_the_paper(rows, changed <= NO_CHANGE)

    seeds = f"Seeds: {some(seeds_of(results), 20)}. +/- is their standard deviation"
    parts = [f"{results['data']['source']}, on test images\n{seeds}", top, gains]
    parts += ["\n".join(notes), "\n".join(cautions(results))]
    return "\n\n".join(filter(None, parts))


def differences(results: Results, ways: list[str]) -> list[list[str]]:
    """What Sel adds, each method against ERM, and Div against its controls."""
    first, *others = methods = methods_of(results)
    whole, sel = ways[:2]
    pairs = [((method, sel), (method, whole)) for method in methods]
    for method in others:
        # A head's number means nothing across models, so chosen heads have no pair.
        pairs += [((method, way), (first, way)) for way in ways if way != "chosen"]
        if method not in OURS:
            for control in (name for name in others if name in BASELINES):
                pairs += [((method, way), (control, way)) for way in (whole, sel)]

    main = "ood" if "ood" in columns(results) else "test"
    lines = [[f"difference in {columns(results)[main]}", "mean", "seeds above 0"]]
    for above, below in pairs:
        name = f"({row_name(results, *above)}) - ({row_name(results, *below)})"
        if whole.endswith(BEST):
            name = name.replace(", best epoch", "")
        gain = paired(rows_of(results, *above), rows_of(results, *below), main)
        if gain:
            lines.append([name, *gain])
    return lines


def legend(results: Results) -> list[str]:
    config, methods = results["config"], methods_of(results)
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
    notes = [meanings[key] for key in meanings if key in columns(results)]
    by = "accuracy" if config["select_by"] == "mean" else "worst-group accuracy"
    notes.append(
        f"Sel keeps what select_heads chooses: by the paper's rule, the one head "
        f"with the best {by} on validation images."
    )
    notes.append(INTERVALS)
    if any(map(mark, methods)):
        notes.append("A * marks what is ours, and not the paper's.")
    if "erm-tuned" in methods:
        notes.append("ERM, tuned has a rate and a schedule of its own.")
    if results["ceilings"]:
        notes.append("Ceiling: ERM, trained with no shortcut.")
    if config.get("warmup"):
        notes.append(f"Every method had a warm-up of {config['warmup']:g} epochs.")
    if config.get("erm_lr", 0) not in (0, config["lr"]):
        notes.append("ERM had another rate, so a gain is not the loss's alone.")
    if "layers" in config:
        notes.append("L_Div acted on every attention layer.")

    places = set()
    for run in results["runs"]:
        precision = run.get("made_with", {}).get("the precision")
        if "device" in run:
            places.add(" in ".join(filter(None, [run["device"], precision])))
    if places:
        notes.append(f"Trained on {some(sorted(places))}.")
    return notes


def is_fitted(results: Results, run: Run) -> bool:
    """Whether its training accuracy lies nearer to perfect than to chance."""
    return run.get("train", 100) >= (100 / len(results["data"]["classes"]) + 100) / 2


def margin(results: Results) -> float:
    """How far an accuracy on the validation images may be off, at 95%."""
    return 98 / math.sqrt(results["data"]["val_size"])


def cautions(results: Results) -> list[str]:
    """What makes the figures no result."""
    found = []
    for method in methods_of(results):
        runs = runs_of(results, method)
        low = [run["train"] for run in runs if not is_fitted(results, run)]
        if low:
            where = f" in {len(low)} of {len(runs)} seeds" if len(runs) > 1 else ""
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
    lacking = [title(results, method) for method in unfinished(results)]
    if lacking:
        found.append(f"UNFINISHED: {some(lacking)}. Repeat the command that trains.")
    found += filter(None, {run.get("left_out") for run in results["runs"]})
    return found + results.get("warnings", [])
