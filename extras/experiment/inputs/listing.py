"""Which images a folder holds, with which labels: class folders, or metadata.csv."""

import csv
import functools
import io
import itertools
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from diversevit import data

from ..files import kind_of, reading
from ..terminal import note, refuse, some

MAX_IMAGES = 100_000
TABLES: tuple[str, ...] = (
    ".csv",
    ".tsv",
    ".json",
    ".jsonl",
    ".xml",
    ".txt",
    ".xls",
    ".xlsx",
)
TABLES += (".parquet", ".mat")
NOT_IMAGES = (".db", ".ini", ".md", *TABLES)
LAYOUTS = (
    "Put each image in train/CLASS/, val/CLASS/ or test/CLASS/, or list the images "
    "in a metadata.csv with the columns file, label and split"
)
COLUMNS = {  # each one's names, in ranks. The first rank that occurs counts
    "file": (
        "file filename img_filename path image",
        "file_name filepath file_path image_path image_id image_name",
        "id",
    ),
    "label": ("label y class", "labels target"),
    "split": ("split",),
    "attribute": ("attribute spurious place", "a"),
}
SPLITS = {
    "train": "train training 0",
    "val": "val valid validation 1",
    "test": "test testing 2",
}
SPLIT_NAMES = {name: split for split, names in SPLITS.items() for name in names.split()}
# As R, pandas, databases and spreadsheets write it. "None" and "Na" may well be meant.
NO_VALUE = {"", "NA", "<NA>", "N/A", "n/a", "NaN", "nan", "NAN", "-nan"}
NO_VALUE |= {"NULL", "null", "\\N"}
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
        limit = f"{MAX_IMAGES:,} images, which is the limit"
        raise data.InputError(f"{where} has more than {limit}")


def visible(folder: Path) -> list[Path]:
    """A folder's content, without what operating systems and editors leave behind."""
    litter = (".", "__MACOSX", "Icon\r", "@eaDir")
    return [
        path for path in sorted(folder.iterdir()) if not path.name.startswith(litter)
    ]


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file at any depth. Links are followed, unless they lead in a circle."""
    real = folder.resolve()
    if any(path.is_relative_to(real) for path in above):
        loop = f"a link back to {real}, which makes a loop"
        raise data.InputError(f"{folder} is {loop}: remove it")
    for path in visible(folder):
        if path.is_dir():
            yield from files_below(path, (*above, real))
        else:
            yield path


def images_below(folder: Path) -> list[Path]:
    files = []
    for file in files_below(folder):
        if file.suffix.lower() not in NOT_IMAGES:
            files.append(file)
        check_count(folder, len(files))
    return files


def tables_in(folder: Path) -> list[Path]:
    """Files that may hold labels."""
    tables = [path for path in visible(folder) if path.suffix.lower() in TABLES]
    return [
        path for path in tables if not path.name.lower().startswith(("readme", "licen"))
    ]


def metadata_in(folder: Path) -> Path | None:
    found = [x for x in tables_in(folder) if x.name.lower() == "metadata.csv"]
    return found[-1] if found else None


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
        kind = kind_of(path) or "not UTF-8 text"
        raise data.InputError(
            f'{path} is {kind}: save the table as "CSV UTF-8"'
        ) from None
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for row in itertools.islice(rows, 20):  # a title may stand above the header
            found = columns_in(row)
            if {"file", "label"} <= found.keys():
                for column, places in found.items():
                    if len(places) > 1:
                        both = " and ".join(repr(row[i]) for i in places)
                        problem = f"{both} could each be the {column}; rename one"
                        raise data.InputError(f"{path}: {problem}")
                return {name: places[0] for name, places in found.items()}, row, rows
    if kind := kind_of(path):
        raise NoHeader(f"{path} is {kind}")
    wanted = [COLUMNS[x][0].replace(" ", " or ") for x in ("file", "label", "split")]
    first_line = text.strip().partition("\n")[0][:100]
    raise NoHeader(
        f"{path} needs a header with these columns, separated by commas, semicolons or "
        f"tabs: {'; '.join(wanted)}. It begins with {first_line!r}"
    )


def by_stem(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for file in sorted(folder.glob("*")):
        found.setdefault(file.stem, []).append(file)
    return found


def files_named(
    folder: Path, name: str, stems: Callable[[Path], dict[str, list[Path]]]
) -> list[Path]:
    """A name may lack its extension, or encode its accents as another system does."""
    forms = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    for form in forms:
        if (folder / form).exists():
            return [folder / form]
    file = folder / name
    return stems(file.parent).get(file.name, [file])


def read_metadata(path: Path, root: Path) -> list[Entry]:
    """Without a split column, a file's split is its folder right below `root`."""
    entries: list[Entry] = []
    problems = []
    lines: dict[Path, int] = {}
    stems = functools.cache(by_stem)
    with reading(path):
        columns, header, rows = find_header(path)
        for row in rows:
            if not "".join(row).strip():
                continue
            row += [""] * (len(header) - len(row))
            cells = {column: row[i] for column, i in columns.items()}
            name = cells["file"].strip().replace("\\", "/")
            matches = files_named(path.parent, name, stems)
            folder = (path.parent.relative_to(root) / name).parts[:1]
            split = tidy(cells.get("split", "".join(folder)))
            empty = [column for column in cells if tidy(cells[column]) in NO_VALUE]
            line = f"line {rows.line_num}"
            if "".join(row[len(header) :]).strip():
                problems.append(f"{line} has more cells than the header")
            elif empty and cells[empty[0]]:
                marker = f"{cells[empty[0]]!r} marks a missing value"
                problems.append(f"{line} has no {empty[0]}: {marker}")
            elif empty:
                problems.append(f"{line} has no {empty[0]}")
            elif split.lower() not in SPLIT_NAMES and "split" not in cells:
                needed = "a column 'split' that says train, val or test"
                raise data.InputError(f"{path} needs {needed}")
            elif split.lower() not in SPLIT_NAMES:
                problems.append(f"{line}: {split!r} is not train, val or test")
            elif len(matches) > 1:
                problems.append(f"{line} lacks an extension, and fits {some(matches)}")
            elif matches[0] in lines:
                problems.append(f"{line} repeats the file of line {lines[matches[0]]}")
            else:
                lines[matches[0]] = rows.line_num
                split = SPLIT_NAMES[split.lower()]
                attribute = cells.get("attribute", "")
                entries.append(Entry(matches[0], cells["label"], split, attribute))
            check_count(path, len(entries))
    refuse(f"{path} cannot be used", problems)
    others = [x for i, x in enumerate(header) if i not in columns.values()]
    unread = [repr(name) for name in others if name.strip()]
    if unread:
        note(f"these columns of {path} are not read: {some(unread, 10)}")
    if "attribute" not in columns:
        lacking = "no column attribute or spurious or place"
        note(f"{path} has {lacking}, so groups are unknown")
    return entries


