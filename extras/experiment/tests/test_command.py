"""The command: its flags, its table, and how it stops."""

import io
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import data
import diversevit as dv
from extras.experiment import cli, terminal
from extras.experiment.runs import devices, plan, store, threads
from extras.experiment.settings.config import Config, flag
from extras.experiment.settings.flags import FLAGS, MEANINGS
from extras.experiment.settings.presets import enough_steps
from extras.experiment.tests.helpers import (
    LEARNS,
    ROOT,
    TINY,
    cells,
    contents,
    edit,
    flags,
    numbers,
    read,
)
from extras.experiment.tests.test_page import content
from extras.experiment.views import page, plots, sheets


def test_the_command_prints_the_table_and_writes_its_files(source, tmp_path):
    words = flags(
        dataset="mnist-cifar", data=source, out="out", **TINY | {"device": "auto"}
    )
    done = subprocess.run(
        [sys.executable, ROOT / "diversevit.py", *words],
        cwd=tmp_path,
        capture_output=True,
        check=True,
    )
    names = list(cells(done.stdout.decode()))[2:6]
    assert names == ["ERM", "ERM + Sel", "Div", "Div + Sel"]
    assert b"subset" not in done.stdout and b"--export" not in done.stdout
    for said in (
        b"A few seeds decide nothing",
        b"Trained on ",
        b"No model is usable",
    ):
        assert said in done.stdout
    assert Image.open(tmp_path / "out/report.png").width == 1100
    assert {"report.html", "results.csv"} <= set(contents(tmp_path / "out"))
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["version"] == 4 and results["config"]["epochs"] == 2
    for run, method in zip(results["runs"], ("erm", "div"), strict=True):
        assert (run["seed"], run["method"]) == (0, method) and run["seconds"] > 0
        assert [head.keys() >= {"robust", "spurious"} for head in run["heads"]] == [
            True
        ] * 4
        assert list(run["rows"]) == [
            "all",
            "head",
            "subset",
            "factors",
            "few",
            "blind",
        ]
        assert run["rows"]["head"].keys() >= {"id", "ood", "worst_group", "keep"}
        saved = torch.load(tmp_path / f"out/seed0-{method}.pt", weights_only=True)
        assert (
            saved["version"] == 1
            and saved["config"]["lam"] == (method == "div") * Config.lam
        )


def test_a_seed_fixes_the_numbers_and_moves_data_and_weights(command, source):
    assert numbers(command(out="a")) == numbers(command(out="b"))
    datasets = [data.load("mnist-cifar", source, seed=seed) for seed in (0, 1)]
    assert not torch.equal(datasets[0].train.inputs, datasets[1].train.inputs)
    out = Path(command(lr=0, seeds=2)["config"]["out"])
    names = "seed0-erm.pt", "seed0-div.pt", "seed1-div.pt"
    erm, div, other = [dv.load_model(out / name).trunk.cls for name in names]
    assert torch.equal(erm, div) and not torch.equal(div, other)


def test_erm_and_div_differ_in_lambda_alone(command):
    erm, div = numbers(command(out="zero", lam=0))
    assert erm == div
    same_erm, other_div = numbers(command(out="one", lam=1))
    assert same_erm == erm and other_div != div


def test_several_seeds_give_the_spread_and_the_ceiling(command, capsys):
    first = command()
    results = command("--ceiling", seeds=2)
    assert (
        results["runs"][:2] == first["runs"]
    )  # even their seconds: they were not trained again
    ood = [run["rows"]["all"]["ood"] for run in results["runs"]]
    printed = capsys.readouterr().out
    assert data.spread(ood[::2]) in printed
    assert cells(printed)["(Div) - (ERM)"] == data.difference(ood[1::2], ood[::2])
    assert len(results["ceilings"]) == 2 and "Ceiling" in cells(printed)


def test_the_paper_preset_builds_the_papers_model():
    config = dv.configure(preset="paper")
    paper = dv.ViTConfig(
        (64, 32), 4, dim=64, depth=6, heads=4, head_dim=64, mlp_dim=128, classes=2
    )
    assert config.shape().filled_in() == paper.filled_in()
    assert (config.schedule, config.best_epoch) == ("steps", True)
    assert (config.dataset, config.erm_lr, config.lr) == ("mnist-cifar", 1e-4, 1e-3)


