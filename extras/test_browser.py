"""The page in Chromium: click its switches, and compare what it shows with Python's figures."""

import os
import random
import shlex
import shutil
from pathlib import PurePosixPath

import pytest
import torch

import diversevit as dv
from extras.experiment import datasets, models, page, selection, store, table, terminal
from extras.experiment.tests.test_page import toy

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
PHONE = {"width": 360, "height": 740}
TRAINING = "--preset quick --dim 16 --head-dim 4 --depth 1 --epochs 1 --batch-size 100 --lr 0.01"


@pytest.fixture(scope="module")
def browser():
    missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("needs pip install playwright")
    if not (program := shutil.which("chromium")):
        missing("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page from disk. The test fails on any console error, and on any other request."""
    faults, file = [], tmp_path / "page.html"

    def request(made):
        if made.url != file.as_uri() and not made.url.startswith("data:"):
            faults.append(made.url)

    def visit(text, wait=True):
        file.write_text(text, encoding="utf-8")
        tab = context.new_page()
        tab.on("console", lambda line: line.type == "error" and faults.append(line.text))
        tab.on("pageerror", lambda error: faults.append(error.stack))
        tab.on("request", request)
        tab.goto(file.as_uri())
        if wait:
            tab.wait_for_selector("main")
        return tab

    with browser.new_context(offline=True) as context:
        yield visit
    assert faults == []


@pytest.fixture(scope="module")
def trained(browser, tmp_path_factory):
    """A toy run of two seeds, in a folder whose name needs quoting."""
    out = tmp_path_factory.mktemp("runs") / "it's a run"
    dv.main([*TRAINING.split(), "--seeds", "2", "--device", "cpu", "--out", str(out)])
    return out, store.read_results(out), (out / "report.html").read_text(encoding="utf-8")


def switch_to(tab, keep):
    for head, switch in enumerate(tab.get_by_role("switch").all()):
        if (switch.get_attribute("aria-checked") == "true") != (head in keep):
            switch.dispatch_event("click")


def assert_shows(tab, scores, choice):
    """The two main figures as `--keep` gives them, and that of every group."""
    row, judge = scores.row(choice), selection.Judge(scores.dataset.val)
    shares = judge.shares(selection.answers(scores.val, choice)).tolist()
    for name, value in (("#val", row["val"]), ("#worst", row.get("val_worst_group", min(shares)))):
        assert float(tab.get_attribute(name, "data-value")) == pytest.approx(value, abs=1e-9)
        assert tab.inner_text(name) == f"{value:.1f}%"
    read = "cells => cells.map(cell => [Number(cell.dataset.group), cell.textContent])"
    cells = dict(tab.eval_on_selector_all(".now", read))
    assert cells == {group: f"{share:.1f}" for group, share in enumerate(shares)}
    return row


def scores_of(out, seed, method):
    model = models.load_model(store.model_file(out, seed, method))
    return selection.Scores(model, datasets.load("shapes", seed=seed))


def run_command(tab):
    words = shlex.split(tab.inner_text("#command"))
    dv.main(words[len(terminal.command().split()) :])


def fits(tab):
    return tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("heads, changes", [(4, {}), (9, {"residual": True}), (64, {"eps": 0.1})])
def test_switches_give_the_figures_of_keep(visit, heads, changes):
    model, dataset = toy(heads, classes=3, **changes)
    tab, scores = visit(page.of_model(model, dataset)), selection.Scores(model, dataset)
    draw, seen = random.Random(0), set()
    keep = list(range(heads))
    for _ in range(6):
        for head in draw.sample(range(heads), min(heads // 3, 8)):
            if keep != [head]:
                keep = sorted(set(keep) ^ {head})
                tab.get_by_role("switch").nth(head).dispatch_event("click")
        seen.add(assert_shows(tab, scores, {"keep": keep})["val"])
        assert tab.inner_text("#command") == f"model(images, keep={keep})"
    assert len(seen) >= 3 and tab.locator("#limit").count() == 0


def test_galleries_sort_the_images_by_what_changed(visit):
    model, dataset = toy()
    tab = visit(page.of_model(model, dataset))
    tab.locator(".card").nth(1).click()
    before, now = (
        dv.predict(model, dataset.val, keep).argmax(1) == dataset.val.labels
        for keep in (None, [0, 2])
    )
    kinds = {"Now right": ~before & now, "Now wrong": before & ~now, "Still wrong": ~before & ~now}
    galleries = tab.locator("#galleries section").all()
    for gallery, (title, members) in zip(galleries, kinds.items(), strict=True):
        assert members.any() and gallery.inner_text().startswith(f"{title}: {members.sum()} image")
        names = gallery.locator("img").evaluate_all("x => x.map(img => img.alt.split(':')[0])")
        assert sorted(names) == sorted(f"image {i}" for i in members.nonzero()[:, 0].tolist())


def test_cards_name_the_head_that_reads_the_shortcut(visit):
    model, dataset = toy(heads=2)

    def attention(x, asking):
        cues = [x[:, 1:2, :4], x[:, 2:3, :4]]
        return cues, [torch.ones(len(x), 1, x.shape[1])] * 2

    # By hand: the first two patches show the attribute and the class, and each head copies one.
    for split in (dataset.val, dataset.test):
        split.inputs[:, :, :4, :4] = 255 * split.spurious.view(-1, 1, 1, 1)
        split.inputs[:, :, :4, 4:] = 255 * split.labels.view(-1, 1, 1, 1)
    model.last.attention = attention
    with torch.no_grad():
        for layer in (model.trunk.embed[0], model.last.out, model.last.mlp[2], model.classifier):
            layer.weight.zero_(), layer.bias.zero_()
        for norm in (model.last.norm1, model.norm):
            norm.reset_parameters()
        model.trunk.position.zero_()
        model.trunk.embed[0].weight[0] = model.classifier.weight[1, 0] = 1
        model.last.out.weight[0, [0, 4]] = torch.tensor([2.0, 1.0])
    tab = visit(page.of_model(model, dataset))
    assert tab.locator(".reads").all_inner_texts() == ["Reads the shortcut", "Reads the real cue"]
    assert tab.inner_text("#verdict b") == "Head 0 reads mostly the shortcut. "
    assert tab.inner_text("#worst") == "0.0%"
    tab.get_by_role("switch", name="Head 0").click()
    assert tab.inner_text("#worst") == "100.0%"


def test_a_head_that_names_one_class_reads_nothing(visit):
    model, dataset = toy()
    dataset.train.spurious = torch.arange(120) // 2 % 2  # so both values suggest class 0
    model.classifier.bias.data[0] += 1000
    tab = visit(page.of_model(model, dataset))
    assert tab.locator(".reads").all_inner_texts() == ["Tells little by itself"] * 3
    assert tab.inner_text("#verdict b") == "No head reads mostly the shortcut. "


def test_each_method_and_seed_shows_its_own_model(visit, trained):
    out, results, text = trained
    tab = visit(text)
    for record in results["runs"]:
        tab.select_option("#seed", str(record["seed"]))
        tab.select_option("#method", record["method"])
        scores = scores_of(out, record["seed"], record["method"])
        bars = [f"{x[cue]:.1f}%" for x in record["heads"] for cue in ("val_robust", "val_spurious")]
        assert tab.locator(".card .meter > :last-child").all_inner_texts() == bars
        for way in ("all", "head", "subset", "factors"):
            tab.click(f"[data-rule={way}]")
            assert assert_shows(tab, scores, record["rows"][way]) == record["rows"][way]
        factors = [f"× {factor:.2f}" for factor in record["rows"]["factors"]["factors"]]
        assert tab.locator(".setting").all_inner_texts() == factors
    assert tab.locator("[data-rule=blind], [data-rule=band]").count() == 0
    assert tab.locator("#curves polyline").count() == 3 * 2


def test_the_top_gives_the_table_and_the_recommendation(visit, trained):
    out, results, text = trained
    tab, (best, way) = visit(text), table.recommended(results, 0)
    for key in ("id", "ood", "worst_group"):
        assert f"{best['rows'][way][key]:.1f}%" in tab.inner_text("#recommendation")
    printed = [line.split() for line in table.table(results, "all").splitlines()]
    rows = [row.split() for row in tab.locator("#short-table tbody tr").all_inner_texts()]
    assert len(rows) >= 4 and all(row in [x[: len(row)] for x in printed] for row in rows)
    before = tab.inner_text("#summary")
    tab.click("#try")
    assert_shows(tab, scores_of(out, 0, best["method"]), best["rows"][way])
    tab.get_by_role("switch").first.click()
    assert tab.inner_text("#summary") == before


@pytest.mark.parametrize("factors", [False, True])
def test_the_command_exports_the_model_on_show(visit, trained, tmp_path, monkeypatch, factors):
    out, _, text = trained
    tab = visit(text)
    tab.select_option("#seed", "1")
    tab.select_option("#method", "div")
    tab.click("[data-rule=factors]") if factors else switch_to(tab, [0, 2])
    choice = ["--rule", "factors"] if factors else ["--keep", "0,2"]
    flags = ["--out", out, "--seed", 1, "--method", "div", *choice, "--export", "pruned.pt"]
    assert tab.inner_text("#command") == terminal.command(*flags)
    tab.click("#copy")
    assert tab.inner_text("#copy") == "Copied"
    monkeypatch.chdir(tmp_path)
    run_command(tab)
    val = datasets.load("shapes", seed=1).val
    logits = dv.predict(models.load_model("pruned.pt"), val)
    assert tab.inner_text("#val") == f"{selection.Judge(val).accuracy(logits):.1f}%"


def test_a_scored_model_has_a_page_and_a_command(visit, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(store.model_file(trained[0], 1, "div"), "given.pt")
    dv.main(["--model", "given.pt", "--dataset", "shapes", "--seed", "1", "--correlation", "0.8"])
    out = tmp_path / "runs/shapes-given"
    tab = visit((out / "report.html").read_text(encoding="utf-8"))
    assert tab.is_hidden("#comparison")
    switch_to(tab, [1, 2])
    run_command(tab)
    results = store.read_results(out)
    assert (results["config"]["seed"], results["config"]["correlation"]) == (1, 0.8)
    assert tab.inner_text("#val") == f"{results['runs'][0]['rows']['chosen']['val']:.1f}%"


def test_images_from_python_get_a_line_of_python(visit, tmp_path):
    _, dataset = toy()
    config = dv.configure(dim=8, depth=1, epochs=1, batch_size=40, loss="none", out=tmp_path / "x")
    dv.run(config, dataset=dataset)
    tab = visit((tmp_path / "x/report.html").read_text(encoding="utf-8"))
    switch_to(tab, [3])
    load, call = tab.inner_text("#command").splitlines()
    exec(load, names := {"diversevit": dv, "images": dataset.val.batch(slice(None))})
    accuracy = selection.Judge(dataset.val).accuracy(eval(call, names))
    assert call.endswith("keep=[3])") and tab.inner_text("#val") == f"{accuracy:.1f}%"


def test_it_works_by_keyboard_and_on_a_phone(visit, trained):
    tab = visit(trained[2])
    tab.set_viewport_size(PHONE)
    for _ in range(12):
        if tab.evaluate("document.activeElement.role") != "switch":
            tab.keyboard.press("Tab")
    tab.keyboard.press("Space")
    assert "--keep 1,2,3 " in tab.inner_text("#command")
    tab.keyboard.press("Tab")
    tab.keyboard.press("Enter")
    assert "--keep 0 " in tab.inner_text("#command")
    strip = tab.locator("#strip").bounding_box()
    assert strip["width"] > 300 and 0 < strip["y"] < PHONE["height"] - 30
    assert tab.inner_text("#worst") in tab.inner_text("#strip")
    for summary in tab.locator("summary").all():
        summary.click()
    assert fits(tab)


def test_no_head_and_a_set_that_it_cannot_know_give_no_figures(visit):
    model, dataset = toy(9)
    model.last.mlp[1] = torch.nn.ReLU()
    tab = visit(page.of_model(model, dataset))
    assert "too changed" in tab.inner_text("#limit")
    switch_to(tab, range(1, 9))
    assert_shows(tab, selection.Scores(model, dataset), {"keep": list(range(1, 9))})
    switch_to(tab, [2, 3])
    assert tab.is_hidden("#figures") and tab.is_hidden("#galleries")
    assert "no figures" in tab.inner_text("#unknown") and tab.is_visible("#command")
    switch_to(tab, [])
    assert "at least one" in tab.inner_text("#unknown") and tab.is_hidden("#command")


@pytest.mark.parametrize("heads, classes, attributes", [(1, 2, 0), (3, 200, 0), (3, 200, 2)])
def test_no_attribute_and_200_classes(visit, heads, classes, attributes):
    model, dataset = toy(heads, classes, attributes, n=600)
    tab = visit(page.of_model(model, dataset))
    tab.set_viewport_size(PHONE)
    switch_to(tab, [0])
    assert_shows(tab, selection.Scores(model, dataset), {"keep": [0]})
    assert ("shortcut" in tab.inner_text("#cards")) == bool(attributes)
    assert tab.locator(".now:visible").count() == min(classes, 12)
    assert "pictures of only 200" in tab.inner_text("#gallery-note")
    assert not {"NaN", "NaN%", "undefined", "false"} & set(tab.inner_text("main").split())
    assert fits(tab)


def test_names_stay_text_in_a_notebooks_frame(visit):
    model, dataset = toy()
    dataset.classes = ["</script><b id=bold>", "<!--<script>{js} &amp; \" ' é"]
    dataset.attributes, dataset.source = ["<img src=x>", "long" * 40], "</title></iframe><i id=it>"
    dataset.val.files = [PurePosixPath('"><b id=file>.png')] * len(dataset.val)
    tab = visit(dv.explore(model, dataset)._repr_html_(), wait=False)
    tab.set_viewport_size(PHONE)
    frame = tab.wait_for_selector("iframe").content_frame()
    frame.get_by_role("switch").first.click()
    assert_shows(frame, selection.Scores(model, dataset), {"keep": [1, 2]})
    for name in (*dataset.classes, *dataset.attributes):
        assert name in frame.inner_text("#groups")
    assert frame.inner_text("#source") == dataset.source
    assert frame.get_attribute(".card img", "alt").startswith('"><b id=file>.png: </script>')
    assert frame.locator("#bold, #it, #file").count() == 0 and fits(frame)
