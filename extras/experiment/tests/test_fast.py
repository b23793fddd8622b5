"""The faster forms are the plain blocks, and never hide an edit to them."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import data
import diversevit as dv
from extras.experiment import fast
from extras.experiment.tests.helpers import (
    flags,
)
from test_diversevit import small, weight_gradients


@pytest.mark.parametrize("changes", [{}, {"head_dim": 6}, {"head_dim": 6, "qkv_bias": True}])
def test_each_form_has_the_plain_outputs_and_gradients(changes):
    model, images, labels = small(**changes)
    config = dv.configure(lam=3.0, div_batch=2, bfloat16=False)
    plain = dv.objective(model, images, labels, config)[0]
    with fast.accelerated(model, config):
        form = model.trunk.blocks[0].forward.func
        assert form is (fast.folded if changes == {"head_dim": 6} else fast.fused)
        assert model.last.attend.func is fast.query_side
        faster = dv.objective(model, images, labels, config)[0]
    assert "attend" not in vars(model.last)
    torch.testing.assert_close(faster, plain)
    torch.testing.assert_close(weight_gradients(model, faster), weight_gradients(model, plain))


@pytest.mark.parametrize(
    "edit",
    [
        lambda block, plain, x, asking: plain(block, x, 1.05 * asking),
        lambda block, plain, x, asking: plain(block, x.detach(), asking),
        lambda block, plain, x, asking: plain(block, F.dropout(x, 0.5, block.training), asking),
    ],
)
def test_an_edited_attention_runs_as_it_was_edited(edit, monkeypatch):
    model, plain = small()[0].float(), dv.Block.attention
    monkeypatch.setattr(dv.Block, "attention", lambda b, x, asking: edit(b, plain, x, asking))
    with fast.accelerated(model, dv.configure(bfloat16=False)):
        assert "attend" not in vars(model.last) and "forward" not in vars(model.trunk.blocks[0])


@pytest.mark.parametrize("head_dim", [5, 6])
def test_bfloat16_rounds_the_trunk_in_training_only(head_dim, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True, raising=False)
    model, images = (part.float() for part in small(head_dim=head_dim)[:2])
    exact = model.trunk(images)
    with fast.accelerated(model, dv.configure()):
        torch.testing.assert_close(model.trunk(images), exact)
        rough = model.train().trunk(images)
    assert rough.dtype == torch.float32 and 1e-4 < (rough - exact).abs().max() < 0.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_over_many_tokens_stores_no_n_by_n_matrix(dtype):
    q, saved = torch.randn(1, 2, 300, 4, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        fast.attention(q, q, q)
    assert max(saved) < 300 * 300


def test_table_1_and_the_command_give_the_same_four_rows(source, tmp_path, no_pictures, capsys):
    dv.table_1("mnist-cifar", source, seed=3)
    plain = [line.split()[-3:] for line in capsys.readouterr().out.splitlines()[-4:]]
    settings = flags(dataset="mnist-cifar", data=source, out=tmp_path, seed=3, device="cpu")
    dv.main(["--no-bfloat16", *settings])
    rows = capsys.readouterr().out.splitlines()[4:8]
    assert [re.findall(r"\d+\.\d", row)[:3] for row in rows] == plain


def test_the_command_trains_the_very_weights_that_the_two_files_do(source, tmp_path, no_pictures):
    config = dv.configure(
        dataset="mnist-cifar", data=source, out=tmp_path, device="cpu", epochs=2, bfloat16=False
    )
    dv.run(replace(config, threads=torch.get_num_threads()))
    torch.manual_seed(0)
    model = dv.ViT(dv.QUICK)
    dv.train_model(model, data.load_for(config).train, config, dv.adam(model, config), range(2))
    stored = dv.load_model(tmp_path / "seed0-div.pt")
    torch.testing.assert_close(stored.state_dict(), model.state_dict(), atol=0, rtol=0)
