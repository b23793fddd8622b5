"""The studies measure what they say."""

import itertools
import json
import re
from dataclasses import replace

import pytest
import torch

import data
import diversevit as dv
from extras.experiment import api, edits
from extras.experiment.methods.judge import Judge
from extras.experiment.runs import models, sweep
from extras.experiment.tests.helpers import cells, example
from extras.studies import __main__ as command
from extras.studies import centred, figures, paper, probes, rates
from extras.studies.catalogue import EVERY_RULE, STORED, STUDIES, stored
from extras.studies.study import Cell, Part, Study
from test_diversevit import source  # noqa: F401

TINY = dict(dataset="mnist-cifar", dim=8, head_dim=4, depth=1, epochs=2, batch_size=20)
DOCS = STORED.parent
DONE = [name for name in STUDIES if name != "paper-20"]  # which waits for a GPU


@pytest.mark.parametrize("name", [*DONE, "paper-jpeg"])
def test_printing_a_study_trains_and_writes_nothing(
    name, tmp_path, monkeypatch, capsys
):
    before = {file: file.stat().st_mtime_ns for file in DOCS.rglob("*")}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(api, "train", None)
    command.main([name])
    assert "| ERM + Sel" in capsys.readouterr().out and not list(tmp_path.iterdir())
    assert {file: file.stat().st_mtime_ns for file in DOCS.rglob("*")} == before


@pytest.mark.parametrize("name", DONE)
def test_the_stored_runs_are_those_that_the_study_describes(name):
    records = stored(name)
    for settings, seeds, grid in STUDIES[name].parts:
        for chosen in itertools.product(*(grid or {}).values()):
            cell = settings | dict(zip(grid or {}, chosen, strict=True))
            dv.configure(**cell)  # which refuses what the command would
            assert {x["seed"] for x in Cell(cell, "erm").among(records)} == set(seeds)
    assert not any("JPEG" in record["made"] for record in records)


@pytest.mark.parametrize("first", [0, 100])
def test_a_study_is_the_commands_runs(first, source, tmp_path, monkeypatch, capsys):
    part = Part(TINY, range(first, first + 2))
    monkeypatch.setitem(STUDIES, "tiny", Study([part], **EVERY_RULE))
    words = ["tiny", "--out", str(tmp_path), "--data", source, "--device", "cpu"]
    command.main([*words, "--seeds", "1"])
    command.main(words)
    assert "Reusing 2 stored runs, and training 2" in capsys.readouterr().err
    found = sweep.read(tmp_path / "tiny.json").records[3]["figures"]
    where = dict(data=source, out=tmp_path / "alone", device="cpu")
    div = dv.run(dv.configure(**TINY, **where, seed=first + 1))["runs"][1]
    shown = "val" if first else "ood"
    assert (
        found[f"head.{shown}"] == div["rows"]["head"][shown] and f"dfr.{shown}" in found
    )
    tested = [x for x in found if x.endswith((".ood", ".id", ".test", ".robust"))]
    assert bool(tested) == (first == 0)  # tuning keeps no test figure


def test_the_study_that_waits_is_the_unchanged_preset_and_its_pairs_are_found(
    source, tmp_path, monkeypatch, capsys
):
    with pytest.raises(SystemExit, match="no stored runs yet"):
        command.main(["paper-20"])
    ((settings, seeds, _),) = paper.TWENTY.parts
    assert dv.configure(**settings, out="") == dv.configure(
        preset="paper", bfloat16=False, out=""
    )
    monkeypatch.setattr(dv, "PAPER_MODEL", dv.ViTConfig(patch_size=16, dim=8, depth=1))
    monkeypatch.setattr(dv, "PAPER_RECIPE", replace(dv.PAPER_RECIPE, epochs=2))
    command.main(["paper-20", "--out", str(tmp_path), "--data", source, "--seeds", "2"])
    records = sweep.read(tmp_path / "paper-20.json").records
    assert [x["seed"] for x in records] == [10, 10, 11, 11] and len(seeds) == 20
    assert all(
        len(records[0]["figures"][x]) > 1 for x in ("l_erm", "val", "heads.robust")
    )
    sel = [x["figures"]["head_best_epoch.ood"] for x in records]
    gain = cells(capsys.readouterr().out)["(Div + Sel) - (ERM + Sel)"]
    assert gain == data.difference(sel[1::2], sel[::2])


