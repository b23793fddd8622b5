"""Devices, and what they can hold."""

from functools import partial

import pytest
import torch

import data
import diversevit as dv
from extras.experiment.methods import losses
from extras.experiment.runs import devices
from test_diversevit import small


@pytest.mark.parametrize("name", losses.OURS)
def test_no_loss_makes_a_tensor_on_another_device(name):
    step = losses.OURS[name], *small(stem=True), dv.Recipe(div_batch=2)
    expected, _ = losses.penalised(*step)
    with torch.device("meta"):  # where a tensor now lands if its maker names no device
        assert losses.penalised(*step)[0] == expected


@pytest.mark.parametrize(
    ("has", "works", "chosen"),
    [((), True, "cpu"), (("mps",), True, "mps"), (("cuda",), True, "cuda")]
    + [(("cuda",), False, "cpu")],
)
def test_the_fastest_device_that_works_is_chosen(monkeypatch, has, works, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "cuda" in has)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # as with an old driver
    monkeypatch.setattr(devices, "best_device", lambda: "cuda" if works else "cpu")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: "mps" in has)
    assert devices.pick("auto").type == chosen
    if chosen != "cuda":
        with pytest.raises(data.InputError, match="--device cuda is not available"):
            devices.pick("cuda")


def test_mps_trains_one_model_at_a_time(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.jobs_for(dv.configure(device="mps", jobs=2), 1, 1000, 4) == 1


def test_for_mps_a_layer_norm_that_trains_gets_an_input_with_a_gradient(monkeypatch):
    (model, images, _), seen = small(), []
    model.trunk.requires_grad_(False)  # as a backbone's is
    for norm in (model.trunk.blocks[0].norm1, model.last.norm1):
        norm.register_forward_hook(lambda _, x, y: seen.append(x[0].requires_grad))
    model(images)
    monkeypatch.setattr(devices, "pick", torch.device)
    monkeypatch.setattr(model, "to", lambda _: model)
    devices.placed(model, "mps")(images)
    assert seen == [False, False, False, True]


def test_the_loss_is_read_once_an_epoch(monkeypatch):
    model, images, labels = small()
    reads, split = [], data.Split(images, labels)
    for name in ("item", "__bool__", "__float__"):
        read = getattr(torch.Tensor, name)
        spy = lambda x, read=read: reads.append(x.is_floating_point()) or read(x)  # noqa: E731
        monkeypatch.setattr(torch.Tensor, name, spy)
    list(dv.training(model.float(), split, dv.Recipe(epochs=3, batch_size=2)))
    assert sum(reads) == 3


def test_for_mps_no_batch_norm_meets_a_channels_last_tensor(monkeypatch):
    model, images, _ = small(stem=True)
    images, seen = images.contiguous(memory_format=torch.channels_last), []
    model.trunk.embed[1].register_forward_hook(
        lambda _, x, y: seen.append(x[0].is_contiguous())
    )
    before = model(images)
    monkeypatch.setattr(devices, "pick", torch.device)
    monkeypatch.setattr(model, "to", lambda _: model)
    devices.placed(model, "mps")
    torch.testing.assert_close(model(images), before)
    assert seen == [False, True]


def test_tf32_is_off_on_cuda_even_if_the_user_set_the_newer_flag(monkeypatch, request):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    monkeypatch.setattr(devices, "pick", torch.device)
    for where, value in ((matmul, "tf32"), (cudnn.conv, "tf32"), (cudnn.rnn, "ieee")):
        request.addfinalizer(
            partial(setattr, where, "fp32_precision", where.fp32_precision)
        )
        where.fp32_precision = value  # after these, reading allow_tf32 raises

    def switches():
        return cudnn.deterministic, cudnn.conv.fp32_precision, matmul.fp32_precision

    with devices.exact("cuda"):
        assert switches() == (True, "ieee", "ieee")
    assert switches() == (False, "tf32", "tf32")


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_a_penalty_may_read_the_older_switches_of_tf32(precision, monkeypatch, request):
    def switches():
        backends = torch.backends.cudnn, torch.backends.cuda.matmul
        return [x.allow_tf32 for x in backends], torch.get_float32_matmul_precision()

    monkeypatch.setattr(devices, "pick", torch.device)
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision(precision)
    before = switches()
    with devices.exact("cuda"):
        assert switches() == ([False, False], "highest")
    assert switches() == before


def test_one_more_model_trains_where_the_last_would_leave_a_core_idle(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    config = dv.configure(device="cpu")
    assert [devices.jobs_for(config, 1, 1000, models) for models in (6, 9)] == [2, 3]
    assert devices.jobs_for(config, 1, devices.memory(torch.device("cpu")), 9) == 1
