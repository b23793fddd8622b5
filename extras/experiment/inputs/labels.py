"""The checks that all labelled images pass, from a folder or from memory."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from diversevit import data

from ..terminal import note, refuse, some
from .listing import SPLITS, Entry, tidy

MAX_VALUES = 200  # of the label, and of the spurious attribute
LEAK = "The same image is in two splits, which flatters the scores"


@dataclass
class OwnDataset(data.Dataset):
    warnings: list[str] = field(default_factory=list)  # for below the table


def rank(value: str) -> tuple[float, str]:
    """Numbers sort by their size, and words after them."""
    if any(map(str.isdigit, value)):
        with suppress(ValueError):
            return float(value), value
    return math.inf, value


def vocabulary(what: str, cells: set[str], where: object) -> list[str]:
    """The distinct values, in order."""
    spellings = defaultdict(set)
    for cell in cells - {""}:
        spellings[tidy(cell)].add(cell.strip())
    values = sorted(spellings, key=rank)
    if len(values) > MAX_VALUES:
        count = f"{len(values)} different values; the limit is {MAX_VALUES}"
        raise data.InputError(f"{where}: the {what} has {count}")
    by_letters: dict[str, str] = {}
    by_size: dict[float, str] = {}
    for value in values:
        first = by_letters.setdefault(value.casefold(), value)
        if first != value:
            both = f"both {first!r} and {value!r}"
            raise data.InputError(f"{where}: the {what} is {both}: keep one")
        size, _ = rank(value)
        first = by_size.setdefault(size, value)
        if size < math.inf and first != value:
            note(f"{first!r} and {value!r} are read as two values of the {what}")
        if len(spellings[value]) > 1:
            forms = some(map(repr, sorted(spellings[value])))
            note(f"{forms} are read as one {what}, {value!r}")
    return values


def checked(
    entries: list[Entry], where: object, third: str
) -> tuple[list[str], list[str]]:
    """The classes and attribute values, if these images can train and be scored."""
    trained = [e.attribute for e in entries if e.split == "train" and e.attribute]
    distinct = len(set(trained))
    if 1 < distinct == len(trained) or (distinct > 10 and 2 * distinct >= len(trained)):
        raise data.InputError(
            f"{where}: the {third} is no attribute, but has {distinct} values in "
            f"{len(trained)} training images, as an index or a file's name would. "
            "Leave it out"
        )
    classes = vocabulary("label", {e.label for e in entries}, where)
    attributes = vocabulary("attribute", {e.attribute for e in entries}, where)
    lacking = [e.file for e in entries if not e.attribute]
    if attributes and lacking:
        raise data.InputError(f"Some images have an attribute, but not {some(lacking)}")
    if len(classes) < 2:
        needed = "At least two classes are needed"
        raise data.InputError(f"{needed}, and {where} has {classes}")

    present: dict[str, set[tuple[str, str]]] = defaultdict(set)  # each split's groups
    for entry in entries:
        present[entry.split].add((tidy(entry.label), tidy(entry.attribute)))
    groups = set.union(*present.values())
    if len(groups) == len(attributes) > len(classes):
        raise data.InputError(
            f"{where}: each value of the {third} occurs with one class only. Give the "
            "spurious attribute alone, not its pairing with the class"
        )
    for split, use in (("val", "Sel chooses heads"), ("test", "Models are scored")):
        if not present[split]:
            raise data.InputError(
                f"{where} has no {split} split. {use} on labelled images that were not "
                f"trained on: put some in {split}/, or give them the split '{split}' "
                "in metadata.csv"
            )
    untrained = set(classes) - {label for label, _ in present["train"]}
    headline = f"In {where}, these classes have no training image"
    refuse(headline, sorted(map(repr, untrained)))
    for split in SPLITS:
        absent = [
            f"class {y!r} with attribute {a!r}" if a else f"class {y!r}"
            for y, a in sorted(groups - present[split])
        ]
        if absent:
            note(f"{split} has no image of {some(absent, 10, '; ')}")
    return classes, attributes


def leaks(entries: list[Entry], contents: Iterable[object]) -> list[str]:
    """A warning if one image, known by the digest of its content, is in two splits."""
    places: dict[object, dict[str, str]] = defaultdict(dict)
    for entry, content in zip(entries, contents, strict=True):
        places[content].setdefault(entry.split, str(entry.file))
    shared = [" = ".join(x.values()) for x in places.values() if len(x) > 1]
    if not shared:
        return []
    warning = f"{LEAK}: {some(shared, 5, '; ')}."
    note(warning)
    return [warning]
