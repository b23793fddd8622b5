"""Each figure of the manual is that of its own cell in a stored run.

Each function gives a table, or some words, as they must stand in the manual.
"""

import re
from functools import cache
from statistics import fmean, variance
from types import SimpleNamespace

import numpy as np
import pytest

import data
import diversevit as dv
from extras.experiment.runs import store
from extras.experiment.runs.plan import TITLES
from extras.studies import catalogue, centred, mini, paper, precision, quick, rates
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
    seeds = [seed for seed in above if seed in below]
    return data.difference([above[x] for x in seeds], [below[x] for x in seeds])[0]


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
    lines = [
        [
            name,
            *(
                spread(in_mini(name + rule, x))
                for x in MINIS
                for rule in ("", " + Sel")
            ),
        ]
        for name in THREE
    ]
    head = [x + rule for x in COLUMNS for rule in ("", ", Sel")]
    return table(["", *head], *lines)


def stalls():
    counts = [sum(x < 55 for x in in_mini(name).values()) for name in THREE]
    assert counts[1:] == [0, 0]
    return f"{counts[0]} of 20"


def helped(name):
    whole, pruned = in_mini(name), in_mini(f"{name} + Sel")
    return sum(pruned[seed] > whole[seed] for seed in whole)


def sel_by_method():
    div, tuned = [
        lead(in_mini(f"{x} + Sel"), in_mini(x)) for x in ("Div", "ERM, tuned")
    ]
    return (
        f"Sel adds {div} to Div, and helps in {helped('Div')} seeds. "
        f"It adds {tuned} to the control, and helps in {helped('ERM, tuned')}."
    )


# Rates

FOUR = {"ERM": "erm", "Div": "div", "ERM + warm-up": "erm-warmup", "placebo": "placebo"}
DECIDING = ["`shapes`, all heads", "MNIST-CIFAR, Sel"]


def at_best(dataset, method, way):
    return values("rates", rates.at_its_best(stored("rates"), dataset, method, way))


def rescue():
    def row(name, of):
        return [
            name,
            *(lead(of(x, "div"), of(x, FOUR[name.split(",")[0]])) for x in rates.SEEDS),
        ]

    def high(dataset, method):
        return values("rates", rates.at(dataset, method))

    def best(dataset, method):
        return at_best(dataset, method, rates.DECIDES[dataset])

    others = [name for name in FOUR if name != "Div"]
    lines = [row(f"{name}, both at {rates.RATE}", high) for name in others]
    early = [lead(high(x, "div"), values("rates", rates.early(x))) for x in rates.SEEDS]
    lines.append(["Div with `--div-until 0.2`", *early])
    lines += [row(f"{name}, each at its best rate", best) for name in others]
    return table(["Div's lead over", *DECIDING], *lines)


def deep():
    found = [
        [values("rates", rates.deep(x, rate)) for x in ("erm", "placebo", "div")]
        for rate in rates.DEEP_RATES
    ]
    first, second = [lead(div, placebo) for _, placebo, div in found]
    erm, placebo, div = map(mean, found[1])
    return (
        f"On `shapes`, Div leads it by {first} at the rate 0.001, and by {second} at "
        f"0.0025, which we added afterwards. There ERM has {erm}, the placebo "
        f"{placebo} and Div {div}."
    )


def best_sel():
    div, erm, warm = [
        at_best("shapes", x, "head") for x in ("div", "erm", "erm-warmup")
    ]
    return (
        f"That is over ERM with Sel on `shapes`, by {lead(div, erm)}. "
        f"Its lead over the warm-up is then {lead(div, warm)}."
    )


# Centred pruning


def centring():
    lines = []
    for name, cell in centred.CELLS.items():
        gains = [
            lead(
                values("centred", cell, "centred", x),
                values("centred", cell, "head", x),
            )
            for x in ("ood", "worst_group")
        ]
        lines.append([name, *gains])
    return table(["centred minus zeroed, with Sel", "OOD", "worst group"], *lines)


def centred_counts():
    div, tuned = [Cell(mini.ON_SHAPES, x) for x in ("div", "erm-tuned")]

    def lost(way):
        pairs = [
            (values("centred", x), values("centred", x, way)) for x in (div, tuned)
        ]
        return sum(
            pruned[seed] < whole[seed] for whole, pruned in pairs for seed in whole
        )

    def idle(cell):
        ways = ("head", "centred")
        before, after = [sum(values("centred", cell, x, "idle").values()) for x in ways]
        return f"from {before} to {after}"

    return (
        "Of the 40 models on `shapes`, Sel does worse than no pruning in "
        f"{lost('head')} with zeroing, and in {lost('centred')} with centring. "
        f"Div's idle heads there go {idle(div)}, and the control's {idle(tuned)}."
    )


