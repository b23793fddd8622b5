"""Which images a folder holds, with which labels: class folders, or a metadata.csv."""

import csv
import functools
import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from diversevit import data

from . import store
from .terminal import note, refuse, some

MAX_IMAGES = 100_000
TABLES = (".csv", ".tsv", ".json", ".jsonl", ".xml", ".txt", ".xls", ".xlsx", ".parquet", ".mat")
NOT_IMAGES = (".db", ".ini", ".md", *TABLES)
LAYOUTS = (
    "Put each image in train/CLASS/, val/CLASS/ or test/CLASS/, or list the images in a "
    "metadata.csv with the columns file, label and split"
)
COLUMNS = {  # each one's names, in ranks: a rank counts only where no earlier one occurs
    "file": (
        "file filename img_filename path image",
        "file_name filepath file_path image_path image_id image_name",
        "id",
    ),
    "label": ("label y class", "labels target"),
    "split": ("split",),
    "attribute": ("attribute spurious place", "a"),
}
SPLITS = {"train": "train training 0", "val": "val valid validation 1", "test": "test testing 2"}
SPLIT_NAMES = {name: split for split, names in SPLITS.items() for name in names.split()}
# As R, pandas, databases and spreadsheets write it. "None" and "Na" may well be meant.
NO_VALUE = {"", "NA", "<NA>", "N/A", "n/a", "NaN", "nan", "NAN", "-nan", "NULL", "null", "\\N"}
NO_VALUE |= {"#N/A", "#NA", "#NULL!", "#NUM!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?"}


class Entry(NamedTuple):
    file: Any  # its path, or for an image in memory its place: "train[0]"
    label: str  # as it is spelled
    split: str
    attribute: str = ""


class NoHeader(data.InputError):
    """A table that does not list files with their labels."""


def tidy(cell: str) -> str:
    """One spelling for what a spreadsheet shows alike: " 1.0" is "1"."""
    cell = unicodedata.normalize("NFKC", " ".join(cell.split()))
    whole, _, decimals = cell.replace(",", ".").partition(".")
    return whole if whole.isdecimal() and decimals in ("", "0", "00") else cell


def check_count(where: object, count: int) -> None:
    if count > MAX_IMAGES:
        raise data.InputError(f"{where} has more than {MAX_IMAGES:,} images, which is the limit")


def visible(folder: Path) -> list[Path]:
    """A folder's content, without what operating systems and editors leave behind."""
    litter = (".", "__MACOSX", "Icon\r", "@eaDir")
    return [path for path in sorted(folder.iterdir()) if not path.name.startswith(litter)]


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file at any depth. Links are followed, unless they lead round in a circle."""
    real = folder.resolve()
    if any(path.is_relative_to(real) for path in above):
        raise data.InputError(f"{folder} is a link back to {real}, which makes a loop: remove it")
    for path in visible(folder):
        yield from files_below(path, (*above, real)) if path.is_dir() else [path]


def images_below(folder: Path) -> list[Path]:
    files = []
    for file in files_below(folder):
        files += [file] if file.suffix.lower() not in NOT_IMAGES else []
        check_count(folder, len(files))
    return files


def tables_in(folder: Path) -> list[Path]:
    """Files that may hold labels."""
    tables = [path for path in visible(folder) if path.suffix.lower() in TABLES]
    return [path for path in tables if not path.name.lower().startswith(("readme", "licen"))]


def metadata_in(folder: Path) -> Path | None:
    return next((x for x in reversed(tables_in(folder)) if x.name.lower() == "metadata.csv"), None)


def columns_in(row: list[str]) -> dict[str, list[int]]:
    """The places that each column may have, if this row is the header."""
    names = [tidy(cell).lower().replace(" ", "_") for cell in row]
    found: dict[str, list[int]] = {}
    for column, ranks in COLUMNS.items():
        for rank in ranks:
            if places := [i for i, name in enumerate(names) if name in rank.split()]:
                found.setdefault(column, places)
    return found


def find_header(path: Path) -> tuple[dict[str, int], list[str], Any]:
    """Each column's place, the header, and a reader of the rows below it."""
    try:
        text = path.read_text(encoding="utf-8-sig").replace("\0", "")
    except UnicodeDecodeError:
        kind = store.kind_of(path) or "not UTF-8 text"
        raise data.InputError(f'{path} is {kind}: save the table as "CSV UTF-8"') from None
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for _, row in zip(range(20), rows, strict=False):  # a title may stand above the header
            if {"file", "label"} <= (found := columns_in(row)).keys():
                if twice := next((column for column in found if len(found[column]) > 1), None):
                    both = " and ".join(repr(row[i]) for i in found[twice])
                    raise data.InputError(f"{path}: {both} could each be the {twice}; rename one")
                return {column: places[0] for column, places in found.items()}, row, rows
    if kind := store.kind_of(path):
        raise NoHeader(f"{path} is {kind}")
    wanted = "; ".join(COLUMNS[x][0].replace(" ", " or ") for x in ("file", "label", "split"))
    raise NoHeader(
        f"{path} needs a header with these columns, separated by commas, semicolons or tabs: "
        f"{wanted}. It begins with {text.strip().partition(chr(10))[0][:100]!r}"
    )


