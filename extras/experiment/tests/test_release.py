"""What earlier releases stored opens whole, and is never reused unasked."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

import data
import diversevit as dv
from extras.experiment.runs import store
from extras.experiment.settings.config import flag
from extras.experiment.settings.flags import main_parser
from extras.experiment.tests.helpers import cells, contents, flags

HERE = Path(__file__).parent
RELEASES = [f"release-{i}" for i in (1, 2, 3, 4)]
EXPECTED = {
    (release, name): expected
    for release in RELEASES
    for name, expected in json.loads(
        (HERE / release / "expected.json").read_bytes()
    ).items()
}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """The releases' files, beside the inputs that they share."""
    for name in RELEASES:
        shutil.copytree(HERE / name, tmp_path / name)
    for name in ("cache", "pictures", "weights"):
        shutil.copytree(HERE / "release-1" / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)


def tensors():
    pixels, i = (
        (torch.arange(60 * 48) * 7919 % 251).byte().view(60, 1, 6, 8),
        torch.arange(60),
    )
    return data.Dataset.of(
        *(TensorDataset(pixels[x], x % 2, x // 2 % 2) for x in i.split(20))
    )


def logits(path, keep=None):
    model = dv.load_model(path)
    shape = (2, model.config.channels, *model.config.image_size)
    return model(torch.linspace(0, 1, torch.Size(shape).numel()).view(shape), keep)


@pytest.mark.parametrize(("release", "name"), EXPECTED)
def test_a_run_gives_the_same_logits_prints_and_exports(release, name):
    expected, out = EXPECTED[release, name], Path(release, name)
    torch.testing.assert_close(
        logits(out / "seed0-div.pt", [1]), torch.tensor(expected["logits"])
    )
    printed = cells(dv.table(out, "all"))
    line = printed.get("Div + Sel") or printed["Div + Sel, last epoch"]
    assert f"{expected['rows']['head']['ood']:.1f}" in line
    if name == "backbone":
        pytest.importorskip("safetensors")
    dv.main(flags(out=out, export="p.pt", method="div", rule="sel"))
    keep = store.read_results(out)["runs"][1]["rows"]["head"]["keep"]
    assert torch.equal(logits("p.pt"), logits(out / "seed0-div.pt", keep))


@pytest.mark.parametrize(
    ("release", "name", "file"),
    [
        ("release-2", "finished", "pruned.pt"),
        ("release-3", "finished", "pruned.pt"),
        ("release-3", "folder", "factors.pt"),
        ("release-4", "finished", "pruned.pt"),
    ],
)
def test_an_export_gives_the_same_logits(release, name, file):
    expected = torch.tensor(EXPECTED[release, name]["exported"])
    torch.testing.assert_close(logits(f"{release}/{file}"), expected)


def test_an_old_export_is_not_said_to_have_seen_nothing(no_pictures, capsys):
    dv.main(flags(model="release-3/factors.pt", dataset="pictures", data="cache"))
    assert "nothing" not in capsys.readouterr().out.split("difference")[0]


def test_stored_scores_chosen_heads_and_the_old_control_are_printed():
    assert "model + chosen" in dv.table("release-3/scored")
    printed = dv.table("release-3/finished")
    assert "Div + chosen" in printed and "ERM + warm-up + Sel *" in printed


@pytest.mark.parametrize(("release", "name"), EXPECTED)
def test_results_and_caches_are_resumed(release, name):
    if name == "backbone":
        pytest.importorskip("safetensors")
    out, expected = Path(release, name), EXPECTED[release, name]
    caches = {file: file.stat().st_mtime_ns for file in Path("cache").iterdir()}
    gone = ("layers", "loss", "best_epoch")  # the folder knows them
    settings = {x: y for x, y in expected["settings"].items() if x not in gone}
    config = dv.configure(out=out, **settings)
    results = dv.run(
        config, dataset=tensors() if name == "tensors" else None, resume=True
    )
    div = results["runs"][1]
    assert [epoch["l_erm"] for epoch in div["history"]] == expected["l_erm"]
    for way in expected["rows"].keys() - {"few"}:
        for figure, value in expected["rows"][way].items():
            assert div["rows"][way].get(
                figure, div["rows"][way]["test"]
            ) == pytest.approx(value)
    assert "RESUMED" in dv.table(results) and (out / "report.html").exists()
    assert {file: file.stat().st_mtime_ns for file in Path("cache").iterdir()} == caches


@pytest.mark.parametrize(
    "key",
    [("release-1", "collages"), *((release, "finished") for release in RELEASES[1:])],
)
def test_a_half_finished_run_goes_on_to_the_same_numbers(key, no_pictures):
    out, expected = Path(key[0], "stopped"), EXPECTED[key]
    first, *_ = torch.load(out / "seed0-div.partial.pt", weights_only=True)["history"]
    dv.main(["--resume", "--out", str(out)])
    div = store.read_results(out)["runs"][1]
    assert div["history"][0]["seconds"] == first["seconds"]
    assert [epoch["l_erm"] for epoch in div["history"]] == pytest.approx(
        expected["l_erm"], 1e-3
    )
    for way in expected["rows"].keys() - {"few", "factors", "band"}:
        assert div["rows"][way] == div["rows"][way] | expected["rows"][way]
    assert len(store.read_results(out)["runs"]) == len(
        store.read_results(out)["methods"]
    )


def words(settings):
    switches = [
        flag("no_" * (not x) + name)
        for name, x in settings.items()
        if isinstance(x, bool)
    ]
    return switches + flags(
        **{k: v for k, v in settings.items() if not isinstance(v, bool)}
    )


@pytest.mark.parametrize("name", ["finished", "stopped"])
def test_no_old_run_is_reused_unasked(name, no_pictures, capsys):
    out, settings = (
        Path("release-2", name),
        EXPECTED["release-2", "finished"]["settings"],
    )
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    dv.main([*words(settings), "--out", str(out)])
    assert "Reusing 0 stored runs" in capsys.readouterr().err
    assert {
        file.name: file.read_bytes() for file in (out / "old-1").iterdir()
    } == before


def test_the_released_flags_and_documented_names_are_there():
    config = json.loads(Path("release-2/finished/results.json").read_bytes())["config"]
    del config["layers"], config["lam_place"]  # which the changelog names
    assert config.keys() <= vars(main_parser().parse_args(words(config))).keys()
    names = {}
    exec("from diversevit import *\nfrom data import *", names)
    documented = "ViT ViTConfig head_gradients diversity_loss prune table_1"
    documented += " configure run table main Recipe Batch explore"
    documented += " Loss load_model draw_method"
    documented += " Dataset Split load load_image draw_groups InputError"
    assert all(callable(names[name]) for name in documented.split())


def test_a_page_in_a_folder_of_version_1_is_the_users_own():
    Path("release-2/folder/report.html").write_text("mine")
    with pytest.raises(SystemExit, match="holds report.html, which no run of ours"):
        dv.main(["--resume", *flags(out="release-2/folder", dataset="pictures")])


def test_a_model_that_is_loaded_for_inference_has_head_gradients():
    with torch.inference_mode():
        model = dv.load_model("release-2/folder/seed0-div.pt")
        images = torch.rand(2, 3, *model.config.image_size)
        assert dv.head_gradients(model, images)[1].any()


def test_a_run_with_a_choice_that_is_gone_is_whole_and_never_trained_on():
    finished, layers = Path("release-4/finished"), Path("release-4/layers")
    before = store.read_results(finished)["runs"]
    dv.main(["--resume", *flags(out=finished, seeds=2)])
    after = store.read_results(finished)["runs"]
    assert after[:3] == before and [x["method"] for x in after[3:]] == ["erm", "div"]
    assert after[3]["rate"] == 0.02  # as that release's `paper` had it
    assert "place + band, last epoch * (1 of 2 seeds)" in cells(
        dv.table(finished, "all")
    )
    dv.main(flags(out=finished, method="place", export="p.pt"))

    dv.main(["--resume", "--out", str(layers)])
    before = contents(layers)
    with pytest.raises(SystemExit, match="trained with --layers all"):
        dv.main(["--resume", *flags(out=layers, seeds=2)])
    assert contents(layers) == before and "every attention layer" in dv.table(layers)


def test_a_sweep_is_printed_and_gives_a_new_cell_its_recipe():
    out = Path("release-4/sweep")
    before = dv.table(out, "all")
    assert "lam=1.0" in before and "Div + band, last epoch" in before
    dv.main(["--resume", "--sweep", "lam=9", *flags(out=out, data="cache")])
    old, new = [store.read_results(out / x)["config"] for x in ("lam1.0", "lam9.0")]
    machine = {"out", "data", "device", "jobs", "lam_place"}
    assert {x for x in new if new[x] != old[x]} - machine == {"lam"}
    assert {"lam=1.0", "lam=4.0", "lam=9.0"} < cells(dv.table(out)).keys()
