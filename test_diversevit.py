"""Claims about the paper's two files. Offline: each test builds its own inputs."""

import math
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import data
import diversevit as dv

SMALL = dv.ViTConfig(
    (8, 12), 4, dim=6, depth=2, heads=3, head_dim=5, mlp_dim=7, classes=3
)


def small(**changes):
    """A float64 model with every weight random, and a batch for it."""
    torch.manual_seed(0)
    model = dv.ViT(replace(SMALL, **changes)).double().eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    images = torch.rand(
        4, model.config.channels, *model.config.image_size, dtype=torch.float64
    )
    return model, images, torch.tensor([0, 1, 2, 1])


# The method, against the equations as they are written --------------------------------


def literal_heads(block, x):
    """Eq. 1 for one image: every query, one head after another."""
    heads = []
    for i in range(block.H):
        Q, K, V = (
            w(x)[:, i * block.d : (i + 1) * block.d]
            for w in (block.q, block.k, block.v)
        )
        heads.append(torch.softmax(Q @ K.T / math.sqrt(block.d), dim=1) @ V)
    return heads


def literal(model, image, keep=None, through=None):
    """One image's logits, and x. Gradients pass through the head `through` alone."""
    trunk, last, p = model.trunk, model.last, model.config.patch_size
    patches = [
        image[:, row : row + p, column : column + p].flatten()
        for row in range(0, image.shape[1], p)
        for column in range(0, image.shape[2], p)
    ]
    tokens = (
        torch.stack(patches) @ trunk.embed[0].weight.flatten(1).T + trunk.embed[0].bias
    )
    tokens = torch.cat([trunk.cls[0], tokens]) + trunk.position[0]
    for block in trunk.blocks:
        tokens = tokens + block.out(
            torch.cat(literal_heads(block, block.norm1(tokens)), dim=1)
        )
        tokens = tokens + block.mlp(block.norm2(tokens))
    x = last.norm1(tokens)
    heads = literal_heads(last, x)
    if keep is not None:
        heads = [
            h * last.H / len(keep) if i in keep else 0 * h for i, h in enumerate(heads)
        ]
    if through is not None:
        # The same values from a copy of x, whose gradient is this head's alone.
        x = x + 0
        heads[through] = literal_heads(last, x)[through]
    y = last.out(torch.cat(heads, dim=1))  # Eq. 2
    y = y + tokens if model.config.residual else y
    return model.classifier(model.norm(y + last.mlp(last.norm2(y))))[0], x


def literal_gradients(model, image):
    """Eq. 3 and 4: one backward pass for each head."""
    passes = [literal(model, image, through=i) for i in range(model.config.heads)]
    return [
        torch.autograd.grad(logits.max(), x, create_graph=True)[0]
        for logits, x in passes
    ]


def literal_diversity(grads):
    """Eq. 5 and 6 for one image."""
    total, N = 0, len(grads[0])
    for i, a in enumerate(grads):
        for j, b in enumerate(grads):
            for n in range(N if i != j else 0):
                total = total + (a[n] @ b[n] / (a[n].norm() * b[n].norm())) ** 2
    return total / N


def weight_gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


VARIANTS = [
    {},
    {"qkv_bias": True, "residual": True},
    {"depth": 1, "channels": 1, "heads": 2},
]


@pytest.mark.parametrize("changes", VARIANTS)
def test_logits_and_head_gradients_are_those_of_the_equations(changes):
    model, images, _ = small(**changes)
    logits, grads = dv.head_gradients(model, images)
    assert grads.shape == (4, model.config.heads, 7, 6)
    torch.testing.assert_close(model(images), logits)
    for b, image in enumerate(images):
        torch.testing.assert_close(logits[b], literal(model, image)[0])
        torch.testing.assert_close(
            grads[b], torch.stack(literal_gradients(model, image))
        )


@pytest.mark.parametrize("changes", VARIANTS)
@pytest.mark.parametrize("div_batch", [4, 2])
def test_the_loss_and_its_weight_gradients_are_those_of_the_equations(
    changes, div_batch
):
    model, images, labels = small(**changes)
    loss, _ = dv.objective(
        model, images, labels, dv.Recipe(lam=3.0, div_batch=div_batch)
    )
    l_erm = F.cross_entropy(
        torch.stack([literal(model, image)[0] for image in images]), labels
    )
    l_div = sum(
        literal_diversity(literal_gradients(model, image))
        for image in images[:div_batch]
    )
    expected = l_erm + 3 * l_div / div_batch  # Eq. 7
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        weight_gradients(model, loss), weight_gradients(model, expected)
    )


