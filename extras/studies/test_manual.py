"""Each figure of the manual is that of its own cell in a stored run.

Each function gives a table, or some words, as they must stand in the manual.
"""

import re
from functools import cache
from statistics import fmean
from types import SimpleNamespace

import pytest

import data
from extras.experiment.runs import store
from extras.experiment.views import sweeps
from extras.studies import catalogue, mini, paper, rates
from extras.studies.catalogue import STORED
from extras.studies.study import Cell

ROOT = STORED.parents[1]
COLUMNS = ["`shapes`", "MNIST-CIFAR"]
stored = cache(catalogue.stored)


def values(study, cell, way=None, figure="ood"):
    cell = cell._replace(way=way or cell.way)
    return cell.values(stored(study), figure)


def spread(seeds):
    return data.spread(list(seeds.values()))


def mean(seeds):
    return f"{fmean(seeds.values()):.1f}"


def lead(above, below):
    return sweeps.difference(above, below)[0]


def table(head, *rows):
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])


def runs_of(folder):
    return store.read_results(STORED / folder)["runs"]


# The miniature

MINIS = {"mini": mini.ON_SHAPES, "mini-real": mini.ON_REAL}
THREE = {"ERM": "erm", "Div": "div", "ERM, tuned": "erm-tuned"}


def in_mini(row, study="mini"):
    method = THREE[row.removesuffix(" + Sel")]
    way = "head" if row.endswith("Sel") else "all"
    return values(study, Cell(MINIS[study], method, way))


def mini_table():
    rows = [name + rule for name in THREE for rule in ("", " + Sel")]
    lines = [[row, *(spread(in_mini(row, x)) for x in MINIS)] for row in rows]
    return table(["", *COLUMNS], *lines)


def mini_gains():
    pairs = [(f"{name} + Sel", name) for name in THREE]
    for rule in ("", " + Sel"):
        pairs += [("Div" + rule, other + rule) for other in ("ERM", "ERM, tuned")]
    lines = [
        [f"({a}) - ({b})", *(lead(in_mini(a, x), in_mini(b, x)) for x in MINIS)]
        for a, b in pairs
    ]
    return table(["difference", *COLUMNS], *lines)


def mini_counts():
    def has_a_head(record):
        figures = record["figures"]
        cues = zip(figures["heads.robust"], figures["heads.spurious"], strict=True)
        return any(real >= 80 and shortcut < 60 for real, shortcut in cues)

    def counts(name):
        whole, pruned = in_mini(name), in_mini(f"{name} + Sel")
        return [
            sum(x < 55 for x in whole.values()),
            sum(x >= 68 for x in whole.values()),
            sum(pruned[seed] - whole[seed] >= 3 for seed in whole),
            sum(
                map(has_a_head, Cell(MINIS["mini"], THREE[name]).among(stored("mini")))
            ),
        ]

    names = ["the model stalls, below 55", "the model gets 68 or more"]
    names += ["Sel adds 3 or more"]
    names += ["one head has 80 or more on the real cue, and under 60 on the shortcut"]
    lines = zip(names, *map(counts, THREE), strict=True)
    return table(["of 20 seeds on `shapes`, those in which", *THREE], *lines)


# Rates

FOUR = {"ERM": "erm", "Div": "div", "ERM + warm-up": "erm-warmup", "placebo": "placebo"}
DECIDING = ["`shapes`, all heads", "MNIST-CIFAR, Sel"]


def rescue():
    def row(name, cell_on):
        cells = [name]
        for dataset in rates.SEEDS:
            own = values("rates", cell_on(dataset))
            div = values("rates", rates.at(dataset, "div"))
            cells += [spread(own), "" if name == "Div" else lead(div, own)]
        return cells

    lines = [row(name, lambda x, y=y: rates.at(x, y)) for name, y in FOUR.items()]
    lines.append(row("an early Div", rates.early))
    head = [x for name in DECIDING for x in (name, "Div's lead")]
    return table([f"at the rate {rates.RATE}", *head], *lines)


def deep():
    lines = []
    for rate in rates.DEEP_RATES:
        three = [
            values("rates", rates.deep(x, rate)) for x in ("erm", "placebo", "div")
        ]
        lines.append([rate, *map(spread, three), lead(three[2], three[1])])
    return table(["rate", "ERM", "placebo", "Div", "Div - placebo"], *lines)


def at_best(dataset, method, way):
    cell = rates.at_its_best(stored("rates"), dataset, method, way)
    return cell.settings["lr"], values("rates", cell)


def best():
    lines = []
    for name, method in FOUR.items():
        lines.append([name])
        for dataset, way in rates.DECIDES.items():
            rate, own = at_best(dataset, method, way)
            _, div = at_best(dataset, "div", way)
            lines[-1] += [rate, spread(own), "" if name == "Div" else lead(div, own)]
    head = [x for name in DECIDING for x in ("rate", name, "Div's lead")]
    return table(["", *head], *lines)


