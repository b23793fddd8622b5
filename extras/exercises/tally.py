"""A student's figures beside the paper's, and the class's seeds as one picture."""

import re

import numpy as np
from matplotlib.figure import Figure

from diversevit import data

# The rows of the table that each student reports: a method, and a way to choose heads.
ROWS = {
    "ERM": ("ERM", "all"),
    "Div": ("Div", "all"),
    "Div + Sel": ("Div", "head"),
    "ERM, tuned": ("ERM, tuned", "all"),
}
PAIRS = [("Div + Sel", "Div"), ("Div", "ERM"), ("Div", "ERM, tuned")]


def beside_the_paper(ood: dict[str, list[float]]) -> str:
    """`ood` has each method's accuracy with all heads, and with Sel."""
    lines = [["the paper's question", "the paper", "yours, with ERM", "with ERM, tuned"]]
    lines.append(["Does Div beat ERM?", "+5.4"])
    lines.append(["Does pruning help ERM?", "+7.5"])
    lines.append(["Does Div make pruning help more?", "+5.7"])
    div, div_sel = ood["Div"]
    for erm, erm_sel in (ood["ERM"], ood["ERM, tuned"]):
        gains = div - erm, erm_sel - erm, div_sel - erm_sel
        for line, gain in zip(lines[1:], gains, strict=True):
            line.append(f"{gain:+.1f}")
    return data.markdown(lines)


def line_for(seed: int, runs: dict[str, list[data.Run]]) -> str:
    """What a student hands in, from the runs of `table_1(seed=seed)`."""
    figures = [runs[method][0].rows[way]["ood"] for method, way in ROWS.values()]
    return " ".join([str(seed), *(f"{figure:.1f}" for figure in figures)])


def read(lines: str) -> np.ndarray:
    """(seeds, rows). Numbers stand between spaces, tabs, semicolons or commas."""
    seeds: dict[float, list[float]] = {}
    for line in filter(str.strip, lines.splitlines()):
        words = re.split(r"[\s;,]+", line.replace("%", "").strip(" \t;,"))
        numbers = [float(x) for x in words if re.fullmatch(r"\d+(\.\d*)?", x)]
        if not len(numbers) == len(words) == 1 + len(ROWS):
            wanted = f"a seed, then the OOD accuracy of {'; '.join(ROWS)}"
            raise data.InputError(f"{line!r} should be {wanted}. Write decimals as 75.3")
        seed, *figures = numbers
        if not all(1 < figure <= 100 for figure in figures):
            raise data.InputError(f"{line!r} should hold percentages, such as 75.3")
        if seed in seeds:
            raise data.InputError(f"Seed {seed:g} stands twice, and may count only once")
        seeds[seed] = figures
    if not seeds:
        raise data.InputError("There is no line yet")
    return np.array(list(seeds.values()))


def tally(lines: str) -> Figure:
    """Each seed's accuracies, and their paired differences with 95% intervals."""
    accuracies = read(lines)
    rows = dict(zip(ROWS, accuracies.T, strict=True))
    figure = data.Picture(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[2, 3])
    left.plot(list(ROWS), accuracies.T, "C7.-", alpha=0.4)
    left.plot(list(ROWS), accuracies.mean(axis=0), "C0o-", linewidth=3)
    left.set(title="Each seed, and the mean", ylabel="OOD test accuracy, %")

    labels = []
    for place, (above, below) in enumerate(PAIRS):
        gains = rows[above] - rows[below]
        right.plot([place - 0.1] * len(gains), gains, "C7.", alpha=0.6)
        half = data.margin(gains) if len(gains) >= data.ENOUGH_SEEDS else None
        right.errorbar(place + 0.1, gains.mean(), half, fmt="C0o", capsize=5)
        mean, count = data.difference(rows[above], rows[below])
        labels.append(f"({above}) - ({below})\n{mean}\nabove 0 in {count}")
    right.axhline(0, color="black", linewidth=1)
    right.set_xticks(range(len(PAIRS)), labels)
    right.set(xlim=(-0.5, len(PAIRS) - 0.5), ylabel="difference in points")
    right.set_title("Paired by seed. From five seeds on, with the 95% interval")
    return figure
