"""Each way to choose heads finds the right ones, and sees only what it says."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import data
import diversevit as dv
from extras.experiment.inputs import datasets
from extras.experiment.methods import selection
from extras.experiment.methods.judge import Judge, judged
from extras.experiment.methods.replay import Outputs
from extras.experiment.methods.scores import Scores
from extras.experiment.runs import models, training
from extras.experiment.tests.helpers import TINY, cells, edit, flags, without
from extras.experiment.views import advice


class Planted:
    """Stands in for `Outputs`. Some heads read the label, noisily; the rest the cue."""

    def __init__(self, H, good, correlation, n=400, noise=1):
        rng, labels = np.random.default_rng(0), np.arange(n) % 2
        cues = data.cues_for(labels, correlation, rng)
        self.H, self.tried = H, set()
        self.split = data.Split(
            torch.empty(0), torch.tensor(labels), torch.tensor(cues)
        )
        votes = [
            2.0 * labels - 1 + rng.normal(0, noise, n) if i in good else 6.0 * cues - 3
            for i in range(H)
        ]
        self.votes = torch.tensor(np.array(votes)).float()

    def __call__(self, keep=None):
        self.tried.add(tuple(keep or ()))
        margin = self.votes[list(keep or range(self.H))].mean(dim=0)
        return torch.stack([-margin, margin], dim=1)

    def scaled(self, factors, among=slice(None)):
        margin = (self.votes * factors[:, None]).mean(dim=0)[among]
        return torch.stack([-margin, margin], dim=1)

    replays, of = True, Outputs.of


@pytest.mark.parametrize("correlation", [0.5, 0.95])
@pytest.mark.parametrize(
    ("H", "good", "most_tried"), [(4, [1, 3], 15), (12, [2, 5, 11], 78)]
)
def test_each_rule_finds_the_heads_that_read_the_label(
    H, good, most_tried, correlation
):
    outputs = Planted(
        H, good, correlation, n=2000
    )  # at 0.95, the others are right more often
    judge = Judge.of(outputs.split)
    assert (
        selection.subset(outputs, judge)["keep"] == good
        and len(outputs.tried) <= most_tried
    )
    assert selection.head(outputs, judge)["keep"][0] in good
    row = selection.factors(outputs, judge)
    assert Judge.of(outputs.split, "worst-group").accuracy(outputs.of(row)) > 80


def test_cross_validation_does_not_flatter_a_rule_that_fits_noise():
    outputs = Planted(24, range(24), 0.5, n=40, noise=1e3)
    outputs.votes /= 20
    judge = Judge.of(outputs.split)
    fitted = judge.accuracy(outputs.of(selection.factors(outputs, judge)))
    assert selection.held_out(selection.factors, outputs, judge) < 70 < 85 < fitted


def split(sizes):
    groups = torch.arange(4).repeat_interleave(torch.tensor(sizes))
    return data.Split(torch.rand(len(groups), 3, 8, 8), groups // 2, groups % 2)


def test_each_accuracy_has_the_weighting_that_it_names():
    test = split([57, 3, 1, 19])
    dataset = data.Dataset(
        "", ["a", "b"], ["x", "y"], split([70, 5, 5, 20]), test, test
    )
    scores = judged(dataset, dv.ViTConfig((8, 8))).scores
    expected = {"test": 95, "ood": 50, "val": 50, "id": 90}
    expected |= {"worst_group": 0, "val_worst_group": 0}
    assert scores(lambda x: F.one_hot(x.spurious)) == pytest.approx(expected)
    one_class = F.one_hot(0 * test.labels, 2)
    expected |= dict.fromkeys(["test", "ood", "val", "id"], 75)
    assert scores(lambda _: one_class) == pytest.approx(expected)
    assert Judge.of(test, "balanced").accuracy(one_class) == 50


def test_selection_can_go_by_the_worst_group():
    val = split([8, 0, 2, 0])
    alone = [F.one_hot(torch.tensor(x), 2) for x in ([0] * 10, [0] * 5 + [1] * 5)]
    chosen = [
        dv.select_heads(alone, Judge.of(val, by)) for by in ("mean", "worst-group")
    ]
    assert chosen == [[0], [1]]


def test_few_finds_such_heads_with_k_labels():
    outputs = Planted(4, (1, 3), 0.5)
    asked = selection.disputed(outputs, 16, seed=0)
    assert len(asked) == len(asked.unique()) == 16
    assert (outputs.split.labels != outputs.split.spurious)[asked].sum() > 12
    assert set(selection.few(outputs, asked)["keep"]) <= {1, 3}
    assert len(selection.disputed(outputs, 1000, seed=0)) == 400


def test_blind_finds_the_same_heads_if_the_shortcut_is_learnt_first():
    outputs = Planted(4, (1, 3), 0.9)
    assert selection.blind(outputs, outputs.split.spurious)["keep"] == [1, 3]


def flipped(split, spared=()):
    """Every label and attribute wrong, but for those of `spared`."""
    wrong = torch.ones_like(split.labels)
    wrong[list(spared)] = 0
    return replace(split, labels=split.labels ^ wrong, spurious=split.spurious ^ wrong)


@pytest.fixture
def choose(monkeypatch, tmp_path, no_pictures):
    """From changes to a data set, to the rows of a model that learns."""
    shapes, note = data.shapes(0.9, 0), training.Training.note
    for split in (shapes.train, shapes.val, shapes.test):  # an easy real cue
        split.inputs[:, 0, 24:] = (split.labels * 255).byte()[:, None, None]
    train, test = datasets.sample(shapes.train, 400), datasets.sample(shapes.test, 100)
    shapes = replace(shapes, train=train, test=test, id_test=None)
    settings = {"loss": "none", "lr": 1e-2, "bfloat16": False, "best_epoch": True}
    config = dv.configure(**TINY | settings, out=tmp_path, augment=True)

    def silence_head_0(self, model, history):  # so that one choice is far the worst
        model.last.v.weight.data[: config.head_dim] = 0
        note(self, model, history)

    def choose(**changes):
        changed = {name: f(getattr(shapes, name)) for name, f in changes.items()}
        return dv.run(config, dataset=replace(shapes, **changed))["runs"][0]["rows"]

    monkeypatch.setattr(training.Training, "note", silence_head_0)
    return choose


def kept(rows):
    chosen = ("keep", "factors", "epoch", "held_out")
    return {way: [row.get(x) for x in chosen] for way, row in rows.items()}


def test_test_labels_choose_nothing(choose):
    clean, rows = choose(), choose(test=flipped)
    assert kept(rows) == kept(clean) and rows["head"]["ood"] != clean["head"]["ood"]


def test_few_reads_k_validation_labels_and_blind_none(choose, monkeypatch):
    asked, disputed = [], selection.disputed

    def spy(*arguments):
        asked[:] = disputed(*arguments).tolist()
        return torch.tensor(asked)

    monkeypatch.setattr(selection, "disputed", spy)
    clean = kept(choose())
    assert len(asked) == 16
    others_wrong = kept(choose(val=lambda val: flipped(val, spared=asked)))
    all_wrong = kept(choose(val=flipped))
    assert others_wrong["few"] == clean["few"] != all_wrong["few"]
    assert all_wrong["blind"] == clean["blind"]
    assert others_wrong["subset"] != clean["subset"]


def test_blind_reads_no_training_attribute(choose):
    hidden = choose(train=lambda train: replace(train, spurious=train.labels))
    assert kept(hidden) == kept(choose())


@pytest.mark.parametrize(
    ("by", "figure"), [("mean", "val"), ("worst-group", "val_worst_group")]
)
def test_the_best_epoch_is_the_first_that_leads_on_validation_data(
    tiny, monkeypatch, by, figure
):
    stages, note = [], training.Training.note

    def spy(self, model, history):
        scores = Scores(model, judged(self.dataset, model.config, by))
        rules = {"all": selection.every, "head": selection.head}
        choices = {
            way: rule(scores.val, scores.dataset.val) for way, rule in rules.items()
        }
        stages.append({way: scores.row(choice) for way, choice in choices.items()})
        note(self, model, history)

    monkeypatch.setattr(training.Training, "note", spy)
    settings = {
        "epochs": 6,
        "lr": 0.03,
        "best_epoch": True,
        "loss": "none",
        "select_by": by,
    }
    rows = dv.run(dv.configure(**tiny | settings))["runs"][0]["rows"]
    for way in ("all", "head"):
        best = max(range(6), key=lambda i: stages[i][way][figure])
        choice = {"epoch": best + 1, "best_val": stages[best][way][figure]}
        assert rows[f"{way}_best_epoch"] == stages[best][way] | choice


def test_where_the_shortcut_holds_in_every_split_the_export_reads_the_real_cue(
    tiny, monkeypatch
):
    class Rigged(dv.ViT):
        """Head 0 reads the background. Head 1 reads the object, mostly right."""

        def forward(self, images, keep=None, seen=None):
            votes = images[:, :2, 0, 0] - 0.5
            margin = (votes * torch.tensor([3.0, 1]))[:, list(keep or [0, 1])].sum(
                dim=1
            )
            return 0 * super().forward(images, keep, seen) + torch.stack(
                [-margin, margin], dim=1
            )

    def drawn(seed):
        labels = np.arange(640) % 2
        cues = data.cues_for(labels, 0.95, np.random.default_rng(seed))
        images = torch.rand(640, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
        images[:, 0, 0, 0], images[:, 1, 0, 0] = (
            torch.tensor(cues),
            torch.tensor(labels),
        )
        images[:80, 1, 0, 0] = 1 - images[:80, 1, 0, 0]
        return torch.utils.data.TensorDataset(
            images, torch.tensor(labels), torch.tensor(cues)
        )

    monkeypatch.setattr(models, "ViT", Rigged)
    config = dv.configure(
        **TINY | {"heads": 2, "batch_size": 320},
        loss="none",
        out=tiny["out"],
        plain=True,
    )
    results = dv.run(config, dataset=data.Dataset.of(*map(drawn, range(3))))
    rows = results["runs"][0]["rows"]
    assert (rows["all"]["test"], rows["all"]["ood"], rows["head"]["keep"]) == (
        95,
        50,
        [1],
    )
    assert rows["head"]["ood"] > 80 and advice.recommended(results, 0).best[1] != "all"


def test_what_a_missing_group_hides_is_left_out_and_the_group_named(
    folder, command, capsys
):
    edit(folder, without("dog,test,in|café,val"))
    results = command(dataset=folder, data=folder.parent, image_size=8)
    printed = capsys.readouterr().out
    assert not {"ood", "id"} & results["runs"][0]["rows"]["all"].keys()
    assert "test has no image of 'dog' with 'in', so OOD is left out" in printed
    assert "val has no image of 'café'" in printed and "nan" not in printed.split()
    assert cells(printed)["accuracy in %"][:3] == [
        "rate",
        "test accuracy",
        "worst group",
    ]


def grouped(tiny, trained, tested):
    """The table of a run on noise with these (class, attribute), and its first row."""

    def part(groups):
        return [(torch.rand(3, 8, 8), *group) for group in 4 * groups]

    dataset = data.Dataset.of(part(trained), part(trained), part(tested))
    results = dv.run(
        dv.configure(**TINY, loss="none", out=tiny["out"]), dataset=dataset
    )
    return dv.table(results), results["runs"][0]["rows"]["all"]


def test_a_group_that_no_split_has_is_not_missing(tiny, capsys):
    groups = [(y, a) for y in ("gull", "jay") for a in ("land", "water")]
    groups += [(y, a) for y in ("pug", "collie") for a in ("indoors", "outdoors")]
    printed, row = grouped(tiny, groups, groups)
    assert {"ood", "id"} <= row.keys() and "left out" not in printed
    assert "no image" not in printed + capsys.readouterr().err


def test_ood_needs_two_values_in_each_class(tiny):
    groups = [("gull", "water"), ("jay", "land")]
    printed, row = grouped(tiny, groups, groups)
    assert "ood" not in row and "'gull', 'jay' with fewer than two values" in printed


@pytest.mark.parametrize("new", [["c"], ["c", "d"]])
def test_hospitals_that_only_test_has_are_called_new(tiny, new):
    trained, tested = ([(y, a) for y in (0, 1) for a in x] for x in (["a", "b"], new))
    printed, row = grouped(tiny, trained, tested)
    assert "No value of the attribute in test occurs in training" in printed
    assert "id" not in row and ("ood" in row) == (len(new) == 2)
    assert "test has no image" not in printed


def test_without_the_attribute_nothing_is_called_ood(folder, command, tmp_path, capsys):
    (folder / "metadata.csv").unlink()
    run = command(dataset=folder, data=folder.parent, image_size=8)["runs"][0]
    assert not {"id", "worst_group"} & run["rows"]["all"].keys()
    assert "spurious" not in run["heads"][0]
    printed = capsys.readouterr().out
    assert "test accuracy" in printed and not re.search(
        r"\bID\b|OOD|worst group", printed
    )
    with pytest.raises(SystemExit, match="needs the spurious attribute"):
        dv.main(flags(out=tmp_path / "out", keep=0, select_by="worst-group"))


def test_keep_takes_one_number_or_several():
    assert [dv.configure(keep=x).chosen for x in (2, [2, 0], torch.tensor([1]))] == [
        [2],
        [0, 2],
        [1],
    ]
    with pytest.raises(data.InputError, match="each once"):
        _ = dv.configure(keep=[0, 1, 1]).chosen


def test_the_effective_rank_counts_the_directions_that_vary():
    x = (
        F.pad(torch.cat([torch.eye(3), -torch.eye(3)]), (0, 5))[:, None].repeat(1, 4, 1)
        + 7
    )
    assert training.effective_rank(x) == pytest.approx(3)