def special():
    lines = []
    for dataset, name in zip(rates.SEEDS, COLUMNS, strict=True):
        learning = [
            x for x in rates.RATES if rates.both_learn(stored("rates"), dataset, x)
        ]
        assert learning == centred.RATES[dataset]
        for rate in learning:
            lines.append([name, rate])
            for way in ("head", "centred"):
                cells = [rates.at(dataset, x, rate) for x in ("div", "erm")]
                pair = [values("centred", x, way, "specialisation") for x in cells]
                lines[-1].append(lead(*pair))
    return table(["", "rate", "zeroed heads", "centred heads"], *lines)


def confident():
    div, tuned = [Cell(mini.ON_SHAPES, x) for x in ("div", "erm-tuned")]
    gains = [
        lead(values("centred", x, "confident"), values("centred", x, "head"))
        for x in (div, tuned)
    ]
    whole, shortcut = [
        values("centred", div, "confident", x) for x in ("ood", "shortcut")
    ]
    misled = sum(shortcut[seed] > whole[seed] for seed in whole)
    return (
        "In the 20 seeds on `shapes` of the study `centred`, the difference is "
        f"{gains[0]} for Div, and {gains[1]} for the control. For Div it picks a head "
        f"that follows the shortcut more than the label in {misled} seeds."
    )


# Full size


def published(method, way=paper.ALL, figure="ood"):
    return values("paper-100", Cell(paper.PUBLISHED, method), way, figure)


def table_1():
    named = {}
    for title, method in [("ERM", "erm"), ("Div", "div")]:
        rate = {"rate": f"{dv.methods(dv.PAPER_RECIPE)[title].lr:g}"}
        for name, way in [(title, paper.ALL), (f"{title} + Sel", paper.SEL)]:
            rows = Cell(paper.PUBLISHED, method, way).rows(stored("paper-100"))
            named[name] = [row | rate for row in rows]
    text = data.beside_the_paper(named, unchanged=True)
    assert "agrees with the logs" in text
    return text.split("\n\n")[0]


def three_leads():
    return [
        lead(values("paper-100", above), values("paper-100", below))
        for _, above, below in paper.QUESTIONS
    ]


def claims():
    names = [name for name, *_ in paper.QUESTIONS]
    lines = zip(names, THEIR_GAINS, THEIR_LEADS, three_leads(), strict=True)
    return table(["gain", "the paper", "the logs", "ours"], *lines)


def welch():
    """Ours minus the logs', which are other seeds. t is as in `data.margin`."""

    def gap(method, middle, deviation):
        ours = list(published(method, paper.SEL).values())
        parts = variance(ours) / 5, deviation**2 / 10
        freedom = sum(parts) ** 2 / (parts[0] ** 2 / 4 + parts[1] ** 2 / 9)
        t = np.polyval([1.589, 2.556, 2.823, 2.372, 1.960], 1 / freedom)
        gap, half = fmean(ours) - middle, t * sum(parts) ** 0.5
        return f"{gap:+.1f} [{gap - half:+.1f}, {gap + half:+.1f}]"

    return (
        f"With Sel, ours minus theirs is {gap('erm', 64.488, 3.177)} for ERM and "
        f"{gap('div', 70.356, 1.761)} for Div, by Welch's intervals."
    )


def in_full(name, way, *studies):
    cell = paper.METHODS[name]
    return {k: x for study in studies for k, x in values(study, cell, way).items()}


def full():
    lines = []
    for name in paper.METHODS:
        lines.append([name])
        for way in (paper.ALL, paper.SEL):
            own = in_full(name, way, "paper")
            gain = "" if name == "Div" else lead(in_full("Div", way, "paper"), own)
            if way == paper.SEL and name not in ("ERM", "Div"):
                gain = f"**{gain}**"
            lines[-1] += [spread(own), gain]
    return table(["five seeds", "all heads", "Div's lead", "Sel", "Div's lead"], *lines)


def pruning_at_one_rate():
    sel, whole = [in_full("ERM", way, "paper") for way in (paper.SEL, paper.ALL)]
    return f"Sel adds {lead(sel, whole)} to ERM."


def jpeg():
    def over(name, way):
        return lead(in_full("Div", way, "paper-jpeg"), in_full(name, way, "paper-jpeg"))

    return (
        "In five more seeds on a JPEG copy of the images (`paper-jpeg`, which cannot "
        f"be trained anew), Div leads ERM by {over('ERM', paper.ALL)} with all heads, "
        f"and the warm-up by {over('ERM + warm-up', paper.SEL)} with Sel."
    )


