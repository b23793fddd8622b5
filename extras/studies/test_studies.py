"""The studies measure what they say, and their stored runs are what the docs show."""

import json
import re

import pytest
import torch

import data
import diversevit as dv
from extras.experiment import run, selection, training
from extras.experiment.selection import Judge
from extras.studies import __main__ as command
from extras.studies import paper, probes, records
from test_diversevit import source  # noqa: F401

TINY = dict(dataset="mnist-cifar", dim=8, head_dim=4, depth=1, epochs=2, batch_size=20)
TINY |= dict(best_epoch=True)
ROOT = command.STORED.parents[1]


@pytest.mark.parametrize("name", command.STUDIES)
def test_printing_a_study_trains_and_writes_nothing(name, tmp_path, monkeypatch, capsys):
    before = {file: file.stat().st_mtime_ns for file in (ROOT / "docs").rglob("*")}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "run", None)
    command.main([name])
    assert "| ERM | all |" in capsys.readouterr().out and not list(tmp_path.iterdir())
    assert {file: file.stat().st_mtime_ns for file in (ROOT / "docs").rglob("*")} == before
    for settings in command.STUDIES[name].grid:
        dv.configure(**settings)  # which refuses what the command would


@pytest.mark.parametrize("first", [0, 100])
def test_a_study_is_the_commands_runs(first, source, tmp_path, monkeypatch, capsys):  # noqa: F811
    study = records.Study(
        [TINY], range(first, first + 2), 4, (), probes.with_fewer_labels, paper.draw
    )
    monkeypatch.setitem(command.STUDIES, "tiny", study)
    monkeypatch.setattr(run, "write_reports", lambda *_: None)
    words = ["tiny", "--out", str(tmp_path), "--data", source, "--device", "cpu"]
    command.main([*words, "--seeds", "1"])
    assert capsys.readouterr().err.startswith("From the start, this takes about 2.0 hours")
    command.main(words)
    assert "Reusing 2 stored runs, and training 2" in capsys.readouterr().err
    figures = records.read(tmp_path / "tiny.json")[3]["figures"]
    config = dv.configure(**TINY, data=source, seed=first + 1, out=tmp_path / "alone", device="cpu")
    div = dv.run(config)["runs"][1]
    shown, hidden = ("val", "ood") if first else ("ood", "val")  # tuning keeps no test figure
    assert (
        figures[f"head.{shown}"] == div["rows"]["head"][shown] and f"head.{hidden}" not in figures
    )
    for curve in ("l_erm", "val", "rank"):
        assert figures[curve] == pytest.approx([x[curve] for x in div["history"]], abs=1e-4)
    assert figures["head_best_epoch.epoch"] == div["rows"]["head_best_epoch"]["epoch"]
    assert f"dfr.{shown}" in figures and (tmp_path / "tiny.png").exists()


def test_a_study_file_of_version_1_is_printed(tmp_path, capsys):
    runs = [
        {"settings": {"epochs": 6} | method, "seed": seed, "device": "cpu", "data": "noise"}
        | {"figures": {"all.id": 90, "all.ood": 60 + gain * seed, "all.worst_group": 0}}
        for method, gain in (({"lam": 0}, 0), ({"lam": 1}, 20), ({"loss": "on-data"}, 2))
        for seed in (0, 1)
    ]
    (tmp_path / "old.json").write_text(json.dumps({"version": 1, "runs": runs}))
    command.main([str(tmp_path / "old.json")])
    printed = capsys.readouterr().out
    assert re.search(r"Div .* \+10.0 \[-117.1, \+137.1\]", printed) and "| on-data |" in printed


def test_dfr_weighs_groups_equally_and_so_drops_the_shortcut():
    torch.manual_seed(0)
    labels = torch.arange(2000) % 2
    cues = torch.where(torch.arange(2000) < 200, 1 - labels, labels)
    inputs = torch.stack([2 * labels + torch.randn(2000), 2.0 * cues, torch.ones(2000)], dim=1)
    real, shortcut, _ = probes.regression(inputs, Judge(data.Split(inputs, labels, cues)), 2, 1e-4)[
        :, 1
    ]
    assert abs(shortcut) < 0.2 * real


def test_what_sees_the_groups_raises_the_worst_one():
    config = dv.configure(preset="quick", dim=32, depth=1, epochs=5, lr=4e-3, device="cpu")
    dataset = data.shapes(0.9, 0)
    model, record = training.fit(run.methods(config, {})[0], dataset)
    rows = record["rows"] | probes.with_fewer_labels(model, dataset, 0)
    for name in ("factors", "factors_64", "dfr"):
        assert rows[name]["worst_group"] > rows["all"]["worst_group"] + 10
    assert (
        rows["factors"]["factors"]
        == selection.factors(selection.Scores(model, dataset).val, Judge(dataset.val))["factors"]
    )


def stored_text():
    """All that the stored runs print."""
    texts = [dv.table(file.parent, "all") for file in command.STORED.glob("*/results.json")]
    for name, study in command.STUDIES.items():
        texts.append(records.table(records.read(command.STORED / f"{name}.json"), study.pairs))
    return "\n".join(texts)


def test_every_mean_and_interval_in_the_manual_has_a_stored_run_behind_it():
    stored, count = stored_text(), 0
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for line in page.read_text("utf-8").replace("**", "").splitlines():
            if not line.startswith(("| the paper", "| its authors' logs")):  # which are theirs
                for figure in re.findall(r"[\d.]+ ± [\d.]*\d|[+-][\d.]+ \[.*?\]", line):
                    count += 1
                    assert figure in stored, f"{page.name}: {figure}"
    assert count > 50


def test_the_readme_quotes_what_its_first_command_printed():
    quoted = re.search(r"```text\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    assert quoted in dv.table(command.STORED / "first-command") + "\n"
