"""The two files as ordinary Python: their table, their guards, and other programs."""

import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import data
import diversevit as dv
from extras.experiment.tests.helpers import ROOT, cells
from test_diversevit import small, weight_gradients

SHORT = dict(epochs=1, depth=1, dim=8, head_dim=4, patch_size=16, device="cpu")

# Table 1 ------------------------------------------------------------------------------


def test_table_1_trains_triplets_and_selects_on_the_validation_split(
    source, monkeypatch, capsys
):
    begun, chosen_on, select_heads = [], [], dv.select_heads

    def training(model, split, recipe, start):
        agreeing = int((split.labels == split.spurious).sum())
        begun.append(
            (model.trunk.cls.sum().item(), model.config.depth, agreeing, recipe)
        )
        return [0.5]

    def spy(alone, split):
        chosen_on.append((len(alone[0]), len(split)))
        return select_heads(alone, split)

    monkeypatch.setitem(data.COLLAGES, "shapes", data.mnist_cifar)  # a small stand-in
    monkeypatch.setattr(dv, "training", training)
    monkeypatch.setattr(dv, "select_heads", spy)
    runs = dv.table_1("shapes", source, 4, 2, 0.75, device="cpu", depth=1, lam=2.0)
    recipes = dv.methods(replace(dv.MINI_RECIPE, seed=4, lam=2.0)).values()
    assert begun[:3] == [(begun[0][0], 1, 60, recipe) for recipe in recipes]
    assert begun[3][0] != begun[0][0] and begun[3][3].seed == 5
    assert chosen_on == [(20, 20)] * 6  # the test splits have 80 images

    printed = capsys.readouterr().out
    found = cells(printed)
    a, b = (run.rows["head"]["ood"] for run in runs["Div"])
    assert found["Div + Sel"][2] == f"{(a + b) / 2:.1f} +/- {abs(a - b) / 2**0.5:.1f}"
    assert found["ERM, tuned"][0] == f"{dv.MINI_RECIPE.tuned_lr:g}"
    gains = [run.rows["head"]["ood"] - run.rows["all"]["ood"] for run in runs["Div"]]
    above = sum(gain > 0 for gain in gains)
    assert found["(Div + Sel) - (Div)"] == [f"{np.mean(gains):+.1f}", f"{above} of 2"]
    assert f"Seed 5, Div: {runs['Div'][1]}" in printed
    bars = [bar.get_height() for bar in data.draw_runs(runs).axes[1].patches]
    cues = runs["Div"][0].cues
    assert bars == [head[cue] for cue in ("real cue", "shortcut") for head in cues]


def test_table_1_leaves_the_callers_threads_and_random_numbers(source, monkeypatch):
    def stopped(*_, start):
        raise KeyboardInterrupt

    monkeypatch.setattr(dv, "training", stopped)
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        dv.table_1("mnist-cifar", source)
    assert torch.get_num_threads() == threads and torch.get_rng_state().equal(state)


