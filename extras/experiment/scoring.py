"""The rows and the report of a given model, without training."""

from dataclasses import replace
from pathlib import Path

import diversevit
from data import InputError
from extras.experiment import datasets, fast, models, report, selection, store, training
from extras.experiment.pretrained import CachedTrunk
from extras.experiment.records import Results
from extras.experiment.results import described, locked
from extras.experiment.settings import Config

SETTINGS = {
    "dataset",
    "data",
    "out",
    "seed",
    "device",
    "correlation",
    "labels",
    "select_by",
    "keep",
}


def score(path: Path, config: Config) -> Results:
    model, trained = models.read_model(path)
    model = models.placed(model, config)
    if "out" not in config.asked():
        config = replace(config, out=f"runs/{Path(config.dataset).resolve().name}-{path.stem}")
    config = replace(config, image_size=model.config.image_size[0], crop=trained.get("crop", False))
    cached = isinstance(model.trunk, CachedTrunk)
    dataset = datasets.load_for(config, model.trunk if cached else None)
    dataset = datasets.in_order(dataset, model.classes)

    with fast.accelerated(model, config):
        outputs = diversevit.HeadOutputs(model, dataset.val)
        choices = selection.on_validation(outputs, dataset.val, config)
        if config.keep:
            choices["chosen"] = config.chosen
        elif isinstance(model, models.PrunedViT):
            choices["chosen"] = tuple(model.keep)
        record = training.evaluate(model, dataset, choices)
        images = dataset.val.sample(100).batch(slice(None)).to(model.device)
        l_div = diversevit.diversity_loss(diversevit.head_gradients(model, images)[1]).item()
    results = described(config, dataset, built=True)
    results |= {"model": path.name, "methods": ["model"], "ceilings": []}
    results["runs"] = [{"method": "model", "seed": config.seed, "l_div": l_div, **record}]
    results["warnings"] = getattr(dataset, "warnings", [])

    out = Path(config.out).expanduser()
    with locked(out):
        if (out / "results.json").exists() and "model" not in store.read_results(out):
            raise InputError(f"{out} holds the results of training: give another --out")
        store.write_results(out, results)
        report.write(out, results, [model], dataset)
    return results
