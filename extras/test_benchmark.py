"""What the benchmark compares is comparable, and what it counts is right. Nothing here is timed."""

from dataclasses import replace

import pytest
import torch

import diversevit
from extras import benchmark, literal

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


def test_the_comparison_prints_each_form(capsys):
    config = diversevit.configure(batch_size=4, dim=8, device="cpu")
    benchmark.compare(config, 2, CPU)
    printed = capsys.readouterr().out
    assert "literal Div, float32" in printed and "Div over ERM" in printed
