"""The studies measure what they say, and their stored runs are what the docs show."""

import shutil
import statistics
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import data
import diversevit as dv
from extras.experiment.tests.conftest import folder  # noqa: F401
from extras.experiment.tests.test_backbones import saved
from extras.studies import __main__ as command
from extras.studies import collages, dfr, grids, losses, probes, summary, sweep

TINY = {"dataset": "shapes", "dim": 8, "head_dim": 4, "depth": 1, "epochs": 1, "batch_size": 500}
MEASURED = [name for name in command.STUDIES if name != "paper"]  # which needs a GPU


@pytest.fixture
def batch():
    torch.manual_seed(0)
    model = dv.ViT(dv.ViTConfig((8, 8), dim=8, depth=1, head_dim=4, classes=3)).double()
    return model, torch.rand(5, 3, 8, 8).double(), torch.tensor([0, 1, 2, 0, 1])


def test_the_warm_up_rises_to_eq_7(batch):
    config, loss = dv.configure(lam=2.0), losses.variant("warm-up", 4)
    total, l_erm = dv.objective(*batch, config)
    shares = [((loss(*batch, config)[0] - l_erm) / (total - l_erm)).item() for _ in range(3)]
    assert shares == pytest.approx([0.5, 1, 1])


def test_the_probability_variant_points_along_the_probabilitys_gradient(batch):
    model, images, _ = batch
    tokens = model.trunk(images)
    x = model.last.norm1(tokens)
    logits = model.classifier(model.merge(model.last.attend(x)[0], tokens[:, 0]))
    (whole,) = torch.autograd.grad(logits.softmax(dim=1).amax(dim=1).sum(), x)
    shares = losses.probability_gradients(model, tokens).sum(dim=1)
    assert F.cosine_similarity(shares.flatten(1), whole.flatten(1)).tolist() == pytest.approx(
        [1] * 5
    )


def test_the_whole_variant_takes_one_cosine_for_each_pair(batch):
    grads = dv.head_gradients(*batch[:2])[1].flatten(2)
    pairs = F.cosine_similarity(grads[:, :, None], grads[:, None], dim=-1).square()
    total, l_erm = losses.variant("whole", 1)(*batch, dv.configure(lam=1.0))
    torch.testing.assert_close(total - l_erm, pairs.sum(dim=(1, 2)).mean() - 4)


def test_mixing_is_zero_for_heads_that_read_one_cue():
    def heads(*pairs):
        return [{"val_robust": robust, "val_spurious": spurious} for robust, spurious in pairs]

    assert probes.mixing(heads((90, 50), (50, 100), (50, 0))) == 0
    assert probes.mixing(heads((70, 80), (50, 50))) == 10


def test_dfr_weighs_groups_equally_and_so_drops_the_shortcut():
    torch.manual_seed(0)
    labels = torch.arange(2000) % 2
    cues = torch.where(torch.arange(2000) < 200, 1 - labels, labels)
    inputs = torch.stack([2 * labels + torch.randn(2000), 2.0 * cues], dim=1)
    real, shortcut = dfr.regression(data.Split(inputs, labels, cues), 2, 1e-4).weight[1]
    assert abs(shortcut) < 0.2 * real


def test_a_sweep_trains_only_what_is_missing_and_tuning_keeps_no_test_figure(tmp_path):
    path, grid = tmp_path / "runs.json", [TINY | {"lam": 0}, TINY | {"lam": 1, "loss": "whole"}]
    sweep.write(path, [{"settings": grid[0], "seed": 100, "figures": {"all.val": -1}}])
    sweep.complete(path, grid, range(100, 101), {"device": "cpu"}, jobs=1)
    kept, trained = sweep.read(path)
    assert kept["figures"] == {"all.val": -1} and trained["settings"] == grid[1]
    assert not [name for name in trained["figures"] if name.endswith((".ood", ".id"))]
    assert summary.gains([kept, trained], grid[1], "all.val") == [trained["figures"]["all.val"] + 1]


def stop_half_way(share):
    if share >= 0.5:
        raise KeyboardInterrupt


@pytest.mark.parametrize("extra", [{"probe": "epochs"}, {"loss": "warm-up", "lam": 9}])
def test_a_stopped_run_goes_on_from_its_last_epoch_to_the_same_figures(extra, tmp_path):
    job, shares = (TINY | {"epochs": 2} | extra, 0, {"device": "cpu"}), []
    with pytest.raises(KeyboardInterrupt):
        sweep.measure(*job, stop_half_way, tmp_path)
    assert sweep.measure(*job, shares.append, tmp_path) == sweep.measure(*job)
    assert shares[0] == 0.5 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("change", ["settings", "seed", "code", "variant"])
