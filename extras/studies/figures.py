"""Draw every figure of the manual anew, from the stored runs."""

import argparse
from collections.abc import Sequence
from math import log

from matplotlib.figure import Figure

from ..experiment.runs.sweep import Record
from ..experiment.settings.flags import path
from ..experiment.views import plots, sweeps
from ..experiment.views.diagram import draw_method
from . import paper, rates
from .catalogue import STORED, stored
from .study import recipe

# The least cross-entropy of a model that reads only a cue that is right 9 times in 10.
SHORTCUT_LOSS = -0.9 * log(0.9) - 0.1 * log(0.1)


def draw_rates(records: list[Record]) -> Figure:
    cells = [rates.on(dataset, lr=lr) for dataset in rates.SEEDS for lr in rates.RATES]
    swept = [x for x in records if recipe(x["settings"]) in cells]
    return sweeps.draw(swept, "lr", rows=["dataset"])


def draw_full_size(records: list[Record]) -> Figure:
    """The four methods, with a line for each seed."""
    figure = Figure(figsize=(11, 5), layout="constrained")
    columns = figure.subplots(2, len(paper.METHODS), sharex=True, sharey="row").T
    for (name, cell), (above, below) in zip(
        paper.METHODS.items(), columns, strict=True
    ):
        for i, record in enumerate(cell.among(records)):
            for axis, curve in ((above, "l_erm"), (below, "rank")):
                values = record["figures"][curve]
                axis.plot(range(1, len(values) + 1), values, color=f"C{i}")
        above.axhline(SHORTCUT_LOSS, color="gray", ls=":", label="the shortcut alone")
        above.set(title=name)
        below.set(xlabel="epoch")
    columns[0, 0].set(ylabel="training cross-entropy")
    columns[0, 1].set(ylabel="effective rank of x")
    columns[0, 0].legend()
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = STORED.with_name("figures")
    meaning = "the folder for them (default: docs/figures)"
    parser.add_argument("--out", type=path, default=usual, help=meaning)
    out = parser.parse_args(argv).out
    figures = {
        "method.png": draw_method(),
        "rates.png": draw_rates(stored("rates")),
        "full-size.png": draw_full_size(stored("paper")),
    }
    for name, figure in figures.items():
        plots.write(out / name, figure)
        print(f"Wrote {out / name}")


if __name__ == "__main__":
    main()
