"""The command: its flags, its table, and how it stops."""

import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image

import data
import diversevit as dv
from extras.experiment import devices, workers
from extras.experiment.settings import OPTIONS, flag
from extras.experiment.tests.helpers import ROOT, TINY, contents, edit, flags, numbers


def test_the_command_prints_the_table_and_writes_its_files(source, tmp_path):
    words = flags(dataset="mnist-cifar", data=source, out="out", **TINY | {"device": "auto"})
    done = subprocess.run(
        [sys.executable, ROOT / "diversevit.py", *words],
        cwd=tmp_path,
        capture_output=True,
        check=True,
    )
    names = [line.split("  ")[0] for line in done.stdout.decode().splitlines()[4:8]]
    assert names == ["ERM", "Div", "ERM + Sel", "Div + Sel"]
    assert b"worst group" in done.stdout and b"OOD: the plain mean" in done.stdout
    assert Image.open(tmp_path / "out/report.png").width == 1100
    assert {"heads-erm.png", "heads-div.png"} < set(contents(tmp_path / "out"))
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["version"] == 1 and results["config"]["epochs"] == 2
    for run, method in zip(results["runs"], ("erm", "div"), strict=True):
        assert (run["seed"], run["method"]) == (0, method) and run["seconds"] > 0
        assert [head.keys() >= {"robust", "spurious"} for head in run["heads"]] == [True] * 4
        assert list(run["rows"]) == ["all", "head", "subset", "few", "blind", "band"]
        assert run["rows"]["head"].keys() >= {"id", "ood", "worst_group", "keep"}
        saved = torch.load(tmp_path / f"out/seed0-{method}.pt", weights_only=True)
        assert saved["version"] == 1 and saved["config"]["lam"] == (method == "div") * dv.Config.lam


def test_a_seed_fixes_the_numbers_and_moves_data_and_weights(command, source):
    assert numbers(command(out="a")) == numbers(command(out="b"))
    configs = [dv.configure(dataset="mnist-cifar", data=source, seed=seed) for seed in (0, 1)]
    datasets = [data.load_for(config) for config in configs]
    assert not torch.equal(datasets[0].train.inputs, datasets[1].train.inputs)
    assert not torch.equal(*(dv.build_model(config, datasets[0]).trunk.cls for config in configs))


def test_erm_and_div_differ_in_lambda_alone(command):
    erm, div = numbers(command(out="zero", lam=0))
    assert erm == div
    same_erm, other_div = numbers(command(out="one", lam=1))
    assert same_erm == erm and other_div != div


def test_several_seeds_give_the_spread_and_the_ceiling(command, capsys):
    first = command()
    results = command("--ceiling", seeds=2)
    assert results["runs"][:2] == first["runs"]  # even their seconds: they were not trained again
    ood = [run["rows"]["all"]["ood"] for run in results["runs"]]
    printed = capsys.readouterr().out
    assert data.spread(ood[::2]) in printed
    assert data.interval([ood[1] - ood[0], ood[3] - ood[2]]) in printed
    assert len(results["ceilings"]) == 2 and "\nCeiling " in printed


def test_the_paper_preset_builds_the_papers_model(source):
    config = dv.configure(dataset="mnist-cifar", data=source, preset="paper")
    paper = dv.ViTConfig((64, 32), 4, dim=64, depth=6, heads=4, head_dim=64, mlp_dim=128, classes=2)
    assert dv.build_model(config, data.load_for(config)).config == paper
    assert (config.schedule, config.best_epoch) == ("steps", True)


def test_erm_lr_changes_erm_alone_and_the_table_says_so(command, capsys):
    slow, fast = command(out="a", lr=1e-4), command(out="b", lr=1e-2)
    assert "at rate" not in capsys.readouterr().out
    assert numbers(command(lr=1e-2, erm_lr=1e-4)) == [numbers(slow)[0], numbers(fast)[1]]
    assert "ERM trained at rate 0.0001 and the rest at 0.01" in capsys.readouterr().out


def test_the_interval_is_students():
    assert data.spread([1, 2, 3]) == "2.0 ± 1.0"
    assert data.interval([0, 20]) == "+10.0 [-117.1, +137.1]"  # t = 12.706
    assert data.interval([-30, 30] * 5) == "+0.0 [-22.6, +22.6]"  # t = 2.262


def test_data_py_draws_each_group_with_its_count(source, tmp_path, capsys):
    data.main(["--dataset", "mnist-cifar", "--data", source, "--out", str(tmp_path)])
    assert re.search(r"train +4  car, digit 1", capsys.readouterr().out)
    assert Image.open(tmp_path / "samples.png").width == 800


