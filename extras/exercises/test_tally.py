"""The class's lines become one picture, however they were typed."""

import pytest

import data
from extras.exercises import tally

LINES = ["1 50.0 75.0 80.0 76.0", "2 60 74 83 73", "3 50 70 71 75", "4 72 76 85 77"]
LINES += ["5 51 73 79 74.5"]


def test_the_picture_gives_the_paired_intervals():
    _, right = tally.tally("\n".join(LINES)).axes
    labels = [label.get_text().splitlines() for label in right.get_xticklabels()]
    assert labels[0] == ["(Div + Sel) - (Div)", "+6.0 [+1.9, +10.1]", "above 0 in 5 of 5"]
    assert labels[2][0::2] == ["(Div) - (ERM, tuned)", "above 0 in 1 of 5"]
    low, high = right.containers[0].lines[2][0].get_segments()[0][:, 1]
    assert (low, high) == pytest.approx((1.9, 10.1), abs=0.05)
    assert tally.tally(LINES[0]).axes  # one seed has no interval, and is still drawn


@pytest.mark.parametrize("between", [", ", "\t", ";", "% "])
def test_a_line_may_come_from_a_spreadsheet(between):
    typed = "\r\n\r\n".join(line.replace(" ", between) for line in LINES)
    assert (tally.read(typed) == tally.read("\n".join(LINES))).all()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("", "no line yet"),
        ("1 50,0 75,0 80,0 76,0", "Write decimals as"),
        ("1 50 75 80", "should be a seed"),
        ("1 0.5 0.75 0.8 0.76", "percentages"),
        ("1 50 75 80 76\n1 50 75 80 76", "Seed 1 stands twice"),
    ],
)
def test_a_line_that_cannot_be_read_is_named(lines, message):
    with pytest.raises(data.InputError, match=message):
        tally.read(lines)
