"""Stored runs: what is reused, what is refused, and that nothing is lost."""

import errno
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import data
import diversevit as dv
from extras.experiment import digests, fast, results, store, training
from extras.experiment.tests.helpers import (
    contents,
    flags,
    numbers,
)
from test_diversevit import source_arrays


def test_keep_scores_the_saved_models_without_training(command, tmp_path, monkeypatch, capsys):
    best = command()["runs"][0]["rows"]["subset"]
    monkeypatch.setattr(training, "train", None)
    dv.main(flags(out=tmp_path / "out", keep=",".join(map(str, best["keep"])), device="cpu"))
    assert data.read_results(tmp_path / "out")["runs"][0]["rows"]["chosen"] == best
    assert "Div + chosen" in capsys.readouterr().out
    before = contents(tmp_path / "out")
    for settings, message in (
        ({"keep": "7"}, "heads from 0 to 3"),
        ({"keep": "a"}, "such as 0,2"),
        ({"keep": "0", "seed": 5}, "not trained yet"),
    ):
        with pytest.raises(SystemExit, match=message):
            command(**settings)
    assert contents(tmp_path / "out") == before


def test_keep_scores_the_seed_that_the_report_shows(command, tmp_path):
    command(seeds=2)
    command(seed=1)
    dv.main(flags(out=tmp_path / "out", keep=2))
    runs = data.read_results(tmp_path / "out")["runs"]
    assert ["chosen" in run["rows"] for run in runs] == [False, False, True, True]


def test_keep_leaves_the_stored_settings_and_averages_only_equal_heads(command, tmp_path, capsys):
    before = command(seeds=2)["config"]
    for seed in (0, 1):
        dv.main(flags(out=tmp_path / "out", keep=seed, seed=seed))
    assert data.read_results(tmp_path / "out")["config"] == before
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


def test_results_of_other_settings_are_neither_mixed_in_nor_overwritten(command, tmp_path):
    command()
    before = contents(tmp_path / "out")
    with pytest.raises(SystemExit, match="--epochs 2 there, 3 now"):
        command(epochs=3)
    with pytest.raises(SystemExit, match="other images"):
        command(dataset="shapes")
    assert contents(tmp_path / "out") == before
    assert dv.configure(lam=2.0).out != dv.configure().out == dv.configure(seeds=3).out
    assert dv.configure(augment=False, lam=3.0).out == "runs/shapes-quick-no-augment-lam3.0"


@pytest.mark.parametrize("name", ["mnist-cifar.npz", "out/seed0-erm.pt", "out/results.json"])
def test_a_truncated_or_newer_file_is_named(command, source, tmp_path, name):
    shutil.copy(Path(source) / "mnist-cifar.npz", tmp_path)
    results, path = command(data=tmp_path), tmp_path / name
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(SystemExit, match=f"{path.name} is truncated"):
        command(data=tmp_path)
    if path.suffix == ".npz":
        np.savez(path, version=2, **source_arrays())
    elif path.suffix == ".pt":
        torch.save({"version": 2}, path)
    else:
        path.write_text(json.dumps(results | {"version": 2}))
    with pytest.raises(SystemExit, match=f"{path.name} has format version 2, newer"):
        command(data=tmp_path)


def test_it_always_says_how_many_runs_were_reused(command, capsys):
    for seeds, said in ((1, "0 stored runs, and training 2"), (2, "2 stored runs, and training 2")):
        command(seeds=seeds)
        assert f"Reusing {said}." in capsys.readouterr().err
    command(seeds=2)
    printed = capsys.readouterr()
    assert "Reusing 4 stored runs, and training 0." in printed.err
    assert "OUT OF DATE" not in printed.out + printed.err


def doubled(function):
    return lambda *arguments: 2 * function(*arguments)


@pytest.mark.parametrize(
    ("where", "name", "change", "said"),
    [
        (dv, "diversity_loss", doubled, "the loss's code"),
        (dv, "cosines", doubled, "the loss's code"),
        (dv, "prune", lambda prune: lambda heads, keep: prune(heads[::-1], keep), "model's code"),
        (dv, "learning_rate", doubled, "the training loop's code"),
        (data, "augmented", lambda _: lambda images, generator: images, "the training loop's"),
        (data, "cues_for", lambda f: lambda *a: 1 - f(*a), "the data's code"),
        (fast, "has_bfloat16", lambda f: lambda *a: not f(*a), "the precision \\(b?float"),
    ],
)
def test_a_change_is_named_and_old_runs_never_mix_with_new(
    command, tmp_path, monkeypatch, capsys, where, name, change, said
):
    old, files = command(), contents(tmp_path / "out")
    monkeypatch.setattr(where, name, change(getattr(where, name)))
    with pytest.raises(SystemExit, match=f"{said}.*--retrain"):
        command(seeds=2)
    assert contents(tmp_path / "out") == files
    assert command()["runs"] == old["runs"]
    assert re.search(f"OUT OF DATE: .*{said}.*--retrain", capsys.readouterr().out)
    assert numbers(command("--retrain")) != numbers(old)
    assert "OUT OF DATE" not in capsys.readouterr().out
    assert data.read_results(tmp_path / "out/old-1")["runs"] == old["runs"]
    assert contents(tmp_path / "out/old-1")["seed0-div.pt"] == files["seed0-div.pt"]


def test_comments_and_docstrings_are_no_change():
    def compiled(text):
        names = {}
        exec(text, names)
        return digests.fingerprint(names["f"])

    plain = compiled("def f(x):\n return x * 2")
    assert compiled("\n\ndef f(x):\n 'Doubles.'\n # twice\n return x * 2") == plain
    assert compiled("def f(x):\n return x * 3") != plain


def test_other_digits_are_other_data(command, tmp_path, capsys):
    arrays = source_arrays()
    for digits in (arrays["train_digits"], 255 - arrays["train_digits"]):
        np.savez(tmp_path / "mnist-cifar.npz", **arrays | {"train_digits": digits})
        command(data=tmp_path)
    assert "OUT OF DATE: the data changed" in capsys.readouterr().out


def test_a_run_that_was_begun_with_other_code_starts_anew(command, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(dv, "diversity_loss", doubled(dv.diversity_loss))
        patch.setattr(training, "evaluate", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        command()
    assert numbers(command()) == numbers(command(out="fresh"))
    assert "partial.pt was begun, so it starts anew" in capsys.readouterr().err


def test_a_second_command_on_one_folder_is_refused(command, tmp_path):
    with results.locked(tmp_path / "out"), pytest.raises(SystemExit, match="Another command"):
        command()
    assert len(command()["runs"]) == 2


def test_a_deleted_model_is_trained_again_when_it_is_needed(command, tmp_path, capsys):
    before = command(seeds=2)
    for seed in (0, 1):
        (tmp_path / f"out/seed{seed}-div.pt").unlink()
    assert numbers(command(seeds=2)) == numbers(before)
    assert "Reusing 3 stored runs, and training 1" in capsys.readouterr().err


def test_another_way_to_choose_heads_needs_no_training(command, monkeypatch):
    choice = {"select_by": "worst-group", "labels": 3}
    expected, before = numbers(command(out="fresh", **choice)), numbers(command())
    monkeypatch.setattr(training, "train", None)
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
    with pytest.raises(SystemExit, match="--lam-on-data 2.0 there, 3.0 now"):
        command(loss="on-data", lam_on_data=3)
