"""What `diversevit.NAME` fetches. Those outside its `__all__` are for the notebooks."""

import importlib
from types import ModuleType

from extras.experiment.attention import draw_attention
from extras.experiment.command import main
from extras.experiment.diagram import draw_method
from extras.experiment.fast import precision
from extras.experiment.losses import Batch, Loss, on_data_loss, place_loss
from extras.experiment.models import backbone, build_model, load_model, save_model
from extras.experiment.report import draw_heads, draw_report
from extras.experiment.run import run
from extras.experiment.selection import (
    Keep,
    disputed,
    search,
    select_blind,
    select_few,
    select_subset,
)
from extras.experiment.settings import PRESETS, Config, configure
from extras.experiment.table import table
from extras.experiment.training import evaluate, fit, train

__all__ = ["Batch", "Config", "Keep", "Loss", "PRESETS", "backbone", "build_model", "configure"]
__all__ += ["disputed", "draw_attention", "draw_heads", "draw_report", "evaluate", "fit"]
__all__ += ["load_model", "main", "on_data_loss", "place_loss", "precision", "run", "save_model"]
__all__ += ["search", "select_blind", "select_few", "select_subset", "table", "train"]
__all__ += ["draw_method", "exercises"]


def exercises() -> ModuleType:
    """The exercises' `check` and `ready`, under one name in a clone and when installed."""
    return importlib.import_module("extras.exercises.checks")