def special_full():
    erm, div = [
        rates.specialisation(stored("paper"), paper.METHODS[x]) for x in ("ERM", "Div")
    ]
    return f"Our study `paper` has {lead(div, erm)} at its last epoch."


def weights():
    erm, div = [
        runs_of(f"authors-{x}")[0]["rows"]["head"]["ood"] for x in ("erm", "div")
    ]
    return (
        f"With Sel, [their ERM](results/authors-erm) has "
        f"{erm:.1f} and [their Div](results/authors-div) {div:.1f}."
    )


# Our own losses, and Waterbirds


def quick_gains():
    erm = Cell(quick.SETTINGS, "erm")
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
    names = {"ERM": "erm", "Div": "div", "`windows`": "windows"}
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
    rules |= {f"`{x}`": x for x in ("subset", "few", "blind")}
    rules |= {"`factors`": "factors", "DFR": "dfr"}
    lines = []
    for name, way in rules.items():
        real = values("quick", Cell(quick.SETTINGS, "erm", way), figure="worst_group")
        lines.append([name, spread(birds("erm", way, "worst_group")), spread(real)])
    return table(["rule", "Waterbirds", COLUMNS[1]], *lines)


# The reference


def rounding():
    records, lines = stored("precision"), []
    for name, cell in precision.CELLS.items():
        lines.append([name])
        for way in precision.WAYS.values():
            rounded, exact = precision.pair(cell, way)
            assert all(x["made"].endswith("bfloat16") for x in rounded.among(records))
            assert all(x["made"].endswith("float32") for x in exact.among(records))
            lines[-1].append(lead(rounded.values(records), exact.values(records)))
    return table(["", *precision.WAYS], *lines)


# The README


def first_table():
    runs = {name: [] for name in THREE}
    for run in sorted(runs_of("first-command"), key=lambda run: run["seed"]):
        runs[TITLES[run["method"]]].append(run)
    lrs = {name: own[0]["rate"] for name, own in runs.items()}
    for run in sum(runs.values(), []):  # the others are the tool's, and not printed
        run["rows"] = {way: run["rows"][way] for way in ("all", "head")}
    rows = {name: [SimpleNamespace(**x) for x in own] for name, own in runs.items()}
    return data.table(rows, lrs).split("\n\n")[0]


def sel_counts():
    return (
        f"in 20 stored seeds, Sel helps Div in {helped('Div')}, "
        f"and the control in {helped('ERM, tuned')}."
    )


def questions():
    asked = ["Does Div beat ERM?", "Does pruning help ERM?"]
    asked.append("Does Div make pruning help more? (Div + Sel against ERM + Sel)")
    answers = [
        "Our seeds cannot tell. The authors' logs show a smaller gain.",
        "Probably. This interval just includes 0. With ERM at Div's rate, it is clear.",
        "Our seeds neither confirm nor refute it. The authors' logs show it.",
    ]
    lines = zip(asked, THEIR_GAINS, three_leads(), answers, strict=True)
    return table(["question", "the paper", "ours", "our answer"], *lines)


# What others published, and what we worked out from the authors' logs.
THEIR_GAINS = ["+5.4", "+7.5", "+5.7"]
THEIR_LEADS = ["+1.9 [+0.5, +3.2]", "+1.8 [-1.0, +4.5]", "+5.9 [+3.1, +8.6]"]
THEIR_BIRDS = [83.4, 83.9, 85.7, 88.0]
THEIR_WORDS = ["report 92.9 on a ResNet-50", "has 89.6 for ERM and 89.9 for Div"]
THEIR_WORDS += [
    "+13.2 [+1.8, +24.6] at Sel's epoch, and +8.7 [-9.5, +26.8] at the last"
]

PAGES = {
    "README.md": [first_table, sel_counts, questions, table_1],
    "reproduce.md": [table_1, claims, welch, weights, full, jpeg, mini_table, stalls]
    + [sel_by_method, rescue, deep, best_sel, centring, centred_counts, special]
    + [special_full, pruning_at_one_rate],
    "editing.md": [confident],
    "reference.md": [rounding],
    "results.md": [worst_groups, quick_gains, strong, strong_limits, complete],
    "waterbirds.md": [birds_table, birds_gains],
}
FIGURE = r"\d \+/- \d|\d \[[+-]|(?<![\d.])\d\d\.\d(?![\d.])"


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
