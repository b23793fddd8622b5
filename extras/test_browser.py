"""The page in a browser: click its switches, and compare with Python's figures."""

import os
import random
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import diversevit as dv
from extras.experiment.inputs import datasets
from extras.experiment.methods.judge import Judge, judged
from extras.experiment.methods.scores import Scores
from extras.experiment.runs import models, store
from extras.experiment.tests.helpers import cells, flags
from extras.experiment.tests.test_page import ours, toy
from extras.experiment.views import advice, page, table

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
PHONE = {"width": 360, "height": 740}
LAPTOP = {"width": 1366, "height": 650}  # what a browser leaves of 768 pixels
NOTEBOOK = {"width": 880, "height": 720}  # JupyterLab at 1366, with its file browser
WIDEST_FONT = "document.body.style.fontFamily = 'DejaVu Sans'"
TRAINING = "--preset quick --dim 32 --head-dim 8 --depth 1 --epochs 4 --lr 0.005"
TRAINING += " --tuned-lr 0.004"


@pytest.fixture(scope="module", params=["chromium", "firefox-esr"])
def browser(request):
    missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("needs pip install playwright")
    program = shutil.which(request.param)
    if not program:
        missing(f"needs {request.param} on PATH")
    with sync_playwright() as playwright:
        if request.param == "chromium":
            yield playwright.chromium.launch(executable_path=program, args=QUIET)
        else:
            yield playwright.firefox.launch(
                executable_path=program, channel="moz-firefox"
            )


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page from disk. The test fails on a console error, or another request."""
    faults, opened = [], []

    def request(made):
        if made.url not in opened and not made.url.startswith(("data:", "about:")):
            faults.append(made.url)

    def visit(source, wait=True):
        file = source if isinstance(source, Path) else tmp_path / "page.html"
        if file is not source:
            file.write_text(source, encoding="utf-8")
        tab = context.new_page()
        tab.on("console", lambda x: x.type == "error" and faults.append(x.text))
        tab.on("pageerror", lambda error: faults.append(error.stack))
        tab.on("request", request)
        opened.append(file.as_uri())
        tab.goto(file.as_uri())
        if wait:
            tab.wait_for_selector("main")
            tab.evaluate(WIDEST_FONT)
        return tab

    with browser.new_context() as context:
        yield visit
    assert faults == []


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A toy run of two seeds, in a folder whose name needs quoting."""
    out = tmp_path_factory.mktemp("runs") / "it's a run"
    dv.main([*TRAINING.split(), "--seeds", "2", "--device", "cpu", "--out", str(out)])
    return out, store.read_results(out), out / "report.html"


def switch_to(tab, keep):
    for head, switch in enumerate(tab.get_by_role("switch").all()):
        if (switch.get_attribute("aria-checked") == "true") != (head in keep):
            switch.dispatch_event("click")


def assert_shows(tab, scores, choice):
    """The two main figures as `--keep` gives them, and that of every group."""
    row = scores.row(choice)
    shares = scores.dataset.val.shares(scores.val.of(choice))
    for name, value in (
        ("#val", row["val"]),
        ("#worst", row.get("val_worst_group", min(shares))),
    ):
        assert float(tab.get_attribute(name, "data-value")) == pytest.approx(
            value, abs=1e-6
        )
        assert tab.inner_text(name) == f"{value:.1f}%"
    read = "cells => cells.map(cell => [Number(cell.dataset.group), cell.textContent])"
    shown = dict(tab.eval_on_selector_all(".now", read))
    assert shown == {group: f"{share:.1f}" for group, share in enumerate(shares)}
    return row


def scored(model, dataset):
    return Scores(model, judged(dataset, model.config))


def scores_of(out, seed, method):
    model = models.load_model(store.model_file(out, seed, method))
    return scored(ours(model), datasets.load("shapes", seed=seed))


def run_command(tab):
    words = shlex.split(tab.inner_text("#command"))
    assert words[:2] == ["python", "diversevit.py"]
    dv.main(words[2:])
    return words[-1]


