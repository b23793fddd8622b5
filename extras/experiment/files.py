"""Reading that names a bad file, and writing that is whole or not at all."""

import hashlib
import io
import json
import os
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from diversevit import data


def text_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def weights_digest(module: torch.nn.Module | None) -> str:
    digest = hashlib.sha256()
    if module is not None:
        for tensor in module.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with reading(path), path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a library raises on a bad file into a message that names it."""
    try:
        yield
    except data.InputError:
        raise
    except FileNotFoundError:
        raise data.InputError(f"{path} is missing") from None
    except Exception as error:
        first_line = str(error).partition("\n")[0][:150]
        cause = f"{type(error).__name__}: {first_line}"
        what = kind_of(path) or f"truncated, damaged or of another kind ({cause})"
        raise data.InputError(f"{path} is {what}") from error


def kind_of(path: Path) -> str:
    """What a file is, if it is one that people get in place of the one they wanted."""
    if path.is_dir():
        return "a folder"
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        start = file.read(200).lstrip().lower()
    if not start:
        return "empty"
    if b"git-lfs" in start[:30]:
        return "a Git LFS pointer: fetch the file itself with `git lfs pull`"
    if start.startswith((b"<!doctype html", b"<html")):
        return "a web page: download the file itself"
    if start.startswith(b"%pdf"):
        return "a PDF document"
    if start[4:11] in (b"ftyphei", b"ftypmif"):
        return "a HEIC photo: convert it to JPEG"
    if start[8:10] == b'{"' and path.suffix != ".safetensors":
        return "a safetensors file: give its folder as --backbone"
    if path.suffix == ".npz" or not zipfile.is_zipfile(path):
        return ""
    with zipfile.ZipFile(path) as archive:
        names = " ".join(archive.namelist())
    if "xl/workbook" in names:
        return "an Excel workbook"
    if "data.pkl" in names:
        return "a whole pickled model, or another program's checkpoint"
    return "a zip archive: unpack it"


@contextmanager
def writing(path: Path) -> Iterator[io.BytesIO]:
    """A kill or a full disk leaves the old file in place."""
    content = io.BytesIO()
    yield content
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        temporary.write_bytes(content.getbuffer())
        move(temporary, path)
    except OSError as error:
        raise OSError(f"Could not write {path}: {error.strerror}") from error
    finally:
        move(temporary, None)


def write(path: Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def move(path: Path, to: Path | None) -> None:
    """Rename a file, or delete it. On Windows, a scanner may hold it for a moment."""
    for pause in (0.05, 0.2, 0.5, 1, 3, None):
        try:
            if to is None:
                path.unlink(missing_ok=True)
            else:
                os.replace(path, to)
            return
        except PermissionError:
            if pause is None:
                raise
            time.sleep(pause)


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        advice = "give another name, or delete it"
        raise data.InputError(f"{path} exists, and is kept: {advice}")
