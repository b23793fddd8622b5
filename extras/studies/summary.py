"""From a study's runs to its table: each Div setting beside ERM at the same recipe and seeds."""

from diversevit import Record, data

WAYS = {"all": "all heads", "head": "Sel", "subset": "subset"}


def values(runs: list[Record], settings: Record, figure: str) -> dict[int, float]:
    """One figure of one setting, by seed."""
    return {run["seed"]: run["figures"][figure] for run in runs if run["settings"] == settings}


def matched_erm(settings: Record) -> Record:
    return {name: value for name, value in settings.items() if name != "loss"} | {"lam": 0}


def gains(runs: list[Record], settings: Record, figure: str) -> list[float]:
    """Div − ERM, for the seeds that both have."""
    div, erm = values(runs, settings, figure), values(runs, matched_erm(settings), figure)
    return [div[seed] - erm[seed] for seed in sorted(div.keys() & erm.keys())]


def table(runs: list[Record], grid: list[Record]) -> str:
    """Markdown, of test figures or, for tuning seeds, of validation figures."""
    stored = runs[0]["figures"]
    columns = {"id": "ID", "ood": "OOD", "worst_group": "worst group"}
    if "all.val" in stored:
        columns = {"val": "validation", "val_worst_group": "worst group"}
    main = "val" if "val" in columns else "ood"
    ways = [name.removesuffix(f".{main}") for name in stored if name.endswith(f".{main}")]
    lines = [["setting", "heads kept", *columns.values(), "Div - ERM", "mixing"]]
    lines.append(["---"] * len(lines[0]))
    for settings in grid:
        name = ", ".join(f"{key} {value}" for key, value in settings.items() if key != "probe")
        mixing = data.spread(list(values(runs, settings, "mixing").values()))
        for way in ways:
            cells = [
                data.spread(list(values(runs, settings, f"{way}.{c}").values())) for c in columns
            ]
            gain = data.interval(gains(runs, settings, f"{way}.{main}")) if settings["lam"] else ""
            lines.append([name, way, *cells, gain, mixing])
            name = mixing = ""
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