def test_a_gpu_that_torch_has_no_kernels_for_is_left_alone(monkeypatch, capsys):
    def ones(*_, device):
        raise RuntimeError("CUDA error: no kernel image is available\nMore advice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    assert dv.best_device() == "cpu"
    assert capsys.readouterr().out.endswith("no kernel image is available\n")


def test_a_loss_that_turns_nan_ends_the_training():
    split = data.Split(torch.rand(6, 3, 8, 12), torch.arange(6) % 3)
    with pytest.raises(FloatingPointError, match="NaN"):
        list(dv.training(small()[0].float(), split, dv.Recipe(lr=1e30, batch_size=2)))


def test_erm_pays_nothing_for_l_div(monkeypatch):
    model, images, labels = small()
    monkeypatch.setattr(torch.autograd, "grad", None)
    loss, _ = dv.objective(model, images, labels, dv.Recipe(lam=0))
    torch.testing.assert_close(loss, F.cross_entropy(model(images), labels))


def test_the_papers_preset_prints_its_four_rows_of_the_best_epoch(source, capsys):
    runs = dv.table_1(preset="paper", cache=source, seeds=2, **SHORT | {"epochs": 4})
    printed = capsys.readouterr().out
    found = cells(printed)
    assert [x for x in found if x.startswith(("ERM", "Div"))] == list(data.PUBLISHED)
    best = [run.rows["head_best_epoch"]["ood"] for run in runs["Div"]]
    assert found["Div + Sel"][2:] == [data.spread(best), *data.PUBLISHED["Div + Sel"]]
    assert (found["ERM"][0], found["Div"][0]) == ("0.0001", "0.001")
    assert "best epoch" in printed and "chosen on ID images" in printed
    assert "Your OOD" not in printed and "own rate" not in printed
    assert runs["Div"][1].dataset.source.startswith("MNIST-CIFAR")


def test_only_the_unchanged_preset_is_compared_with_the_logs(
    source, monkeypatch, capsys
):
    monkeypatch.setattr(dv, "PAPER_MODEL", replace(dv.MINI_MODEL, dim=8, depth=1))
    monkeypatch.setattr(dv, "PAPER_RECIPE", replace(dv.PAPER_RECIPE, epochs=1))

    def printed(**changes):
        dv.table_1(preset="paper", cache=source, **{"seeds": 2, "seed": 3} | changes)
        return capsys.readouterr().out

    assert "Your OOD" in printed() and "Your OOD" in printed(lam=6.25)
    for change in ({"seeds": 1}, {"correlation": 0.8}, {"erm_lr": 0}):
        assert "Your OOD" not in printed(**change)
    assert "ERM keeps its own rate" in printed(lr=0.01)


def test_a_row_agrees_with_the_logs_if_their_spreads_overlap():
    def said(div):
        means = {"ERM": 62, "ERM + Sel": 65, "Div": div, "Div + Sel": 70}
        named = {x: [{"ood": y + i} for i in (-1, 0, 1)] for x, y in means.items()}
        return data.beside_the_paper(named, unchanged=True).splitlines()[-1]

    assert "agrees" in said(61.9) and "agrees" in said(67.3)  # 64.6, with 1.8 + 1
    assert said(61.7).endswith("do not agree for Div.") and said(67.5) == said(61.7)


def test_the_table_states_the_correlation_whole_and_passes_no_verdict(source, capsys):
    dv.table_1("mnist-cifar", source, correlation=0.995, tuned_lr=1e-4, **SHORT)
    printed = capsys.readouterr().out
    assert "holds in 99.5%" in printed and "too high" not in printed
    assert printed.isascii()  # so that every console can print it


def test_a_table_is_aligned_markdown_whose_cells_stay_text():
    assert data.markdown([["a", "bb"], ["x|<i>", ""]]).splitlines() == [
        "| a       | bb |",
        "| ------- | -- |",
        r"| x\|\<i> |    |",
    ]


def test_a_long_run_says_how_much_is_left_and_a_short_one_is_quiet(monkeypatch, capsys):
    def lines(seconds, epochs):
        clock = iter(range(0, 10**6, seconds))
        monkeypatch.setattr(
            data, "time", SimpleNamespace(monotonic=lambda: next(clock))
        )
        after_epoch = data.progress(epochs)
        for _ in range(epochs):
            after_epoch()
        return capsys.readouterr().err.splitlines()

    first, second, *_ = lines(10, 100)
    assert first == "Epoch 1 of 100 in all. 0:16:30 to go" and "Epoch 4 " in second
    assert lines(2, 45) == []


@pytest.mark.parametrize(("batch_size", "expected"), [(64, 1), (1000, 2)])
def test_a_small_model_trains_on_one_thread(batch_size, expected, source):
    counts, recipe = [], replace(dv.MINI_RECIPE, epochs=1, batch_size=batch_size)
    dataset = data.mnist_cifar(0.9, 0, source)
    with data.kept_threads():
        torch.set_num_threads(2)
        note = lambda *_: counts.append(torch.get_num_threads())  # noqa: E731
        dv.fit(dataset, dv.MINI_MODEL, recipe, after_epoch=note)
        assert (counts, torch.get_num_threads()) == ([expected], 2)
    assert not dv.is_small(dv.PAPER_MODEL, dv.PAPER_RECIPE)


def test_table_1_seeds_no_gpu(source, monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", None)
    with pytest.raises(TypeError):
        torch.manual_seed(0)  # which would
    assert dv.table_1("mnist-cifar", source, **SHORT)


# Copied elsewhere ---------------------------------------------------------------------


def alone(folder):
    """Runs Python beside a copy of the two files."""
    for name in ("diversevit.py", "data.py"):
        shutil.copy(ROOT / name, folder)

    def python(*words):
        words = [sys.executable, *words]
        env = os.environ | {"PYTHONIOENCODING": "cp866"}  # which has few signs
        return subprocess.run(
            words, cwd=folder, env=env, capture_output=True, text=True
        )

    return python


def test_the_two_files_print_table_1_alone_beside_a_folder_called_extras(tmp_path):
    python, file = alone(tmp_path), tmp_path / "diversevit.py"
    (tmp_path / "extras").mkdir()
    (tmp_path / "extras/__init__.py").write_text("raise SystemExit('not ours')")
    short = '"seeds": 2, "epochs": 1, "depth": 1, "dim": 8, "batch_size": 1000}'
    file.write_text(file.read_text("utf-8").replace('"seeds": 3}', short), "utf-8")
    done = python("diversevit.py")
    for name in ("ERM", "Div", "ERM, tuned"):
        assert {name, f"{name} + Sel"} <= cells(done.stdout).keys()
    assert done.returncode == 0 and (tmp_path / "runs/first-run/figure-2.png").exists()
    assert python("-c", "from diversevit import *; table_1").returncode == 0
    refused = python("diversevit.py", "--seeds", "3")
    assert refused.returncode == 1 and "pip install" in refused.stderr.splitlines()[-1]


def test_a_data_py_of_the_users_own_is_named(tmp_path):
    python = alone(tmp_path)
    (tmp_path / "data.py").write_text("rows = []")
    error = python("-c", "import diversevit").stderr.splitlines()[-1]
    assert "data.py'> hides DiverseViT's data.py" in error


def test_in_a_subfolder_they_take_each_other_and_no_other_copy(tmp_path):
    (tmp_path / "paper/extras/experiment").mkdir(parents=True)
    alone(tmp_path / "paper")
    python = alone(tmp_path)  # which stands for an installed one
    code = "from paper import diversevit as dv; print(dv.data.__name__); dv.configure"
    done = python("-c", code)
    assert done.stdout == "paper.data\n" and "`import diversevit`" in done.stderr


@pytest.mark.parametrize("name", ["data.py", "diversevit.py"])
def test_pasted_into_a_cell_they_say_what_to_do(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    cell = {"__name__": "__main__", "__package__": None}
    with pytest.raises(ValueError, match=f"%%writefile {name}"):
        exec((ROOT / name).read_text("utf-8"), cell)


def test_a_notebook_shows_their_pictures_before_it_has_imported_pyplot(source):
    formatters = pytest.importorskip("IPython.core.formatters")
    runs = dv.table_1("mnist-cifar", source, **SHORT)
    groups = data.draw_groups(runs["ERM"][0].dataset)
    for figure in (data.draw_runs(runs), groups, dv.draw_method()):
        assert "image/png" in formatters.DisplayFormatter().format(figure)[0]


# An ordinary PyTorch model ------------------------------------------------------------


def test_every_layer_is_called():
    model, images, _ = small(stem=True)
    layers, called = [x for x in model.modules() if not list(x.children())], []
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: called.append(layer))
    model(images)
    assert sorted(map(id, called)) == sorted(map(id, layers))


def test_an_adapter_trains_in_a_frozen_model():
    model, images, labels = small()
    model.requires_grad_(False)
    adapter = torch.nn.Linear(15, 15).double()
    model.last.k = torch.nn.Sequential(model.last.k, adapter)
    total, l_erm = dv.objective(model, images, labels, dv.Recipe(lam=1))
    assert torch.autograd.grad(total - l_erm, adapter.weight)[0].any()


def test_scoring_in_the_middle_of_training_changes_nothing():
    model, images, labels = small(stem=True)
    split = data.Split(images, labels)
    expected = dv.predict(model.float(), split)
    model.train().last.eval()
    before = [buffer.clone() for buffer in model.buffers()]
    assert torch.equal(dv.predict(model, split), expected)
    assert all(map(torch.equal, model.buffers(), before))
    assert model.trunk.embed[1].training and not model.last.training


def test_head_gradients_work_under_inference_mode_and_name_a_wrapper():
    model, images, _ = small()
    expected = dv.head_gradients(model, images)
    with torch.inference_mode():
        torch.testing.assert_close(dv.head_gradients(model, images.clone()), expected)
    others = [torch.nn.Sequential(model), torch.compile(model, backend="eager"), model]
    model.compile(backend="eager")
    for other in others:
        with pytest.raises(data.InputError, match="not wrapped or compiled"):
            dv.head_gradients(other, images)


def test_the_mlp_and_the_pixels_scaling_follow_the_other_fields():
    wide = dv.ViT(replace(dv.MINI_MODEL, dim=24)).config
    assert (wide.mlp_dim, wide.mean, wide.std) == (48, (0.5,), (0.25,))
    given = dv.ViT(replace(dv.MINI_MODEL, stem=False, mlp_dim=5)).config
    assert (given.mlp_dim, given.mean, given.std) == (5, (0.0,), (1.0,))


# Input that would be misread ----------------------------------------------------------


@pytest.mark.parametrize(
    "keep",
    [
        [],
        [3],
        [-1],
        [0.9],
        "12",
        [True, False, True],
        torch.tensor([True, False, False]),
        [1, 0, 1],
        [0, 0, 1, 1],
        2,
    ],
)
def test_keep_takes_head_numbers_and_nothing_else(keep):
    model, images, _ = small()
    with pytest.raises(data.InputError, match="heads from 0 to 2"):
        model(images, keep=keep)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": 0}, "seeds must be a whole number from 1"),
        ({"seed": -1}, "seed must be"),
        ({"div_batch": 0}, "div_batch must be"),
        ({"epochs": 2.5}, "epochs must be a whole number"),
        ({"heads": 0}, "heads must be"),
        ({"lam": math.nan}, "lam must be"),
        ({"div_until": 20}, "div_until must be from 0 to 1"),
        ({"correlation": 90}, "correlation must be from 0 to 1"),
        ({"schedule": "cosine"}, "schedule must be cycle, steps or constant"),
        ({"name": "cifar"}, "The collages are shapes, mnist-cifar"),
        ({"preset": "strong"}, "The presets are paper, mini, quick"),
        ({"classes": 3}, "classes is taken from the images"),
        ({"lamda": 1}, "no setting 'lamda'"),
    ],
)
def test_table_1_names_a_bad_value(arguments, message):
    with pytest.raises(data.InputError, match=message):
        dv.table_1(**arguments)


