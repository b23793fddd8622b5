"""Each way to choose heads finds the right ones, and sees only what it says."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import data
import diversevit as dv
from extras.experiment import selection
from extras.experiment.tests.helpers import TINY


class Planted:
    """In place of `HeadOutputs`: some heads read the label, noisily, and the rest the shortcut."""

    def __init__(self, H, good, correlation):
        rng = np.random.default_rng(0)
        labels = np.arange(400) % 2
        cues = data.cues_for(labels, correlation, rng)
        self.H, self.calls = H, 0
        self.split = data.Split(torch.empty(0), torch.tensor(labels), torch.tensor(cues))
        votes = [
            2.0 * labels - 1 + rng.normal(0, 1, 400) if i in good else 6.0 * cues - 3
            for i in range(H)
        ]
        self.votes = torch.tensor(np.array(votes))

    def __call__(self, keep=None):
        self.calls += 1
        margin = self.votes[list(keep or range(self.H))].mean(dim=0)
        return torch.stack([-margin, margin], dim=1)


@pytest.mark.parametrize(("H", "good", "most_calls"), [(4, (1, 3), 15), (12, (2, 5, 11), 110)])
def test_subset_finds_the_heads_that_read_the_label(H, good, most_calls):
    outputs = Planted(H, good, 0.5)
    assert dv.select_subset(outputs, outputs.split) == good
    assert outputs.calls <= most_calls
    assert dv.select_head(outputs, outputs.split) in [(i,) for i in good]


def test_selection_can_go_by_the_worst_group():
    split = data.Split(torch.empty(0), torch.tensor([0] * 8 + [1] * 2), torch.zeros(10).long())
    answers = {(0,): [0] * 10, (1,): [0] * 5 + [1] * 5}

    def outputs(keep):
        return F.one_hot(torch.tensor(answers[keep]), 2)

    outputs.H = 2
    assert dv.select_head(outputs, split) == (0,)
    assert dv.select_head(outputs, split, "worst-group") == (1,)


def test_few_finds_such_heads_with_k_labels():
    outputs = Planted(4, (1, 3), 0.5)
    asked = dv.disputed(outputs, 16, seed=0)
    assert len(asked) == len(asked.unique()) == 16
    assert (outputs.split.labels != outputs.split.spurious)[asked].sum() > 12
    assert set(dv.select_few(outputs, asked, outputs.split.labels[asked])) <= {1, 3}
    assert len(dv.disputed(outputs, 1000, seed=0)) == 400


def test_band_keeps_the_heads_between_chance_and_the_shortcut():
    outputs = Planted(4, (1, 3), 0.99)
    outputs.model = SimpleNamespace(config=dv.QUICK)
    assert selection.select_band(outputs, outputs.split.labels) == (1, 3)
    outputs.votes[3] = 1  # it has learnt nothing
    assert selection.select_band(outputs, outputs.split.labels) == (1,)
    outputs.votes[1] = 1
    assert selection.select_band(outputs, outputs.split.labels) == (0, 1, 2, 3)


def test_blind_finds_the_same_heads_if_the_shortcut_is_learnt_first():
    outputs = Planted(4, (1, 3), 0.9)
    assert dv.select_blind(outputs, outputs.split.labels, outputs.split.spurious) == (1, 3)


def flipped(split, spared=()):
    """Every label and attribute wrong, but for the labels of `spared`."""
    labels = 1 - split.labels
    labels[list(spared)] = split.labels[list(spared)]
    return replace(split, labels=labels, spurious=1 - split.spurious)


@pytest.fixture(scope="module")
def choose():
    """From changes to a data set, to the heads that each way then keeps in a model that learns."""
    shapes = data.shapes(0.9, 0)
    for split in (shapes.train, shapes.val, shapes.test):
        split.inputs[:, 0, 24:] = (split.labels * 255).byte()[:, None, None]  # an easy real cue
    shapes = replace(shapes, train=shapes.train.sample(400), test=shapes.test.sample(100))
    config = dv.configure(**TINY | {"lam": 0, "lr": 1e-2, "bfloat16": False})

    def silence_head_0(model, epoch):  # so that one choice is far worse than the others
        model.last.v.weight.data[: config.head_dim] = 0
        return {}

    def choose(**changes):
        dataset = replace(shapes, id_test=None)
        dataset = replace(dataset, **{k: f(getattr(dataset, k)) for k, f in changes.items()})
        return dv.fit(config, dataset, watch=[silence_head_0])[1]["rows"]

    return choose


def kept(rows):
    return {way: row["keep"] for way, row in rows.items()}


def test_test_labels_choose_nothing(choose):
    def shuffled(split):
        return replace(split, labels=split.labels[torch.randperm(len(split))])

    clean = choose()
    for change in (shuffled, flipped):
        rows = choose(test=change)
        assert kept(rows) == kept(clean)
        assert rows["head"]["ood"] != clean["head"]["ood"]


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
    assert all_wrong["blind"] == clean["blind"] and all_wrong["band"] == clean["band"]
    assert others_wrong["subset"] != clean["subset"]


def test_blind_reads_no_training_attribute(choose):
    hidden = choose(train=lambda train: replace(train, spurious=train.labels))
    assert kept(hidden) == kept(choose())


def test_the_best_epoch_is_the_first_that_leads_on_validation_data(tiny):
    config = dv.configure(**tiny | {"epochs": 6, "lr": 0.03, "best_epoch": True})
    dataset, stages = data.load_for(config), []

    def watch(model, epoch):
        head = dv.select_head(dv.HeadOutputs(model, dataset.val), dataset.val)
        stages.append(dv.evaluate(model, dataset, {"all": range(4), "head": head})["rows"])
        return {}

    rows = dv.fit(config, dataset, watch=[watch])[1]["rows"]
    for way in ("all", "head"):
        best = max(range(6), key=lambda i: stages[i][way]["val"])
        assert rows[f"{way}_best_epoch"] == stages[best][way] | {"epoch": best + 1}
