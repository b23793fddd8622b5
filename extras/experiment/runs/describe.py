"""What results.json says of its data set."""

from pathlib import Path

from diversevit import data

from ..methods import judge
from ..settings.config import Config
from ..terminal import some
from . import store
from .plan import Images
from .store import Results


def described(config: Config, images: Images) -> Results:
    """The parts of results.json that say what its table shows."""
    dataset = images.first
    if config.select_by == "worst-group" and not dataset.attributes:
        raise data.InputError("--select-by worst-group needs the spurious attribute")
    paths = {"data": config.data, "backbone": config.backbone}
    if not (images.collage or images.in_memory or config.dataset == "waterbirds"):
        paths["dataset"] = config.dataset
    folders = {name: Path(x).expanduser().resolve() for name, x in paths.items() if x}
    same = "given images" if images.in_memory else "fresh images"
    return {
        "version": store.RESULTS_VERSION,
        "config": config.settings() | {"retrain": False, "resume": False},
        "paths": {name: str(x) for name, x in folders.items() if x.is_dir()},
        "data": {
            "source": dataset.source,
            "classes": dataset.classes,
            "attributes": dataset.attributes,
            "val_size": len(dataset.val),
            "guess": 100 * int(dataset.val.labels.bincount().max()) / len(dataset.val),
            "val_is_complete": not judge.unseen_classes(dataset),
            "in_memory": images.in_memory,
            "id": same if dataset.id_test else "reweighted",
        },
        "warnings": gaps(dataset) + getattr(dataset, "warnings", []),
    }


def gaps(dataset: data.Dataset) -> list[str]:
    """What cannot be measured, since a split lacks a class or a group."""

    def classes(numbers: list[int]) -> str:
        return some(repr(dataset.classes[y]) for y in numbers)

    def groups(pairs: list[judge.Group]) -> str:
        names = [(dataset.classes[y], dataset.attributes[a]) for y, a in pairs]
        return some(f"{name!r} with {value!r}" for name, value in names)

    found = []
    if unseen := judge.unseen_classes(dataset):
        found.append(
            f"val has no image of {classes(unseen)}. A choice of heads could lose such "
            "a class unnoticed, so none is recommended, and no factors are fitted."
        )
    if not dataset.attributes:
        return found
    lacking = judge.missing(dataset, dataset.test)
    if judge.new_in_test(dataset):
        found.append(
            "No value of the attribute in test occurs in training. So the test figures "
            "are for new values, and say nothing of those that were trained on."
        )
    elif lacking:
        found.append(
            f"test has no image of {groups(lacking)}, so OOD is left out, "
            "and so is ID if that group was trained on."
        )
    single = judge.single_valued(dataset)
    if single and (judge.new_in_test(dataset) or not lacking):
        found.append(
            f"test shows {classes(single)} with fewer than two values of the "
            "attribute. OOD needs two, and is left out."
        )
    if lacking := judge.missing(dataset, dataset.val):
        blind = "so the choice of heads cannot see how they do there"
        found.append(f"val has no image of {groups(lacking)}, {blind}.")
    return found
