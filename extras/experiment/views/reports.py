"""The files that show a run: its CSV, its picture and its page."""

from dataclasses import replace
from pathlib import Path

import torch

import diversevit as dv
from diversevit import ViT, data

from .. import files
from ..runs import models, store
from ..runs.plan import Images
from ..settings.config import Config
from . import page, plots, sheets


@data.kept_threads()
def write_reports(
    results: store.Results, config: Config, images: Images, given: ViT | None = None
) -> None:
    out = Path(results["config"]["out"]).expanduser()

    def load(run: store.Run) -> tuple[ViT, data.Dataset] | None:
        file = store.model_file(out, run["seed"], run["method"])
        if not given and not file.exists():  # it was deleted, and is not asked for
            return None
        model = given or models.load_for_tool(file, replace(config, plain=False))
        if dv.is_small(model.config, config):
            torch.set_num_threads(1)
        return model, images.of(replace(config, seed=run["seed"]))

    sheets.write(out / "results.csv", sheets.rows_of(results, store.every_run(results)))
    plots.write(out / "report.png", plots.draw_report(results))
    files.write(out / "report.html", page.html(results, load).encode())