def test_a_stopped_run_is_never_taken_for_another(change, tmp_path, monkeypatch):
    settings, shares = TINY | {"epochs": 2, "loss": "whole" if change == "variant" else "eq6"}, []
    with pytest.raises(KeyboardInterrupt):
        sweep.measure(settings, 0, {"device": "cpu"}, stop_half_way, tmp_path)
    if change == "code":
        monkeypatch.setattr("diversevit.diversity_loss", lambda grads: grads.square().mean())
    if change == "variant":
        monkeypatch.setattr(losses, "probability_gradients", lambda model, tokens: tokens)
    settings |= {"lr": 1e-5} if change == "settings" else {}
    sweep.measure(settings, int(change == "seed"), {"device": "cpu"}, shares.append, tmp_path)
    assert shares[0] == 0


def test_a_stopped_run_starts_anew_only_if_its_pretrained_weights_changed(folder, tmp_path):  # noqa: F811
    vit, machine, starts = tmp_path / "vit", {"device": "cpu", "data": tmp_path}, []
    settings = {"dataset": str(folder), "backbone": str(vit), "image_size": 8, "epochs": 2}
    settings |= {"batch_size": 4, "div_batch": 4}
    for change in (0, 1):
        backbone, shares = saved(vit), []
        with pytest.raises(KeyboardInterrupt):
            sweep.measure(settings, 0, machine, stop_half_way, tmp_path)
        backbone.layernorm.bias += change
        backbone.save_pretrained(vit)
        sweep.measure(settings, 0, machine, shares.append, tmp_path)
        starts.append(shares[0])
    assert starts == [0.5, 0]


@pytest.fixture(scope="module")
def trained():
    """A small model that has learnt both cues, and its images."""
    config = dv.configure(dim=32, depth=1, epochs=3, lr=4e-3, lam=0, device="cpu")
    dataset = data.load_for(config)
    return *dv.fit(config, dataset), dataset


def test_the_label_curve_ends_at_what_few_does_with_every_label(trained, monkeypatch):
    monkeypatch.setattr(probes, "DRAWS", 1)
    model, _, dataset = trained
    keep = dv.select_few(dv.HeadOutputs(model, dataset.val), torch.arange(400), dataset.val.labels)
    expected = dv.evaluate(model, dataset, {"few": keep})["rows"]["few"]["ood"]
    curve = probes.label_curve(model, dataset)
    assert [curve[f"{way}.400"] for way in probes.QUERIES] == [expected] * 3


def test_what_sees_the_groups_raises_the_worst_one(trained):
    model, run, dataset = trained
    rows, before = probes.with_groups(model, dataset), run["rows"]
    assert rows["subset_by_group"]["val_worst_group"] >= before["subset"]["val_worst_group"]
    for name in ("reweighted", "dfr"):
        assert rows[name]["worst_group"] > before["all"]["worst_group"] + 10


@pytest.mark.parametrize(
    ("probe", "figure"),
    [("epochs", "head_best_epoch.ood"), ("groups", "dfr.worst_group"), ("labels", "random.16")],
)
def test_a_figure_is_stored_only_with_its_probe(probe, figure, monkeypatch):
    monkeypatch.setattr(probes, "DRAWS", 1)
    assert figure in sweep.measure(TINY | {"probe": probe}, 0, {"device": "cpu"})["figures"]
    assert figure not in sweep.measure(TINY, 0, {"device": "cpu"})["figures"]


def test_gradients_that_differ_only_where_no_image_varies_are_parallel_inside():
    u = torch.randn(50, 1, 4) * torch.tensor([1, 0, 0, 0])
    grads = torch.tensor([[1.0, 1, 0, 0], [1, -1, 0, 0]]).view(1, 2, 1, 4)
    expected = {"rank": 1, "share": 50, "inside": 1, "outside": 1, "overall": 0}
    assert probes.along_images(grads, u, 0.9) == pytest.approx(expected, abs=1e-6)


