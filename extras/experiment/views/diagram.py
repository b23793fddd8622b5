"""The method in one picture. It is a drawing, and shows no measurement."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from diversevit import data

BOX = {"boxstyle": "round,pad=0.5", "fc": "white", "lw": 2}


def draw_method() -> Figure:
    """Two heads' gradients at a token, the right angle of Eq. 6, and the pruning."""
    figure = data.Picture(figsize=(11, 3.8))
    axis = figure.add_axes((0, 0, 1, 1), xlim=(0, 110), ylim=(0, 38))
    axis.axis("off")

    def say(x: float, y: float, words: str, **style: Any) -> None:
        axis.text(x, y, words, ha="center", va="center", size=11, **style)

    def arrow(start: Any, end: Any, colour: str, **style: Any) -> None:
        axis.annotate(
            "", end, start, arrowprops=dict(arrowstyle="-|>", color=colour, **style)
        )

    say(22, 36, "1  Trace the answer back through each head", weight="bold")
    say(
        22,
        3,
        "At each token (a patch, as a vector), each head's\ngradient is an arrow.",
    )
    axis.imshow(
        data.shapes(1, seed=0).val.picture(58), extent=(2, 12, 10, 30), aspect="auto"
    )
    axis.add_patch(Rectangle((8.7, 16.7), 3.3, 3.3, fill=False, ec="goldenrod", lw=3))
    say(7, 31.5, "shortcut")
    say(7, 8.3, "real cue")
    say(19.5, 18.6, "one token", color="darkgoldenrod")

    say(63, 36, "2  Train: turn the arrows apart", weight="bold")
    say(
        63,
        3,
        "The loss L_Div adds up cos² between\ntwo heads' arrows at the same token.",
    )
    for x, when, tip in ((47, "before", (7.3, 5.3)), (65, "after", (0, 9))):
        axis.add_patch(Rectangle((x, 13), 14, 14, fill=False, ec="goldenrod", lw=3))
        arrow((x + 3, 16), (x + 12, 16), "C4", lw=3, shrinkA=0)
        arrow((x + 3, 16), (x + 3 + tip[0], 16 + tip[1]), "C2", lw=3, shrinkA=0)
        say(x + 7, 29, f"that token, {when}")
        say(x + 7, 10.5, f"cos² = {tip[0] ** 2 / (tip[0] ** 2 + tip[1] ** 2):.2g}")
    arrow((61.5, 20), (64.5, 20), "black")

    say(96.5, 36, "3  Test: prune", weight="bold")
    say(96.5, 3, "Keep the head that does best\nwhere the shortcut fails.")
    for name, y, colour in (("head 0", 25, "C4"), ("head 1", 13, "C2")):
        for x in (24, 89):
            say(x, y, name, bbox=BOX | {"ec": colour})
        arrow((35, 17.8 + y / 16), (28, y), colour, lw=2, ls="--")
        arrow((20, y), (12.3, 17.2 + y / 16), colour, lw=2, ls="--")
        arrow((93, y), (100, 17.8 + y / 16), colour, lw=2)
    for x in (39, 104):
        say(x, 19, "answer", bbox=BOX)
    axis.plot(96.3, 22.4, "x", color="C3", markersize=18, markeredgewidth=4, zorder=4)
    axis.vlines([44.5, 82.5], 1, 37, color="0.85")
    return figure