def test_the_heads_gradients_sum_to_the_whole():
    model, images, _ = small()
    logits, x = literal(model, images[0])
    whole = torch.autograd.grad(logits.max(), x)[0]
    torch.testing.assert_close(dv.head_gradients(model, images)[1][0].sum(dim=0), whole)


@pytest.mark.parametrize(
    ("heads", "expected"),
    [
        ([[1, 0, 0], [0, 2, 0], [0, 0, 3]], 0),  # orthogonal
        ([[1, 2, 3]] * 3, 6),  # identical: H (H - 1)
        ([[1, 0], [-5, 0]], 2),  # opposite counts as alike
        ([[1, 0], [1, 1]], 1),  # at 45 degrees
        ([[1e-10, 0], [1e-10, 1e-10]], 1),  # however short
        ([[0, 0], [0, 0]], 0),
        ([[0, 0], [1, 1]], 0),
        ([[1, 2]], 0),  # one head
    ],
)
def test_known_values_of_l_div(heads, expected):
    grads = (
        torch.tensor(heads).float()[None, :, None].repeat(2, 1, 5, 1).requires_grad_()
    )
    loss = dv.diversity_loss(grads)
    assert loss.item() == pytest.approx(expected, abs=1e-5)
    assert torch.autograd.grad(loss, grads)[0].isfinite().all()


def test_l_div_passes_gradcheck_through_the_model():
    model, images, _ = small()
    loss = lambda images: dv.diversity_loss(dv.head_gradients(model, images)[1])  # noqa: E731
    assert torch.autograd.gradcheck(loss, images[:1].requires_grad_(), fast_mode=True)


def test_erm_pays_nothing_for_l_div(monkeypatch):
    model, images, labels = small()
    monkeypatch.setattr(torch.autograd, "grad", None)
    loss, _ = dv.objective(model, images, labels, dv.Recipe(lam=0))
    torch.testing.assert_close(loss, F.cross_entropy(model(images), labels))


@pytest.mark.parametrize("changes", VARIANTS[:2])
@pytest.mark.parametrize("keep", [[2], [0, 2]])
def test_pruning_zeroes_heads_and_rescales_the_rest(changes, keep):
    model, images, labels = small(**changes)
    expected = torch.stack([literal(model, image, keep)[0] for image in images])
    torch.testing.assert_close(model(images, keep=keep), expected)
    scored = dv.predict(model.float(), data.Split(images, labels), keep)
    torch.testing.assert_close(scored, expected.float())


def test_keeping_all_heads_changes_nothing():
    model, images, _ = small()
    for keep in ([2, 0, 1], range(3), np.arange(3), torch.arange(3)):
        assert torch.equal(model(images, keep=keep), model(images))


@pytest.mark.parametrize("stem", [False, True])
@pytest.mark.parametrize(
    ("size", "patch", "channels"), [((13, 7), 4, 1), ((9, 30), 6, 5)]
)
def test_any_image_size_and_channel_count(stem, size, patch, channels):
    model, images, _ = small(
        image_size=size, patch_size=patch, channels=channels, stem=stem
    )
    N = 1 + math.ceil(size[0] / patch) * math.ceil(size[1] / patch)
    assert dv.head_gradients(model, images)[1].shape == (4, 3, N, 6)
    with pytest.raises(ValueError, match="Expected a batch of"):
        model(images[0])


# Training, Sel and Table 1 ------------------------------------------------------------


def test_the_values_of_both_schedules():
    steps = [
        dv.learning_rate(dv.Recipe(lr=1, schedule="steps"), x)
        for x in (0, 0.69, 0.7, 0.8)
    ]
    assert steps == pytest.approx([1, 1, 0.1, 0.01])
    cycle = [dv.learning_rate(dv.Recipe(lr=2), x) for x in (0, 0.125, 0.25, 0.625, 1)]
    assert cycle == pytest.approx([0.08, 1.08, 2, 1, 0])
    assert dv.learning_rate(dv.Recipe(), 1.5) == 0


