"""The paper's claims, as tests of the two files. Each builds its own inputs.

Their guards, and how they behave as a library, are tested in
extras/experiment/tests/test_two_files.py.
"""

import math
from dataclasses import replace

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


# The method, against the authors' code ------------------------------------------------

# What their `train_epoch` gave, at commit 90f9533 and in float64, for `ten_steps`: the
# first image's logits with all heads, and with head 1 alone. Their λ was 100.
AUTHORS = {
    "ERM": [
        [1.8730401055253736, -4.210378453779536],
        [1.1276919638091223, -4.791979449884045],
    ],
    "Div": [
        [1.7821724101804288, -4.1595696182229736],
        [1.0173838286812646, -4.72469564583898],
    ],
}


def ten_steps(recipe):
    """Ten epochs of one batch, so that the rate also falls twice."""
    rng = np.random.default_rng(0)
    shape = replace(dv.PAPER_MODEL, image_size=(8, 4), dim=6, depth=2, head_dim=3)
    model = dv.ViT(shape).double()
    for _, weight in sorted(model.named_parameters()):
        weight.data = torch.tensor(rng.uniform(-1, 1, weight.shape))
    images = torch.tensor(rng.integers(0, 17, (6, 3, 8, 4)) / 16)  # exact in float32
    split = data.Split(images, torch.arange(6) % 2)
    list(dv.training(model, split, replace(recipe, epochs=10)))
    return torch.cat([model(images[:1]), model(images[:1], [1])]).detach().numpy()


@pytest.mark.parametrize("method", AUTHORS)
def test_the_papers_recipe_trains_as_the_authors_code_does(method):
    recipe = dv.methods(dv.PAPER_RECIPE)[method]
    assert abs(ten_steps(recipe) - AUTHORS[method]).max() < 1e-11


def test_a_lambda_that_is_one_percent_off_would_show():
    recipe = replace(dv.PAPER_RECIPE, lam=1.01 * dv.PAPER_RECIPE.lam)
    assert abs(ten_steps(recipe) - AUTHORS["Div"]).max() > 1e-4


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


@data.kept_threads()
def test_training_lowers_l_div_if_lambda_is_positive_and_not_otherwise():
    torch.set_num_threads(1)  # or it crawls on a busy computer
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


def test_div_on_mini_learns_the_real_cue():
    run = dv.fit(data.shapes(0.9, 0), dv.MINI_MODEL, dv.MINI_RECIPE)
    # The shortcut alone gives 50 and 0. All 20 stored seeds have an OOD of 68 or more.
    assert run.rows["all"]["ood"] > 65 and run.rows["all"]["worst_group"] > 20
    assert run.history[-1]["l_div"] < 0.02


def test_each_row_is_of_the_first_epoch_that_does_best_on_validation_images():
    splits = [two_cues(200, share, seed) for seed, share in enumerate([0.9, 0.5, 0.5])]
    dataset, epochs = data.Dataset("", ["a", "b"], ["x", "y"], *splits), []

    def note(model, history):
        sel = dv.select_heads(dv.each_head(model, dataset.val), dataset.val)
        epochs.append({})
        for way, keep in [("all", None), ("head", sel)]:
            accuracy = dataset.val.accuracy(dv.predict(model, dataset.val, keep))
            epochs[-1][way] = accuracy, dv.score(model, dataset, keep)

    shape = dv.ViTConfig(dim=16, depth=1, head_dim=4)
    recipe = replace(dv.PAPER_RECIPE, epochs=12, batch_size=20, lr=0.03)
    run = dv.fit(dataset, shape, recipe, after_epoch=note)
    reported, chosen = data.reported(run.rows), set()
    for way in ("all", "head"):
        best = max(range(12), key=lambda i: epochs[i][way][0])
        assert reported[way] == reported[way] | epochs[best][way][1] | {
            "epoch": best + 1
        }
        assert run.rows[way] == epochs[-1][way][1]
        chosen.add(best)
    assert chosen - {0, 11}


def test_an_interval_is_students_and_needs_five_seeds():
    assert data.spread([1, 2, 3]) == "2.0 +/- 1.0"
    assert data.difference([0, 20, 1, 3], [0] * 4) == ["+6.0", "3 of 4"]
    five = data.difference([-10, -10, 0, 10, 10], [0] * 5)
    assert five == ["+0.0 [-12.4, +12.4]", "2 of 5"]  # t = 2.776
    assert data.difference([-30, 30] * 5, [0] * 10)[0] == "+0.0 [-22.6, +22.6]"  # 2.262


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
