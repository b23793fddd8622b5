"""The miniature: how its rates and its λ were chosen, and what it gives."""

from ..experiment.settings.config import Settings
from .study import Cell, Part, Study


def study(settings: Settings, seeds: range) -> Study:
    erm, div, tuned = [Cell(settings, x) for x in ("erm", "div", "erm-tuned")]
    sel = {cell.method: cell._replace(way="head") for cell in (erm, div, tuned)}
    pairs = (
        ("(Div) - (ERM, tuned)", div, tuned),
        ("(Div + Sel) - (ERM, tuned + Sel)", sel["div"], sel["erm-tuned"]),
        ("(ERM + Sel) - (ERM)", sel["erm"], erm),
        ("(Div + Sel) - (Div)", sel["div"], div),
        ("(ERM, tuned + Sel) - (ERM, tuned)", sel["erm-tuned"], tuned),
    )
    return Study([Part(settings, seeds)], pairs, also=("heads.",))


ON_SHAPES: Settings = dict(dataset="shapes", preset="mini")
ON_REAL: Settings = dict(dataset="mnist-cifar", preset="mini")
SHAPES = study(ON_SHAPES, range(20))
REAL = study(ON_REAL, range(10))

# Div gets 12 cells, and ERM 24 for the control, on the same seeds.
SEEDS = range(100, 116)
ALONE = ON_SHAPES | dict(tuned_lr=0, loss="none")
RATES = [1e-3, 1.5e-3, 2e-3, 2.5e-3, 3e-3, 4e-3, 5e-3, 7e-3]
FOR_DIV = dict(lr=[5e-3, 6e-3, 7e-3], lam=[2, 3, 4, 6.25])
TUNING = Study(
    [
        Part(ON_SHAPES | dict(tuned_lr=0), SEEDS, FOR_DIV),
        Part(ALONE, SEEDS, dict(schedule=["cycle", "steps"], lr=RATES)),
        Part(ALONE | dict(schedule="steps", warmup=1), SEEDS, dict(lr=RATES)),
    ],
    also=("heads.",),
)
