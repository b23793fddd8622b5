"""metadata.csv, as people and spreadsheets write it."""

import csv
import functools
import io
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from data import InputError, reading
from extras.experiment.terminal import note, refuse, some

MAX_IMAGES = 100_000
COLUMNS = {
    "file": ("file", "filename", "img_filename", "path", "image"),
    "label": ("label", "y", "class"),
    "split": ("split",),
    "attribute": ("attribute", "spurious", "place"),
}
# Names that count only where none of those above occurs.
OTHER_NAMES = {
    "file": ("file_name", "filepath", "file_path", "image_path", "image_id", "image_name"),
    "label": ("labels", "target"),
    "attribute": ("a",),
}
SPLITS = {
    "train": ("train", "training", "0"),
    "val": ("val", "valid", "validation", "1"),
    "test": ("test", "testing", "2"),
}
SPLIT_NAMES = {name: split for split, names in SPLITS.items() for name in names}
NO_VALUE = ("", "NaN", "n/a", "N/A", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?")


class Entry(NamedTuple):
    file: Path
    label: str  # as it is spelled
    split: str
    attribute: str = ""


class NoHeader(InputError):
    """A table that does not list files with their labels."""


def tidy(cell: str) -> str:
    """One spelling for what a spreadsheet shows alike: " 1.0" is "1"."""
    cell = unicodedata.normalize("NFKC", " ".join(cell.split()))
    whole, _, decimals = cell.replace(",", ".").partition(".")
    return whole if whole.isdecimal() and decimals in ("", "0", "00") else cell


def check_count(path: Path, count: int) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"{path} has more than {MAX_IMAGES:,} images, which is the limit")


def columns_in(row: list[str]) -> dict[str, list[int]]:
    names = [tidy(cell).lower().replace(" ", "_") for cell in row]

    def places(spellings: tuple[str, ...]) -> list[int]:
        return [i for i, name in enumerate(names) if name in spellings]

    found = {c: places(COLUMNS[c]) or places(OTHER_NAMES.get(c, ())) for c in COLUMNS}
    return found | {"file": found["file"] or places(("id",))}


def find_header(path: Path) -> tuple[dict[str, int], list[str], Any]:
    """Each column's position, the header, and a reader of the rows below it."""
    try:
        text = path.read_text(encoding="utf-8-sig").replace("\0", "")
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text: save it as "CSV UTF-8"') from None
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for _, row in zip(range(20), rows, strict=False):  # a title may stand above the header
            found = columns_in(row)
            if found["file"] and found["label"]:
                for column, places in found.items():
                    if len(places) > 1:
                        both = " and ".join(repr(row[i]) for i in places)
                        raise InputError(f"{path}: {both} could each be the {column}; rename one")
                return {c: places[0] for c, places in found.items() if places}, row, rows
    first = text.strip().partition("\n")[0][:100]
    wanted = "; ".join(" or ".join(COLUMNS[column]) for column in ("file", "label", "split"))
    raise NoHeader(
        f"{path} needs a header with these columns, separated by commas, semicolons or tabs: "
        f"{wanted}. It begins with {first!r}"
    )


def by_stem(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for file in sorted(folder.iterdir()) if folder.is_dir() else ():
        found.setdefault(file.stem, []).append(file)
    return found


def read_metadata(path: Path, root: Path) -> list[Entry]:
    """Without a split column, a file's split is the folder that it lies in, right below `root`."""
    entries, problems = [], []
    lines: dict[Path, int] = {}
    stems = functools.cache(by_stem)
    with reading(path):
        columns, header, rows = find_header(path)
        for row in rows:
            if not "".join(row).strip():
                continue
            row += [""] * (len(header) - len(row))
            line, cells = rows.line_num, {column: row[i] for column, i in columns.items()}
            name = cells["file"].strip().replace("\\", "/")
            file = path.parent / name
            # A name may lack its extension.
            matches = [file] if file.exists() else stems(file.parent).get(file.name, [file])
            folder = (path.parent.relative_to(root) / name).parts[:1]
            split = tidy(cells.get("split", "".join(folder)))
            if "".join(row[len(header) :]).strip():
                problems.append(f"line {line} has more cells than the header")
            elif empty := [column for column, cell in cells.items() if tidy(cell) in NO_VALUE]:
                problems.append(f"line {line} has no {' and no '.join(empty)}")
            elif split.lower() not in SPLIT_NAMES and "split" not in cells:
                raise InputError(f"{path} needs a column 'split' that says train, val or test")
            elif split.lower() not in SPLIT_NAMES:
                problems.append(f"line {line}: {split!r} is not train, val or test")
            elif len(matches) > 1:
                problems.append(f"line {line} lacks an extension, and fits {some(matches)}")
            elif lines.setdefault(matches[0], line) != line:
                problems.append(f"line {line} repeats the file of line {lines[matches[0]]}")
            else:
                split, attribute = SPLIT_NAMES[split.lower()], cells.get("attribute", "")
                entries.append(Entry(matches[0], cells["label"], split, attribute))
            check_count(path, len(entries))
    refuse(f"{path} cannot be used", problems)
    if unread := [repr(x) for i, x in enumerate(header) if x.strip() and i not in columns.values()]:
        note(f"these columns of {path} are not read: {some(unread, 10)}")
    if "attribute" not in columns:
        note(f"{path} has no column {' or '.join(COLUMNS['attribute'])}, so groups are unknown")
    return entries