def test_the_paper_preset_names_each_rows_epoch(tiny, tmp_path, capsys):
    dv.main(flags(preset="paper", lr=0.01, **tiny))
    printed = capsys.readouterr()
    assert "--lr leaves ERM's rate at 0.0001" in printed.err
    assert "own best epoch" in printed.out and "Your OOD" not in printed.out
    results = store.read_results(tiny["out"])
    rows = [x for x in sheets.rows_of(results, results["runs"]) if x["method"] == "Div"]
    epochs = {row["name"]: row["epoch"] for row in rows}
    best = results["runs"][1]["rows"]["head_best_epoch"]
    assert epochs["Div + Sel, last epoch"] == 2 and "Div + Sel" not in epochs
    assert epochs["Div + Sel, best epoch"] == best["epoch"]
    assert cells(printed.out)["Div + Sel"][2] == f"{best['ood']:.1f}"
    dv.main(flags(out=tiny["out"], export=tmp_path / "p.pt", method="div", rule="sel"))
    assert "Div + Sel, last epoch, of seed 0" in capsys.readouterr().out


def test_only_the_unchanged_paper_preset_is_compared_with_the_logs(
    source, tmp_path, monkeypatch, no_pictures
):
    monkeypatch.setattr(dv, "PAPER_MODEL", dv.ViTConfig(patch_size=16, dim=8, depth=1))
    monkeypatch.setattr(dv, "PAPER_RECIPE", replace(dv.PAPER_RECIPE, epochs=1))

    def printed(**changes):
        where = dict(data=source, out=tmp_path, seeds=2)
        return dv.table(dv.run(dv.configure(preset="paper", **where, **changes)))

    assert "Your OOD" in printed(seed=7) and "Your OOD" not in printed(erm_lr=0)
    assert "Your OOD" not in printed(select_by="worst-group")


def test_erm_lr_changes_erm_alone_and_the_table_says_so(command, capsys):
    slow, fast = command(out="a", lr=1e-4), command(out="b", lr=1e-2)
    assert "another rate" not in capsys.readouterr().out
    assert numbers(command(lr=1e-2, erm_lr=1e-4)) == [
        numbers(slow)[0],
        numbers(fast)[1],
    ]
    printed = capsys.readouterr().out
    assert [cells(printed)[x][0] for x in ("ERM", "Div")] == ["0.0001", "0.01"]
    assert "ERM had another rate" in printed


def test_data_py_draws_each_group_with_its_count(source, tmp_path, capsys):
    cli.samples(["--dataset", "mnist-cifar", "--data", source, "--out", str(tmp_path)])
    assert "| train | 4      | car, digit 1 " in capsys.readouterr().out
    assert Image.open(tmp_path / "samples.png").width == 800


def test_help_gives_each_option_its_meaning_and_default(capsys):
    with pytest.raises(SystemExit):
        dv.main(["--help"])
    text = "".join(capsys.readouterr().out.split())
    for name in FLAGS:
        assert (
            flag(name) in text and "".join(f"{MEANINGS[name]}(default:".split()) in text
        )
    assert "(default:16;5forshapes;3forwaterbirds)" in text
    assert text.index("--export") < text.index("--rules") < text.index("--head-dim")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda:99"}, "cuda:99 is not available; this machine has .*cpu$"),
        ({"epochs": 0}, "epochs must be a whole number from 1"),
        ({"lam": "nan"}, "lam must be from 0"),
        ({"correlation": 90}, "correlation must be from 0 to 1"),
        ({"dataset": "nowhere"}, "is not shapes, mnist-cifar, waterbirds or a folder"),
        ({"backbone": "any"}, "--backbone applies only to folders"),
        ({"dataset": "waterbirds"}, "applies only without a backbone"),
        ({"dataset": "waterbirds", "preset": "paper"}, "no recipe for a backbone"),
        ({"dataset": "waterbirds", "preset": "brief"}, "no recipe for a backbone"),
        ({"keep": "0"}, "holds no run: train first"),
        ({"lr": 1e9, "decay": 1e9}, "turned NaN"),
        ({"loss": "eq6,ondata"}, "not 'ondata'"),
        ({"lam_scores": 0}, "applies only to --loss scores"),
        ({"loss": "place"}, "not 'place'"),
        ({"dim": 10**6}, "dim must be at most 4,096"),
        ({"depth": 10**5}, "depth must be at most 64"),
        ({"dim": 4096, "depth": 64}, "weights, and the limit is"),
        ({"dataset": "nowhere", "image_size": 10**5}, "image_size must be at most"),
        ({"dataset": "nowhere", "image_size": 2048}, "patches, and the limit is"),
        ({"dataset": "nowhere", "correlation": 0}, "applies only to shapes"),
        ({"schedule": "cosine"}, "schedule must be cycle"),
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
    dv.run(
        dv.configure(
            **tiny | {"lam": np.float32(0.5), "seed": np.int64(1), "dim": np.int32(8)}
        )
    )
    assert dv.load_model(tiny["out"] / "seed1-div.pt").config.dim == 8
    assert (
        dv.configure(lam=3).out
        == dv.configure(lam=np.float64(3)).out
        == "runs/shapes-mini-lam3.0"
    )


