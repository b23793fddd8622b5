"""The studies, and where their runs are stored."""

from pathlib import Path
from typing import Any

from ..experiment.runs import sweep
from . import centred, mini, paper, precision, probes, quick, rates
from .study import Part, Study

STORED = Path(__file__).parents[2] / "docs/results"

STRONG = dict(dataset="shapes", preset="strong", loss="eq6,on-data,scores")
SAME_TIME = STRONG | dict(lr=2e-3, div_batch=10, epochs=24, loss="none")  # ERM's best
STRONG_REAL = STRONG | dict(dataset="mnist-cifar", loss="on-data,scores")
LONG = STRONG_REAL | dict(epochs=120, loss="on-data")
COMPLETE = dict(dataset="mnist-cifar", preset="complete")
MIXED = COMPLETE | dict(dataset="shapes", depth=2)
BIRDS = dict(dataset="waterbirds", loss="eq6,on-data")
EVERY_RULE: dict[str, Any] = dict(probe=probes.with_fewer_labels, also=("",))

STUDIES = {
    "mini": mini.SHAPES,
    "mini-real": mini.REAL,
    "mini-tuning": mini.TUNING,
    "rates": rates.STUDY,
    "centred": centred.STUDY,
    "precision": precision.STUDY,
    "paper": paper.STUDY,
    "paper-100": paper.AS_PUBLISHED,
    "paper-20": paper.TWENTY,
    "quick": Study([quick.PART], **EVERY_RULE),
    "strong": Study(
        [Part(x, range(10)) for x in (STRONG, SAME_TIME, STRONG_REAL)]
        + [Part(LONG, range(3))]
    ),
    "complete": Study([Part(x, range(5)) for x in (COMPLETE, MIXED)]),
    "waterbirds": Study([Part(BIRDS, range(5))], **EVERY_RULE),
}


def stored(name: str) -> list[sweep.Record]:
    return sweep.read(STORED / f"{name}.json").records
