"""The method in one picture. It is a drawing, and shows no measurement."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import data

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHORTCUT, REAL, GRADIENT = "C1", "C0", "C2"


def draw_method() -> Figure:
    """Tokens, heads, the gradient through each head, the cosine, and the cut."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Arc, Rectangle

    figure = Figure(figsize=(11, 4.4))
    axis = figure.add_axes((0, 0, 1, 1), xlim=(0, 110), ylim=(0, 44))
    axis.axis("off")

    def say(x: float, y: float, words: str, colour: str = "black", **style: Any) -> None:
        centred: Any = {"ha": "center", "va": "center", "size": 11}
        axis.text(x, y, words, color=colour, **centred | style)

    def box(x: float, y: float, words: str, colour: str = "black") -> None:
        say(x, y, words, bbox={"boxstyle": "round,pad=0.5", "fc": "white", "ec": colour, "lw": 2})

    def arrow(*points: float, colour: str = "black", **style: Any) -> None:
        props = {"arrowstyle": "-|>", "color": colour, "lw": 1.6, "shrinkA": 0, "shrinkB": 0}
        axis.annotate("", (points[2], points[3]), (points[0], points[1]), arrowprops=props | style)

    say(1, 41.5, "1  Heads read different cues", ha="left", weight="bold")
    images = data.shapes(1, seed=0).val
    clearest = images.batch(slice(None))[:, :, 24:].std(dim=(1, 2, 3)) * (images.labels == 0)
    picture = images.picture(int(clearest.argmax()))
    axis.imshow(picture, extent=(2, 14, 10, 34), aspect="auto")
    say(8, 36, "shortcut", SHORTCUT)
    say(8, 8, "real cue", REAL)
    arrow(15, 22, 19, 22)
    for n in range(6):
        colour = REAL if n < 3 else SHORTCUT
        axis.add_patch(Rectangle((20, 10.4 + 4 * n), 5, 3.2, fc=colour, alpha=0.6))
    say(22.5, 8, "tokens x")
    box(65, 22, "top\nscore p*")
    for i, (y, colour, side) in enumerate(((30, SHORTCUT, 1), (14, REAL, -1)), 1):
        box(44, y, f"head {i}", colour)
        arrow(26, y, 39.5, y, colour=colour)
        arrow(48.5, y, 59.5, 22 + 1.5 * side, colour=colour)
        back = {"colour": GRADIENT, "ls": "--"}
        arrow(60, 22 + 4.2 * side, 48.5, y + 2.6 * side, **back)
        arrow(39.5, y + 2.6 * side, 26, y + 2.6 * side, **back)
        say(33, y + 4.8 * side, f"∇x{'₁₂'[i - 1]}", GRADIENT, size=13)
    say(44, 2.5, "dashed: the gradient of p*, sent back through one head at a time", GRADIENT)

    axis.plot([73, 73], [2, 42], color="0.85")
    say(75, 41.5, "2  Training: push the gradients apart", ha="left", weight="bold")
    arrow(78, 26, 90, 26, colour=GRADIENT)
    arrow(78, 26, 86.5, 34.5, colour=GRADIENT)
    arrow(78, 26, 78, 38, colour=GRADIENT, alpha=0.35)
    axis.add_patch(Arc((78, 26), 9, 9, theta2=45))
    arrow(84, 33.3, 79, 35.4, connectionstyle="arc3,rad=0.2")
    say(92.5, 26, "∇x₁", GRADIENT, size=13)
    say(88.8, 36, "∇x₂", GRADIENT, size=13)
    say(101, 31.5, "L_Div =\ncos² of the angle")

    say(75, 19.5, "3  Testing: cut the shortcut's head", ha="left", weight="bold")
    box(81, 13, "head 1", SHORTCUT)
    box(81, 5, "head 2", REAL)
    box(103, 9, "answer")
    arrow(85.5, 13, 98, 10, colour=SHORTCUT, alpha=0.35)
    arrow(85.5, 5, 98, 8, colour=REAL)
    axis.plot(91.5, 11.6, "x", color="C3", markersize=16, markeredgewidth=3)
    return figure
