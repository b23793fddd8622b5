"""Each short cut equals the plain pass, and is taken only for the text tested here."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F

import data
import diversevit as dv
from extras.experiment import edits
from extras.experiment.methods import blocks, losses
from extras.experiment.methods.replay import Outputs
from extras.experiment.runs import store
from extras.experiment.tests.helpers import TINY, flags, numbers, stop_after
from test_diversevit import small, weight_gradients

EVERY = frozenset(edits.ASSUMES)
SHAPES = [{}, {"head_dim": 6}, {"head_dim": 6, "qkv_bias": True, "residual": True}]


def test_the_digests_are_those_of_the_present_text():
    advice = "If the other tests pass, run: python -m extras.experiment.edits"
    assert edits.assumed() == json.loads(edits.TESTED.read_bytes()), advice
    assert edits.short_cuts() == EVERY and not edits.short_cuts(plain=True)
    for names in (edits.TRUNK, *edits.ASSUMES.values()):
        assert all(edits.among([name], edits.assumed()) for name in names)


def test_a_digest_follows_the_code_and_not_its_comments_or_layout():
    def digest(body):
        return edits.functions_of(f"def f(x):\n    {body}")[0].digest

    assert digest("return g(x, 0)") == digest('"""Doc."""\n    return g(\nx, 0)  # why')
    others = ["g(x, 1)", "g(0, x)", "g(x, None)", "g(x, False)", "g(x)(0)", "g(x + 0)"]
    assert len({digest(f"return {x}") for x in ("g(x, 0)", "g(x - 0)", *others)}) == 8


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("changes", SHAPES)
@pytest.mark.parametrize("div_batch", [2, 4])
def test_the_faster_model_has_the_plain_outputs_and_gradients(
    changes, div_batch, windows
):
    plain, images, labels = small(stem=True, **changes)
    if windows:
        blocks.with_windows(plain)
    fast = blocks.faster(copy.deepcopy(plain), EVERY)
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


@pytest.mark.parametrize("name", [*losses.OURS, "every layer"])
@pytest.mark.parametrize("short_cuts", [EVERY, frozenset([edits.TRUNK_ONCE])])
def test_our_losses_are_the_same_by_every_way(name, short_cuts):
    plain, images, labels = small(residual=True, depth=3)
    fast, found = blocks.faster(copy.deepcopy(plain), short_cuts), []
    for model in (plain, fast):
        step = model, images, labels, dv.Recipe(lam=3.0, div_batch=2)
        if name in losses.OURS:
            total, _ = losses.penalised(losses.OURS[name], *step)
        else:
            total, _ = losses.every_layer(*step)
        found.append((total, weight_gradients(model, total)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(
    ("short_cuts", "passes"), [(EVERY, 1), ({edits.TRUNK_ONCE}, 1), ((), 3)]
)
def test_outputs_are_what_the_model_gives(short_cuts, passes, residual):
    plain, images, labels = small(residual=residual)
    fast, seen = blocks.faster(copy.deepcopy(plain.float()), frozenset(short_cuts)), []
    fast.trunk.embed.register_forward_hook(lambda *_: seen.append(1))
    outputs = Outputs(fast, data.Split(images, labels))
    for keep in (None, [1], [0, 2]):
        torch.testing.assert_close(outputs(keep), plain(images.float(), keep))
    assert len(seen) == passes and not Outputs(plain, outputs.split).replays


@pytest.mark.parametrize(
    ("owner", "name", "left"),
    [
        (dv.Block, "attention", {edits.TRUNK_ONCE, edits.REPLAY}),
        (dv.Block, "forward", {edits.TRUNK_ONCE}),
        (dv.ViT, "forward", {edits.BLOCKS}),
        (dv, "objective", EVERY - {edits.FEW_GRADIENTS, edits.GRAPHS}),
        (dv, "prune", EVERY - {edits.PAGE, edits.GRAPHS}),
        (dv, "select_heads", EVERY),
    ],
)
def test_a_function_that_is_replaced_ends_what_assumes_it(
    owner, name, left, monkeypatch
):
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x, **y: plain(*x, **y))
    assert edits.short_cuts() == left


def test_an_edit_runs_as_it_was_edited_and_the_command_says_so(
    command, monkeypatch, capsys
):
    before, plain = numbers(command(out="a", loss="eq6,windows")), dv.Block.attention
    assert "plain pass" not in capsys.readouterr().err
    monkeypatch.setattr(
        dv.Block, "attention", lambda b, x, asking: plain(b, 2 * x, asking)
    )
    after = numbers(command(out="b", loss="eq6,windows"))
    assert all(
        a[3] != pytest.approx(b[3], 1e-4) for a, b in zip(before, after, strict=True)
    )
    assert (
        "you edited Block.attention, so the plain pass runs" in capsys.readouterr().err
    )


def test_dropout_gives_the_same_numbers_in_any_company_and_after_a_stop(
    command, monkeypatch, capsys
):
    plain = dv.Block.attention

    def attention(block, x, asking):
        return plain(block, F.dropout(x, 0.5, block.training), asking)

    monkeypatch.setattr(dv.Block, "attention", attention)
    alone = numbers(command(out="alone", jobs=1))
    assert numbers(command(out="crowd", jobs=3, seeds=2))[:2] == alone
    assert "one at a time" in capsys.readouterr().err
    with stop_after(monkeypatch, "seed0-div.partial.pt"):
        command(jobs=1)
    assert numbers(command("--resume")) == alone


@pytest.mark.parametrize("head_dim", [5, 6])
def test_bfloat16_rounds_the_trunk_in_training_only(head_dim):
    model, images = (part.float() for part in small(head_dim=head_dim)[:2])
    exact = model.trunk(images)
    blocks.faster(model, EVERY, bfloat16=True)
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


@pytest.mark.parametrize("name", ["shapes", "mnist-cifar"])
def test_table_1_and_plain_give_the_same_weights_and_rows(
    name, source, tiny, monkeypatch
):
    monkeypatch.setitem(data.COLLAGES, "shapes", data.mnist_cifar)  # a small stand-in
    short = {key: TINY[key] for key in ("epochs", "batch_size", "device", "dim")}
    plain = dv.table_1(name, source, 3, **short)
    where = {"dataset": name, "data": source, "out": tiny["out"]}
    dv.main(["--plain", *flags(seed=3, seeds=1, **where, **short)])
    records = store.read_results(tiny["out"])["runs"]
    for (run,), record in zip(plain.values(), records, strict=True):
        stored = dv.load_model(tiny["out"] / f"seed3-{record['method']}.pt")
        assert stored.config == run.model.config
        weights = stored.state_dict(), run.model.state_dict()
        torch.testing.assert_close(*weights, atol=0, rtol=0)
        for way, row in run.rows.items():
            assert row.items() <= record["rows"][way].items()