def best_sel():
    div, erm, warm = [
        at_best("shapes", x, "head")[1] for x in ("div", "erm", "erm-warmup")
    ]
    return (
        f"With Sel on `shapes`, Div does lead ERM, by {lead(div, erm)}. "
        f"Its lead over the warm-up is {lead(div, warm)}."
    )


def special():
    records, lines = stored("rates"), []
    for dataset, name in zip(rates.SEEDS, COLUMNS, strict=True):
        for rate in rates.RATES:
            cells = [rates.at(dataset, x, rate) for x in ("erm", "div")]
            erm, div = [rates.specialisation(records, cell) for cell in cells]
            if rates.both_learn(records, dataset, rate):
                lines.append([name, rate, spread(erm), spread(div), lead(div, erm)])
    return table(["", "rate", "ERM", "Div", "Div - ERM"], *lines)


# Full size


def in_full(name, way, *studies):
    cell = paper.METHODS[name]
    if studies == ("paper-100",):
        cell = cell._replace(settings=paper.PUBLISHED)
        if name not in ("ERM", "Div"):
            return {}
    return {k: x for study in studies for k, x in values(study, cell, way).items()}


def full():
    ours = {"ours at full size": "paper", "ours, on the JPEG copy": "paper-jpeg"}
    ours["ours, as the authors trained"] = "paper-100"
    tables = []
    for heads, way in [("all heads", paper.ALL), ("Sel", paper.SEL)]:
        lines = []
        for label, study in ours.items():
            found = [in_full(name, way, study) for name in paper.METHODS]
            lines.append(
                [label, len(found[0]), *(spread(x) if x else "" for x in found)]
            )
        lines += [[name, 10, *THEIRS[name][heads], "", ""] for name in THEIRS]
        tables.append(table([heads, "seeds", *paper.METHODS], *lines))
    return "\n\n".join(tables)


def full_lead(name, way, *studies):
    return lead(in_full("Div", way, *studies), in_full(name, way, *studies))


def full_gains():
    rows = [
        ("lossless", name, ["paper"]) for name in ("ERM", "ERM + warm-up", "placebo")
    ]
    both = ["paper", "paper-jpeg"]
    rows += [("all ten, with JPEG", name, both) for name in ("ERM", "ERM + warm-up")]
    rows += [("as the authors trained", "ERM", ["paper-100"])]
    lines = []
    for seeds, name, studies in rows:
        whole, sel = [full_lead(name, way, *studies) for way in (paper.ALL, paper.SEL)]
        decides = seeds == "lossless" and name != "ERM"
        lines.append([name, seeds, whole, f"**{sel}**" if decides else sel])
    lines.append(["ERM", "the authors' logs", *THEIR_LEADS])
    return table(["Div's lead over", "seeds", "all heads", "Sel"], *lines)


def weights():
    erm, div = [
        runs_of(f"authors-{x}")[0]["rows"]["head"]["ood"] for x in ("erm", "div")
    ]
    return (
        f"With Sel on the lossless images, [their ERM](results/authors-erm) has "
        f"{erm:.1f} and [their Div](results/authors-div) {div:.1f}."
    )


# Our own losses, and Waterbirds


def quick():
    erm = Cell(catalogue.REAL, "erm")
    whole, sel = values("quick", erm), values("quick", erm, "head")
    div = values("quick", erm._replace(method="div"), "head")
    return (
        f"Sel lifts ERM's OOD accuracy from {spread(whole)} to {spread(sel)}. "
        f"With Sel, Div adds {lead(div, sel)}."
    )


def with_sel(study, settings, method, figure="ood"):
    return values(study, Cell(settings, method, "head"), figure=figure)


def strong():
    names = {"ERM": "erm", "Div": "div", "`scores`, the control": "scores"}
    names["`on-data`"] = "on-data"
    erm, lines = with_sel("strong", catalogue.STRONG, "erm"), []
    for name, method in names.items():
        same, ood = [
            with_sel("strong", catalogue.STRONG, method, x) for x in ("id", "ood")
        ]
        gain = "" if name == "ERM" else lead(ood, erm)
        lines.append([name, spread(same), spread(ood), gain])
    return table(["", "ID", "OOD", "lead over ERM"], *lines)


def strong_limits():
    def over_erm(settings, method="on-data", of_erm=None):
        erm = with_sel("strong", of_erm or settings, "erm")
        return lead(with_sel("strong", settings, method), erm)

    longer = over_erm(catalogue.STRONG, of_erm=catalogue.SAME_TIME)
    return (
        f"- If ERM gets twice the epochs and its own best rate, the lead is {longer}.\n"
        f"- On MNIST-CIFAR at 98%, the lead is {over_erm(catalogue.STRONG_REAL)}, and "
        f"that of `scores` {over_erm(catalogue.STRONG_REAL, 'scores')}.\n"
        f"- With six times the epochs there, it is {over_erm(catalogue.LONG)}, "
        "in three seeds."
    )


