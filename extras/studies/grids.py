"""What each study trains. A setting is a change to `quick` on MNIST-CIFAR; ERM is λ = 0."""

from diversevit import BACKBONE, Config, Record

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
LOSSES = ("warm-up", "probability", "whole")
SEARCH = paired(list(RECIPES.values()), 0.1, 1, 10)
SEARCH += [SHORT | {"lam": lam} for lam in (0.01, 100)]
SEARCH += [
    RECIPES[name] | {"loss": loss, "lam": 1}
    for name in ("short, 6 epochs", "correlation 0.98")
    for loss in LOSSES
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
WATERBIRDS = paired([BIRDS | {"probe": "groups"}], BACKBONE["lam"])
