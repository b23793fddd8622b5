"""What is stored of any model's scores: the `Run` of `fit`, and our other rules."""

from dataclasses import replace

import diversevit as dv
from diversevit import ViT, data

from ..inputs import datasets
from ..methods.judge import judged
from ..methods.scores import Scores
from ..settings.config import Config, choice_of
from .store import Run

NO_REPLAY = "The rule `factors` is left out: a replay of its heads misses the logits."


def scored(run: data.Run, scores: Scores, config: Config, dataset: data.Dataset) -> Run:
    """What `fit` found, and the rows of our rules that choose on validation images."""
    return {
        "seed": config.seed,
        "rows": scores.beside(run, config.labels, config.seed),
        "left_out": "" if scores.val.replays else NO_REPLAY,
        "heads": scores.heads(datasets.suggests(dataset)),
        "selection": choice_of(vars(config)),
    }


def scores_for(model: ViT, dataset: data.Dataset, config: Config) -> Scores:
    return Scores(model, judged(dataset, model.config, config.select_by))


def scored_anew(scores: Scores, config: Config, dataset: data.Dataset) -> Run:
    """A trained model goes through `fit` too, with no epoch left."""
    model = scores.model
    recipe = replace(config, epochs=1, best_epoch=False)
    try:
        run = dv.fit(scores.dataset, model, recipe, dv.device_of(model), history=[{}])
    except (AttributeError, LookupError, NameError) as error:
        problem = "To score a stored model, `fit` is called with no epoch left"
        raise data.InputError(f"{problem}, and yours then says: {error}") from error
    return scored(run, scores, config, dataset)
