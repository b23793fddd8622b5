"""The miniature: how its recipe was chosen, and what it gives."""

from .study import Cell, Part, Study

SHAPES = Study([])
REAL = Study([])
TUNING = Study([])
