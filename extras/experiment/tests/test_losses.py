"""Our losses against plain loops, and the door for anyone's own."""

import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import data
import diversevit as dv
from extras.experiment.methods import losses
from extras.experiment.runs import store
from extras.experiment.settings.config import Config
from extras.experiment.tests.helpers import (
    cells,
    numbers,
    stop_after,
)
from test_diversevit import small, weight_gradients


def step(labels, **changes):
    """The gradients and the `Batch` that a penalty gets, and the step's images."""
    model, _, _ = small(**changes)
    images, seen = torch.rand(len(labels), 3, 8, 12).double(), []

    def penalty(grads, batch):
        seen.extend([grads, batch])
        return grads.sum()

    losses.penalised(
        dv.Loss(penalty), model, images, torch.tensor(labels), dv.Recipe(div_batch=2)
    )
    return *seen, images


def cos(a, b):
    return a @ b / (a.norm() * b.norm())


def pairs(H):
    return [(i, j) for i in range(H) for j in range(H) if i != j]


def centred(values, labels):
    return [
        v - values[labels == y].mean(dim=0) for v, y in zip(values, labels, strict=True)
    ]


def same_with_gradients(model, value, expected):
    torch.testing.assert_close(value, expected)
    weights = list(model.parameters())
    ours, plain = (
        torch.autograd.grad(x, weights, retain_graph=True, materialize_grads=True)
        for x in (value, expected)
    )
    torch.testing.assert_close(ours, plain)


# Two classes; a class with one image; classes with none.
LABELS = [[0, 1, 0, 1, 1], [0, 0, 1, 2, 2, 2], [4, 4, 4, 1, 1]]


@pytest.mark.parametrize("labels", LABELS)
def test_on_data_is_its_formula(labels):
    grads, batch, _ = step(labels, classes=5)
    u, terms = centred(batch.x.detach(), batch.labels), []
    for image in grads:
        r = [torch.stack([(head * u_m).sum() for u_m in u]) for head in image]
        terms += [cos(r[i], r[j]) ** 2 for i, j in pairs(3)]
    same_with_gradients(
        batch.model, losses.on_data_loss(grads, batch), sum(terms) / len(terms)
    )


@pytest.mark.parametrize("labels", LABELS)
def test_the_scores_control_is_its_formula(labels):
    grads, batch, images = step(labels, classes=5)
    alone = [batch.model(images, keep=[i]) for i in range(3)]
    scores = [
        torch.cat(centred(x - x.mean(dim=1, keepdim=True), batch.labels)) for x in alone
    ]
    expected = sum(cos(scores[i], scores[j]) ** 2 for i, j in pairs(3)) / 6
    same_with_gradients(batch.model, losses.scores_loss(grads, batch), expected)


@pytest.mark.parametrize(("labels", "heads"), [([0, 1, 2], 3), ([0, 0, 1], 1)])
def test_with_nothing_to_compare_on_data_is_zero_and_its_gradients_finite(
    labels, heads
):
    grads, batch, _ = step(labels, heads=heads)
    loss = losses.on_data_loss(grads, batch)
    assert loss == 0 and all(
        x.isfinite().all() for x in weight_gradients(batch.model, loss)
    )


def test_gradients_that_differ_only_off_the_data_satisfy_eq_6_but_not_on_data():
    x = torch.zeros(4, 1, 2)
    x[:, 0, 0] = torch.tensor([1.0, -1, 2, -2])  # the images differ in channel 0 alone
    grads = torch.tensor([[1.0, 1], [1, -1]]).view(1, 2, 1, 2)
    batch = SimpleNamespace(x=x, labels=torch.zeros(4).long())
    assert dv.diversity_loss(grads) == 0 and losses.on_data_loss(
        grads, batch
    ) == pytest.approx(1)


@pytest.mark.parametrize("residual", [False, True])
def test_heads_alone_are_each_trained_as_they_are_pruned(residual):
    model, images, labels = small(residual=residual)
    found, _ = losses.penalised(
        dv.Loss(None, heads_alone=True), model, images, labels, dv.Recipe()
    )
    expected = (
        sum(F.cross_entropy(model(images, keep=[i]), labels) for i in range(3)) / 3
    )
    same_with_gradients(model, found, expected)