def bottom(part):
    box = part.bounding_box()
    return box["y"] + box["height"]


def cut_off(tab):
    """The elements that hide some of their content, or make it scroll."""
    return tab.evaluate(
        """() => [...document.querySelectorAll("main :not(#strip, select, svg *)")]
        .filter((x) => x.scrollWidth > x.clientWidth + 1 && x.clientWidth > 0
            || x.scrollHeight > x.clientHeight + 1
            && getComputedStyle(x).overflowY !== "visible")
        .map((x) => x.outerHTML.slice(0, 80))"""
    )


def fits(tab):
    return tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize(
    "heads, changes", [(4, {}), (9, {"residual": True}), (64, {"eps": 0.1})]
)
def test_switches_give_the_figures_of_keep(visit, heads, changes):
    model, dataset = toy(heads, classes=3, **changes)
    tab, scores = visit(page.of_model(ours(model), dataset)), scored(model, dataset)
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
    answers = dv.predict(model, dataset.val, [0, 2]).argmax(dim=1).tolist()
    kinds = {
        "Newly right": ~before & now,
        "Newly wrong": before & ~now,
        "Still wrong": ~before & ~now,
    }
    galleries = tab.locator("#galleries section").all()
    for gallery, (title, members) in zip(galleries, kinds.items(), strict=True):
        assert members.any() and gallery.inner_text().startswith(
            f"{title}: {members.sum()} image"
        )
        names = gallery.locator("img").evaluate_all(
            "x => x.map(img => img.alt.split(':')[0])"
        )
        says = gallery.locator("figcaption b").all_text_contents()
        numbers = [int(name.split()[1]) for name in names]
        assert says == [f"says class {answers[i]}" for i in numbers]
        assert sorted(names) == sorted(
            f"image {i}" for i in members.nonzero()[:, 0].tolist()
        )


def test_cards_name_the_head_that_reads_the_shortcut(visit):
    model, dataset = toy(heads=2)

    def attention(x, asking):
        cues = [x[:, 1:2, :4], x[:, 2:3, :4]]
        return cues, [torch.ones(len(x), 1, x.shape[1])] * 2

    # The first two patches show the attribute and the class. Each head copies one.
    for split in (dataset.val, dataset.test):
        split.inputs[:, :, :4, :4] = 255 * split.spurious.view(-1, 1, 1, 1)
        split.inputs[:, :, :4, 4:] = 255 * split.labels.view(-1, 1, 1, 1)
    model.last.attention = attention
    with torch.no_grad():
        for layer in (
            model.trunk.embed[0],
            model.last.out,
            model.last.mlp[2],
            model.classifier,
        ):
            layer.weight.zero_(), layer.bias.zero_()
        for norm in (model.last.norm1, model.norm):
            norm.reset_parameters()
        model.trunk.position.zero_()
        model.trunk.embed[0].weight[0] = model.classifier.weight[1, 0] = 1
        model.last.out.weight[0, [0, 4]] = torch.tensor([2.0, 1.0])
    tab = visit(page.of_model(model, dataset))
    assert tab.locator(".reads").all_inner_texts() == [
        "Reads the shortcut",
        "Reads the real cue",
    ]
    lead = tab.inner_text("#lead")
    assert "switch off head 0, which reads the shortcut" in lead
    assert "from 0.0% to 100.0%" in lead
    assert tab.inner_text("#worst") == "0.0%"
    tab.get_by_role("switch", name="Head 0").click()
    assert tab.inner_text("#worst") == "100.0%"


def test_a_head_that_names_one_class_reads_nothing(visit):
    model, dataset = toy()
    dataset.train.spurious = (
        torch.arange(120) // 2 % 2
    )  # so both values suggest class 0
    model.classifier.bias.data[0] += 1000
    tab = visit(page.of_model(model, dataset))
    assert tab.locator(".reads").all_inner_texts() == ["Tells little by itself"] * 3
    assert "switching off one head gains nothing" in tab.inner_text("#lead")


