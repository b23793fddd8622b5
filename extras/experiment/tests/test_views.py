"""Looking at a run leaves it as it was, and an export is what we say it is."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import data
import diversevit as dv
from extras.experiment.runs import store, training
from extras.experiment.settings import presets
from extras.experiment.tests.helpers import (
    LEARNS,
    TINY,
    cells,
    contents,
    edit,
    flags,
    numbers,
    stop_after,
    without,
)
from extras.experiment.views import advice, reports


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pets(folder, command):
    """A run in `out` that gets every image right."""
    results = command(dataset=folder, **LEARNS)
    assert results["runs"][0]["rows"]["all"]["test"] == 100
    return results


def row(printed, name):
    return cells(printed)[name][1:4]


def file_scores(printed):
    return float(re.search(r"OOD ([\d.]+)%", printed)[1])


@pytest.mark.parametrize(
    "words",
    [
        "--keep 0",
        "--keep 0 --labels 4 --dataset other",
        "--rules all",
        "--select-by worst-group",
        "--export x.pt --jobs 1",
        "--export x.pt --dataset pets",
        "--select-by worst-group --dataset other",
        "--export x.pt --threads 1 --no-bfloat16 --seeds 1 --rules all",
        "--export x.pt --keep 1,2 --select-by worst-group --plain",
    ],
)
def test_a_view_trains_moves_and_rewrites_nothing(pets, folder, words, monkeypatch):
    edit(shutil.copytree(folder, Path("other")), without("dog,test,in"))
    before = contents(Path("out"))
    monkeypatch.setattr(training.Training, "fit", None)
    dv.main(["--out", "out", *words.split()])
    assert contents(Path("out")) == before and not list(Path("out").glob("old-*"))


@pytest.mark.parametrize("words", ["--jobs 1", "--device cpu", "--best-epoch"])
def test_no_flag_that_says_nothing_of_training_sets_a_run_aside(words, no_pictures):
    dv.main(flags(out="out", seeds=1, tuned_lr=0, **TINY | {"batch_size": 2000}))
    with pytest.raises(SystemExit, match="out holds a run of other settings"):
        dv.main(["--out", "out", *words.split()])
    with pytest.raises(SystemExit, match="typo holds no run"):
        dv.main(["--out", "typo", "--export", "x.pt", *words.split()])


def test_a_first_command_that_names_no_recipe_goes_on_when_repeated(
    folder, monkeypatch
):
    monkeypatch.setattr(presets, "LEAST_STEPS", 1)
    monkeypatch.setattr(dv, "QUICK_RECIPE", dv.Recipe(epochs=1))
    words = flags(dataset=folder, out="out", data="cache", jobs=1, export="p.pt")
    words += ["--method", "div"]
    with stop_after(monkeypatch, "seed0-div.partial.pt"):
        dv.main(words)
    dv.main(words)
    assert Path("p.pt").exists() and not Path("out/old-1").exists()


def test_the_printed_export_chooses_as_the_printed_table(pets, folder, command, capsys):
    command(dataset=folder, select_by="worst-group", **LEARNS)
    assert "--select-by worst-group --export" in capsys.readouterr().out


def test_resume_keeps_ones_own_loss_in_the_reports(folder):
    config = dv.configure(dataset=folder, out="out", image_size=8, data="cache", **TINY)
    dv.run(config, losses={"mine": lambda grads: grads.abs().mean()})
    Path("out/results.csv").unlink()
    dv.main(["--out", "out", "--resume"])
    assert "mine + Sel" in Path("out/results.csv").read_text("utf-8")


def test_no_report_outlives_the_results_that_it_shows(folder, monkeypatch):
    words = flags(dataset=folder, out="out", image_size=8, data="cache", **TINY)
    dv.main(words)
    one_seed = Path("out/results.csv").read_text("utf-8").count("\n") - 1
    with monkeypatch.context() as patch:
        patch.setattr(reports, "write_reports", lambda *_: None)  # as after a stop
        dv.main([*words, "--seeds", "2"])
    dv.main([*words, "--seeds", "2"])
    assert Path("out/results.csv").read_text("utf-8").count("\n") == 2 * one_seed + 1


def test_the_training_command_with_another_way_to_choose_is_a_view(tiny):
    def run(out, **choice):
        return dv.run(dv.configure(**tiny | {"out": out}, **choice), reuse=True)

    choice = {"select_by": "worst-group", "labels": 3}
    expected, first = numbers(run("fresh", **choice)), numbers(run("out"))
    before = contents(Path("out"))
    assert numbers(run("out", **choice)) == expected != first
    assert contents(Path("out")) == before


def test_keep_gives_the_row_of_those_heads_for_one_seed(command, capsys):
    runs = command(seeds=2)["runs"]
    for seed in (0, 1):
        best = runs[2 * seed]["rows"]["subset"]
        config = dv.configure(out="out", keep=best["keep"], seed=seed)
        chosen = store.find_run(dv.run(config), seed, "erm")["rows"]["chosen"]
        assert chosen | {"held_out": best["held_out"]} == best
    for settings, message in (
        ({"keep": "7"}, "heads from 0 to 3"),
        ({"keep": "a"}, "such as 0,2"),
        ({"keep": "0,0,1,1"}, "each once"),
        ({"keep": "0", "epochs": 3}, "--epochs was 2 and is 3"),
        ({"keep": "0", "seed": 5}, "not trained yet"),
    ):
        with pytest.raises(SystemExit, match=message):
            command(**settings)


def test_after_a_relabelling_every_figure_of_a_view_is_new(pets, folder, capsys):
    edit(folder, lambda text: text.replace("test/dog/d.png,dog", "test/dog/d.png,café"))
    capsys.readouterr()
    dv.main(flags(out="out", keep="0,1,2,3"))
    printed = capsys.readouterr().out
    assert row(printed, "ERM") == row(printed, "ERM + chosen") != ["100.0"] * 3
    assert "Scored anew: the data changed" in printed
    assert row(dv.table("out"), "ERM") == ["100.0"] * 3


def test_a_class_that_val_lacks_is_still_named_by_the_export(folder, command, capsys):
    edit(folder, without("dog,val"))
    results = command(dataset=folder, export="p.pt", **LEARNS)
    assert "factors" not in results["runs"][0]["rows"]
    assert "All heads stay" in capsys.readouterr().out
    model, dog = dv.load_model("p.pt"), data.load_image(folder / "test/dog/d.png", 8)
    assert (
        model.keep == [0, 1, 2, 3] and model.classes[model(dog[None]).argmax()] == "dog"
    )


def test_after_an_edit_the_printed_figure_is_the_files(pets, monkeypatch, capsys):
    plain = dv.ViT.forward
    monkeypatch.setattr(dv.ViT, "forward", lambda *x, **y: plain(*x, **y).roll(1, 1))
    capsys.readouterr()
    dv.main(flags(out="out", export="p.pt", method="erm", rule="all"))
    assert file_scores(capsys.readouterr().out) == 0
    with pytest.raises(SystemExit, match="no row 'factors'"):
        dv.main(flags(out="out", export="q.pt", rule="factors"))
    assert not Path("q.pt").exists()


def test_without_its_images_an_export_has_no_figure(pets, capsys):
    shutil.rmtree("pets")
    capsys.readouterr()
    dv.main(flags(out="out", export="p.pt"))
    dv.main(flags(out="out", export="q.pt", keep=2, method="div"))
    printed = capsys.readouterr().out
    assert printed.count("no figure, since its images are gone") == 2
    assert "scores" not in printed and dv.load_model("q.pt").keep == [2]
    with pytest.raises(SystemExit, match="No heads can be scored"):
        dv.main(flags(out="out", export="r.pt", select_by="worst-group"))


def test_an_exports_state_dict_stays_what_it_is_or_is_refused(pets):
    dv.main(flags(out="out", export="cut.pt", rule="sel"))
    dv.main(flags(out="out", export="scaled.pt", rule="factors"))
    cut, scaled, images = (
        *map(dv.load_model, ["cut.pt", "scaled.pt"]),
        torch.rand(3, 3, 8, 8),
    )
    plain = dv.ViT(cut.config).eval()
    with pytest.raises(RuntimeError, match="Unexpected key.*pruned_to_heads"):
        plain.load_state_dict(cut.state_dict())
    plain.load_state_dict(scaled.state_dict())
    assert torch.equal(plain(images), scaled(images))


def test_on_an_export_with_factors_keep_means_the_trained_heads(
    command, source, capsys
):
    rows = command(lr=0.02)["runs"][1]["rows"]
    dv.main(flags(out="out", export="p.pt", method="div", rule="factors"))
    scaled, whole = dv.load_model("p.pt"), dv.load_model("out/seed0-div.pt")
    images = torch.rand(3, 3, 64, 32)
    assert torch.equal(scaled(images, [1]), whole(images, [1]))
    assert not torch.allclose(scaled(images), whole(images))
    capsys.readouterr()
    dv.main(flags(model="p.pt", dataset="mnist-cifar", data=source, out="scored"))
    assert re.search(r"model \+ exported .* 20 val labels ", capsys.readouterr().out)
    scored = store.read_results("scored")["runs"][0]["rows"]
    assert (
        scored["all"] == rows["all"]
        and scored["exported"]["ood"] == rows["factors"]["ood"]
    )


def test_a_stopped_run_exports_only_a_method_that_is_named(command, monkeypatch):
    with stop_after(monkeypatch, "seed0-div.partial.pt"):
        command(jobs=1)
    with pytest.raises(SystemExit, match="Div has not finished"):
        dv.main(flags(out="out", export="p.pt"))
    dv.main(flags(out="out", export="p.pt", method="ERM"))
    assert Path("p.pt").exists()


def with_scores(results, scores, unfit=()):
    """Every rule of a method gets its score for that seed, and Sel one point more."""
    for run in results["runs"]:
        for way, own in run["rows"].items():
            score = scores[run["method"]][run["seed"]] + (way == "head")
            own |= {"held_out": score, "val": score}
        run["train"] = 50 if run["method"] in unfit else 100
    results["data"]["val_size"] = 400
    return advice.recommended(results, 0)


def test_the_recommendation_comes_from_all_seeds_and_says_its_doubts(command):
    results = command(seeds=3)
    clear = with_scores(results, {"erm": [60, 61, 62], "div": [80, 70, 75]})
    assert clear == (("div", "head"), None, True, [])
    mixed = with_scores(results, {"erm": [70, 90, 90], "div": [95, 60, 60]})
    assert (mixed.best, mixed.rival) == (("erm", "head"), ("div", "head"))
    close = with_scores(results, {"erm": [70, 70, 70], "div": [71, 71, 71]})
    assert '"Div + Sel" and "ERM + Sel" apart. Either will do' in close.doubts[0]
    none = with_scores(results, {"erm": [50, 50, 50], "div": [51, 51, 51]})
    assert not none.usable and "No model is usable" in none.doubts[0]
    scores = {"erm": [60, 61, 62], "div": [80, 70, 75]}
    assert with_scores(results, scores, unfit=["div"]) == (
        ("erm", "head"),
        None,
        True,
        [],
    )
    assert not with_scores(results, scores, unfit=["erm", "div"]).usable


def test_a_model_that_has_not_fitted_is_exported_only_by_name(folder, command, capsys):
    command(dataset=folder, **LEARNS | {"lr": 0, "epochs": 1})
    printed = capsys.readouterr().out
    assert "No model is usable" in printed and "--export" not in printed
    with pytest.raises(SystemExit, match="No model is usable: .* --method"):
        dv.main(flags(out="out", export="p.pt"))
    assert not Path("p.pt").exists()
    dv.main(flags(out="out", export="p.pt", method="div"))
    assert "No model is usable" in capsys.readouterr().out and Path("p.pt").exists()


def test_images_from_python_are_scored_only_when_they_are_given_again(no_pictures):
    parts = [[(torch.rand(3, 8, 8), i % 2) for i in range(12)] for _ in range(3)]
    dataset = data.Dataset.of(*parts)
    dv.run(dv.configure(out="out", **TINY), dataset=dataset)
    with pytest.raises(data.InputError, match="give them again"):
        dv.run(dv.configure(out="out", keep=1))
    with pytest.raises(SystemExit, match="give them again"):
        dv.main(["--out", "out", "--resume"])
    found = dv.run(dv.configure(out="out", keep=1), dataset=dataset)
    logits = dv.load_model("out/seed0-erm.pt")(dataset.test.batch(slice(None)), [1])
    assert found["runs"][0]["rows"]["chosen"]["test"] == dataset.test.accuracy(logits)