def test_each_window_is_a_heads_own_share_of_the_patches_even_after_loading(
    command, tmp_path
):
    command(loss="windows")
    model = dv.load_model(tmp_path / "out/seed0-windows.pt")
    noted = {}
    model(torch.rand(1, 3, 64, 32), seen=noted)
    attention = noted["attention"]
    seen = [head[0, 0].nonzero().flatten().tolist() for head in attention]
    assert seen == [list(range(1 + 8 * i, 9 + 8 * i)) for i in range(4)]


def test_the_placebo_is_l_divs_gradient_with_random_signs():
    (model, images, labels), recipe = small(), dv.Recipe(lam=3.0)

    def gradient(loss):
        return torch.cat([grad.flatten() for grad in weight_gradients(model, loss)])

    def noise(seed):
        signs = torch.Generator().manual_seed(seed)
        return gradient(losses.placebo(signs, model, images, labels, recipe)[0]) - erm

    erm = gradient(dv.objective(model, images, labels, recipe)[1])
    real = gradient(dv.objective(model, images, labels, recipe)[0]) - erm
    torch.testing.assert_close(noise(0).abs(), real.abs())
    assert 0.4 < (noise(0) * real < 0)[real.abs() > 1e-9].double().mean() < 0.6
    assert torch.equal(noise(0), noise(0)) and not torch.equal(noise(0), noise(1))


def test_the_placebo_follows_the_seed_and_stops_at_div_until(command, monkeypatch):
    settings = {"loss": "eq6,placebo", "lam": 5}
    erm, div, placebo = numbers(command(out="a", **settings))
    assert erm[3] != placebo[3] != div[3]
    with stop_after(monkeypatch, "seed0-placebo.partial.pt"):
        command(out="b", jobs=1, **settings)
    assert numbers(command(out="b", **settings))[2] == placebo
    assert numbers(command(out="c", div_until=0, **settings)) == [erm] * 3
    half = numbers(command(out="d", div_until=0.5, **settings))[2][3]
    assert half[0] == placebo[3][0] and half[1] != placebo[3][1]


@pytest.mark.parametrize("as_module", [False, True])
def test_a_penaltys_own_parameters_train_and_each_model_starts_anew(tiny, as_module):
    class Penalty(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor(1.0))

        def forward(self, grads):
            values.append(self.weight.item())
            return self.weight**2 + grads.sum()

    values, module = [], Penalty()
    penalty = module if as_module else lambda grads: module(grads)
    dv.run(dv.configure(**tiny, loss="none", seeds=2), losses={"mine": penalty})
    assert values[:8] == values[8:] == sorted(set(values), reverse=True)
    assert values[0] == module.weight == 1


def test_a_parameter_that_is_a_slice_trains_as_a_whole_one_does(tiny):
    def values(weight):
        found = []

        def penalty(grads):
            found.append(weight.detach().clone())
            return (weight * torch.arange(1, 7).view(3, 2)).square().sum() + grads.sum()

        dv.run(dv.configure(**tiny, loss="none"), losses={"mine": penalty})
        return torch.stack(found)

    whole, sliced = torch.ones(3, 2), torch.ones(3, 5)[:, :2]
    expected, found = [values(torch.nn.Parameter(x)) for x in (whole, sliced)]
    torch.testing.assert_close(found, expected)
    assert (found[-1] < 1).all()


def test_with_edited_files_a_penalty_trains_or_is_refused(tiny, monkeypatch):
    weight, plain = torch.nn.Parameter(torch.ones(1)), dv.objective
    config = dv.configure(**tiny, loss="none")
    monkeypatch.setattr(dv, "objective", lambda *given: plain(*given))
    erm, mine = numbers(dv.run(config, losses={"mine": lambda x: 99 * x.sum()}))
    assert erm[3] != mine[3]
    with pytest.raises(data.InputError, match="trains only with unedited files"):
        dv.run(config, losses={"mine": lambda grads: weight * grads.sum()})
    monkeypatch.setattr(dv, "objective", lambda *given: plain(*given[:4]))
    with pytest.raises(data.InputError, match="never calls its `penalty`"):
        dv.run(config, losses={"mine": torch.norm})


def test_a_penalty_that_sees_the_model_sees_a_plain_one(tiny):
    def penalty(grads, batch):
        kinds.update(type(layer).__module__ for layer in batch.model.modules())
        return grads.sum()

    kinds = set()
    dv.run(dv.configure(**tiny | {"depth": 2}, loss="none"), losses={"mine": penalty})
    assert "diversevit" in kinds and not any("extras" in kind for kind in kinds)


