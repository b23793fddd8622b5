"""Stored runs: what is reused, what is refused, and that nothing is lost."""

import errno
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import diversevit as dv
from extras.experiment import edits, files
from extras.experiment.runs import devices, store, training
from extras.experiment.tests.helpers import cells, contents, flags, numbers, stop_after
from test_diversevit import source_arrays


def test_keep_finds_data_whose_path_was_relative(
    folder, command, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    command(dataset="pets", data="cache", image_size=8)
    monkeypatch.chdir(folder)
    dv.main(flags(out="../out", keep=1))
    assert "Div + chosen" in capsys.readouterr().out and not Path("cache").exists()


@pytest.mark.parametrize(
    "fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")]
)
@pytest.mark.parametrize(
    "writes", [2, 5, 6]
)  # an epoch of ERM, of Div, and Div's model
def test_a_stopped_run_goes_on_to_the_same_numbers(
    command, monkeypatch, tmp_path, fault, writes
):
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
    assert set(contents(tmp_path / "out")) == {
        "results.json",
        "seed0-erm.pt",
        "seed0-div.pt",
    }


def test_each_recipe_has_a_folder_of_its_own():
    assert dv.configure(lam=2.0).out != dv.configure().out == dv.configure(seeds=9).out
    assert (
        dv.configure(augment=False, lam=3.0).out == "runs/shapes-mini-no-augment-lam3.0"
    )


@pytest.mark.parametrize(
    "name", ["mnist-cifar.npz", "out/seed0-erm.pt", "out/results.json"]
)
def test_a_truncated_or_newer_file_is_named(command, source, tmp_path, name):
    shutil.copy(Path(source) / "mnist-cifar.npz", tmp_path)
    results, path = command(data=tmp_path), tmp_path / name
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(SystemExit, match=f"{path.name} is truncated"):
        command(data=tmp_path, labels=3)
    if path.suffix == ".npz":
        np.savez(path, version=9, **source_arrays())
    elif path.suffix == ".pt":
        torch.save({"version": 9}, path)
    else:
        path.write_text(json.dumps(results | {"version": 9}))
    with pytest.raises(SystemExit, match=f"{path.name} has format version 9, newer"):
        command(data=tmp_path, labels=3)


def test_it_always_says_how_many_runs_were_reused(command, capsys):
    for seeds, said in (
        (1, "0 stored runs, and training 2"),
        (2, "2 stored runs, and training 2"),
    ):
        command(seeds=seeds)
        assert f"Reusing {said}." in capsys.readouterr().err
    command(seeds=2)
    printed = capsys.readouterr()
    assert "Reusing 4 stored runs, and training 0." in printed.err
    assert "RESUMED" not in printed.out


@pytest.mark.parametrize(
    "change", ["the code", "the data", "the precision", "--epochs"]
)
def test_after_a_change_it_trains_anew_and_keeps_the_old_results_aside(
    command, tmp_path, monkeypatch, capsys, change
):
    old, files, settings = command(), contents(tmp_path / "out"), {}
    if change == "the code":
        monkeypatch.setattr(edits, "code_digest", lambda: "other text")
    elif change == "the data":
        arrays = source_arrays()
        np.savez(
            tmp_path / "mnist-cifar.npz",
            **arrays | {"train_digits": ~arrays["train_digits"]},
        )
        settings = {"data": tmp_path}
    elif change == "the precision":
        other = {"float32": "bfloat16", "bfloat16": "float32"}[
            devices.precision(dv.configure(device="cpu"))
        ]
        monkeypatch.setattr(devices, "precision", lambda _: other)
    else:
        settings = {"epochs": 3}
    if change != "--epochs":
        assert command("--resume", seeds=2, **settings)["runs"][:2] == old["runs"]
        assert (
            f"RESUMED: 2 of these runs are old, and {change} changed"
            in capsys.readouterr().out
        )
    new = command(**settings)  # also after --resume has let newer runs join
    printed = capsys.readouterr()
    assert f"Note: {change}" in printed.err and "RESUMED" not in printed.out
    assert (
        len(new["runs"]) == 2 and new["runs"][0]["seconds"] != old["runs"][0]["seconds"]
    )
    assert store.read_results(tmp_path / "out/old-1")["runs"][:2] == old["runs"]
    assert contents(tmp_path / "out/old-1")["seed0-div.pt"] == files["seed0-div.pt"]


