import json

import pytest
from PIL import Image

import diversevit as dv
from extras.experiment.tests.helpers import CLASSES, TINY, flags
from extras.experiment.views import reports
from test_diversevit import source  # noqa: F401


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(reports, "write_reports", lambda *_: None)


@pytest.fixture
def tiny(source, tmp_path, no_pictures):  # noqa: F811
    """The settings of a tiny experiment that draws nothing."""
    return {"dataset": "mnist-cifar", "data": source, "out": tmp_path / "out"} | TINY


@pytest.fixture
def command(tiny, tmp_path):
    """Runs that experiment with some changes, and returns results.json."""

    def command(*switches, out="out", **settings):
        dv.main([*switches, *flags(**tiny | settings | {"out": tmp_path / out})])
        return json.loads((tmp_path / out / "results.json").read_text())

    return command


@pytest.fixture
def folder(tmp_path):
    """Three classes of plain colour in folders. A metadata.csv adds an attribute."""
    root, lines = tmp_path / "pets", ["file,label,split,attribute"]
    for split in ("train", "val", "test"):
        for label, colour in CLASSES.items():
            (root / split / label).mkdir(parents=True)
            for i, name in enumerate(["a b.JPG", "é.jpeg", "c.webp", "d.png"]):
                Image.new("RGB", (10 + 7 * i, 30 - i), colour).save(
                    root / split / label / name
                )
                lines.append(
                    f"{split}/{label}/{name},{label},{split},{['in', 'out'][i % 2]}"
                )
    (root / "metadata.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return root