def test_each_method_and_seed_shows_its_own_model(visit, trained):
    out, results, text = trained
    tab = visit(text)
    for record in results["runs"]:
        tab.select_option("#seed", str(record["seed"]))
        tab.select_option("#method", record["method"])
        scores = scores_of(out, record["seed"], record["method"])
        bars = [
            f"{x[cue]:.1f}%"
            for x in record["heads"]
            for cue in ("val_robust", "val_spurious")
        ]
        assert tab.locator(".card .meter > :last-child").all_inner_texts() == bars
        for way in ("all", "head", "subset", "factors"):
            tab.click(f"[data-rule={way}]")
            assert assert_shows(tab, scores, record["rows"][way]) == record["rows"][way]
        factors = [f"×{factor:.2f}" for factor in record["rows"]["factors"]["factors"]]
        assert tab.locator(".setting").all_inner_texts() == factors
    assert tab.locator("[data-rule=blind], [data-rule=band]").count() == 0
    assert tab.locator("#curves polyline").count() == 3 * 3


def test_the_first_screen_leads_to_a_head_and_names_the_control(visit, trained):
    tab = visit(trained[2])
    tab.set_viewport_size(LAPTOP)
    assert tab.inner_text("#present") == "Div with all heads"
    assert "“ERM, tuned”, the control, has worst group" in tab.inner_text("#scores")
    for part in tab.locator("#task img, #lead, .card, #figures").all():
        assert bottom(part) <= LAPTOP["height"]
    promised = re.findall(r"[\d.]+%", tab.inner_text("#lead"))
    before = [tab.inner_text(x) for x in ("#worst", "#val")]
    head = re.search(r"switch off head (\d)", tab.inner_text("#lead"))[1]
    tab.locator(".suggested").get_by_role("switch", name=f"Head {head}").click()
    after = [tab.inner_text(x) for x in ("#worst", "#val")]
    assert (promised[::2], promised[1::2]) == (before, after)


def test_the_advice_rests_on_rows_of_the_table(visit, trained):
    out, results, file = trained
    tab, found = visit(file), advice.recommended(results, 0)
    lines = [
        x.locator("th, td").all_inner_texts() for x in tab.locator("#results tr").all()
    ]
    printed = cells(table.table(results, "all"))
    for name, *figures, _ in lines[1:]:
        assert figures == printed[name.removeprefix("★ ")][1:4]
    (marked,) = [line for line in lines if line[0].startswith("★")]
    assert table.row_name(results, *found.best) in marked[0]
    assert float(marked[-1].split()[0]) == max(
        float(x[-1].split()[0]) for x in lines[1:]
    )
    said = tab.inner_text("#recommendation")
    assert marked[0] in said and not re.search(r"\d", said)
    for name in re.findall('"(.*?)"', said):
        assert name in [line[0].strip("★ *") for line in lines]
    for rule in ("subset", "factors"):
        explained = f"“{rule}” is our rule" in tab.inner_text("#notes")
        assert explained == (rule in tab.inner_text("#results"))

    before = tab.inner_text("#summary")
    tab.click("#try")
    method, way = found.best
    assert_shows(tab, scores_of(out, 0, method), table.rows_of(results, method, way)[0])
    assert tab.input_value("#method") == method and tab.inner_text("#summary") == before


def test_another_seed_or_method_keeps_the_rule(visit, trained):
    tab = visit(trained[2])
    tab.click("[data-rule=head]")
    tab.select_option("#seed", "1")
    tab.select_option("#method", "erm")
    (head,) = store.find_run(trained[1], 1, "erm")["rows"]["head"]["keep"]
    assert tab.inner_text("#present") == f"ERM with head {head}"
    assert tab.get_attribute("[data-rule=head]", "aria-pressed") == "true"


