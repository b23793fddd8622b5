"""Results as pictures: report.png."""

import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from matplotlib.figure import Figure
from matplotlib.text import Text

from diversevit import data

from .. import files
from ..runs.store import Results, seeds_of
from . import table

CUES = {"val_robust": "real cue", "val_spurious": "shortcut"}


def write(path: Path, figure: Figure) -> None:
    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a class may be named "$5_off"
    with files.writing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a missing letter shows as a box
        figure.savefig(file, format="png", dpi=100, pil_kwargs={"compress_level": 3})


def draw_report(results: Results) -> Figure:
    """The two files' picture of the first seed, from what is stored of it."""
    seed = seeds_of(results)[0]
    runs: dict[str, Any] = {}
    for run in (run for run in results["runs"] if run["seed"] == seed):
        cues = [{CUES[x]: head[x] for x in CUES if x in head} for head in run["heads"]]
        keep, history = run["rows"]["head"]["keep"], run.get("history", [])
        name = table.title(results, run["method"]) + table.mark(run["method"])
        runs[name] = [SimpleNamespace(cues=cues, keep=keep, history=history)]
    figure = data.draw_runs(runs)
    figure.set_figwidth(max(11, 0.6 * len(cues) * len(runs), figure.get_figwidth()))
    figure.subfigs[1].set_visible(bool(history))
    about = f"{results['data']['source']}, seed {seed}, on validation images"
    figure.suptitle(f"{about}\nHeads are of the last epoch. A * marks what is ours")
    return figure
