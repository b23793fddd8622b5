"""What each study trains. A setting is a change to `quick` on MNIST-CIFAR; ERM is λ = 0."""

from diversevit import Record

PLAIN_ADAM = {"decay": 0.0, "schedule": "steps", "lr": 1e-3}
RECIPES: dict[str, Record] = {
    "quick": {},
    "correlation 0.95": {"correlation": 0.95},
    "correlation 0.98": {"correlation": 0.98},
    "correlation 1": {"correlation": 1.0},
    "linear patches": {"stem": False},
    "linear, plain Adam": {"stem": False, "augment": False, "head_dim": 64} | PLAIN_ADAM,
    "depth 1": {"depth": 1},
    "depth 4": {"depth": 4},
    "4 epochs": {"epochs": 4},
    "40 epochs": {"epochs": 40},
    "2 heads": {"heads": 2},
    "wide heads": {"head_dim": 64},
    "rate 3e-4": {"lr": 3e-4},
    "plain Adam": PLAIN_ADAM,
    "no augmentation": {"augment": False},
}
LOSSES = ("warm-up", "probability", "whole")
SEARCH = [recipe | {"lam": lam} for recipe in RECIPES.values() for lam in (0, 0.1, 1, 10)]
SEARCH += [{"lam": lam} for lam in (0.01, 100)]
SEARCH += [
    RECIPES[name] | {"loss": loss, "lam": lam}
    for name in ("quick", "correlation 0.98", "linear patches")
    for loss in LOSSES
    for lam in (1, 10)
]
