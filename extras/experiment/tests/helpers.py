"""What the tool's tests share."""

import re
from contextlib import contextmanager
from pathlib import Path

import pytest

import data
from extras.experiment.runs import store
from extras.experiment.settings.config import flag

ROOT = Path(__file__).parents[3]
TINY = dict(
    dim=8, head_dim=4, depth=1, epochs=2, batch_size=20, div_batch=5, device="cpu"
)
LEARNS = dict(image_size=8, epochs=30, lr=0.02, batch_size=6, data="cache")  # `folder`
CLASSES = {"$5_off$^": "red", "café": "green", "dog": "blue"}


def flags(**settings):
    return [
        word for name, value in settings.items() for word in (flag(name), str(value))
    ]


def cells(printed):
    """The lines of every Markdown table in a text, by their first cell."""
    lines = [x[1:-1].split("|") for x in printed.splitlines() if x.startswith("|")]
    return {first.strip(): [x.strip() for x in rest] for first, *rest in lines}


def numbers(results):
    return [
        (
            run["seed"],
            run["rows"],
            run["heads"],
            [epoch["l_erm"] for epoch in run["history"]],
        )
        for run in results["runs"]
    ]


def contents(folder):
    return {
        file.name: file.read_bytes() for file in folder.glob("[!.]*") if file.is_file()
    }


def read(folder, **settings):
    return data.load(
        str(folder), folder.parent / "cache", **{"image_size": 8} | settings
    )


def edit(folder, change):
    path = folder / "metadata.csv"
    changed = change(path.read_text(encoding="utf-8"))
    path.write_bytes(changed if isinstance(changed, bytes) else changed.encode())


def without(pattern):
    return lambda text: "\n".join(
        x for x in text.split("\n") if not re.search(pattern, x)
    )


def example(page, containing):
    """The one block of Python in a page of the docs that has these words."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    (block,) = [
        x for x in re.findall(r"```python\n(.*?)```", text, re.S) if containing in x
    ]
    return block


@contextmanager
def stop_after(monkeypatch, name):
    """Ctrl-C, right after the command has written a checkpoint of this name."""
    write = store.write_checkpoint

    def stopping(path, **content):
        write(path, **content)
        if path.name == name:
            raise KeyboardInterrupt

    stopped = pytest.raises((SystemExit, KeyboardInterrupt), match="^(130)?$")
    with monkeypatch.context() as patch, stopped:
        patch.setattr(store, "write_checkpoint", stopping)
        yield