def test_a_warm_up_is_counted_in_epochs():
    recipe = dv.Recipe(lr=1, epochs=10, schedule="constant", warmup=4)
    assert [dv.learning_rate(recipe, x) for x in (0, 0.1, 0.4, 0.9)] == [0, 0.25, 1, 1]


def test_the_control_has_its_own_rate_and_schedule_whatever_div_has():
    recipe = dv.Recipe(lr=0.5, schedule="steps", tuned_lr=0.1)
    erm, div, tuned = dv.methods(recipe).values()
    assert div == recipe and erm == replace(recipe, lam=0)
    assert tuned == replace(erm, lr=0.1, schedule="cycle")
    assert list(dv.methods(dv.Recipe())) == ["ERM", "Div"]


def test_training_follows_the_recipe_and_sees_each_image_once_an_epoch():
    model, steps = small()[0].float(), []
    split = data.Split(torch.rand(6, 3, 8, 12), torch.arange(6))
    recipe = dv.Recipe(epochs=2, batch_size=3, augment=False, lam=2, div_until=0.3)
    optimizer = dv.adamw(model, recipe)

    def loss(model, images, labels, recipe):
        assert model.training and torch.equal(images, split.inputs[labels])
        assert all(weight.grad is None for weight in model.parameters())
        steps.append((optimizer.param_groups[0]["lr"], recipe.lam, labels.tolist()))
        return model(images).sum(), torch.tensor(float(len(steps)))

    assert list(dv.training(model, split, recipe, loss, optimizer)) == [1.5, 3.5]
    rates, lams, (a, b, c, d) = zip(*steps, strict=True)
    assert list(rates) == [dv.learning_rate(recipe, step / 4) for step in range(4)]
    assert lams == (2, 2, 0, 0)
    assert sorted(a + b) == sorted(c + d) == list(range(6)) and a + b != c + d
    assert not model.training


def two_cues(n, correlation, seed):
    """Tiny images: a clear shortcut above, and a noisy real cue below."""
    rng, labels = np.random.default_rng(seed), np.arange(n) % 2
    cues = data.cues_for(labels, correlation, rng)
    images = rng.normal(0, 0.1, (n, 1, 8, 4))
    images[:, :, :4] += 2 * cues.reshape(n, 1, 1, 1) - 1
    images[:, :, 4:] += (2 * labels - 1 + rng.normal(0, 0.9, n)).reshape(n, 1, 1, 1)
    return data.Split(
        torch.tensor(images).float(), torch.tensor(labels), torch.tensor(cues)
    )


def trained(lam, seed):
    """A model before and after training on a shortcut."""
    torch.manual_seed(seed)
    shape = dv.ViTConfig((8, 4), dim=16, depth=1, head_dim=4, mlp_dim=16, channels=1)
    model, untrained = dv.ViT(shape), dv.ViT(shape)
    untrained.load_state_dict(model.state_dict())
    recipe = dv.Recipe(seed, epochs=4, batch_size=50, lr=1e-2, augment=False, lam=lam)
    list(dv.training(model, two_cues(1000, 0.9, seed), recipe))
    return untrained, model


def test_training_lowers_l_div_if_lambda_is_positive_and_not_otherwise():
    images = two_cues(50, 0.5, 9).inputs

    def l_div(model):
        return dv.diversity_loss(dv.head_gradients(model, images)[1])

    (before, erm), (_, div) = trained(0, seed=0), trained(1, seed=0)
    assert l_div(div) < l_div(before) / 5 and l_div(erm) > l_div(before)


def test_on_a_shortcut_pruning_to_the_selected_head_raises_ood_accuracy():
    gains, shape = [], replace(dv.QUICK_MODEL, depth=1)
    for seed in range(3):  # one alone would pass or fail by luck
        recipe = dv.Recipe(seed, epochs=4, lr=4e-3, lam=0)
        rows = dv.fit(data.shapes(0.9, seed), shape, recipe, "cpu").rows
        gains.append(rows["head"]["ood"] - rows["all"]["ood"])
    assert np.mean(gains) > 3