def test_help_gives_each_option_its_meaning_and_default(capsys):
    with pytest.raises(SystemExit):
        dv.main(["--help"])
    text = "".join(capsys.readouterr().out.split())
    for field in OPTIONS.values():
        meaning = (
            f"{field.metadata['help']}(default:{'none' if field.default == '' else field.default}"
        )
        assert flag(field.name) in text and "".join(meaning.split()) in text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda:99"}, "cuda:99 is not available; this machine has .*cpu$"),
        ({"epochs": 0}, "--epochs must be from 1"),
        ({"lam": "nan"}, "--lam must be from 0"),
        ({"correlation": 90}, "between 0 and 1"),
        ({"dataset": "nowhere"}, "is not shapes, mnist-cifar, waterbirds or a folder"),
        ({"backbone": "any"}, "--backbone applies only to folders"),
        ({"dataset": "waterbirds"}, "applies only without a backbone"),
        ({"dataset": "waterbirds", "preset": "paper"}, "no recipe for a backbone"),
        ({"dataset": "waterbirds", "preset": "brief"}, "no recipe for a backbone"),
        ({"keep": "0"}, "holds no run: train first"),
        ({"lr": 1e9, "decay": 1e9}, "turned NaN"),
        ({"loss": "eq6,ondata"}, "not 'ondata'"),
        ({"lam_place": 0}, "applies only to --loss place"),
        ({"dim": 10**6}, "--dim must be from 1 to 4,096"),
        ({"depth": 10**5}, "--depth must be from 1 to 64"),
        ({"dim": 4096, "depth": 64}, "weights, and the limit is"),
        ({"dataset": "nowhere", "image_size": 10**5}, "--image-size must be from"),
        ({"dataset": "nowhere", "image_size": 2048}, "patches, and the limit is"),
        ({"dataset": "nowhere", "correlation": 0}, "applies only to shapes"),
        ({"csv": "a.csv"}, "--csv does not apply without --model"),
    ],
)
def test_bad_settings_end_in_one_line_and_no_table(command, capsys, settings, message):
    with pytest.raises(SystemExit, match=message) as caught:
        command(**settings)
    assert "\n" not in str(caught.value) and not capsys.readouterr().out


@pytest.mark.parametrize(
    "settings",
    [
        {"crop": False},
        {"dataset": "pets", "ceiling": False},
        {"dataset": "waterbirds", "stem": False},
        {"dataset": "waterbirds", "augment": False},
    ],
)
def test_a_switch_that_does_nothing_is_refused_even_when_off(settings):
    with pytest.raises(data.InputError, match="applies only"):
        dv.configure(**settings)


def test_a_step_that_the_device_cannot_hold_is_refused(command, monkeypatch):
    monkeypatch.setattr(devices, "memory", lambda _: 10**5)
    with pytest.raises(SystemExit, match="A step would need about"):
        command()


@pytest.mark.parametrize("settings", [{"epochs": 2.5}, {"lam": "3"}, {"augment": "no"}])
def test_a_setting_of_another_type_is_named(settings):
    with pytest.raises(data.InputError, match="must be of type"):
        dv.configure(**settings)


def test_numpys_numbers_are_plain_numbers(tiny):
    dv.run(dv.configure(**tiny | {"lam": np.float32(0.5), "seed": np.int64(1), "dim": np.int32(8)}))
    assert dv.load_model(tiny["out"] / "seed1-div.pt").config.dim == 8
    assert (
        dv.configure(lam=3).out == dv.configure(lam=np.float64(3)).out == "runs/shapes-quick-lam3.0"
    )


def test_a_name_outside_the_consoles_encoding_is_escaped(folder, tmp_path, monkeypatch):
    edit(folder, lambda text: text.replace(",dog,", ",kočka,").replace(",val,in", ",val,out"))
    streams = [io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True) for _ in range(2)]
    monkeypatch.setattr(sys, "stdout", streams[0])
    monkeypatch.setattr(sys, "stderr", streams[1])
    data.main(flags(dataset=folder, data=tmp_path, out=tmp_path))
    assert all(rb"ko\u010dka" in stream.buffer.getvalue() for stream in streams)


def test_a_seeds_numbers_do_not_depend_on_what_runs_beside_it(command):
    alone = command(out="alone", seed=1, jobs=1, loss="eq6,on-data")
    crowd = command(out="crowd", seeds=3, jobs=4, loss="eq6,on-data")
    assert numbers(crowd)[3:6] == numbers(alone)


def test_workers_run_side_by_side_and_a_failure_stops_them_all():
    both, before = threading.Barrier(2, timeout=60), threading.active_count()

    def endless(tick):
        both.wait()
        while True:
            tick(0.5)

    def failing(tick):
        both.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(workers.side_by_side([endless, failing], jobs=2, threads=1))
    assert threading.active_count() == before


@pytest.mark.skipif(os.name == "nt", reason="needs SIGINT")
def test_ctrl_c_ends_every_worker(source, tmp_path):
    words = flags(dataset="mnist-cifar", data=source, out=tmp_path, **TINY | {"epochs": 50_000})
    start = "import signal, diversevit as d; signal.signal(2, signal.default_int_handler); d.main()"
    with subprocess.Popen(
        [sys.executable, "-c", start, *words, "--jobs", "2"], cwd=ROOT, stderr=subprocess.PIPE
    ) as running:
        while len(list(tmp_path.glob("*.partial.pt"))) < 2 and running.poll() is None:
            time.sleep(0.1)
        running.send_signal(signal.SIGINT)
        assert b"Stopped." in running.communicate(timeout=120)[1] and running.returncode == 130
