"""The files that show a run: its CSV, its picture and its page."""

import functools
from dataclasses import replace
from pathlib import Path

from diversevit import ViT, data

from .. import files
from ..runs import models, store
from ..runs.plan import Images
from ..settings.config import Config
from . import page, plots, sheets


def write_reports(
    out: Path,
    results: store.Results,
    config: Config,
    images: Images,
    given: ViT | None = None,
) -> None:
    @functools.lru_cache(maxsize=len(results["methods"]))
    def load(seed: int, method: str) -> tuple[ViT, data.Dataset]:
        file = store.model_file(out, seed, method)
        model = given or models.load_for_tool(file, config)
        return model, images.of(replace(config, seed=seed))

    sheets.write(out / "results.csv", sheets.rows_of(results))
    first = [load(config.seed, method)[0] for method in results["methods"]]
    plots.write(
        out / "report.png", plots.draw_report(results, first, images.of(config))
    )
    files.write(out / "report.html", page.html(results, load).encode())