def class_folders(part: Path, unread: list[Path]) -> list[Entry]:
    files = images_below(part)
    loose = [f"{file} is in no class folder" for file in files if file.parent == part]
    tables = f". Labels in {some(unread)} are not read" if unread else ""
    refuse(f"{part} cannot be used{tables}. {LAYOUTS}", loose)
    deeper = sorted({file.parent for file in files if file.parent.parent != part})
    if deeper:
        note(
            f"the class is the folder right below {part}, and the level of "
            f"{some(deeper, 3)} is not read. To make that the label or the attribute, "
            "write a metadata.csv"
        )
    split = SPLIT_NAMES[part.name.lower()]
    return [Entry(file, file.relative_to(part).parts[0], split) for file in files]


def no_layout(root: Path, folders: list[Path]) -> str:
    """What to say of a folder that has neither layout."""
    text = f"{root} holds neither metadata.csv nor train/, val/ and test/ folders"
    found = [x.name for x in tables_in(root)] + [f"{x.name}/" for x in folders]
    if found:
        text += f", but {some(found)}"
    for inner in folders:
        if metadata_in(inner) or (inner / "train").is_dir():
            return f"{text}. Did you mean --dataset {inner}?"
    return f"{text}. {LAYOUTS}"


def listed_in(part: Path, root: Path) -> list[Entry] | None:
    """By a split's own metadata.csv, unless it holds captions for class folders."""
    table = metadata_in(part)
    try:
        return read_metadata(table, root) if table else None
    except NoHeader:
        if not any(path.is_dir() for path in visible(part)):
            raise
        return None


def list_images(root: Path) -> list[Entry]:
    table = metadata_in(root)
    if table:
        others = [path for path in tables_in(root) if path != table]
        if others:
            note(f"{table} is read, and {some(others)} is not")
        return read_metadata(table, root)
    folders = [path for path in visible(root) if path.is_dir()]
    parts = [path for path in folders if path.name.lower() in SPLIT_NAMES]
    if not parts:
        raise data.InputError(no_layout(root, folders))
    entries: list[Entry] = []
    unread = [table for folder in (root, *parts) for table in tables_in(folder)]
    for part in parts:
        listed = listed_in(part, root)
        if listed is None:
            entries += class_folders(part, unread)
        else:
            entries += listed
            unread = [path for path in unread if path != metadata_in(part)]
        check_count(root, len(entries))
    unread += [folder for folder in folders if folder not in parts]
    if unread:
        note(f"these are not read: {some(unread, 10)}")
    return entries