def test_a_name_outside_the_consoles_encoding_is_escaped(folder, tmp_path, monkeypatch):
    edit(
        folder,
        lambda text: text.replace(",dog,", ",kočka,").replace(",val,in", ",val,out"),
    )
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    cli.samples(flags(dataset=folder, data=tmp_path, out=tmp_path))
    assert rb"ko\u010dka" in stream.buffer.getvalue()


def test_a_seeds_numbers_do_not_depend_on_what_runs_beside_it(command):
    alone = command(out="alone", seed=1, jobs=1, loss="eq6,on-data")
    crowd = command(out="crowd", seeds=3, jobs=4, loss="eq6,on-data")
    assert numbers(crowd)[3:6] == numbers(alone)


def test_workers_run_side_by_side_and_a_failure_stops_them_all():
    both, before = threading.Barrier(2, timeout=60), threading.active_count()

    def endless(tick):
        both.wait()
        while True:
            tick()

    def failing(tick):
        both.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(threads.side_by_side([endless, failing], 2, 1, torch.device("cpu")))
    assert threading.active_count() == before


@pytest.mark.skipif(os.name == "nt", reason="needs SIGINT")
def test_ctrl_c_ends_every_worker(source, tmp_path):
    words = flags(
        dataset="mnist-cifar", data=source, out=tmp_path, **TINY | {"epochs": 50_000}
    )
    start = "import signal; signal.signal(2, signal.default_int_handler)"
    start += "; import diversevit; diversevit.main()"
    with subprocess.Popen(
        [sys.executable, "-c", start, *words, "--jobs", "2"],
        cwd=ROOT,
        stderr=subprocess.PIPE,
    ) as running:
        while len(list(tmp_path.glob("*.partial.pt"))) < 2 and running.poll() is None:
            time.sleep(0.1)
        running.send_signal(signal.SIGINT)
        assert (
            b"Stopped." in running.communicate(timeout=120)[1]
            and running.returncode == 130
        )


@pytest.fixture
def small_shapes(source, tmp_path, monkeypatch):
    def stand_in(correlation, seed, cache):
        return data.mnist_cifar(correlation, seed, source)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(data.COLLAGES, "shapes", stand_in)


def test_on_shapes_the_command_and_python_run_mini_with_its_control(
    small_shapes, no_pictures, capsys
):
    dv.main(flags(lr=0.02, **TINY))
    printed, (out,) = capsys.readouterr().out, Path().glob("runs/shapes-mini-*")
    runs = store.read_results(out)["runs"]
    rates = {"erm": 0.02, "div": 0.02, "erm-tuned": dv.MINI_RECIPE.tuned_lr}
    expected = [(seed, *method) for seed in range(3) for method in rates.items()]
    assert [(x["seed"], x["method"], x["rate"]) for x in runs] == expected
    assert "ERM, tuned + Sel *" in cells(printed) and "[" not in printed
    assert "(Div + Sel) - (ERM, tuned + Sel)" in printed
    dv.main(flags(lr=0.02, rules="all", **TINY))
    printed = capsys.readouterr()
    assert "Div + subset" in printed.out and "training 0" in printed.err
    assert dv.configure(lr=0.02, **TINY).out == out.as_posix()
    assert [dv.configure(dataset=x).preset for x in ("pets", "mnist-cifar")] == [
        "quick"
    ] * 2