def by_stem(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for file in sorted(folder.glob("*")):
        found.setdefault(file.stem, []).append(file)
    return found


def read_metadata(path: Path, root: Path) -> list[Entry]:
    """Without a split column, a file's split is the folder that it lies in, right below `root`."""
    entries, problems, lines, stems = [], [], dict[Path, int](), functools.cache(by_stem)
    with store.reading(path):
        columns, header, rows = find_header(path)
        for row in (row for row in rows if "".join(row).strip()):
            row += [""] * (len(header) - len(row))
            line, cells = rows.line_num, {column: row[i] for column, i in columns.items()}
            name = cells["file"].strip().replace("\\", "/")
            # A name may lack its extension, and its accents may be encoded as on another system.
            forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
            file = path.parent / next((x for x in forms if (path.parent / x).exists()), name)
            matches = [file] if file.exists() else stems(file.parent).get(file.name, [file])
            folder = (path.parent.relative_to(root) / name).parts[:1]
            split = tidy(cells.get("split", "".join(folder)))
            if "".join(row[len(header) :]).strip():
                problems.append(f"line {line} has more cells than the header")
            elif empty := next((x for x in cells if tidy(cells[x]) in NO_VALUE), None):
                marker = f": {cells[empty]!r} marks a missing value" if cells[empty] else ""
                problems.append(f"line {line} has no {empty}{marker}")
            elif split.lower() not in SPLIT_NAMES and "split" not in cells:
                raise data.InputError(f"{path} needs a column 'split' that says train, val or test")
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
        note(f"{path} has no column attribute or spurious or place, so groups are unknown")
    return entries


def class_folders(part: Path, unread: list[Path]) -> list[Entry]:
    files, split = images_below(part), SPLIT_NAMES[part.name.lower()]
    loose = [f"{file} is in no class folder" for file in files if file.parent == part]
    tables = f". Labels in {some(unread)} are not read" if unread else ""
    refuse(f"{part} cannot be used{tables}. {LAYOUTS}", loose)
    if deeper := sorted({file.parent for file in files if file.parent.parent != part}):
        note(
            f"the class is the folder right below {part}, and the level of {some(deeper, 3)} is "
            "not read. To make that the label or the attribute, write a metadata.csv"
        )
    return [Entry(file, file.relative_to(part).parts[0], split) for file in files]


def list_images(root: Path) -> list[Entry]:
    if table := metadata_in(root):
        if others := [path for path in tables_in(root) if path != table]:
            note(f"{table} is read, and {some(others)} is not")
        return read_metadata(table, root)
    folders = [path for path in visible(root) if path.is_dir()]
    parts = [path for path in folders if path.name.lower() in SPLIT_NAMES]
    if not parts:
        found = some(path.name + "/" * path.is_dir() for path in [*tables_in(root), *folders])
        inner = [x for x in folders if metadata_in(x) or (x / "train").is_dir()]
        raise data.InputError(
            f"{root} holds neither metadata.csv nor train/, val/ and test/ folders"
            + (f", but {found}. " if found else ". ")
            + (f"Did you mean --dataset {inner[0]}?" if inner else LAYOUTS)
        )
    entries: list[Entry] = []
    unread = [table for folder in (root, *parts) for table in tables_in(folder)]
    for part in parts:
        table, listed = metadata_in(part), None
        try:
            listed = read_metadata(table, root) if table else None
        except NoHeader:  # it may hold captions, beside class folders
            if not any(path.is_dir() for path in visible(part)):
                raise
        unread = [path for path in unread if path != table or listed is None]
        entries += class_folders(part, unread) if listed is None else listed
        check_count(root, len(entries))
    if unread := unread + [folder for folder in folders if folder not in parts]:
        note(f"these are not read: {some(unread, 10)}")
    return entries