def complete():
    names = {"ERM": "erm", "Div": "div", "`place`": "place", "`windows`": "windows"}
    cells = {"MNIST-CIFAR, one block": catalogue.COMPLETE}
    cells["`shapes`, two blocks"] = catalogue.MIXED
    lines = [
        [label, *(spread(with_sel("complete", settings, x)) for x in names.values())]
        for label, settings in cells.items()
    ]
    return table(["OOD, with Sel", *names], *lines)


def birds(method, way, figure="ood"):
    return values("waterbirds", Cell(catalogue.BIRDS, method, way), figure=figure)


def birds_table():
    ours = [spread(birds(x, way)) for way in ("all", "head") for x in ("erm", "div")]
    head = ["OOD accuracy in %", "ERM", "Div", "ERM + Sel", "Div + Sel"]
    return table(head, ["the paper", *THEIR_BIRDS], ["ours", *ours])


def birds_gains():
    div, ours = [
        lead(birds(x, "head"), birds("erm", "head")) for x in ("div", "on-data")
    ]
    return f"With Sel, Div adds {div}, and `on-data` adds {ours}."


def worst_groups():
    rules = {"all heads": "all", "Sel": "head"}
    rules |= {f"`{x}`": x for x in ("subset", "blind", "band")}
    rules |= {f"`factors`, on {n} labels": f"factors_{n}" for n in (16, 64)}
    rules |= {"`factors`, on all labels": "factors", "DFR, on all labels": "dfr"}
    lines = []
    for name, way in rules.items():
        real = values("quick", Cell(catalogue.REAL, "erm", way), figure="worst_group")
        lines.append([name, spread(birds("erm", way, "worst_group")), spread(real)])
    return table(["[rule](method.md#choosing-heads)", "Waterbirds", COLUMNS[1]], *lines)


# The README


def first_table():
    runs = {name: [] for name in THREE}
    for run in sorted(runs_of("first-command"), key=lambda run: run["seed"]):
        runs[sweeps.title(run["method"])].append(run)
    lrs = {name: own[0]["rate"] for name, own in runs.items()}
    rows = {name: [SimpleNamespace(**x) for x in own] for name, own in runs.items()}
    return data.table(rows, lrs)


def headlines():
    ours = {"ours, with 50 epochs and one rate for both": "paper"}
    ours["ours, as the authors trained"] = "paper-100"
    lines = [["the paper", *(x.split()[0] for x in THEIRS["the paper"]["Sel"])]]
    for name, study in ours.items():
        lines += [[name, *(mean(in_full(x, paper.SEL, study)) for x in ("ERM", "Div"))]]
    whole, fitted = [mean(birds("erm", x, "worst_group")) for x in ("all", "factors")]
    return [
        f"on `shapes`, Div leads by {lead(in_mini('Div'), in_mini('ERM'))}",
        f"{lead(in_mini('Div'), in_mini('ERM, tuned'))} over the control on `shapes`",
        f"{full_lead('ERM + warm-up', paper.SEL, 'paper')} over a warm-up at full",
        f"cannot tell it from Div, at {full_lead('placebo', paper.SEL, 'paper')}",
        table(["at full size", "ERM + Sel", "Div + Sel"], *lines),
        f"worst group on Waterbirds from {whole} to {fitted}",
    ]


# What others published: ERM, then Div.
THEIRS = {
    "the paper": {
        "all heads": ["56.9 ± 4.3", "62.3 ± 1.8"],
        "Sel": ["64.4 ± 2.8", "70.1 ± 3.2"],
    },
    "its authors' logs": {
        "all heads": ["62.7 ± 1.1", "64.6 ± 1.8"],
        "Sel": ["64.5 ± 3.2", "70.4 ± 1.8"],
    },
}
THEIR_LEADS = ["+1.9 [+0.5, +3.2]", "+5.9 [+3.1, +8.6]"]
THEIR_BIRDS = [83.4, 83.9, 85.7, 88.0]
THEIR_WORDS = ["report 92.9 on a ResNet-50"]

PAGES = {
    "README.md": [first_table, headlines],
    "reproduce.md": [mini_table, mini_gains, mini_counts, rescue, deep, best, best_sel]
    + [special, full, full_gains, weights],
    "results.md": [quick, strong, strong_limits, complete],
    "waterbirds.md": [birds_table, birds_gains, worst_groups],
}
FIGURE = r"\d ± \d|\d \[[+-]|(?<![\d.])\d\d\.\d(?![\d.])"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name
)
def test_each_figure_stands_in_its_place_and_no_other_is_there(page):
    def plain(text):
        return " ".join(text.split())

    text = plain(page.read_text("utf-8"))
    for function in PAGES.get(page.name, []):
        found = function()
        for words in [found] if isinstance(found, str) else found:
            assert plain(words) in text, f"{page.name} should hold:\n{words}"
            text = text.replace(plain(words), "")
    for words in THEIR_WORDS:
        text = text.replace(words, "")
    assert not re.findall(f".{{0,30}}(?:{FIGURE})", text)