def test_with_no_flag_table_1_runs_and_the_tool_keeps_those_very_runs(
    small_shapes, monkeypatch, capsys
):
    fitted, fit = [], dv.fit
    monkeypatch.setattr(
        dv, "fit", lambda *x, **y: fitted.append(fit(*x, **y)) or fitted[-1]
    )
    dv.main([])
    printed, out = capsys.readouterr().out, Path("runs/first-run")
    assert printed.index("Seed 0, ERM: ") < printed.index("worst group")
    for run, stored in zip(fitted, store.read_results(out)["runs"], strict=True):
        model = dv.load_model(store.model_file(out, stored["seed"], stored["method"]))
        assert torch.equal(model.classifier.weight, run.model.classifier.weight.cpu())
        assert run.rows["head"].items() <= stored["rows"]["head"].items()
        assert "factors" in stored["rows"] and "blind" not in stored["rows"]
    assert {"figure-2.png", "report.html"} <= set(contents(out))
    dv.main(flags(out=out, export="pruned.pt", method="div", rule="sel"))
    assert f"OOD {fitted[1].rows['head']['ood']:.1f}%" in capsys.readouterr().out


def test_a_second_first_run_keeps_the_first_ones_picture_and_makes_no_image_anew(
    small_shapes, source, monkeypatch
):
    seeds = itertools.count()  # so that no two data sets are alike
    made = lambda *_: data.mnist_cifar(0.9, next(seeds), source)  # noqa: E731
    monkeypatch.setitem(data.COLLAGES, "shapes", made)
    monkeypatch.setattr(
        dv, "MINI_RECIPE", replace(dv.MINI_RECIPE, epochs=1, tuned_lr=0)
    )
    out = Path("runs/first-run")
    dv.main([])
    first = contents(out)
    for seed, images in enumerate(content(first["report.html"].decode())["images"]):
        assert images == json.loads(
            json.dumps(
                page.images_of(data.mnist_cifar(0.9, seed, source))
                | {"suggests": [0, 1]},
                default=bytes.decode,
            )
        )
    dv.main([])
    assert contents(out / "old-1") == first and "figure-2.png" in first
    assert contents(out).keys() == first.keys()


def test_the_warm_up_control_has_the_shared_rate():
    def recipes(**settings):
        config = dv.configure(loss="eq6,warm-up", tuned_lr=0, lr=0.5, **settings)
        return [(x.config.warmup, x.config.lr) for x in plan.methods(config, {})]

    assert recipes(epochs=10) == [(0, 0.5), (0, 0.5), (2, 0.5)]
    assert recipes(warmup=3) == [(3, 0.5)] * 3


@pytest.mark.skipif(os.name == "nt", reason="needs a POSIX shell")
def test_a_printed_command_names_this_python_unless_it_is_on_the_path(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    assert terminal.command("--seeds", 2) == "python diversevit.py --seeds 2"
    monkeypatch.setenv("PATH", "")
    assert os.path.dirname(sys.executable) in terminal.command()


@pytest.mark.parametrize(
    ("n", "asked", "expected"),
    [
        (120, {}, (12, 30)),
        (120, {"backbone": "any"}, (12, 30)),
        (120, {"epochs": 16}, (12, 16)),
        (120, {"batch_size": 60}, (60, 150)),
        (5, {}, (8, 300)),
        (50_000, {}, (100, 16)),
    ],
)
def test_the_defaults_give_a_few_hundred_steps(n, asked, expected):
    config = enough_steps(dv.configure(dataset="pets", **asked), n)
    assert (config.batch_size, config.epochs) == expected


def test_the_table_says_when_nothing_was_fitted_and_when_val_is_small(
    folder, command, capsys
):
    command(dataset=folder, data=folder.parent, image_size=8, lr=0)
    printed = capsys.readouterr().out
    assert (
        "NOT FITTED: ERM gets only" in printed
        and "choose heads from: on 12 images" in printed
    )
    assert "The same image is in two splits" in printed
    command(
        dataset=folder,
        data=folder.parent,
        image_size=8,
        lr=0.01,
        epochs=40,
        out="longer",
    )
    assert "NOT FITTED" not in capsys.readouterr().out


def test_a_class_name_is_drawn_as_text(folder, tmp_path):
    figure = data.draw_groups(read(folder))
    plots.write(
        tmp_path / "groups.png", figure
    )  # as a formula, the name would not parse
    assert figure.axes[0].texts[0].get_text().startswith("$5_off$^, in")


@pytest.mark.skipif(os.name == "nt", reason="needs a POSIX shell")
def test_the_printed_command_exports_this_very_run(
    command, folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pruned.pt").write_text("another run's")
    command(out="it's $HOME; here", dataset=folder, **LEARNS)
    words = shlex.split(capsys.readouterr().out.splitlines()[-1].partition(": ")[2])
    dv.main(words[2:])
    assert dv.load_model("pruned-2.pt").config.dim == 8