def test_a_random_search_around_run_goes_on_drawing(tiny):
    def draws(between):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        between()
        return torch.rand(1).item(), np.random.rand(), random.random()

    threads = torch.get_num_threads()
    for jobs in (1, 2):
        run = lambda jobs=jobs: dv.run(dv.configure(**tiny, jobs=jobs))  # noqa: E731
        assert draws(run) == draws(lambda: None)
    assert torch.get_num_threads() == threads


def test_each_loss_has_its_own_lambda_rows_and_mark(command, capsys):
    runs = command(loss="eq6, on-data,scores", lam=0.5, lam_scores=7, seeds=2)["runs"]
    expected = [
        ("erm", 0),
        ("div", 0.5),
        ("on-data", Config.lam_on_data),
        ("scores", 7),
    ]
    assert [(run["method"], run["settings"]["lam"]) for run in runs] == 2 * expected
    assert len({run["history"][-1]["l_erm"] for run in runs}) == 8
    printed = capsys.readouterr().out
    sel = [run["rows"]["head"]["ood"] for run in runs]
    gain = cells(printed)["(scores + Sel) - (ERM + Sel)"]
    assert gain == data.difference(sel[3::4], sel[::4])
    assert {"on-data *", "scores + Sel *", "Div"} < cells(printed).keys()
    assert dv.configure(loss="scores", lam=3).lam_scores == 3


def test_ones_own_loss_goes_through_the_same_door_as_ours(tiny):
    own = {
        "mine": dv.Loss(losses.on_data_loss, lam=Config.lam_on_data),
        "eq 6": dv.diversity_loss,
    }
    found = dv.run(dv.configure(**tiny, loss="eq6,on-data", bfloat16=False), losses=own)
    _, div, on_data, mine, eq_6 = numbers(found)
    assert mine[3] == pytest.approx(on_data[3], abs=1e-4) and eq_6 == div
    assert "mine + Sel" in cells(dv.table(found))


def test_ones_own_penalty_trains_anew_even_when_the_rest_is_resumed(tiny, capsys):
    class Locked:  # which cannot be copied
        lock, weight = None, 1

        def __call__(self, grads):
            return self.weight * grads.abs().mean()

    penalty, found = Locked(), []
    penalty.lock = threading.Lock()
    for penalty.weight in (1, 100):
        config = dv.configure(**tiny, loss="none")
        found.append(numbers(dv.run(config, losses={"mine": penalty}, resume=True)))
    assert "Reusing 1 stored runs, and training 1" in capsys.readouterr().err
    assert found[0][0] == found[1][0] and found[0][1] != found[1][1]
    assert numbers(store.read_results(tiny["out"] / "old-1")) == found[0]


def test_a_random_counting_penalty_has_the_same_numbers_in_any_company_and_after_a_stop(
    tiny, tmp_path, monkeypatch
):
    class Noisy:
        steps = 0

        def __call__(self, grads):
            self.steps += 1
            noise = torch.randn_like(grads) + random.random() + np.random.rand()
            return self.steps * (grads * noise).sum()

    def trained(**settings):
        config = dv.configure(**tiny | settings, loss="none")
        return numbers(dv.run(config, losses=own, resume=True))

    own, write = {"noisy": Noisy()}, store.write_checkpoint
    alone = trained(seed=1, jobs=1)
    assert trained(out=tmp_path / "crowd", seeds=2, jobs=4)[2:] == alone

    def stop(path, **content):
        write(path, **content)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "write_checkpoint", stop)
        trained(seed=1)
    assert trained(seed=1) == alone


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"mine": lambda grads: grads.sum().item()}, "tensor of one number, not float"),
        ({"mine": lambda grads: grads.sum(dim=(1, 2, 3))}, r"not shape \(5,\)"),
        ({"mine": lambda grads: grads.sum().detach()}, "cut off from autograd"),
        ({"ERM": torch.norm}, "is taken"),
        ({"../up": torch.norm}, "will name files"),
        ({"mine": 3}, "must be a function"),
        (torch.norm, "Give each loss a name"),
    ],
)
def test_a_penalty_that_cannot_train_is_refused_before_training(tiny, own, message):
    with pytest.raises(data.InputError, match=message):
        dv.run(dv.configure(**tiny), losses=own)
    assert not list(tiny["out"].glob("*.pt"))