def test_retrain_and_run_train_anew_and_resume_does_not(command, tiny, capsys):
    first = command()["runs"]
    assert dv.run(dv.configure(**tiny), resume=True)["runs"] == first
    for i, again in enumerate(
        [lambda: dv.run(dv.configure(**tiny)), lambda: command("--retrain")]
    ):
        assert again()["runs"][0]["seconds"] != first[0]["seconds"]
        assert (tiny["out"] / f"old-{i + 1}/seed0-erm.pt").exists()


def test_reading_needs_no_match_and_never_trains(
    command, tmp_path, monkeypatch, capsys
):
    out, before = tmp_path / "out", command()
    monkeypatch.setattr(edits, "code_digest", lambda: "other text")
    monkeypatch.setattr(training.Training, "fit", None)
    assert dv.table(out) == dv.table(before)
    dv.main(flags(out=out, keep=1, method="div", export=tmp_path / "a.pt"))
    dv.main(["--resume", *flags(out=out, rules="all")])
    assert dv.load_model(tmp_path / "a.pt").keep == [1] and not list(out.glob("old-*"))
    assert "Div + blind" in capsys.readouterr().out


def test_best_epoch_is_never_ignored_and_never_of_another_choice(
    command, tmp_path, capsys
):
    command()
    with pytest.raises(SystemExit, match="--best-epoch was False"):
        dv.main(["--best-epoch", *flags(out=tmp_path / "out", keep=0)])
    command("--best-epoch")
    assert "own best epoch" in capsys.readouterr().out
    dv.main(flags(out=tmp_path / "out", select_by="worst-group"))
    printed = capsys.readouterr().out
    assert "Div + Sel, last epoch" in cells(printed) and "best epoch" not in printed


@pytest.mark.parametrize("stop", [1, 3, 6])
def test_a_stopped_run_finds_the_same_best_epochs(command, monkeypatch, stop):
    wild, write = {"epochs": 6, "lr": 0.03, "loss": "none"}, store.write_checkpoint

    def stopping(path, **content):
        write(path, **content)
        if len(content["history"]) == stop:
            raise KeyboardInterrupt

    whole = command("--best-epoch", out="whole", **wild)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(store, "write_checkpoint", stopping)
        command("--best-epoch", **wild)
    assert numbers(command("--best-epoch", **wild)) == numbers(whole)
    assert "head_best_epoch" in whole["runs"][0]["rows"]


