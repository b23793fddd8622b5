"""Files that are written whole or not at all, and that carry a version."""

from __future__ import annotations

import hashlib
import io
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from data import check_version, reading
from extras.experiment.records import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1  # of checkpoints, exported models, results.json and the image caches


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with reading(path), path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def text_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def weights_digest(module: torch.nn.Module | None) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values() if module else ():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


@contextmanager
def writing(path: Path) -> Iterator[io.BytesIO]:
    """Write a file whole or not at all: a kill or a full disk leaves the old one in place."""
    content = io.BytesIO()
    yield content
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        temporary.write_bytes(content.getbuffer())
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(f"Could not write {path}: {error.strerror}") from error
    finally:
        temporary.unlink(missing_ok=True)


def write_checkpoint(path: Path, **content: Any) -> None:
    with writing(path) as file:
        torch.save({"version": FORMAT_VERSION, **content}, file)


def read_checkpoint(path: Path) -> dict[str, Any]:
    with reading(path):
        content = torch.load(path, map_location="cpu", weights_only=True)
        check_version(path, content.get("version", 1), FORMAT_VERSION)
    return content


def write_results(out: Path, results: Results) -> None:
    with writing(out / "results.json") as file:
        file.write(json.dumps(results, indent=1, allow_nan=False).encode())


def read_results(out: Path) -> Results:
    path = Path(out, "results.json")
    with reading(path):
        results: Results = json.loads(path.read_bytes())
        check_version(path, results["version"], FORMAT_VERSION)
        config = results["config"]
        for run in results["runs"] + results["ceilings"]:
            # The first release kept one choice of heads for the whole folder.
            run.setdefault(
                "selection", {"select_by": config["select_by"], "labels": config["labels"]}
            )
    return results


def write_figure(path: Path, figure: Figure) -> None:
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a class may be named "$5_off"
    with writing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a letter that the font lacks shows as a box
        figure.savefig(file, format="png", dpi=100, pil_kwargs={"compress_level": 3})
