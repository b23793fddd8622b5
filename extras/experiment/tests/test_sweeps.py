"""A sweep is the command's runs, with each different model trained once."""

from pathlib import Path

import pytest
from PIL import Image

import data
import diversevit as dv
from extras.experiment.runs import store, sweep, training
from extras.experiment.tests.helpers import contents, flags, numbers, stop_after
from extras.experiment.views import sweeps

pandas = pytest.importorskip("pandas")
GRID = ["--sweep", "lam=0.5,2", "--sweep", "heads=2,4"]


@pytest.fixture
def trained(monkeypatch):
    """The methods that have been trained to their end."""
    names, finish = [], training.Training.finish

    def counted(self, tick):
        run = finish(self, tick)
        names.append(run["method"])
        return run

    monkeypatch.setattr(training.Training, "finish", counted)
    return names


def test_a_cell_is_a_run_and_a_shared_model_is_trained_once(
    tiny, command, trained, capsys
):
    dv.main([*GRID, *flags(seeds=2, **tiny)])
    assert capsys.readouterr().err.startswith("The sweep has 4 cells and 12 models.")
    assert sorted(trained) == ["div"] * 8 + ["erm"] * 4
    cell = tiny["out"] / "lam2.0-heads4"
    alone = command(out="alone", lam=2, heads=4, seeds=2)
    assert numbers(store.read_results(cell)) == numbers(alone)
    dv.main(flags(out=cell, export=cell / "p.pt", method="erm"))
    assert Image.open(tiny["out"] / "sweep.png").height > 600  # a row for each `heads`

    sheet = pandas.read_csv(tiny["out"] / "results.csv")
    assert list(sheet)[:6] == ["lam", "heads", "method", "rule", "name", "seed"]
    assert len(sheet) == 4 * 2 * 2 * 7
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


def test_a_loss_of_ones_own_is_swept_and_resumed_only_after_a_stop(
    tiny, trained, monkeypatch
):
    def swept(**options):
        config = dv.configure(**tiny, loss="none")
        own = {"mine": lambda grads: grads.abs().mean()}
        return dv.sweep(config, {"lam": [1, 100]}, losses=own, **options)

    with stop_after(monkeypatch, "seed0-erm.partial.pt"):
        swept()
    found = swept(resume=True)
    assert trained == ["mine", "mine", "erm"]
    low, high = [numbers(cell) for cell in found.cells]
    assert low[0] == high[0] and low[1] != high[1] and "mine + Sel" in dv.table(found)
    swept(resume=True)
    assert trained[3:] == ["mine", "mine"]


def test_the_best_cell_is_named_by_validation_images_alone():
    def record(lr, val, ood):
        row = {"val": 99, "held_out": val, "ood": ood, "worst_group": 0}
        figures = sweep.figures_of({"all": row, "head": row})
        return dict(settings={"lr": lr}, method="div", seed=0, made="", figures=figures)

    text = sweeps.best_cells([record(1, 60, 90), record(2, 70, 50), record(3, 65, 80)])
    assert text.endswith("Div, in lr=2.")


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
    with pytest.raises(SystemExit, match="holds a sweep: give a cell"):
        dv.main(flags(out=tiny["out"], rules="all"))


def test_the_placebo_scrambles_the_gradient_that_div_has(tiny):
    config = dv.configure(**tiny | {"depth": 2}, loss="eq6,placebo", lam=4)
    last, every = map(numbers, dv.sweep(config, {"layers": ["last", "all"]}).cells)
    assert [a == b for a, b in zip(last, every, strict=True)] == [True, False, False]