def test_a_run_that_was_begun_with_other_code_starts_anew(
    command, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, stop_after(patch, "seed0-erm.partial.pt"):
        patch.setattr(edits, "code_digest", lambda: "other text")
        command()
    assert numbers(command()) == numbers(command(out="fresh"))
    assert (tmp_path / "out/old-1/seed0-erm.partial.pt").exists()


def test_a_second_command_on_one_folder_is_refused(command, tmp_path):
    with (
        store.locked(tmp_path / "out"),
        pytest.raises(SystemExit, match="Another command"),
    ):
        command()
    assert len(command()["runs"]) == 2


def test_a_deleted_model_is_trained_again_when_it_is_needed(command, tmp_path, capsys):
    before = command(seeds=2)
    for seed in (0, 1):
        (tmp_path / f"out/seed{seed}-div.pt").unlink()
    assert numbers(command(seeds=2)) == numbers(before)
    assert "Reusing 2 stored runs, and training 2" in capsys.readouterr().err


@pytest.mark.parametrize("wild", [{"lr": 1e4, "decay": 1}, {"lr": 1e9}])
def test_after_a_nan_the_advised_command_runs(command, wild):
    with pytest.raises(SystemExit, match="turned NaN. Try a lower --lr"):
        command(**wild)
    assert numbers(command()) == numbers(command(out="fresh"))


def test_a_loss_can_be_added_to_a_folder(command, capsys):
    first = command()["runs"]
    runs = command(loss="on-data,eq6", lam_on_data=2)["runs"]
    assert runs[:2] == first and (runs[2]["method"], runs[2]["settings"]["lam"]) == (
        "on-data",
        2,
    )
    assert [
        x["settings"]["lam"] for x in command(loss="on-data", lam_on_data=3)["runs"]
    ] == [0, 3]
    assert "--lam-on-data was 2.0 and is 3.0" in capsys.readouterr().err


def test_another_data_set_under_a_new_seed_never_joins_the_old_runs(
    command, folder, tmp_path
):
    settings = {"data": tmp_path, "image_size": 8}
    command(dataset=folder, **settings)
    other = shutil.copytree(folder, tmp_path / "other")
    shutil.copy(other / "train/dog/d.png", other / "train/café/d.png")
    with pytest.raises(SystemExit, match="holds a run on pets .* no other can join"):
        command("--resume", dataset=other, seed=1, **settings)
    assert {x["seed"] for x in command(dataset=other, seed=1, **settings)["runs"]} == {
        1
    }
    assert {x["seed"] for x in store.read_results(tmp_path / "out/old-1")["runs"]} == {
        0
    }


def test_code_that_is_not_the_files_is_never_reused_nor_reused_for(
    command, monkeypatch, capsys
):
    first = numbers(command())
    with monkeypatch.context() as patch:
        patch.setattr(dv, "learning_rate", lambda *_, **__: 0.1)
        assert numbers(command()) != first
    assert numbers(command()) == first
    assert capsys.readouterr().err.count("Reusing 0 stored runs") == 3


def test_only_a_runs_own_files_are_moved(command, tmp_path):
    command()
    theirs = {"seed42-resnet50.pt": b"weights", "heads-up.png": b"a picture"}
    for name, content in theirs.items():
        (tmp_path / "out" / name).write_bytes(content)
    command(epochs=1)
    assert theirs.items() <= contents(tmp_path / "out").items()
    ours = {"results.json", "seed0-erm.pt", "seed0-div.pt"}
    assert set(contents(tmp_path / "out/old-1")) == ours


@pytest.mark.parametrize(
    ("name", "content"),
    [("report.html", "mine"), ("results.csv", "a,b"), ("seed0-erm.pt", "mine")]
    + [("results.json", x) for x in ("[1]", '{"version": "2.1", "runs": []}', "{}")],
)
def test_a_file_that_is_not_ours_is_named_and_left(command, tmp_path, name, content):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text(content)
    with pytest.raises(SystemExit, match=f"{name}.*another --out"):
        command()
    assert contents(tmp_path / "out") == {name: content.encode()}


def test_a_scanners_brief_hold_on_a_file_ends_nothing(command, monkeypatch):
    def held_at_first(action):
        def attempt(*paths, **options):
            attempts[paths[0]] += 1
            if attempts[paths[0]] % 3:
                raise PermissionError(errno.EACCES, "Access is denied")
            return action(*paths, **options)

        return attempt

    expected, attempts = numbers(command(out="plain")), Counter()
    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    monkeypatch.setattr(files.os, "replace", held_at_first(files.os.replace))
    monkeypatch.setattr(Path, "unlink", held_at_first(Path.unlink))
    assert numbers(command(jobs=1)) == expected and attempts


def test_a_penalty_that_sees_the_model_does_not_outdate_its_folder(tiny, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    config = dv.configure(**tiny, loss="none")
    own = {"mine": lambda grads, batch: grads.abs().mean()}
    dv.run(config, losses=own)
    assert "RESUMED" not in dv.table(dv.run(config, losses=own, resume=True))
