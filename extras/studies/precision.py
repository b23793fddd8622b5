"""Does bfloat16 change the figures? Fixed before the first run.

The tool trains in bfloat16 on a CPU that has it, and the manual's runs are in float32.
On any other machine, both halves of this study train in float32, as its table says.

Models    `mini` on `shapes` and `quick` on MNIST-CIFAR, at the seeds of their studies.
          Each is trained in both precisions, on one machine
Figure    OOD test accuracy, with all heads and with Sel
Decides   bfloat16 minus float32, paired by seed, for each method. A difference counts
          if its 95% interval leaves out 0. Among ten intervals, one may do so by chance
"""

from . import mini, quick
from .study import Cell, Study

BOTH = {"bfloat16": [False, True]}
CELLS = {
    "`mini` on `shapes`, ERM": Cell(mini.ON_SHAPES, "erm"),
    "`mini` on `shapes`, Div": Cell(mini.ON_SHAPES, "div"),
    "`mini` on `shapes`, the control": Cell(mini.ON_SHAPES, "erm-tuned"),
    "`quick` on MNIST-CIFAR, ERM": Cell(quick.SETTINGS, "erm"),
    "`quick` on MNIST-CIFAR, Div": Cell(quick.SETTINGS, "div"),
}
WAYS = {"all heads": "all", "Sel": "head"}


def pair(cell: Cell, way: str) -> tuple[Cell, Cell]:
    """In bfloat16, and in float32."""
    rounded = Cell(cell.settings | {"bfloat16": True}, cell.method, way)
    exact = Cell(cell.settings | {"bfloat16": False}, cell.method, way)
    return rounded, exact


PARTS = [part._replace(grid=BOTH) for part in (*mini.SHAPES.parts, quick.PART)]
PAIRS = tuple(
    (f"{name}, {heads}: bfloat16 - float32", *pair(cell, way))
    for name, cell in CELLS.items()
    for heads, way in WAYS.items()
)
STUDY = Study(PARTS, PAIRS)