def test_the_harder_collages_move_the_cues_or_put_them_in_one_place():
    plain = data.shapes(1, 0)
    swapped, tinted = (collages.variant(x, plain, 0).val for x in ("swapped", "tinted"))
    moved = (swapped.inputs != plain.val.inputs).flatten(1).any(dim=1)
    assert 150 < moved.sum() < 250
    assert torch.equal(swapped.inputs[moved, :, :24], plain.val.inputs[moved, :, 24:])
    red, _, blue = tinted.inputs.float().mean(dim=(2, 3)).T
    assert not tinted.inputs[:, :, :24].any()
    assert ((blue > red) == tinted.spurious).float().mean() > 0.95


@pytest.mark.parametrize("name", MEASURED)
def test_each_study_is_redrawn_without_training_and_says_so(name, tmp_path, monkeypatch, capsys):
    shutil.copytree(command.DOCS / "results", tmp_path / "results")
    monkeypatch.setattr(sweep, "workers", None)
    command.main([name, "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "Reprinting" in printed and "Training 0 runs" in printed and "| all |" in printed
    assert (tmp_path / f"figures/{name}.png").exists() == bool(command.STUDIES[name].draw)


def test_the_brief_preset_is_a_setting_that_was_confirmed():
    brief = replace(dv.configure(preset="brief", out="same"), preset="quick")
    assert brief in [dv.configure(**settings, out="same") for settings in grids.CONFIRM]


@pytest.mark.parametrize("name", ["search", "heads", "correlation"])
def test_a_figure_shows_a_planted_gain(name):
    study = command.STUDIES[name]
    figures = [f"{way}.{on}" for way in [*summary.WAYS, "blind"] for on in ("val", "ood")]
    runs = [
        {"settings": s, "seed": 0, "figures": dict.fromkeys(figures, 63 if s["lam"] else 60)}
        for s in study.grid
    ]
    erm, div, *_ = study.draw(runs, study.grid).axes
    if name == "search":
        assert {text.get_text() for text in div.texts} == {"+3.0"}
    else:
        assert [set(axis.lines[0].get_ydata()) for axis in (erm, div)] == [{60}, {63}]


@pytest.mark.parametrize(
    ("run", "page"),
    [("mnist-cifar", "results.md"), ("waterbirds", "waterbirds.md")],
)
def test_the_tables_in_the_docs_are_those_of_the_stored_results(run, page):
    printed = dv.table(data.read_results(command.DOCS / "results" / run)).split("\n\n")
    assert "\n\n".join(printed[:3]) in (command.DOCS / page).read_text(encoding="utf-8")


def test_the_headline_figures_are_those_of_the_stored_runs():
    stored = sweep.read(command.DOCS / "results/strong.json")
    runs, (erm, _, on_data) = [run for run in stored if run["seed"] < 10], grids.WHY
    cells = [(erm, "all.ood"), *((settings, "head.ood") for settings in grids.WHY)]
    row = " | ".join(data.spread(list(summary.values(runs, *cell).values())) for cell in cells)
    readme = (command.DOCS.parent / "README.md").read_text(encoding="utf-8").replace("**", "")
    assert row in readme
    for over in (erm, grids.SAME_TIME):
        assert data.interval(summary.gains(runs, on_data, "head.ood", over)) in readme
    for figure in ("head.ood", "subset.ood"):
        gains = summary.gains(runs, grids.REAL | {"loss": "on-data"}, figure)
        assert data.interval(gains) in readme


@pytest.mark.parametrize("epoch", ["", "_best_epoch"])
def test_the_full_size_figures_are_those_of_the_stored_runs(epoch):
    runs, (erm, div) = sweep.read(command.DOCS / "results/paper.json"), grids.PAPER[2:]
    page = (command.DOCS / "reproduce.md").read_text(encoding="utf-8")
    readme = (command.DOCS.parent / "README.md").read_text(encoding="utf-8")
    cells = []
    for way in (f"all{epoch}", f"head{epoch}"):
        for settings in (erm, div):
            same, ood = (summary.values(runs, settings, f"{way}.{s}") for s in ("id", "ood"))
            cells.append(f"{statistics.fmean(same.values()):.1f} / {data.spread([*ood.values()])}")
        gains = summary.gains(runs, div, f"{way}.ood")
        assert f"{data.interval(gains)} | {', '.join(f'{gain:+.1f}' for gain in gains)}" in page
    assert " | ".join(cells) in page
    assert data.interval(summary.gains(runs, div, f"head{epoch}.ood")) in readme
