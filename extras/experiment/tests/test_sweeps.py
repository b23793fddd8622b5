"""A sweep is the command's runs, with each different model trained once."""

from pathlib import Path

import pytest
from PIL import Image

import data
import diversevit as dv
from extras.experiment.runs import store, sweep, training
from extras.experiment.tests.helpers import cells, contents, flags, numbers, stop_after

pandas = pytest.importorskip("pandas")
GRID = ["--sweep", "lam=0.5,2", "--sweep", "heads=2,4"]


@pytest.fixture
def trained(monkeypatch):
    """The methods that have been trained to their end."""
    names, record = [], training.Training.record

    def counted(self, *given):
        names.append(self.method.name)
        return record(self, *given)

    monkeypatch.setattr(training.Training, "record", counted)
    return names


def test_a_cell_is_a_run_and_a_shared_model_is_trained_once(
    tiny, command, trained, capsys
):
    dv.main([*GRID, *flags(seeds=2, **tiny)])
    assert capsys.readouterr().err.startswith("Reusing 0 stored runs, and training 12.")
    assert sorted(trained) == ["div"] * 8 + ["erm"] * 4
    cell = tiny["out"] / "lam2.0-heads4"
    alone = command(out="alone", lam=2, heads=4, seeds=2)
    assert numbers(store.read_results(cell)) == numbers(alone)
    dv.main(flags(out=cell, export=cell / "p.pt", method="erm"))
    assert Image.open(tiny["out"] / "sweep.png").height > 600  # a row for each `heads`

    sheet = pandas.read_csv(tiny["out"] / "results.csv")
    assert list(sheet)[:6] == ["lam", "heads", "method", "rule", "name", "seed"]
    assert len(sheet) == 12 * 6  # each model once, by each rule
    assert set(sheet.query("method == 'ERM'").lam) == {0}
    assert not sheet.duplicated(["lam", "heads", "method", "seed", "rule"]).any()
    row = sheet.query("lam == 2 and heads == 4 and name == 'Div + Sel' and seed == 1")
    assert row["OOD"].item() == alone["runs"][3]["rows"]["head"]["ood"]
    assert (sheet.epochs == 2).all() and (sheet.rate == 0.002).all()


def test_it_goes_on_after_a_stop(tiny, trained, monkeypatch):
    words = [*GRID, *flags(jobs=1, **tiny)]
    with stop_after(monkeypatch, "seed0-div.partial.pt"):
        dv.main(words)
    assert trained == ["erm"]
    dv.main(words)
    assert len(trained) == 6
    assert dv.table(tiny["out"]).count("Div + Sel") >= 4


def test_a_corrected_penalty_trains_anew_and_its_old_models_are_named(
    tiny, trained, monkeypatch
):
    def swept(lams, weight):
        config = dv.configure(**tiny, loss="none")
        own = {"mine": lambda grads: weight * grads.abs().mean()}
        return dv.sweep(config, {"lam": lams}, losses=own, resume=True)

    with stop_after(monkeypatch, "seed0-erm.partial.pt"):
        swept([1, 100], weight=0)
    found = swept([1, 100], weight=1)
    assert trained == ["mine"] * 4 + ["erm"]
    low, high = [numbers(cell) for cell in found.cells]
    assert low[0] == high[0] and low[1] != high[1] and "mine + Sel" in dv.table(found)
    assert "MIXED" not in dv.table(tiny["out"])
    swept([1], weight=2)
    dv.main(["--sweep", "lam=1", "--out", str(tiny["out"])])
    assert set(sheet_of(tiny).query("method == 'mine'").lam) == {1, 100}
    assert "In lam100.0: MIXED" in dv.table(tiny["out"])
    swept([1, 100], weight=2)
    assert "MIXED" not in dv.table(tiny["out"])


def test_a_shared_erm_counts_once_in_a_paired_difference(tiny):
    found = dv.sweep(dv.configure(**tiny, seeds=5), {"lam": [1, 4]})
    ood = [run["rows"]["head"]["ood"] for run in found.cells[1]["runs"]]
    assert cells(dv.table(found))["lam=4.0"][-2:] == data.difference(
        ood[1::2], ood[::2]
    )


def test_a_cell_that_is_added_later_chooses_heads_as_the_others(tiny):
    dv.main(["--sweep", "lam=1", *flags(**tiny)])
    dv.main(["--sweep", "lam=1,2", "--resume", *flags(out=tiny["out"], labels=3)])
    dv.main(["--sweep", "lam=3", *flags(out=tiny["out"], dataset="mnist-cifar")])
    assert set(sheet_of(tiny).labels) == {16} and set(sheet_of(tiny).lam) == {
        0,
        1,
        2,
        3,
    }