def test_a_loss_that_turns_nan_ends_the_training():
    split = data.Split(torch.rand(6, 3, 8, 12), torch.arange(6) % 3)
    with pytest.raises(FloatingPointError, match="NaN"):
        list(dv.training(small()[0].float(), split, dv.Recipe(lr=1e30, batch_size=2)))


def test_table_1_trains_triplets_and_selects_on_the_validation_split(
    source, monkeypatch, capsys
):
    begun, chosen_on, select_heads = [], [], dv.select_heads

    def training(model, split, recipe):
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
    cells = {x[0]: x[1:] for x in (re.split(" {2,}", y) for y in printed.splitlines())}
    a, b = (run.rows["head"]["ood"] for run in runs["Div"])
    assert cells["Div + Sel"][2] == f"{(a + b) / 2:.1f} ± {abs(a - b) / 2**0.5:.1f}"
    assert cells["ERM, tuned"][0] == f"{dv.MINI_RECIPE.tuned_lr:g}"
    gains = [run.rows["head"]["ood"] - run.rows["all"]["ood"] for run in runs["Div"]]
    above = sum(gain > 0 for gain in gains)
    assert cells["(Div + Sel) - (Div)"] == [f"{np.mean(gains):+.1f}", f"{above} of 2"]
    assert f"Seed 5, Div: {runs['Div'][1]}" in printed and "too high for ERM" in printed
    bars = [bar.get_height() for bar in data.draw_runs(runs).axes[1].patches]
    cues = runs["Div"][0].cues
    assert bars == [head[cue] for cue in ("real cue", "shortcut") for head in cues]


def test_an_interval_is_students_and_needs_five_seeds():
    assert data.spread([1, 2, 3]) == "2.0 ± 1.0"
    assert data.difference([0, 20, 1, 3], [0] * 4) == ["+6.0", "3 of 4"]
    five = data.difference([-10, -10, 0, 10, 10], [0] * 5)
    assert five == ["+0.0 [-12.4, +12.4]", "2 of 5"]  # t = 2.776
    assert data.difference([-30, 30] * 5, [0] * 10)[0] == "+0.0 [-22.6, +22.6]"  # 2.262


def test_table_1_leaves_the_callers_threads_and_random_numbers(source, monkeypatch):
    def stopped(*_):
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


def alone(folder):
    """Runs Python beside a copy of the two files."""
    for name in ("diversevit.py", "data.py"):
        shutil.copy(Path(__file__).with_name(name), folder)

    def python(*words):
        words = [sys.executable, *words]
        return subprocess.run(words, cwd=folder, capture_output=True, text=True)

    return python


def test_the_two_files_print_table_1_alone_beside_a_folder_called_extras(tmp_path):
    python, file = alone(tmp_path), tmp_path / "diversevit.py"
    (tmp_path / "extras").mkdir()
    (tmp_path / "extras/__init__.py").write_text("raise SystemExit('not ours')")
    short = '"seeds": 1, "epochs": 1, "depth": 1, "dim": 8, "batch_size": 1000}'
    file.write_text(file.read_text("utf-8").replace('"seeds": 3}', short), "utf-8")
    done = python("diversevit.py")
    for name in ("ERM", "Div", "ERM, tuned"):
        assert f"\n{name}  " in done.stdout and f"\n{name} + Sel  " in done.stdout
    assert done.returncode == 0 and (tmp_path / "runs/first-run/figure-2.png").exists()
    assert python("-c", "from diversevit import *; table_1").returncode == 0
    refused = python("diversevit.py", "--seeds", "3")
    assert refused.returncode == 1 and "pip install" in refused.stderr.splitlines()[-1]


def test_a_data_py_of_the_users_own_is_named(tmp_path):
    python = alone(tmp_path)
    (tmp_path / "data.py").write_text("rows = []")
    error = python("-c", "import diversevit").stderr.splitlines()[-1]
    assert "data.py'> hides DiverseViT's data.py" in error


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


# The data -----------------------------------------------------------------------------


