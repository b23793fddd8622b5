"""What release 01a7432 stored opens whole."""

import json
import pydoc
import shutil
from pathlib import Path

import pytest
import torch

import diversevit as dv
from extras.experiment import command
from extras.experiment.settings import flag
from extras.experiment.tests.helpers import flags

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
    if name == "backbone":
        pytest.importorskip("safetensors")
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
    assert div["rows"] == div["rows"] | expected["rows"]


def test_its_runs_are_reused_with_a_word_and_can_be_chosen_from_again(stored, capsys):
    settings = EXPECTED["folder"]["settings"]  # whose classes it had in another order
    dv.run(dv.configure(out="folder", **settings))
    said = capsys.readouterr().err
    assert "2 stored runs have no digest" in said and "--epochs 16, so this command goes on" in said
    row = EXPECTED["folder"]["rows"]["head"]
    dv.main(["--out", "folder", "--keep", str(row["keep"][0])])
    assert dv.data.read_results("folder")["runs"][1]["rows"]["chosen"] == row
    more = dv.run(dv.configure(out="folder", seeds=2, **settings))
    assert [len(run["history"]) for run in more["runs"]] == [16] * 4


def test_its_default_folders_are_found(stored):
    for name, settings in (("labels8", {"labels": 8}), ("lam3", {"lam": 3})):
        shutil.copytree("collages", f"runs/shapes-quick-{name}")
        assert dv.configure(**settings).out == f"runs/shapes-quick-{name}"


def test_its_thirty_flags_and_its_names_are_there():
    config = json.loads((STORED / "collages/results.json").read_bytes())["config"]
    assert (
        len(config) == 30
        and config.keys() <= vars(command.parser().parse_args(words(config))).keys()
    )
    assert {"ViT", "ViTConfig", "configure", "data", "diversity_loss"} < set(dv.__all__)
    assert {"head_gradients", "load_model", "main", "run"} < set(dv.__all__)
    assert {"Dataset", "InputError", "Split", "draw_groups", "load", "load_image"} <= set(
        dv.data.__all__
    )
    for module in (dv, dv.data):
        manual = pydoc.render_doc(module, renderer=pydoc.plaintext)
        assert all(f"{name}(" in manual for name in module.__all__ if name != "data")


def words(config):
    switches = [flag(name) for name, value in config.items() if isinstance(value, bool)]
    return switches + flags(**{k: v for k, v in config.items() if not isinstance(v, bool)})


@pytest.mark.parametrize(
    ("name", "shorter", "printed"),
    [
        (
            "tutorial",
            {'device="cpu")': 'device="cpu", epochs=1, batch_size=2000, dim=8, depth=1)'},
            ["Same as by hand: True", "add up to the whole: True", "Gain from L_Div, with a set"],
        ),
        (
            "solved",
            {"epochs=8": "epochs=1", "train(dataset.train,": "train(dataset.train.sample(200),"},
            ["add_shortcut: passed", "Div, OOD test accuracy"],
        ),
    ],
)
def test_its_notebooks_run(name, shorter, printed, monkeypatch, capsys):
    pytest.importorskip("IPython")
    monkeypatch.setenv("MPLBACKEND", "agg")
    cells = json.loads((STORED / f"{name}.ipynb").read_bytes())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells).replace("%matplotlib inline", "")
    for old, new in shorter.items():
        assert old in code
        code = code.replace(old, new)
    exec(code, {})
    said = capsys.readouterr().out
    assert all(line in said for line in printed)
