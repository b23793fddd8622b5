"""A folder's files show all that it holds, whatever the last command asked for."""

import csv

import pytest

import diversevit as dv
from extras.experiment.runs import store
from extras.experiment.tests.helpers import TINY, cells, contents, flags
from extras.experiment.tests.test_page import content
from extras.experiment.views import plots

MINE = {"mine": lambda grads: grads.abs().mean()}


@pytest.fixture
def settings(source, tmp_path, monkeypatch):
    """With the CSV and the page, but no picture."""
    monkeypatch.setattr(plots, "write", lambda path, _: path.touch())
    return TINY | dict(dataset="mnist-cifar", data=source, out=tmp_path, epochs=1)


def listed(out):
    with (out / "results.csv").open(encoding="utf-8-sig") as file:
        return {(int(row["seed"]), row["method"]) for row in csv.DictReader(file)}


def test_a_command_that_asks_for_less_prints_less_and_rewrites_nothing(
    settings, tmp_path, capsys
):
    dv.run(dv.configure(**settings, seeds=2), losses=MINE)
    before = contents(tmp_path)
    for more in ([], ["--rules", "all"], ["--loss", "none"]):
        dv.main([*flags(**settings), *more])
        printed = capsys.readouterr().out
        assert "Seeds: 0." in printed and "mine" not in cells(printed)
        assert f"the folder holds {5 if 'none' in more else 4} more" in printed
        assert contents(tmp_path) == before
    for look in (["--rules", "paper"], ["--resume"]):
        dv.main(["--out", str(tmp_path), *look])
        printed = capsys.readouterr().out
        assert "Seeds: 0, 1." in printed and "mine" in cells(printed)
    assert len(listed(tmp_path)) == 6


def test_one_job_for_each_seed_fills_one_folder(settings, tmp_path):
    dv.main(flags(**settings, seed=7))
    dv.main(flags(**settings, seed=2, loss="on-data"))
    expected = {(2, "ERM"), (2, "on-data"), (7, "ERM"), (7, "Div")}
    assert listed(tmp_path) == expected
    page = content((tmp_path / "report.html").read_text("utf-8"))
    assert {(run["seed"], run["title"]) for run in page["runs"]} == expected

    printed = cells(dv.table(tmp_path))
    erm, div = [
        run["rows"]["all"]["ood"] for run in store.read_results(tmp_path)["runs"][2:]
    ]
    assert printed["Div (1 of 2 seeds)"][2] == f"{div:.1f}"
    assert printed["(Div) - (ERM)"][0] == f"{div - erm:+.1f}"  # of seed 7 alone


def test_a_deleted_model_that_nobody_asks_for_stops_no_report(settings, tmp_path):
    dv.main(flags(**settings))
    (tmp_path / "seed0-div.pt").unlink()
    dv.main(flags(**settings, seed=1))
    assert len(listed(tmp_path)) == 4
