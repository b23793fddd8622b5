"""Devices, and what they can hold."""

from functools import partial

import pytest
import torch
from torch.torch_version import TorchVersion

import data
import diversevit as dv
from extras.experiment import devices, losses
from test_diversevit import small, weight_gradients

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("name", ["eq6", "on-data", "place", "scores"])
def test_no_loss_makes_a_tensor_on_another_device(name):
    model, images, labels = small(stem=True)
    method = losses.methods(dv.configure(loss=name, div_batch=2), {})[1]
    expected = method.objective()(model, images, labels, method.config)[0]
    with torch.device("meta"):  # where a tensor now lands if its maker names no device
        assert method.objective()(model, images, labels, method.config)[0] == expected


@cuda
def test_cuda_agrees_with_the_cpu():
    model, images, labels = small()
    found = []
    for device in ("cpu", "cuda"):
        model.to(device)
        loss, _ = dv.objective(model, images.to(device), labels.to(device), dv.configure())
        found.append((loss, weight_gradients(model, loss)))
    torch.testing.assert_close(*found, check_device=False)


@cuda
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_checkpoint_moves_between_devices(device, command, tmp_path):
    command(device=device)
    model, images = dv.load_model(tmp_path / "out/seed0-div.pt"), torch.rand(2, 3, 64, 32)
    on_cpu = model(images)
    torch.testing.assert_close(model.cuda()(images.cuda()).cpu(), on_cpu, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("has", [(), ("mps",), ("cuda",)])
def test_the_fastest_device_is_chosen(monkeypatch, has):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "cuda" in has)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # as with too old a driver, too
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.10.0"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: "mps" in has)
    assert devices.pick("auto").type == (*has, "cpu")[0]
    if "cuda" not in has:
        with pytest.raises(data.InputError, match="--device cuda is not available"):
            devices.pick("cuda")


def test_mps_needs_torch_2_6_and_trains_one_model_at_a_time(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.6.0"))
    assert devices.plan(dv.configure(device="mps", jobs=2), 1000, 4)[0] == 1
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.5.1"))
    with pytest.raises(data.InputError, match="needs torch 2.6"):
        devices.pick("mps")


def test_the_loss_is_read_once_an_epoch(monkeypatch):
    model, images, labels = small()
    reads, split = [], data.Split(images, labels)
    for name in ("item", "__bool__", "__float__"):
        read = getattr(torch.Tensor, name)
        spy = lambda x, read=read: reads.append(x.is_floating_point()) or read(x)  # noqa: E731
        monkeypatch.setattr(torch.Tensor, name, spy)
    list(dv.training(model.float(), split, dv.Recipe(epochs=3, batch_size=1)))
    assert sum(reads) == 3


def test_for_mps_no_batch_norm_meets_a_channels_last_tensor(monkeypatch):
    model, images, _ = small(stem=True)
    images, seen = images.contiguous(memory_format=torch.channels_last), []
    model.trunk.embed[1].register_forward_hook(lambda _, x, y: seen.append(x[0].is_contiguous()))
    before = model(images)
    monkeypatch.setattr(devices, "pick", torch.device)
    monkeypatch.setattr(model, "to", lambda _: model)
    devices.placed(model, "mps")
    torch.testing.assert_close(model(images), before)
    assert seen == [False, True]


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs torch 2.9")
def test_tf32_is_off_on_cuda_even_if_the_user_set_the_newer_flag(monkeypatch, request):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    monkeypatch.setattr(devices, "pick", torch.device)
    for where, value in ((matmul, "tf32"), (cudnn.conv, "tf32"), (cudnn.rnn, "ieee")):
        request.addfinalizer(partial(setattr, where, "fp32_precision", where.fp32_precision))
        where.fp32_precision = value  # after these, reading allow_tf32 raises

    def switches():
        return cudnn.deterministic, cudnn.conv.fp32_precision, matmul.fp32_precision

    with devices.exact("cuda"):
        assert switches() == (True, "ieee", "ieee")
    assert switches() == (False, "tf32", "tf32")


def test_one_more_model_trains_where_the_last_would_leave_a_core_idle(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    config = dv.configure(device="cpu")
    assert [devices.plan(config, 1000, models) for models in (6, 9)] == [(2, 1), (3, 1)]
    assert devices.plan(config, devices.memory(torch.device("cpu")), 9)[0] == 1