def test_bytes_and_tokens_are_not_taken_for_images():
    model, images, _ = small()
    for wrong in (images.byte(), torch.zeros(4, 7, 6)):
        with pytest.raises(
            data.InputError, match=r"batch of \(8, 12\) floats in 0 to 1"
        ):
            model(wrong)


def test_a_frozen_models_features_need_no_gradient():
    model, images, _ = small()
    assert model.features(images).requires_grad
    assert not model.requires_grad_(False).features(images).requires_grad


def test_a_frozen_model_has_the_same_head_gradients():
    model, images, _ = small()
    expected = dv.head_gradients(model, images)
    with torch.no_grad():
        torch.testing.assert_close(
            dv.head_gradients(model.requires_grad_(False), images), expected
        )


def test_l_div_under_float16_autocast_is_the_float32_value():
    model, images, labels = small()
    model, images, recipe = model.float(), images.float(), dv.Recipe(lam=1.0)
    model.classifier.weight.data *= (
        1e-5  # so that the gradients are as tiny as a trained model's
    )
    expected, grads = (
        dv.objective(model, images, labels, recipe)[0],
        dv.head_gradients(model, images)[1],
    )
    with torch.autocast("cpu", torch.float16):
        found, l_div = (
            dv.objective(model, images, labels, recipe)[0],
            dv.diversity_loss(grads),
        )
        assert dv.diversity_loss(torch.zeros(1, 2, 3, 4).half()) == 0
    torch.testing.assert_close(found, expected, atol=0, rtol=1e-2)
    torch.testing.assert_close(l_div, dv.diversity_loss(grads), atol=0, rtol=1e-2)
    assert all(grad.isfinite().all() for grad in weight_gradients(model, found))


