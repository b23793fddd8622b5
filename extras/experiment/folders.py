"""From labelled images to a `Dataset`, with a word about whatever would mislead."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

import data
from data import InputError
from extras.experiment import images, store
from extras.experiment.listing import list_images
from extras.experiment.metadata import SPLITS, Entry, tidy
from extras.experiment.rows import FolderSplit, cached_rows
from extras.experiment.terminal import note, refuse, some

MAX_VALUES = 200  # of the label, and of the spurious attribute


@dataclass
class OwnDataset(data.Dataset):
    warnings: list[str] = field(default_factory=list)  # for below the table


def number(value: str) -> float:
    """Words come after all numbers."""
    try:
        return float(value) if any(map(str.isdigit, value)) else math.inf
    except ValueError:
        return math.inf


def vocabulary(what: str, cells: Iterable[str], root: Path) -> list[str]:
    """The distinct values in order, numbers by their size."""
    spellings = defaultdict(set)
    for cell in set(cells) - {""}:
        spellings[tidy(cell)].add(cell.strip())
    values = sorted(spellings, key=lambda value: (number(value), value))
    if len(values) > MAX_VALUES:
        raise InputError(
            f"{root}: the {what} has {len(values)} different values; the limit is {MAX_VALUES}"
        )
    firsts: dict[object, str] = {}
    for value in values:
        if (first := firsts.setdefault(value.casefold(), value)) != value:
            raise InputError(
                f"{root}: the {what} is spelled both {first!r} and {value!r}: keep one"
            )
        if number(value) < math.inf and (first := firsts.setdefault(number(value), value)) != value:
            note(f"{first!r} and {value!r} are read as two values of the {what}")
        if len(spellings[value]) > 1:
            note(f"{some(map(repr, sorted(spellings[value])))} are read as one {what}, {value!r}")
    return values


def check_splits(
    present: set[tuple[str, str, str]], classes: list[str], attributes: list[str], where: object
) -> None:
    """Refuse what cannot be trained or scored. `present` has each (split, class, attribute)."""
    labels = {split: {label for s, label, _ in present if s == split} for split in SPLITS}
    if len(classes) < 2:
        raise InputError(f"At least two classes are needed, and {where} has {classes or 'none'}")
    if not labels["val"]:
        raise InputError(
            f"{where} has no validation split. Sel chooses heads on labelled images in which the "
            "shortcut does not hold: put some in val/, or give them the split 'val' in metadata.csv"
        )
    if not labels["test"]:
        raise InputError(f"{where} has no test split: add test/, or 'test' rows in metadata.csv")
    untrained = [repr(label) for label in classes if label not in labels["train"]]
    refuse(f"In {where}, these classes have no training image", untrained)
    for split in SPLITS:
        missing = [
            f"class {label!r}" + (f" with attribute {attribute!r}" if attribute else "")
            for label in classes
            for attribute in attributes or [""]
            if (split, label, attribute) not in present
        ]
        if missing:
            note(f"{split} has no image of {some(missing, 10, '; ')}")


def leaks(found: Iterable[tuple[object, str, object]]) -> list[str]:
    """A warning if, among these (content, split, name), one image is in two splits."""
    places: dict[object, dict[str, object]] = defaultdict(dict)
    for content, split, name in found:
        places[content].setdefault(split, name)
    shared = [" = ".join(map(str, names.values())) for names in places.values() if len(names) > 1]
    if not shared:
        return []
    warning = (
        f"The same image is in two splits, which flatters the scores: {some(shared, 5, '; ')}."
    )
    note(warning)
    return [warning]


def suggested(train: data.Split, classes: int, attributes: int) -> list[int]:
    """A value of the attribute suggests the class that shows it most often for its size."""
    counts = torch.zeros(classes, max(attributes, 1))
    for group, members in train.groups().items():
        counts[group] = len(members)
    return (counts / counts.sum(1, keepdim=True)).argmax(0).tolist()[:attributes]


def content(file: Path) -> str:
    """Its digest. That of a 32-bit image is marked, since the first release misread those."""
    if not file.is_file():
        return "missing"
    return store.file_digest(file) + "+levels" * images.has_open_range(file)


def image_folder(
    root: Path, cache: Path, size: int, crop: bool, trunk: nn.Module | None
) -> data.Dataset:
    if not root.is_dir():
        raise InputError(f"--dataset {root} is not shapes, mnist-cifar, waterbirds or a folder")
    listed = list_images(root)
    classes = vocabulary("label", (entry.label for entry in listed), root)
    attributes = vocabulary("attribute", (entry.attribute for entry in listed), root)
    entries = sorted(Entry(e.file, tidy(e.label), e.split, tidy(e.attribute)) for e in listed)
    if attributes and (lacking := [entry.file for entry in entries if not entry.attribute]):
        raise InputError(f"Some images have an attribute, and these have none: {some(lacking)}")
    check_splits({(e.split, e.label, e.attribute) for e in entries}, classes, attributes, root)

    files = [entry.file for entry in entries]
    contents = [content(file) for file in files]
    rows = cached_rows(files, contents, cache, size, crop, trunk)
    labels = torch.tensor([classes.index(entry.label) for entry in entries])
    known = [attributes.index(entry.attribute) for entry in entries if attributes]
    whole = FolderSplit(rows, labels, torch.tensor(known) if known else None, files, crop)
    train, val, test = (
        whole.subset(torch.tensor([i for i, entry in enumerate(entries) if entry.split == name]))
        for name in SPLITS
    )
    return OwnDataset(
        source=f"{root.resolve().name} (a folder of {len(files):,} images)",
        digest=store.text_digest([contents, [entry[1:] for entry in entries]]),
        classes=classes,
        attributes=attributes,
        suggests=suggested(train, len(classes), len(attributes)),
        train=train,
        val=val,
        test=test,
        warnings=leaks((x, e.split, e.file) for x, e in zip(contents, entries, strict=True)),
    )
