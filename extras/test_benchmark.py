"""What the benchmark compares is comparable, and what it counts is right. Nothing here is timed."""

from dataclasses import replace

import pytest
import torch

import diversevit
from extras import benchmark, literal
from extras.experiment import fast

CPU = torch.device("cpu")


@pytest.mark.parametrize("preset", ["quick", "paper"])
def test_the_literal_form_has_the_same_loss_and_gradients(preset):
    config = diversevit.configure(preset=preset, batch_size=3, device="cpu")
    assert benchmark.disagreement(config) < 1e-4

    def other_lambda(model, images, labels, config):
        return literal.objective(model, images, labels, replace(config, lam=2 * config.lam))

    assert benchmark.disagreement(config, other_lambda) > 1e-2


def test_operations_and_memory_of_a_known_step():
    a = torch.ones(500, 500)
    assert benchmark.operations(lambda: a @ a) == 2 * 500**3
    assert benchmark.peak_megabytes(lambda: (a @ a) @ a, CPU) == pytest.approx(2, abs=0.1)


def test_a_slow_spell_in_one_round_does_not_move_the_ratio():
    assert benchmark.ratio([2, 20, 20], [1, 10, 1]) == 2


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_the_comparison_prints_each_form_once(capsys, monkeypatch, has_bfloat16):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    monkeypatch.setattr(benchmark, "matmul_rate", lambda config, device: 1e6)
    config = diversevit.configure(batch_size=4, div_batch=2, dim=8, device="cpu")
    benchmark.compare(config, 2, CPU)
    printed = capsys.readouterr().out
    forms = [line[:28].strip() for line in printed.splitlines() if line.endswith("%")]
    in_float32 = ["Div, whole batch, float32", "ERM, float32"] * has_bfloat16
    assert forms == ["literal Div", *in_float32, "Div, whole batch", "Div", "ERM"]
    assert "Div over ERM" in printed


def test_a_step_without_a_form_does_not_call_it(monkeypatch):
    calls, query_side = [], fast.query_side
    monkeypatch.setattr(fast, "query_side", lambda *x: calls.append(1) or query_side(*x))
    config = diversevit.configure(batch_size=4, div_batch=4, dim=8, device="cpu")
    for without, expected in (("", 1), ("forward", 1), ("attend", 0), ("both", 0)):
        step = benchmark.training_step(config, without=without)
        calls.clear()
        step()
        assert len(calls) == expected