def test_cells_whose_recipe_is_not_stored_get_no_company_of_another(tiny, source):
    dv.main(["--sweep", "lam=1", *flags(**tiny)])
    for name in sweep.FILES:  # as in a sweep that 0.4 stopped
        (tiny["out"] / name).unlink()
    where = flags(out=tiny["out"], dataset="mnist-cifar", data=source)
    with pytest.raises(SystemExit, match="would also differ in"):
        dv.main(["--sweep", "lam=1,2", "--resume", *where])


def sheet_of(tiny):
    return pandas.read_csv(tiny["out"] / "results.csv")


@pytest.mark.parametrize("more", [["--resume"], []])
def test_a_cell_that_is_added_later_gets_the_sweeps_recipe(tiny, trained, more, capsys):
    dv.main(["--sweep", "lam=1,4", *flags(seeds=2, **tiny)])
    dv.main(["--sweep", "lam=10", "--out", str(tiny["out"]), *more])
    assert trained[6:] == ["div", "div"]
    printed = capsys.readouterr().out.split("are in")[1]
    assert "lam=4" not in printed and "The sweep holds more" in printed
    div = sheet_of(tiny).query("name == 'Div'")
    assert list(div.lam) == [1, 1, 4, 4, 10, 10] and set(div.dim) == {8}
    with pytest.raises(SystemExit, match="--epochs was 2 and is 3"):
        dv.main(["--sweep", "lam=20", "--resume", *flags(out=tiny["out"], epochs=3)])


def test_a_stopped_sweep_knows_its_recipe(tiny, monkeypatch):
    with stop_after(monkeypatch, "seed0-erm.partial.pt"):
        dv.main(["--sweep", "lam=1", *flags(**tiny)])
    dv.main(["--sweep", "lam=1,4", "--resume", "--out", str(tiny["out"])])
    assert set(sheet_of(tiny).dim) == {8} and set(sheet_of(tiny).lam) == {0, 1, 4}


@pytest.mark.parametrize("grid", [["--sweep", "lam=1,4"], []])
def test_a_look_at_a_sweep_trains_and_moves_nothing(tiny, grid, monkeypatch, capsys):
    found = dv.sweep(dv.configure(**tiny, best_epoch=True), {"lam": [1, 4]})
    for rules in ("", "all"):
        assert dv.table(found, rules) == dv.table(tiny["out"], rules)
    assert "best epoch" in dv.table(found) and "last epoch" not in dv.table(found)
    stamps = {x: x.stat().st_mtime_ns for x in tiny["out"].rglob("*")}
    monkeypatch.setattr(training.Training, "fit", None)
    dv.main([*grid, *flags(out=tiny["out"], rules="all")])
    assert dv.table(found, "all") in capsys.readouterr().out
    assert {x: x.stat().st_mtime_ns for x in tiny["out"].rglob("*")} == stamps
    with pytest.raises(SystemExit, match="a cell's folder"):
        dv.main([*grid, *flags(out=tiny["out"], select_by="worst-group")])


def test_a_row_has_the_settings_of_its_model_and_stands_once(tiny):
    config = dv.configure(**tiny, tuned_lr=0.5, schedule="steps")
    own = {"mine": dv.Loss(lambda grads: grads.abs().mean(), lam=0.25)}
    found = dv.sweep(config, {"lam": [1, 4]}, losses=own)
    rows = sheet_of(tiny).query("rule == 'Sel'")[["method", "lam", "lr", "schedule"]]
    assert rows.to_numpy().tolist() == [
        ["ERM", 0, 0.002, "steps"],
        ["Div", 1, 0.002, "steps"],
        ["ERM, tuned", 0, 0.5, "cycle"],
        ["mine", 0.25, 0.002, "steps"],
        ["Div", 4, 0.002, "steps"],
    ]
    assert dv.table(found).count("| mine + Sel (lam=0.25) ") == 1


def test_a_sweep_of_the_batch_size_changes_no_epochs_unseen(folder, tmp_path):
    settings = dict(dataset=folder, data=tmp_path, out=tmp_path / "out", image_size=8)
    with pytest.raises(data.InputError, match="give --epochs"):
        dv.sweep(dv.configure(**settings), {"batch_size": [2, 6]})
    found = dv.sweep(dv.configure(**settings, epochs=1, dim=8), {"batch_size": [2, 6]})
    assert [cell["config"]["epochs"] for cell in found.cells] == [1, 1]