def test_the_pinned_rate_is_the_one_that_the_stored_runs_had():
    for cell in paper.METHODS.values():
        erm = dv.methods(dv.configure(**cell.settings))["ERM"]
        assert erm.lr == 1e-3 and len(cell.among(stored("paper"))) == 5


def test_the_centred_row_is_that_of_the_manuals_recipe():
    code, names = example("editing.md", "def centred"), {}
    exec(code.split("\n\n\nrun")[0], names)
    dataset = data.shapes(0.9, 0)
    model = dv.fit(dataset, dv.MINI_MODEL, replace(dv.MINI_RECIPE, epochs=1)).model
    alone = [names["centred"](model, dataset.train, [i]) for i in range(4)]
    logits = [dv.predict(own, dataset.val, [i]) for i, own in enumerate(alone)]
    (best,) = dv.select_heads(logits, dataset.val)
    row = centred.probe(model, dataset, 0)["centred"]
    for key, value in dv.score(alone[best], dataset, [best]).items():
        assert row[key] == pytest.approx(value, abs=0.3)  # rounding may decide an image


def test_one_command_draws_every_figure_of_the_manual(tmp_path):
    figures.main(["--out", str(tmp_path)])
    assert {x.name for x in tmp_path.iterdir()} == {
        x.name for x in DOCS.glob("figures/*")
    }


def test_specialisation_is_the_range_of_the_heads_leans():
    heads = {"heads.robust": [85, 50, 60], "heads.spurious": [55, 100, 60]}
    record = {"settings": {}, "method": "div", "seed": 3, "figures": heads}
    assert rates.specialisation([record], Cell({}, "div")) == {3: 80}


def test_a_study_file_of_version_2_is_printed(capsys):
    command.main([str(edits.HERE / "tests/release-3/study.json")])
    printed = capsys.readouterr().out
    assert "ERM + warm-up + Sel *" in printed and "Div + factors" in printed


def test_a_study_file_of_version_1_is_printed(tmp_path, capsys):
    runs = [
        {
            "settings": {"epochs": 6} | method,
            "seed": seed,
            "device": "cpu",
            "data": "noise",
        }
        | {"figures": {"all.id": 90, "all.ood": 60 + gain * seed, "all.worst_group": 0}}
        for method, gain in (
            ({"lam": 0}, 0),
            ({"lam": 1}, 20),
            ({"loss": "on-data"}, 2),
        )
        for seed in (0, 1)
    ]
    (tmp_path / "old.json").write_text(json.dumps({"version": 1, "runs": runs}))
    command.main([str(tmp_path / "old.json")])
    printed = capsys.readouterr().out
    assert re.search(r"Div .* \+10.0 +\| 1 of 2", printed) and "on-data *" in printed


def test_dfr_weighs_groups_equally_and_so_drops_the_shortcut():
    torch.manual_seed(0)
    labels = torch.arange(2000) % 2
    cues = torch.where(torch.arange(2000) < 200, 1 - labels, labels)
    inputs = torch.stack(
        [2 * labels + torch.randn(2000), 2.0 * cues, torch.ones(2000)], dim=1
    )
    real, shortcut, _ = probes.regression(
        inputs, Judge.of(data.Split(inputs, labels, cues)), 2, 1e-4
    )[:, 1]
    assert abs(shortcut) < 0.2 * real


def test_what_sees_the_groups_raises_the_worst_one(tmp_path):
    config = dv.configure(preset="quick", out=tmp_path, loss="none", device="cpu")
    rows = dv.run(config)["runs"][0]["rows"]
    model = models.load_for_tool(tmp_path / "seed0-erm.pt", config)
    rows |= probes.with_fewer_labels(model, data.shapes(0.9, 0), 0)
    for name in ("factors", "factors_64", "dfr"):
        assert rows[name]["worst_group"] > rows["all"]["worst_group"] + 10
