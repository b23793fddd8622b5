"""From a study's runs to its table: each loss beside ERM at the same recipe and seeds."""

from extras.experiment.records import OURS
from extras.experiment.table import interval, spread
from extras.studies import Record

WAYS = {"all": "all heads", "head": "Sel", "subset": "subset"}


def values(runs: list[Record], settings: Record, figure: str) -> dict[int, float]:
    """One figure of one setting, by seed."""
    own = [run for run in runs if run["settings"] == settings and figure in run["figures"]]
    return {run["seed"]: run["figures"][figure] for run in own}


def method_of(settings: Record) -> str:
    loss = settings.get("loss", "eq6")
    return loss if loss != "eq6" else "erm" if settings.get("lam") == 0 else "div"


def matched_erm(settings: Record) -> Record:
    return {name: x for name, x in settings.items() if name not in ("loss", "layers")} | {"lam": 0}


def gains(
    runs: list[Record], settings: Record, figure: str, over: Record | None = None
) -> list[float]:
    """The differences from ERM, or from other settings, for the seeds that both have."""
    own, erm = values(runs, settings, figure), values(runs, over or matched_erm(settings), figure)
    return [own[seed] - erm[seed] for seed in sorted(own.keys() & erm.keys())]


def table(runs: list[Record], grid: list[Record]) -> str:
    """Markdown, of test figures or, for tuning seeds, of validation figures."""
    stored = {name: None for run in runs for name in run["figures"]}
    columns = {"id": "ID", "ood": "OOD", "worst_group": "worst group"}
    if "all.val" in stored:
        columns = {"val": "validation", "val_worst_group": "worst group"}
    main = "val" if "val" in columns else "ood"
    ways = [name.removesuffix(f".{main}") for name in stored if name.endswith(f".{main}")]
    ours = any(method_of(settings) in OURS for settings in grid)
    heading = "gain over ERM" if ours else "Div - ERM"
    lines = [["setting", "heads kept", *columns.values(), heading, "mixing"]]
    lines.append(["---"] * len(lines[0]))
    for settings in grid:
        name = ", ".join(f"{key} {value}" for key, value in settings.items() if key != "probe")
        name += " (ours)" * (method_of(settings) in OURS)
        mixing = spread(list(values(runs, settings, "mixing").values()))
        for way in (way for way in ways if values(runs, settings, f"{way}.{main}")):
            cells = [spread(list(values(runs, settings, f"{way}.{c}").values())) for c in columns]
            paired = method_of(settings) != "erm" and gains(runs, settings, f"{way}.{main}")
            lines.append([name, way, *cells, interval(paired) if paired else "", mixing])
            name = mixing = ""
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
