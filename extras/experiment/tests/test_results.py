"""Stored runs: what is reused, what is refused, and that nothing is lost."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import diversevit as dv
from extras.experiment import fast, run, selection, store, training
from extras.experiment.tests.helpers import (
    contents,
    flags,
    numbers,
)
from test_diversevit import source_arrays


def test_keep_scores_the_saved_models_without_training(command, tmp_path, monkeypatch, capsys):
    best = command()["runs"][0]["rows"]["subset"]
    monkeypatch.setattr(training, "fit", None)
    dv.main(flags(out=tmp_path / "out", keep=",".join(map(str, best["keep"])), device="cpu"))
    assert (
        store.read_results(tmp_path / "out")["runs"][0]["rows"]["chosen"]
        | {"held_out": best["held_out"]}
        == best
    )
    assert "Div + chosen" in capsys.readouterr().out
    before = contents(tmp_path / "out")
    for settings, message in (
        ({"keep": "7"}, "heads from 0 to 3"),
        ({"keep": "a"}, "such as 0,2"),
        ({"keep": "0,0,1,1"}, "each once"),
        ({"keep": "0", "epochs": 3}, "--epochs was 2 and is 3"),
        ({"keep": "0", "seed": 5}, "not trained yet"),
    ):
        with pytest.raises(SystemExit, match=message):
            command(**settings)
    assert contents(tmp_path / "out") == before


def test_keep_scores_the_seed_that_the_report_shows(command, tmp_path):
    command(seeds=2)
    command(seed=1)
    dv.main(flags(out=tmp_path / "out", keep=2))
    runs = store.read_results(tmp_path / "out")["runs"]
    assert ["chosen" in run["rows"] for run in runs] == [False, False, True, True]


def test_keep_leaves_the_stored_settings_and_averages_only_equal_heads(command, tmp_path, capsys):
    before = command(seeds=2)["config"]
    for seed in (0, 1):
        dv.main(flags(out=tmp_path / "out", keep=seed, seed=seed))
    assert store.read_results(tmp_path / "out")["config"] == before
    capsys.readouterr()
    command(seeds=2)
    printed = capsys.readouterr().out
    assert "+ chosen" not in printed and "not all given the same heads" in printed
    dv.main(flags(out=tmp_path / "out", keep=2, seeds=2))
    assert "Div + chosen" in capsys.readouterr().out


def test_keep_finds_data_whose_path_was_relative(folder, command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command(dataset="pets", data="cache", image_size=8)
    monkeypatch.chdir(folder)
    dv.main(flags(out="../out", keep=1))
    assert "Div + chosen" in capsys.readouterr().out and not Path("cache").exists()


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("writes", [2, 5, 6])  # an epoch of ERM, of Div, and Div's model
def test_a_stopped_run_goes_on_to_the_same_numbers(command, monkeypatch, tmp_path, fault, writes):
    write_bytes, count = Path.write_bytes, iter(range(1, 100))

    def fail_halfway(path, content):
        if ".pt" in path.name and next(count) == writes:
            write_bytes(path, content[:100])
            raise fault
        write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", fail_halfway)
    with pytest.raises(SystemExit, match="130|Could not write .*No space left"):
        command(jobs=1)
    epochs, write = [], store.write_checkpoint

    def counted(path, **content):
        epochs.append("partial" in path.name)
        write(path, **content)

    monkeypatch.setattr(store, "write_checkpoint", counted)
    resumed = command()
    assert sum(epochs) == {2: 3, 5: 1, 6: 0}[writes]
    assert numbers(resumed) == numbers(command(out="unbroken"))
    assert set(contents(tmp_path / "out")) == {"results.json", "seed0-erm.pt", "seed0-div.pt"}


def test_each_recipe_has_a_folder_of_its_own():
    assert dv.configure(lam=2.0).out != dv.configure().out == dv.configure(seeds=3).out
    assert dv.configure(augment=False, lam=3.0).out == "runs/shapes-quick-no-augment-lam3.0"


@pytest.mark.parametrize("name", ["mnist-cifar.npz", "out/seed0-erm.pt", "out/results.json"])
def test_a_truncated_or_newer_file_is_named(command, source, tmp_path, name):
    shutil.copy(Path(source) / "mnist-cifar.npz", tmp_path)
    results, path = command(data=tmp_path), tmp_path / name
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(SystemExit, match=f"{path.name} is truncated"):
        command(data=tmp_path, labels=3)
    if path.suffix == ".npz":
        np.savez(path, version=3, **source_arrays())
    elif path.suffix == ".pt":
        torch.save({"version": 3}, path)
    else:
        path.write_text(json.dumps(results | {"version": 3}))
    with pytest.raises(SystemExit, match=f"{path.name} has format version 3, newer"):
        command(data=tmp_path, labels=3)


def test_it_always_says_how_many_runs_were_reused(command, capsys):
    for seeds, said in ((1, "0 stored runs, and training 2"), (2, "2 stored runs, and training 2")):
        command(seeds=seeds)
        assert f"Reusing {said}." in capsys.readouterr().err
    command(seeds=2)
    printed = capsys.readouterr()
    assert "Reusing 4 stored runs, and training 0." in printed.err
    assert "RESUMED" not in printed.out


@pytest.mark.parametrize("change", ["the code", "the data", "the precision", "--epochs"])
def test_after_a_change_it_trains_anew_and_keeps_the_old_results_aside(
    command, tmp_path, monkeypatch, capsys, change
):
    old, files, settings = command(), contents(tmp_path / "out"), {}
    if change == "the code":
        monkeypatch.setattr(run, "CODE", "other text")
    elif change == "the data":
        arrays = source_arrays()
        np.savez(tmp_path / "mnist-cifar.npz", **arrays | {"train_digits": ~arrays["train_digits"]})
        settings = {"data": tmp_path}
    elif change == "the precision":
        other = {"float32": "bfloat16", "bfloat16": "float32"}[
            fast.precision(dv.configure(device="cpu"))
        ]
        monkeypatch.setattr(fast, "precision", lambda _: other)
    else:
        settings = {"epochs": 3}
    if change != "--epochs":
        assert command("--resume", seeds=2, **settings)["runs"][:2] == old["runs"]
        assert f"RESUMED: 2 of these runs are old, and {change} changed" in capsys.readouterr().out
    new = command(**settings)  # also after --resume has let newer runs join
    printed = capsys.readouterr()
    assert f"Note: {change}" in printed.err and "RESUMED" not in printed.out
    assert len(new["runs"]) == 2 and new["runs"][0]["seconds"] != old["runs"][0]["seconds"]
    assert store.read_results(tmp_path / "out/old-1")["runs"][:2] == old["runs"]
    assert contents(tmp_path / "out/old-1")["seed0-div.pt"] == files["seed0-div.pt"]


def test_retrain_and_run_train_anew_and_resume_does_not(command, tiny, capsys):
    first = command()["runs"]
    assert dv.run(dv.configure(**tiny), resume=True)["runs"] == first
    for i, again in enumerate([lambda: dv.run(dv.configure(**tiny)), lambda: command("--retrain")]):
        assert again()["runs"][0]["seconds"] != first[0]["seconds"]
        assert (tiny["out"] / f"old-{i + 1}/seed0-erm.pt").exists()


def test_reading_needs_no_match_and_never_trains(command, tmp_path, monkeypatch, capsys):
    out, before = tmp_path / "out", command()
    monkeypatch.setattr(run, "CODE", "other text")
    monkeypatch.setattr(training, "fit", None)
    assert dv.table(out) == dv.table(before)
    dv.main(flags(out=out, keep=1, export=tmp_path / "a.pt"))
    dv.main(["--resume", *flags(out=out, rules="all")])
    assert dv.load_model(tmp_path / "a.pt").keep == [1] and not list(out.glob("old-*"))
    assert "Div + band" in capsys.readouterr().out


def test_best_epoch_is_never_ignored_and_follows_select_by(command, tmp_path, capsys):
    wild = {"epochs": 6, "lr": 0.03}
    command(**wild)
    with pytest.raises(SystemExit, match="trained without --best-epoch"):
        dv.main(["--best-epoch", *flags(out=tmp_path / "out", keep=0)])
    command("--best-epoch", **wild)
    assert "Div + Sel, best epoch" in capsys.readouterr().out
    for by in ("worst-group", "mean"):
        record = command("--best-epoch", select_by=by, **wild)["runs"][0]
        assert "training 0" in capsys.readouterr().err
        assert record["rows"] == record["rows"] | selection.best_epochs(record["history"], by)


def test_a_run_that_was_begun_with_other_code_starts_anew(command, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(run, "CODE", "other text")
        patch.setattr(dv, "learning_rate", lambda *_: 0.1)
        patch.setattr(selection, "Scores", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        command()
    assert numbers(command()) == numbers(command(out="fresh"))
    assert (tmp_path / "out/old-1/seed0-erm.partial.pt").exists()


def test_a_second_command_on_one_folder_is_refused(command, tmp_path):
    with store.locked(tmp_path / "out"), pytest.raises(SystemExit, match="Another command"):
        command()
    assert len(command()["runs"]) == 2


def test_a_deleted_model_is_trained_again_when_it_is_needed(command, tmp_path, capsys):
    before = command(seeds=2)
    for seed in (0, 1):
        (tmp_path / f"out/seed{seed}-div.pt").unlink()
    assert numbers(command(seeds=2)) == numbers(before)
    assert "Reusing 2 stored runs, and training 2" in capsys.readouterr().err


def test_another_way_to_choose_heads_needs_no_training(command, monkeypatch):
    choice = {"select_by": "worst-group", "labels": 3}
    expected, before = numbers(command(out="fresh", **choice)), numbers(command())
    monkeypatch.setattr(training, "fit", None)
    assert numbers(command(**choice)) == expected != before == numbers(command())
    assert dv.configure(**choice).out == dv.configure().out


@pytest.mark.parametrize("wild", [{"lr": 1e4, "decay": 1}, {"lr": 1e9}])
def test_after_a_nan_the_advised_command_runs(command, wild):
    with pytest.raises(SystemExit, match="turned NaN. Try a lower --lr"):
        command(**wild)
    assert numbers(command()) == numbers(command(out="fresh"))


def test_a_loss_can_be_added_to_a_folder(command, capsys):
    first = command()["runs"]
    runs = command(loss="on-data,eq6", lam_on_data=2)["runs"]
    assert [runs[0], runs[2]] == first and (runs[1]["method"], runs[1]["lam"]) == ("on-data", 2)
    assert [run["lam"] for run in command(loss="on-data", lam_on_data=3)["runs"]] == [0, 3]
    assert "--lam-on-data was 2.0 and is 3.0" in capsys.readouterr().err
