"""Each short cut equals the plain pass, and is taken only for the text tested here."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import data
import diversevit as dv
from extras.experiment import edits
from extras.experiment.files import text_digest
from extras.experiment.methods import blocks, losses
from extras.experiment.methods.judge import Judge
from extras.experiment.methods.replay import Outputs, can_replay
from extras.experiment.runs import store
from extras.experiment.tests.helpers import TINY, cells, flags, numbers, stop_after
from test_diversevit import small, weight_gradients

SHAPES = [{}, {"head_dim": 6}, {"head_dim": 6, "qkv_bias": True, "residual": True}]


def test_the_digest_is_that_of_the_present_text():
    digest = text_digest([dv.TEXT, data.TEXT])
    advice = f"If the other tests pass with it, set DIGEST = {digest!r} in edits.py"
    assert edits.untouched(), advice


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("changes", SHAPES)
@pytest.mark.parametrize("div_batch", [2, 4])
def test_the_faster_model_has_the_plain_outputs_and_gradients(
    changes, div_batch, windows
):
    plain, images, labels = small(stem=True, **changes)
    if windows:
        blocks.with_windows(plain)
    fast = blocks.faster(copy.deepcopy(plain))
    assert isinstance(fast.last, blocks.LastBlock)
    assert isinstance(fast.trunk.blocks[0], blocks.FusedBlock)
    assert list(fast.state_dict()) == list(plain.state_dict())
    torch.testing.assert_close(fast(images, [2, 0]), plain(images, [2, 0]))
    torch.testing.assert_close(*(dv.head_gradients(x, images) for x in (fast, plain)))

    recipe = dv.Recipe(lam=3.0, div_batch=div_batch)
    expected = dv.objective(plain.train(), images, labels, recipe)
    found = losses.eq_7(fast.train(), images, labels, recipe)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        weight_gradients(fast, found[0]), weight_gradients(plain, expected[0])
    )
    torch.testing.assert_close(list(fast.buffers()), list(plain.buffers()))


@pytest.mark.parametrize("name", losses.OURS)
def test_our_losses_are_the_same_by_either_way(name):
    plain, images, labels = small(residual=True, depth=3)
    found, recipe = [], dv.Recipe(lam=3.0, div_batch=2)
    for model in (plain, blocks.faster(copy.deepcopy(plain))):
        total, _ = losses.penalised(losses.OURS[name], model, images, labels, recipe)
        found.append((total, weight_gradients(model, total)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(("replays", "passes"), [(True, 1), (False, 4)])
def test_outputs_are_what_the_model_gives(replays, passes, residual):
    plain, images, labels = small(residual=residual)
    fast, seen = blocks.faster(copy.deepcopy(plain.float())), []
    fast.trunk.embed.register_forward_hook(lambda *_: seen.append(1))
    outputs = Outputs(fast, data.Split(images, labels), replays)
    row = {"factors": [0.0, 3.0, 0.0], "shift": [1.0, 2.0, 3.0]}
    expected = plain(images.float(), [1]) + torch.tensor(row["shift"])
    torch.testing.assert_close(outputs.of(row), expected)
    for keep in (None, [1], [0, 2]):
        torch.testing.assert_close(outputs(keep), plain(images.float(), keep))
    assert len(seen) == passes


def test_a_replay_is_trusted_only_if_it_gives_the_models_logits(monkeypatch):
    model, images, labels = small()
    model, split = model.float(), data.Split(images, labels)
    assert can_replay(model, split)
    with model.last.register_forward_hook(lambda _, __, y: y.flip(2)):
        assert not can_replay(model, split)
    model.last.mlp = None  # which an edited block may do without
    monkeypatch.setattr(model.last, "forward", lambda tokens, *_, **__: tokens)
    assert not can_replay(model, split)


def test_the_trunk_passes_a_split_once_until_it_trains_again():
    model, images, labels = small()
    blocks.faster(model.float())
    split, passes = data.Split(images, labels), []
    judge = replace(Judge.of(split), trunk=model.trunk)
    for _ in range(2):
        expected = [dv.predict(model, split, keep) for keep in (None, [1])]
        with model.trunk.embed.register_forward_hook(lambda *_: passes.append(1)):
            found = [dv.predict(model, judge, keep) for keep in (None, [1])]
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
        list(dv.training(model, split, dv.Recipe(epochs=2, batch_size=2, lr=0.1)))
    assert len(passes) == 2


@pytest.mark.parametrize(
    ("owner", "name"),
    [(dv.Block, "attention"), (dv, "objective"), (dv, "fit"), (data.Split, "batch")],
)
def test_a_function_that_is_replaced_in_memory_is_an_edit(owner, name, monkeypatch):
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(plain)(lambda *x: plain(*x)))
    assert not edits.untouched() and edits.code_digest() != edits.code_digest()


def test_an_edit_runs_as_it_was_edited_and_the_command_says_so(
    command, monkeypatch, capsys
):
    before, plain = numbers(command(out="a", loss="eq6,windows")), dv.Block.attention
    assert "edited" not in capsys.readouterr().err
    monkeypatch.setattr(
        dv.Block, "attention", lambda b, x, asking: plain(b, 2 * x, asking)
    )
    after = numbers(command(out="b", loss="eq6,windows"))
    assert all(
        a[3] != pytest.approx(b[3], 1e-4) for a, b in zip(before, after, strict=True)
    )
    assert "but not `table_1`" in capsys.readouterr().err


def test_dropout_gives_the_same_numbers_in_any_company_and_after_a_stop(
    command, monkeypatch
):
    plain = dv.Block.attention

    def attention(block, x, asking):
        return plain(block, F.dropout(x, 0.5, block.training), asking)

    monkeypatch.setattr(dv.Block, "attention", attention)
    alone = numbers(command(out="alone", jobs=1))
    assert numbers(command(out="crowd", jobs=3, seeds=2))[:2] == alone
    with stop_after(monkeypatch, "seed0-div.pt"):
        command(jobs=1)
    assert numbers(command("--resume")) == alone


@pytest.mark.parametrize("head_dim", [5, 6])
def test_bfloat16_rounds_the_trunk_in_training_only(head_dim):
    model, images = (part.float() for part in small(head_dim=head_dim)[:2])
    exact = model.trunk(images)
    blocks.faster(model, bfloat16=True)
    torch.testing.assert_close(model.trunk(images), exact)
    rough = model.train().trunk(images)
    assert dv.head_gradients(model, images)[1].dtype == torch.float32
    assert rough.dtype == torch.float32 and 1e-4 < (rough - exact).abs().max() < 0.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_over_many_tokens_stores_no_n_by_n_matrix(dtype):
    q, saved = torch.randn(1, 2, 300, 4, dtype=dtype, requires_grad=True), []
    pack = lambda tensor: saved.append(tensor.numel())  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        blocks.attention(q, q, q)
    assert max(saved) < 300 * 300


@pytest.mark.parametrize(
    ("name", "preset"), [("shapes", ""), ("mnist-cifar", ""), ("", "paper")]
)
def test_table_1_and_plain_give_the_same_weights_and_rows(
    name, preset, source, tiny, monkeypatch, capsys
):
    monkeypatch.setitem(data.COLLAGES, "shapes", data.mnist_cifar)  # a small stand-in
    short = {
        key: TINY[key] for key in ("epochs", "batch_size", "device", "dim", "depth")
    }
    plain = dv.table_1(name, source, 3, preset=preset, **short)
    theirs = cells(capsys.readouterr().out)
    which = {"dataset": name} if name else {"preset": preset}
    where = {"data": source, "out": tiny["out"]}
    dv.main(["--plain", *flags(seed=3, seeds=1, **which, **where, **short)])
    ours = cells(capsys.readouterr().out)
    for row in data.PUBLISHED:
        assert ours[row][: len(theirs[row])] == theirs[row]
    records = store.read_results(tiny["out"])["runs"]
    assert "factors" in records[0]["rows"]
    for (run,), record in zip(plain.values(), records, strict=True):
        stored = dv.load_model(tiny["out"] / f"seed3-{record['method']}.pt")
        assert stored.config == run.model.config
        weights = stored.state_dict(), run.model.state_dict()
        torch.testing.assert_close(*weights, atol=0, rtol=0)
        for way, row in run.rows.items():
            row = {name: value for name, value in row.items() if value is not None}
            assert row.items() <= record["rows"][way].items()


@pytest.mark.parametrize("name", ["shapes", "mnist-cifar"])
@pytest.mark.parametrize("preset", ["paper", "mini", "quick"])
def test_the_tools_presets_are_those_of_the_two_files(name, preset):
    shape, recipe = dv.settings_for(name, preset)
    config = dv.configure(dataset=name, preset=preset)
    assert config.shape() == shape and vars(recipe).items() <= vars(config).items()
