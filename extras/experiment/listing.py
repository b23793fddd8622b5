"""Which images a folder holds, with which labels, in each of the layouts that people use."""

from collections.abc import Iterator
from pathlib import Path

from data import InputError
from extras.experiment.metadata import SPLIT_NAMES, Entry, NoHeader, check_count, read_metadata
from extras.experiment.terminal import note, refuse, some

TABLES = (".csv", ".tsv", ".json", ".jsonl", ".xml", ".txt", ".xls", ".xlsx", ".parquet", ".mat")
NOT_IMAGES = (".db", ".ini", ".md", *TABLES)
LAYOUTS = (
    "Put each image in train/CLASS/, val/CLASS/ or test/CLASS/, or list the images in a "
    "metadata.csv with the columns file, label and split"
)


def visible(folder: Path) -> list[Path]:
    """A folder's content, without what operating systems and editors leave behind."""
    litter = (".", "__MACOSX", "Icon\r", "@eaDir")
    return [path for path in sorted(folder.iterdir()) if not path.name.startswith(litter)]


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file at any depth. Links are followed, unless they lead round in a circle."""
    real = folder.resolve()
    if any(real == path or real in path.parents for path in above):
        raise InputError(f"{folder} is a link back to {real}, which makes a loop: remove it")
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
    return [
        path
        for path in visible(folder)
        if path.suffix.lower() in TABLES and not path.name.lower().startswith(("readme", "licen"))
    ]


def metadata_in(folder: Path) -> Path | None:
    return next((x for x in reversed(tables_in(folder)) if x.name.lower() == "metadata.csv"), None)


def class_folders(part: Path, unread: list[Path]) -> list[Entry]:
    files = images_below(part)
    if loose := [f"{file} is in no class folder" for file in files if file.parent == part]:
        tables = f". Labels in {some(unread)} are not read" if unread else ""
        refuse(f"{part} cannot be used{tables}. {LAYOUTS}", loose)
    if deeper := sorted({file.parent for file in files if file.parent.parent != part}):
        note(
            f"the class is the folder right below {part}, and the level of {some(deeper, 3)} is "
            "not read. To make that the label or the attribute, write a metadata.csv"
        )
    split = SPLIT_NAMES[part.name.lower()]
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
        raise InputError(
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
