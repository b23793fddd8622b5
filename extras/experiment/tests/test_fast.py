"""The short cuts are the plain pass, and never hide an edit to it."""

import pytest
import torch
import torch.nn.functional as F

import data
import diversevit as dv
from extras.experiment import fast, training
from extras.experiment.tests.helpers import TINY, flags
from test_diversevit import small, weight_gradients

FAST = dv.configure(preset="brief", lam=3.0, div_batch=2, bfloat16=False, device="cpu")


@pytest.mark.parametrize("changes", [{}, {"head_dim": 6}, {"head_dim": 6, "qkv_bias": True}])
def test_each_form_has_the_plain_outputs_and_gradients(changes):
    model, images, labels = small(stem=True, **changes)
    before = [buffer.clone() for buffer in model.buffers()]
    swaps = fast.checked(model, fast.forms(model, FAST), images)
    torch.testing.assert_close(list(model.buffers()), before, atol=0, rtol=0)
    trunk_form = fast.folded if changes == {"head_dim": 6} else fast.fused
    assert [form.func for *_, form in swaps] == [fast.query_side, trunk_form]
    plain = dv.objective(model, images, labels, FAST)[0]
    with fast.swapped(swaps):
        faster = dv.objective(model, images, labels, FAST)[0]
    assert "attention" not in vars(model.last)
    torch.testing.assert_close(faster, plain)
    torch.testing.assert_close(weight_gradients(model, faster), weight_gradients(model, plain))


@pytest.mark.parametrize(
    "edit",
    [
        lambda block, x, asking: (x, 1.05 * asking),
        lambda block, x, asking: (x.detach(), asking),
        lambda block, x, asking: (x[:, :7], asking),
        lambda block, x, asking: (F.dropout(x, 0.5, block.training), asking),
        lambda block, x, asking: (x if block.training else x[:, 1:], asking),
    ],
)
def test_an_edited_attention_runs_as_it_was_edited(edit, monkeypatch):
    (model, images, _), plain = small(image_size=(16, 12)), dv.Block.attention
    monkeypatch.setattr(dv.Block, "attention", lambda b, *given: plain(b, *edit(b, *given)))
    assert fast.forms(model, FAST) and not fast.checked(model, fast.forms(model, FAST), images)


def test_eq_4_skips_the_images_that_l_div_does_not_read():
    model, images, labels = small(stem=True)
    plain = dv.objective(model, images, labels, FAST)[0]
    with fast.swapped(fast.few_gradients(model, FAST, images)):
        faster = dv.objective(model, images, labels, FAST)[0]
        assert len(dv.head_gradients(model, images)[1]) == FAST.div_batch < len(images)
    torch.testing.assert_close(faster, plain)
    torch.testing.assert_close(weight_gradients(model, faster), weight_gradients(model, plain))


def test_eq_4_skips_no_image_if_an_edit_reads_them_all(monkeypatch):
    (model, images, _), plain = small(), dv.objective
    torch.nn.init.zeros_(model.classifier.weight)  # as with a backbone
    assert fast.few_gradients(model, FAST, images)
    monkeypatch.setattr(dv, "objective", lambda *x: plain(*x[:3], dv.Recipe(div_batch=1000)))
    assert not fast.few_gradients(model, FAST, images)


def test_an_edit_that_shows_only_later_ends_the_short_cuts_then(command, monkeypatch):
    epochs, swapped, measured, plain = [], [], training.measured, dv.Block.attention

    def spy(model, *rest):
        epochs.append(1)
        swapped.append("attention" in vars(model.last))
        return measured(model, *rest)

    monkeypatch.setattr(training, "measured", spy)
    monkeypatch.setattr(dv.Block, "attention", lambda b, x, q: plain(b, x * (1 + len(epochs)), q))
    command(preset="brief", loss="none", epochs=3)
    assert swapped == [True, False, False]


def test_windows_are_refused_where_they_would_lose_an_edit(command, monkeypatch):
    plain = dv.Block.attention
    monkeypatch.setattr(dv.Block, "attention", lambda b, x, asking: plain(b, 2 * x, asking))
    with pytest.raises(SystemExit, match="windows cannot follow your edit"):
        command(loss="windows")


@pytest.mark.parametrize("edited", [False, True])
def test_outputs_are_what_the_model_gives(edited, monkeypatch):
    (model, images, labels), plain = small(residual=True), dv.ViT.forward
    if edited:  # a way round the trunk
        monkeypatch.setattr(
            dv.ViT, "forward", lambda m, x, *rest: plain(m, x, *rest) + x[:, :, 0, 0]
        )
    outputs = fast.Outputs(model.float(), data.Split(images, labels))
    assert outputs.replays != edited
    for keep in (None, [1], [0, 2]):
        torch.testing.assert_close(outputs(keep), model(images.float(), keep))


@pytest.mark.parametrize("head_dim", [5, 6])
def test_bfloat16_rounds_the_trunk_in_training_only(head_dim, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True, raising=False)
    model, images = (part.float() for part in small(head_dim=head_dim)[:2])
    exact, config = model.trunk(images), dv.configure(device="cpu")
    with fast.swapped(fast.forms(model, config) + fast.rounding(model, config)):
        torch.testing.assert_close(model.trunk(images), exact)
        rough = model.train().trunk(images)
        assert dv.head_gradients(model, images)[1].dtype == torch.float32
    assert rough.dtype == torch.float32 and 1e-4 < (rough - exact).abs().max() < 0.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_over_many_tokens_stores_no_n_by_n_matrix(dtype):
    q, saved = torch.randn(1, 2, 300, 4, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        fast.attention(q, q, q)
    assert max(saved) < 300 * 300


@pytest.mark.parametrize("name", ["shapes", "mnist-cifar"])
def test_table_1_and_the_command_give_the_same_weights_and_rows(name, source, tiny, monkeypatch):
    monkeypatch.setitem(data.COLLAGES, "shapes", data.mnist_cifar)  # whose stand-in is small
    short = {key: TINY[key] for key in ("epochs", "batch_size", "device")}
    plain = dv.table_1(name, source, 3, **short)
    dv.main(
        [
            "--no-bfloat16",
            *flags(dataset=name, data=source, out=tiny["out"], seed=3, seeds=1, **short),
        ]
    )
    records = training.store.read_results(tiny["out"])["runs"]
    for (run,), record in zip(plain.values(), records, strict=True):
        stored = dv.load_model(tiny["out"] / f"seed3-{record['method']}.pt")
        torch.testing.assert_close(stored.state_dict(), run.model.state_dict(), atol=0, rtol=0)
        assert all(row == {x: record["rows"][way][x] for x in row} for way, row in run.rows.items())