def test_a_model_that_has_not_fitted_is_not_recommended(visit, tmp_path):
    config = dv.configure(dim=8, depth=1, epochs=1, best_epoch=True, out=tmp_path / "x")
    dv.run(config, dataset=toy(classes=30, attributes=0, n=300)[1])
    tab = visit(tmp_path / "x/report.html")
    assert "No model is usable" in tab.inner_text("#alarms")
    assert "★" not in tab.inner_text("main") and tab.locator("#try").count() == 0
    assert "last epoch" in tab.inner_text("#present")
    assert "Div + Sel, last epoch" in tab.inner_text("#results")


def test_each_command_exports_the_model_on_show(visit, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    moved = shutil.copytree(trained[0], tmp_path / "it's moved" / "old-1")
    tab, val = visit(moved / "report.html"), datasets.load("shapes", seed=1).val
    tab.select_option("#seed", "1")
    tab.select_option("#method", "div")
    assert shlex.split(tab.inner_text("#command"))[3] == str(moved)
    for keep in ([0, 2], [1], None):
        switch_to(tab, keep) if keep else tab.click("[data-rule=factors]")
        logits = dv.predict(models.load_model(run_command(tab)), val)
        assert tab.inner_text("#val") == f"{val.accuracy(logits):.1f}%"
    tab.click("#copy")
    assert tab.inner_text("#copy") == "Copied"


def test_a_scored_model_has_a_page_and_a_command(visit, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(store.model_file(trained[0], 1, "div"), "given.pt")
    words = flags(model="given.pt", dataset="shapes", seed=1, correlation=0.8)
    dv.main(words)
    out = tmp_path / "runs/shapes-given"
    tab = visit(out / "report.html")
    assert tab.is_hidden("#comparison")
    switch_to(tab, [1, 2])
    dv.main([*words, *tab.inner_text("#command").split()])
    results = store.read_results(out)
    assert (results["config"]["seed"], results["config"]["correlation"]) == (1, 0.8)
    chosen = results["runs"][0]["rows"]["chosen"]
    assert tab.inner_text("#val") == f"{chosen['val']:.1f}%"


def test_images_from_python_are_exported_too(visit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, dataset = toy()
    config = dv.configure(dim=8, depth=1, epochs=1, batch_size=40, loss="none", out="x")
    dv.run(config, dataset=dataset)
    tab = visit(tmp_path / "x/report.html")
    switch_to(tab, [3])
    logits = dv.predict(models.load_model(run_command(tab)), dataset.val)
    assert tab.inner_text("#val") == f"{Judge.of(dataset.val).accuracy(logits):.1f}%"


@pytest.mark.parametrize("heads", [4, 16])
def test_switches_figures_and_changed_pictures_share_one_screen(visit, heads):
    model, dataset = toy(heads, n=400)
    tab = visit(page.of_model(ours(model), dataset))
    tab.set_viewport_size(LAPTOP)
    switch_to(tab, [1])
    tab.evaluate("document.getElementById('switchboard').scrollIntoView()")
    parts = tab.locator(".card, #figures, .now, section > .gallery").all()
    assert len(parts) == heads + 1 + 4 + 3
    for box in (part.bounding_box() for part in parts):
        assert box["y"] > 0 and box["y"] + box["height"] <= LAPTOP["height"]


@pytest.mark.parametrize("width", [360, 390, 768, 880, 1366])
def test_nothing_is_cut_off(visit, trained, width):
    model, dataset = toy(classes=30, n=300)
    dataset.classes = [f"the black-footed albatross {i}" for i in range(30)]
    for tab in (visit(trained[2]), visit(page.of_model(model, dataset))):
        tab.set_viewport_size({"width": width, "height": 740})
        switch_to(tab, [1])
        tab.evaluate(
            "document.querySelectorAll('details').forEach((x) => x.open = true)"
        )
        assert cut_off(tab) == [] and fits(tab)


def test_a_tap_moves_no_switch(visit, trained):
    tab = visit(trained[2])
    tab.set_viewport_size({"width": 390, "height": 740})
    places = "x => x.map((y) => y.getBoundingClientRect().top + scrollY)"
    before = tab.get_by_role("switch").evaluate_all(places)
    for button in tab.locator("[role=switch], [data-rule]").all():
        button.dispatch_event("click")
        assert tab.get_by_role("switch").evaluate_all(places) == pytest.approx(
            before, abs=1
        )


@pytest.mark.parametrize("heads", [4, 16])
def test_a_notebooks_frame_shows_every_head_and_group(visit, heads):
    model, dataset = toy(heads, n=400)
    tab = visit(page.of_model(ours(model), dataset))
    tab.set_viewport_size(NOTEBOOK)
    parts = tab.locator(".card, #groups tbody th").all()
    assert len(parts) == heads + 4 and max(map(bottom, parts)) <= NOTEBOOK["height"]
    assert min(part.bounding_box()["width"] for part in parts) > 150


def test_of_many_classes_the_rows_on_show_are_not_all_zero(visit):
    model, dataset = toy(classes=30, attributes=0, n=300)
    tab = visit(page.of_model(model, dataset))
    shown = tab.locator(".now:visible").all_inner_texts()
    assert shown[0] == "0.0" and float(shown[-1]) > 0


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
    assert fits(tab)


def test_no_head_and_a_set_that_it_cannot_know_give_no_figures(visit):
    model, dataset = toy(9)
    tab = visit(page.of_model(model, dataset))
    assert "cannot try every set" in tab.inner_text("#limit")
    switch_to(tab, range(1, 9))
    assert_shows(tab, scored(model, dataset), {"keep": list(range(1, 9))})
    switch_to(tab, [2, 3])
    assert tab.is_hidden("#figures") and tab.is_hidden("#galleries")
    assert "no figures" in tab.inner_text("#unknown") and tab.is_visible("#command")
    switch_to(tab, [])
    assert "at least one" in tab.inner_text("#unknown") and tab.is_hidden("#command")


@pytest.mark.parametrize(
    "heads, classes, attributes", [(1, 2, 0), (3, 200, 0), (3, 200, 2)]
)
def test_no_attribute_and_200_classes(visit, heads, classes, attributes):
    model, dataset = toy(heads, classes, attributes, n=600)
    tab = visit(page.of_model(model, dataset))
    tab.set_viewport_size(PHONE)
    switch_to(tab, [0])
    assert_shows(tab, scored(model, dataset), {"keep": [0]})
    assert ("shortcut" in tab.inner_text("#cards")) == bool(attributes)
    assert tab.locator(".now:visible").count() == min(classes, 8)
    assert "pictures of only 200" in tab.inner_text("#gallery-note")
    assert not {"NaN", "NaN%", "undefined", "false"} & set(
        tab.inner_text("main").split()
    )
    assert fits(tab)


def test_names_stay_text_in_a_notebooks_frame(visit):
    model, dataset = toy()
    dataset.classes = ["</script><b id=bold>", "<!--<script>{js} &amp; \" ' é"]
    dataset.attributes, dataset.source = (
        ["<img src=x>", "long" * 40],
        "</title></iframe><i id=it>",
    )
    tab = visit(dv.explore(model, dataset)._repr_html_(), wait=False)
    tab.set_viewport_size(PHONE)
    frame = tab.wait_for_selector("iframe").content_frame()
    frame.get_by_role("switch").first.click()
    assert_shows(frame, scored(model, dataset), {"keep": [1, 2]})
    for name in (*dataset.classes, *dataset.attributes):
        assert name in frame.inner_text("#groups")
    assert frame.inner_text("#source") == "Your own images"
    assert ": </script>" in frame.get_attribute("#task img", "alt")
    assert tab.locator("iframe").bounding_box()["height"] == 720
    assert frame.locator("#bold, #it").count() == 0 and fits(frame)
