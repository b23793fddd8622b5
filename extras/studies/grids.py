"""What each study trains. A setting is a change to `quick` on MNIST-CIFAR; ERM is λ = 0."""

from extras.experiment.settings import BACKBONE, Config
from extras.studies import Record, losses

SHORT: Record = {"epochs": 6}  # so that many runs are affordable
THREE: Record = {"epochs": 3}
PLAIN_ADAM: Record = {"decay": 0.0, "schedule": "steps", "lr": 1e-3}


def paired(recipes: list[Record], *lams: float) -> list[Record]:
    return [recipe | {"lam": lam} for recipe in recipes for lam in (0, *lams)]


RECIPES: dict[str, Record] = {
    "quick, 16 epochs": {},
    "short, 6 epochs": SHORT,
    "3 epochs": THREE,
    "3 epochs, rate 4e-3": THREE | {"lr": 4e-3},
    "3 epochs, rate 8e-3": THREE | {"lr": 8e-3},
    "correlation 0.98": SHORT | {"correlation": 0.98},
    "correlation 1": SHORT | {"correlation": 1.0},
    "linear patches": SHORT | {"stem": False},
    "linear, plain Adam": SHORT | {"stem": False, "augment": False} | PLAIN_ADAM,
    "depth 1": SHORT | {"depth": 1},
    "depth 4": SHORT | {"depth": 4},
    "2 heads": SHORT | {"heads": 2},
    "wide heads": SHORT | {"head_dim": 64},
    "rate 3e-4": SHORT | {"lr": 3e-4},
    "plain Adam": SHORT | PLAIN_ADAM,
}
TUNING = paired([{}], 0.1, 1, 10)
SEARCH = paired(list(RECIPES.values()), 0.1, 1, 10)
SEARCH += [SHORT | {"lam": lam} for lam in (0.01, 100)]
SEARCH += [
    RECIPES[name] | {"loss": loss, "lam": 1}
    for name in ("short, 6 epochs", "correlation 0.98")
    for loss in losses.VARIANTS
]
# The search's best λ for each of the three recipes in which it saw the largest gains.
CONFIRM = paired([THREE, THREE | {"lr": 4e-3}], 1) + paired([THREE | {"lr": 8e-3}], 10)

LAM = Config.lam  # that of `quick`
LAMBDA = paired([SHORT], 0.01, 0.1, 1, 10, 100)
HEADS = paired([SHORT | {"heads": 2}, SHORT, SHORT | {"heads": 8}], LAM)
STRENGTHS = [{"correlation": 0.5}, {"correlation": 0.75}, {}, {"correlation": 1.0}]
CORRELATION = paired([SHORT | strength for strength in STRENGTHS], LAM)
LINEAR: list[Record] = [{"stem": False, "lam": 0}]
LABELS = paired([{"probe": "labels"}], LAM)

RATES: list[Record] = [{"preset": "paper", "probe": "epochs", "lr": lr} for lr in (1e-4, 1e-3)]
PAPER = paired(RATES, 6.25)
SMALL: Record = {"preset": "paper", "patch_size": 8, "depth": 3, "epochs": 20}
PAPER_SMALL = paired([rate | SMALL for rate in RATES], 6.25)
LOW_RATE = paired([SMALL | {"lr": 1e-4}], 6.25)  # where PAPER_SMALL showed a gain

BIRDS: Record = {"dataset": "waterbirds"}
WATERBIRDS_TUNING = paired([BIRDS | {"lr": 1e-4}], 0.01, 0.1, 1)
WATERBIRDS_TUNING += [BIRDS | {"lr": 1e-4, "loss": "on-data", "lam": lam} for lam in (0.1, 1)]
WATERBIRDS = paired([BIRDS | {"probe": "groups"}], BACKBONE["lam"])


def beside_erm(recipes: list[Record], *names: str) -> list[Record]:
    """ERM, and each of these losses at its preset's λ."""
    methods: list[Record] = [{"lam": 0}, *({"loss": name} for name in names)]
    return [recipe | method for recipe in recipes for method in methods]


SHAPES: Record = {"dataset": "shapes", "preset": "strong"}
# The best rate for ERM and for Eq. 6, and nearly so for on-data. Its steps are cheaper, too.
GENTLE: Record = SHAPES | {"lr": 2e-3, "div_batch": 10}
TRIED = [GENTLE | {"augment": x, "lr": lr} for x in (False, True) for lr in (2e-3, 4e-3, 8e-3)]
STRONG_TUNING = paired(TRIED, 0.1, 1)
STRONG_TUNING += [recipe | {"loss": "on-data", "lam": lam} for recipe in TRIED for lam in (1, 3)]
STRONG_TUNING += paired([recipe | {"epochs": 18} for recipe in TRIED])
FINALISTS = [x | {"loss": "on-data"} for x in (GENTLE, GENTLE | {"lr": 4e-3}, SHAPES)]


def at_its_best(recipe: Record) -> list[Record]:
    return [*paired([recipe], 1), recipe | {"loss": "on-data"}]


WHY = beside_erm([SHAPES], "eq6", "on-data")
SAME_TIME = GENTLE | {"epochs": 24, "lam": 0}  # a step of the preset's on-data takes two of ERM's
STRONG = [*WHY, SHAPES | {"loss": "scores"}, *at_its_best(GENTLE), SAME_TIME]
STRONG += beside_erm([GENTLE | {"epochs": 36}], "on-data")
LONG = beside_erm([GENTLE | {"epochs": 72}], "on-data")

REAL: Record = {"preset": "strong"}
FOUR_HEADS = REAL | {"heads": 4}
MANY_HEADS = REAL | {"heads": 16, "div_batch": 5}  # the best for ERM
REAL_TRIED = [FOUR_HEADS | {"lr": 4e-3}, FOUR_HEADS, REAL, MANY_HEADS]
REAL_TUNING = paired(REAL_TRIED, 0.1) + [REAL | {"lam": lam} for lam in (0.01, 1)]
REAL_TUNING += [recipe | {"loss": "on-data"} for recipe in REAL_TRIED]
STRONG_REAL = beside_erm([REAL], "eq6", "scores", "on-data")
STRONG_REAL += beside_erm([FOUR_HEADS], "on-data") + beside_erm([MANY_HEADS])
LONG_REAL = beside_erm([REAL | {"epochs": 60}], "on-data")
LONGER_REAL = beside_erm([REAL | {"epochs": 120}], "on-data")

QUICK = beside_erm([{}], "on-data")
WATERBIRDS_ON_DATA = beside_erm([BIRDS | {"probe": "groups"}], "on-data")

COMPLETE = beside_erm([{"preset": "complete"}], "eq6", "place", "windows")
APART: Record = {"dataset": "shapes", "preset": "complete"}
LIMITS = [
    APART | change | {"loss": loss}
    for change in ({}, {"collage": "swapped"}, {"collage": "tinted"}, {"depth": 2})
    for loss in ("place", "windows")
]
LIMITS += beside_erm([GENTLE | {"collage": "tinted"}, GENTLE | {"depth": 2}], "on-data")

STRONGER = (0.9, 0.95, 0.98, 0.99, 1.0)
STRENGTH = [
    settings
    for x in STRONGER
    for settings in at_its_best(GENTLE | ({} if x == 0.99 else {"correlation": x}))
]
STRENGTH += [APART | ({} if x == 1 else {"correlation": x}) | {"loss": "place"} for x in STRONGER]
LAYERS = beside_erm([{"dataset": "shapes"}], "eq6") + [{"dataset": "shapes", "layers": "all"}]
