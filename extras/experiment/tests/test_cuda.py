"""What only a CUDA device can show. `python -m extras.gpu_checks` runs these first."""

import json

import pytest
import torch
import torch.nn.functional as F

import data
import diversevit as dv
from extras.experiment import edits
from extras.experiment.methods import graphs
from extras.experiment.runs import store
from extras.experiment.tests.helpers import flags, numbers, stop_after
from test_diversevit import small, weight_gradients

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
EVERY = "eq6,placebo,warm-up,on-data,scores,windows"


def test_cuda_agrees_with_the_cpu():
    model, images, labels = small()
    found = []
    for device in ("cpu", "cuda"):
        model.to(device)
        loss, _ = dv.objective(model, images.to(device), labels.to(device), dv.Recipe())
        found.append((loss, weight_gradients(model, loss)))
    torch.testing.assert_close(*found, check_device=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": EVERY, "depth": 2, "div_until": 0.7},
        {"depth": 2, "head_dim": 8},
    ],
)
def test_graphs_side_by_side_train_as_single_steps_do(command, monkeypatch, settings):
    captures, capture = [], graphs.Graphed.capture
    spy = lambda *given: captures.append(1) or capture(*given)  # noqa: E731
    monkeypatch.setattr(graphs.Graphed, "capture", spy)
    graphed = command(out="graphed", device="cuda", **settings)
    assert len(captures) >= len(graphed["runs"])
    captures.clear()
    monkeypatch.setattr(graphs.Graphed, "__call__", lambda x, *step: x.objective(*step))
    single = command(out="single", device="cuda", jobs=1, **settings)
    assert not captures
    for ours, plain in zip(numbers(graphed), numbers(single), strict=True):
        assert ours[3] == pytest.approx(plain[3], rel=1e-5)


@pytest.mark.parametrize("dropout", [False, True])
def test_a_stopped_run_goes_on_to_the_same_numbers(
    command, monkeypatch, capsys, dropout
):
    if dropout:
        plain = dv.Block.forward

        def forward(block, tokens, *rest, **more):
            return plain(block, F.dropout(tokens, 0.5, block.training), *rest, **more)

        monkeypatch.setattr(dv.Block, "forward", forward)
    settings = {"device": "cuda", "loss": "placebo", "epochs": 3}
    before = torch.cuda.get_rng_state()
    whole = command(out="whole", **settings)
    assert ("are edited" in capsys.readouterr().err) == dropout
    assert torch.equal(torch.cuda.get_rng_state(), before)
    with stop_after(monkeypatch, f"seed0-placebo{'' if dropout else '.partial'}.pt"):
        command(jobs=1, **settings)
    assert numbers(command("--resume", **settings)) == numbers(whole)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_run_moves_between_devices(device, command, tmp_path, capsys):
    rows = command(device=device)["runs"][1]["rows"]
    other = {"cpu": "cuda", "cuda": "cpu"}[device]
    file = tmp_path / "p.pt"
    choice = {"method": "div", "rule": "factors", "device": other}
    dv.main(flags(out=tmp_path / "out", export=file, **choice))
    assert f"OOD {rows['factors']['ood']:.1f}%" in capsys.readouterr().out
    model, images = dv.load_model(file), torch.rand(2, 3, 64, 32)
    on_cpu = model(images, [1])
    on_cuda = model.cuda()(images.cuda(), [1]).cpu()
    torch.testing.assert_close(on_cuda, on_cpu, atol=1e-2, rtol=1e-2)


def test_a_folder_a_backbone_and_the_reports(folder, tmp_path):
    pytest.importorskip("safetensors")
    weights = edits.HERE / "tests/release-1/weights"
    where = {"dataset": folder, "data": tmp_path, "image_size": 8, "epochs": 2}
    for name, settings in {"a": {}, "b": {"backbone": weights}}.items():
        out = tmp_path / name
        dv.main(flags(out=out, export=out / "p.pt", method="div", **where, **settings))
        assert store.read_results(out)["runs"][1]["device"] == "cuda:0"
        assert (out / "report.html").exists()
        dv.main(flags(model=out / "p.pt", predict=folder, csv=out / "p.csv"))


def test_a_penalty_with_weights_of_its_own_trains(tiny):
    class Scaled(torch.nn.Linear):
        def forward(self, grads):
            seen.append(self.bias.item())
            return super().forward(grads).square().mean()

    seen = []
    dv.run(dv.configure(**tiny | {"device": "cuda"}), losses={"mine": Scaled(8, 1)})
    assert len(set(seen)) > 4


def test_table_1_takes_the_gpu_and_hands_its_runs_over(source, tmp_path, capsys):
    settings = {"name": "mnist-cifar", "cache": source, "epochs": 1, "batch_size": 20}
    before = torch.cuda.get_rng_state()
    runs = dv.table_1(**settings)
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert "on cuda" in capsys.readouterr().out
    data.tool().keep_runs(runs, tmp_path, dv.TEXT, **settings)
    stored = json.loads((tmp_path / "results.json").read_text())["runs"][1]
    assert stored["rows"]["head"]["ood"] == runs["Div"][0].rows["head"]["ood"]
