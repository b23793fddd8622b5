"""When does the loss help, and why? Fixed before the first run.

All is on `mini`, with ten seeds on `shapes` and five on MNIST-CIFAR. The figure is OOD
test accuracy. Differences are paired by seed, and one counts if its 95% interval
leaves out 0. `shapes` decides with all heads and MNIST-CIFAR with Sel, since few models
there beat the shortcut with all heads.

1. Does the loss rescue a rate that is too high?
   Div minus ERM, and Div minus ERM with a warm-up, at mini's rate.
2. Does it help once the rate is chosen well?
   The same, with each method at its own best of five rates, by validation images.
3. Is the rescue diversity?
   Div minus the placebo at mini's rate, and again with six blocks.
4. Does the loss act early?
   Div minus Div with L_Div in the first fifth of training only.
5. Are Div's heads more specialised than ERM's?
   A head's lean is its test accuracy on the real cue, minus that on the shortcut. A
   model's specialisation is its highest lean minus its lowest. Div minus ERM, at each
   rate at which both have a mean validation accuracy of 65% or more with Sel.

Added after those runs: six blocks at a second rate, since the placebo trails Div at the
first one with two blocks too.
"""

import statistics

from diversevit import MINI_RECIPE

from ..experiment.runs.plan import TITLES
from ..experiment.runs.sweep import Record
from ..experiment.settings.config import Settings
from ..experiment.views import sweeps
from .study import Cell, Part, Study

RATE = MINI_RECIPE.lr
RATES = [3e-4, 1e-3, 2.5e-3, RATE, 1.5e-2]
SEEDS = {"shapes": range(10), "mnist-cifar": range(5)}
DECIDES = {"shapes": "all", "mnist-cifar": "head"}
SIX_BLOCKS: Settings = dict(depth=6, head_dim=64, lam=6.25, div_batch=32)
DEEP_RATES = [1e-3, 2.5e-3]


def on(dataset: str, **more: object) -> Settings:
    return dict(dataset=dataset, preset="mini", tuned_lr=0) | more


def at(dataset: str, method: str, rate: float = RATE, way: str = "") -> Cell:
    return Cell(on(dataset, lr=rate), method, way or DECIDES[dataset])


def at_its_best(records: list[Record], dataset: str, method: str, way: str) -> Cell:
    cells = [at(dataset, method, rate, way) for rate in RATES]
    return max(cells, key=lambda cell: sweeps.mean(cell.among(records), way))


def early(dataset: str) -> Cell:
    return Cell(on(dataset, div_until=0.2), "div", DECIDES[dataset])


def deep(method: str, rate: float) -> Cell:
    return Cell(on("shapes", **SIX_BLOCKS, lr=rate), method)


def specialisation(records: list[Record], cell: Cell) -> dict[int, float]:
    found = {}
    for record in cell.among(records):
        figures = record["figures"]
        cues = zip(figures["heads.robust"], figures["heads.spurious"], strict=True)
        leans = [real - shortcut for real, shortcut in cues]
        found[record["seed"]] = max(leans) - min(leans)
    return found


def both_learn(records: list[Record], dataset: str, rate: float) -> bool:
    cells = [at(dataset, method, rate, "head") for method in ("erm", "div")]
    return all(statistics.fmean(x.values(records, "val").values()) >= 65 for x in cells)


PARTS = []
PAIRS = []
for name, seeds in SEEDS.items():
    PARTS.append(Part(on(name, loss="eq6,warm-up,placebo"), seeds, {"lr": RATES}))
    PARTS.append(Part(on(name, div_until=0.2), seeds))
    others = {TITLES.get(x, x): at(name, x) for x in ("erm", "erm-warmup", "placebo")}
    for label, other in (others | {"Div in the first fifth": early(name)}).items():
        PAIRS.append((f"{name}: (Div) - ({label})", at(name, "div"), other))
for rate in DEEP_RATES:
    settings = on("shapes", **SIX_BLOCKS, lr=rate, loss="eq6,placebo")
    PARTS.append(Part(settings, SEEDS["shapes"]))
    label = f"six blocks at {rate}: (Div) - (placebo)"
    PAIRS.append((label, deep("div", rate), deep("placebo", rate)))
STUDY = Study(PARTS, tuple(PAIRS), also=("heads.robust", "heads.spurious", "l_div"))