def test_augmentation_shifts_over_black_and_mirrors_every_other_image():
    image, shifts = torch.arange(1, 36, dtype=torch.uint8).view(5, 7), set()
    for seed in range(400):
        generator = torch.Generator().manual_seed(seed)
        mirrored, plain = data.augmented(image.expand(2, 1, 5, 7), generator)[:, 0]
        down, right = (
            int(place) for place in (plain == 18).nonzero()[0] - torch.tensor([2, 3])
        )
        assert torch.equal(
            plain, F.pad(image, (2,) * 4)[2 - down :, 2 - right :][:5, :7]
        )
        assert torch.equal(mirrored, plain.flip(1))
        shifts.add((down, right))
    assert shifts == {(down, right) for down in range(-2, 3) for right in range(-2, 3)}


def test_a_model_that_answers_one_class_shows_in_the_worst_group():
    groups = torch.arange(4).repeat_interleave(torch.tensor([4, 4, 1, 1]))
    test, same = (
        data.Split(groups, groups // 2, groups % 2),
        data.Split(groups, groups % 2),
    )
    dataset = data.Dataset("", ["a", "b"], ["x", "y"], test, test, test, same)
    row = dataset.scores(lambda split: F.one_hot(0 * split.labels, 2))
    assert row == {"id": 50, "ood": 80, "worst_group": 0}


def test_a_split_moves_whole():
    split = data.Split(torch.zeros(2), torch.zeros(2), torch.zeros(2)).to("meta")
    assert [x.is_meta for x in vars(split).values()] == [True] * 3


def test_with_three_classes_the_wrong_cues_are_even():
    labels = np.arange(300) % 3
    cues = data.cues_for(labels, 0.8, np.random.default_rng(0))
    counts = np.bincount(3 * labels + cues).reshape(3, 3)
    assert counts.tolist() == [[80, 10, 10], [10, 80, 10], [10, 10, 80]]


def source_arrays():
    rng, arrays = np.random.default_rng(0), {}
    for part, vehicles, digits in (("train", 80, 200), ("test", 100, 120)):
        arrays[f"{part}_digits"] = rng.integers(0, 256, (digits, 28, 28), np.uint8)
        arrays[f"{part}_vehicles"] = rng.integers(
            0, 256, (vehicles, 32, 32, 3), np.uint8
        )
        arrays[f"{part}_digit_labels"] = np.repeat([0, 1], digits // 2).astype(np.uint8)
        arrays[f"{part}_vehicle_labels"] = np.repeat([0, 1], vehicles // 2).astype(
            np.uint8
        )
    return arrays


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A folder with a small mnist-cifar.npz of noise."""
    folder = tmp_path_factory.mktemp("source")
    np.savez(folder / "mnist-cifar.npz", **source_arrays())
    return str(folder)


def sizes(split):
    return [len(members) for members in split.groups().values()]


def test_groups_have_exact_sizes(source):
    dataset = data.mnist_cifar(0.75, 0, source)
    assert sizes(dataset.train) == sizes(dataset.id_test) == [30, 10, 10, 30]
    assert (sizes(dataset.val), sizes(dataset.test)) == ([5] * 4, [20] * 4)
    assert sizes(data.mnist_cifar(1, 0, source).train) == [40, 40]
    shapes = data.shapes(0.9, 0)
    assert (sizes(shapes.train), sizes(shapes.test)) == (
        [1800, 200, 200, 1800],
        [400] * 4,
    )
    assert "synthetic" in shapes.source


def test_collages_show_their_labels_and_no_split_shares_an_image(source):
    arrays, kinds = source_arrays(), {}
    for name in ("train_digit", "test_digit", "train_vehicle", "test_vehicle"):
        images = (image.tobytes() for image in arrays[f"{name}s"])
        kinds |= zip(images, arrays[f"{name}_labels"], strict=True)
    dataset, used = data.mnist_cifar(0.9, 3, source), {}
    for name in ("train", "val", "test", "id_test"):
        split = getattr(dataset, name)
        pixels = split.inputs.permute(0, 2, 3, 1).numpy()
        digits = [image[2:30, 2:30, 0].tobytes() for image in pixels]
        vehicles = [image[32:].tobytes() for image in pixels]
        assert [kinds[digit] for digit in digits] == split.spurious.tolist()
        assert [kinds[vehicle] for vehicle in vehicles] == split.labels.tolist()
        used[name] = {*digits, *vehicles}
        assert len(used[name]) == 2 * len(split)
    tested = used["test"] | used["id_test"]
    assert not (
        used["train"] & used["val"] or used["train"] & tested or used["val"] & tested
    )