def test_a_split_moves_whole():
    split = data.Split(torch.zeros(2), torch.zeros(2), torch.zeros(2)).to("meta")
    assert [x.is_meta for x in vars(split).values()] == [True] * 3


def test_one_number_is_a_square_and_numpys_numbers_are_numbers(source):
    model = dv.ViT(dv.ViTConfig(image_size=np.int64(8), depth=np.int32(1)))
    assert model(torch.rand(1, 3, 8, 8)).shape == (1, 2)
    rows = [
        dv.table_1("mnist-cifar", source, seed, **SHORT)["Div"][0].rows
        for seed in (3, np.int64(3))
    ]
    assert rows[0] == rows[1]


def test_a_data_loader_takes_a_split(source):
    split = data.mnist_cifar(0.9, 0, source).val
    images, labels = map(torch.cat, zip(*DataLoader(split, batch_size=7), strict=True))
    assert images.equal(split.batch(slice(None))) and labels.equal(split.labels)


def test_token_ids_stay_whole_and_are_not_augmented():
    ids = torch.tensor([[2**24 + 1, 5]] * 2)
    split = data.Split(ids, torch.arange(2))
    assert split.batch(slice(None)).tolist() == ids.tolist()
    with pytest.raises(data.InputError, match="set augment=False"):
        next(dv.training(small()[0], split, dv.Recipe()))
