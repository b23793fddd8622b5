"""Devices, and what they can hold."""

import pytest
import torch

import data
import diversevit as dv
from extras.experiment import devices, digests, methods
from test_diversevit import small, weight_gradients

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_no_tensor_is_made_on_another_device():
    model, images, labels = (part.to("meta") for part in small(stem=True))
    loss, _ = dv.objective(model.train(), images, labels, dv.configure(div_batch=2))
    assert all(grad.is_meta for grad in weight_gradients(model, loss))
    assert model(images, keep=[1]).is_meta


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
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: "mps" in has)
    assert devices.pick_device("auto").type == (*has, "cpu")[0]
    if "cuda" not in has:
        with pytest.raises(data.InputError, match="--device cuda is not available"):
            devices.pick_device("cuda")


@pytest.mark.parametrize("name", ["on-data", "place", "scores"])
def test_our_losses_make_no_tensor_on_another_device(name):
    model, images, labels = (part.to("meta") for part in small())
    method = methods.method(name, dv.configure())
    assert method.objective()(model, images, labels, method.config)[0].is_meta


def test_for_mps_no_batch_norm_meets_a_channels_last_tensor():
    model, images, _ = small(stem=True)
    images, seen = images.contiguous(memory_format=torch.channels_last), []
    model.trunk.embed[1].register_forward_hook(lambda _, x, y: seen.append(x[0].is_contiguous()))
    before = model(images)
    devices.suit(model, torch.device("mps"))
    torch.testing.assert_close(model(images), before)
    assert seen == [False, True]


def test_training_asks_cudnn_for_exact_convolutions_and_then_lets_go(command, monkeypatch):
    seen, train_model, cudnn = set(), dv.train_model, torch.backends.cudnn

    def spy(*arguments):
        seen.add((cudnn.deterministic, cudnn.allow_tf32))
        train_model(*arguments)

    monkeypatch.setattr(dv, "train_model", spy)
    monkeypatch.setattr(digests, "shared", lambda *_: {})
    command()
    assert seen == {(True, False)} and not cudnn.deterministic
