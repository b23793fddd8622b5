"""What the benchmark compares is comparable. Nothing here is timed."""

import pytest
import torch

import diversevit
from extras import benchmark
from extras.experiment.methods import blocks
from extras.experiment.tests.helpers import cells


@pytest.mark.parametrize("preset", ["quick", "paper"])
def test_the_three_forms_have_the_same_gradients(preset):
    config = diversevit.configure(
        preset=preset, batch_size=3, device="cpu", bfloat16=False
    )
    literal, *others = (
        benchmark.step(config, form)() for form in ("literal", "plain", "fast")
    )
    assert all((other - literal).norm() < 1e-3 * literal.norm() for other in others)


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_each_form_is_printed_once_and_a_wrong_one_is_not_timed(
    monkeypatch, has_bfloat16
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    config = diversevit.configure(batch_size=4, dim=8, device="cpu")
    attention = blocks.attention
    forms = list(cells(benchmark.compare(config, 1)))[2:]
    assert forms[:5] == [
        "Div, literal",
        "Div, plain",
        "Div, fast",
        "ERM, plain",
        "ERM, fast",
    ]
    assert len(forms) == 5 + has_bfloat16
    monkeypatch.setattr(blocks, "attention", lambda q, k, v: attention(q, k, 2 * v))
    with pytest.raises(SystemExit, match="disagree"):
        benchmark.compare(config, 1)