def test_the_best_cell_is_named_by_validation_images_alone():
    def record(lr, val, ood):
        row = {"val": 99, "held_out": val, "ood": ood, "worst_group": 0}
        figures = sweep.figures_of({"all": row, "head": row})
        return dict(settings={"lr": lr}, method="div", seed=0, made="", figures=figures)

    records = [record(1, 60, 90), record(2, 70, 50), record(3, 65, 80)]
    text = dv.table(sweep.Sweep(Path(), ["lr"], {"seeds": 1}, records))
    assert text.endswith("- Div, in lr=2\n- Div + Sel, in lr=2")
    assert cells(text)["lr=2"][:5] == ["Div + Sel", "1", "50.0", "0.0", "70.0"]


def test_a_run_writes_the_same_csv_with_names_as_text(folder, tmp_path):
    pets = folder.rename(tmp_path / "=pets")
    settings = dict(dataset=pets, data=tmp_path, image_size=8, dim=8, epochs=1)
    results = dv.run(dv.configure(out=tmp_path / "out", **settings))
    sheet = pandas.read_csv(tmp_path / "out/results.csv")
    assert set(sheet.dataset) == {"'=pets"} and set(sheet.method) == {"ERM", "Div"}
    assert all(name in dv.table(results, "all") for name in sheet.name)
    assert tmp_path.name not in (tmp_path / "out/results.csv").read_text("utf-8")


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "needs a grid"),
        ({"lr": 0.1}, "Give a list of values"),
        ({"lr": []}, "1 to 200 cells"),
        ({"lr": range(20), "lam": range(20)}, "not 400"),
        ({"lr": [0.1, 1e-1]}, "twice"),
        ({"seed": [0, 1]}, "give --seeds"),
        ({"labels": [4, 8]}, "changes no model"),
        ({"rate": [1]}, "no setting 'rate'"),
        ({"heads": [2, 0]}, "heads must be"),
    ],
)
def test_a_bad_grid_is_refused_before_any_training(tiny, grid, message):
    with pytest.raises(data.InputError, match=message):
        dv.sweep(dv.configure(**tiny), grid)
    assert not tiny["out"].exists()


@pytest.mark.parametrize("words", ["--sweep lr=a", "--sweep lr", "--sweep speed=1"])
def test_a_mistyped_sweep_is_named(words, capsys):
    with pytest.raises(SystemExit):
        dv.main(words.split())
    assert "argument --sweep: " in capsys.readouterr().err


def test_a_sweep_leaves_a_run_or_a_users_file_in_its_folder_alone(tiny):
    tiny["out"].mkdir()
    Path(tiny["out"], "results.csv").write_text("mine")
    with pytest.raises(SystemExit, match="holds results.csv"):
        dv.main([*GRID, *flags(**tiny)])
    assert contents(tiny["out"]) == {"results.csv": b"mine"}


def test_a_cell_that_diverges_is_named_and_the_others_finish(tiny):
    found = dv.sweep(dv.configure(**tiny), {"lr": [1e-3, 1e30, 1e-2]})
    assert [cell["config"]["lr"] for cell in found.cells] == [1e-3, 1e-2]
    for text in (dv.table(found), dv.table(tiny["out"])):
        assert "In lr1e+30: LEFT OUT. Seed 0" in text and "lr=1e+30" not in text
    dv.sweep(dv.configure(**tiny), {"lr": [1e-4]}, resume=True)
    assert "In lr1e+30: LEFT OUT" in dv.table(tiny["out"])
    alone = dv.sweep(
        dv.configure(**tiny | {"out": tiny["out"] / "b"}), {"lr": [1, 1e30]}
    )
    assert "lr=1.0" in cells(dv.table(alone))
    with pytest.raises(FloatingPointError):
        dv.sweep(dv.configure(**tiny), {"lr": [1e30, 1e31]})


def test_another_sweep_puts_the_first_ones_files_aside(tiny):
    def swept(words):
        dv.main(["--sweep", words, *flags(loss="none", **tiny)])

    swept("heads=2")
    swept("heads=2,4")
    first = contents(tiny["out"])
    swept("lr=0.1")
    assert contents(tiny["out"] / "old-1") == first
    with pytest.raises(SystemExit, match="a sweep: give --sweep"):
        dv.main(flags(out=tiny["out"], epochs=1))
