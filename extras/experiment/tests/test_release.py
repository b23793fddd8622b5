"""What release 01a7432 stored opens whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import diversevit as dv

STORED = Path(__file__).with_name("release-1")
EXPECTED = json.loads((STORED / "expected.json").read_bytes())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_checkpoint_gives_the_same_logits(name):
    model = dv.load_model(STORED / name / "seed0-div.pt")
    height, width = model.config.image_size
    images = torch.linspace(0, 1, 6 * height * width).view(2, 3, height, width)
    torch.testing.assert_close(model(images, keep=[1]), torch.tensor(EXPECTED[name]["logits"]))


@pytest.mark.parametrize("name", EXPECTED)
def test_results_and_caches_are_reused(stored, name):
    before = json.loads(Path(name, "results.json").read_bytes())["runs"]
    caches = {file: file.stat().st_mtime_ns for file in Path("cache").iterdir()}
    runs = dv.run(dv.configure(out=name, **EXPECTED[name]["settings"]))["runs"]
    assert [{key: run[key] for key in before[0]} for run in runs] == before
    assert {file: file.stat().st_mtime_ns for file in Path("cache").iterdir()} == caches


def test_a_half_finished_run_goes_on_to_the_same_numbers(stored):
    (first,) = torch.load("stopped/seed0-div.partial.pt", weights_only=True)["history"]
    expected = EXPECTED["collages"]
    _, div = dv.run(dv.configure(out="stopped", **expected["settings"]))["runs"]
    assert div["history"][0]["seconds"] == first["seconds"]
    assert [epoch["l_erm"] for epoch in div["history"]] == pytest.approx(expected["l_erm"], 1e-3)
    assert div["rows"] == expected["rows"]
