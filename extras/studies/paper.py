"""At full size, is Div's gain diversity? Fixed before the first lossless run.

Methods   ERM, Div, ERM with a warm-up of five epochs, and the placebo. All have
          rate 1e-3, in float32
Model     `--preset paper` on MNIST-CIFAR, for the first 50 epochs, in which its
          rate is constant
Seeds     5 to 9. Seeds 0 to 4 were run on a copy that went through JPEG
Figure    OOD test accuracy with Sel, at the epoch and head that are best on
          validation images
Decides   Div minus ERM with the warm-up, and Div minus the placebo, paired by seed.
          If a 95% interval lies above 0, the loss does more than that control. If it
          lies below the paper's +5.7, the control gives at least part of the gain.
          If neither, the seeds are too few. The other pairs only describe.
"""

from math import log

from matplotlib.figure import Figure

from ..experiment.config import Settings
from .records import Record, Study, recipe

COLD: Settings = dict(dataset="mnist-cifar", preset="paper", epochs=50, schedule="constant")
COLD |= dict(bfloat16=False)
WARM = COLD | dict(warmup=5)
SEL, ALL = "head_best_epoch", "all_best_epoch"
CELLS = {"ERM": (COLD, "erm"), "Div": (COLD, "div")}
CELLS |= {"ERM + warm-up": (WARM, "erm"), "Div + warm-up": (WARM, "div")}
# The least cross-entropy of a model that reads only a cue that is right 9 times in 10.
SHORTCUT_LOSS = -0.9 * log(0.9) - 0.1 * log(0.1)


def draw(records: list[Record]) -> Figure:
    """The four cells, a line for each seed: does the rank of x fall before ERM stalls?"""
    figure = Figure(figsize=(11, 5), layout="constrained")
    columns = figure.subplots(2, 4, sharex=True, sharey="row").T
    for (name, cell), (above, below) in zip(CELLS.items(), columns, strict=True):
        own = [x for x in records if (recipe(x["settings"]), x["method"]) == cell]
        for record in own:
            for axis, curve in ((above, "l_erm"), (below, "rank")):
                values = record["figures"][curve]
                axis.plot(range(1, len(values) + 1), values, color=f"C{record['seed']}")
        above.axhline(SHORTCUT_LOSS, color="gray", linestyle=":", label="the shortcut alone")
        above.set(title=f"{name} (n = {len(own)})")
        below.set(xlabel="epoch")
    columns[0, 0].set(ylabel="training cross-entropy")
    columns[0, 1].set(ylabel="effective rank of x")
    columns[0, 0].legend()
    return figure


PAIRS = (
    ("Div - ERM with the warm-up, which decides", (COLD, "div", SEL), (WARM, "erm", SEL)),
    ("The same with all heads", (COLD, "div", ALL), (WARM, "erm", ALL)),
    ("ERM with the warm-up - ERM", (WARM, "erm", SEL), (COLD, "erm", SEL)),
    ("The same with all heads", (WARM, "erm", ALL), (COLD, "erm", ALL)),
)
# ERM, Div and the control come first.
STUDY = Study([COLD, WARM | {"loss": "none"}, WARM], range(5), 27, PAIRS, draw=draw)
