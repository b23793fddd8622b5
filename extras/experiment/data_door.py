"""What `data.NAME` fetches. Those outside its `__all__` are for the notebooks."""

from extras.experiment.datasets import load, load_for
from extras.experiment.images import load_image
from extras.experiment.samples import main
from extras.experiment.store import read_results, write_figure
from extras.experiment.table import interval, spread

__all__ = ["interval", "load", "load_for", "load_image", "main", "read_results", "spread"]
__all__ += ["write_figure"]
