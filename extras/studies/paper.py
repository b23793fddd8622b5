"""At full size, is Div's gain diversity? Fixed before the first lossless run.

Methods   ERM, Div, ERM with a warm-up of five epochs, and the placebo. All have
          rate 1e-3, in float32
Model     `--preset paper` on MNIST-CIFAR, for the first 50 epochs, in which its
          rate is constant
Seeds     5 to 9. Seeds 0 to 4 were run on a copy that went through JPEG
Figure    OOD test accuracy with Sel, at the epoch and head that are best on
          validation images
Decides   Div minus ERM with the warm-up, and Div minus the placebo, paired by seed.
          If a 95% interval lies above 0, the loss does more than that control. If it
          lies below the paper's +5.7, the control gives at least part of the gain.
          If neither, the seeds are too few. The other pairs only describe.
"""

from .study import Cell, Part, Study

COLD = dict(dataset="mnist-cifar", preset="paper", epochs=50, schedule="constant")
COLD |= dict(erm_lr=0.0, bfloat16=False)
WARM = COLD | dict(warmup=5)
SEEDS = range(5, 10)
ALL, SEL = "all_best_epoch", "head_best_epoch"
METHODS = {
    "ERM": Cell(COLD, "erm"),
    "Div": Cell(COLD, "div"),
    "ERM + warm-up": Cell(WARM, "erm"),
    "placebo": Cell(COLD, "placebo"),
}
PAIRS = tuple(
    (
        f"(Div) - ({name}), {heads}",
        METHODS["Div"]._replace(way=way),
        METHODS[name]._replace(way=way),
    )
    for way, heads in [(SEL, "Sel"), (ALL, "all heads")]
    for name in ("ERM + warm-up", "placebo", "ERM")
)
STUDY = Study(
    [
        Part(COLD | dict(loss="eq6,placebo"), SEEDS),
        Part(WARM | dict(loss="none"), SEEDS),
    ],
    PAIRS,
    also=(ALL, SEL, "l_erm", "rank", "heads."),
)

# The authors' own protocol: 100 epochs, and a tenth of the rate for ERM.
PUBLISHED = dict(dataset="mnist-cifar", preset="paper", erm_lr=1e-4, bfloat16=False)
AS_PUBLISHED = Study([Part(PUBLISHED, range(5))], also=(ALL, SEL))

# Does Div + Sel lead ERM + Sel by the paper's 5.7 points? Fixed before the first run.
#
# Model    `--preset paper`, unchanged, in float32
# Seeds    10 to 29. The five of AS_PUBLISHED stand apart, since we have seen them
# Figure   OOD test accuracy, with each row at its own best epoch on validation images
# Decides  Div + Sel minus ERM + Sel, paired by seed, once all twenty are done. If its
#          95% interval lies above 0, Div helps. If it lies below 5.7, it helps less
#          than the paper says. The other pairs only describe.
ERM, DIV = [Cell(PUBLISHED, method, ALL) for method in ("erm", "div")]
ERM_SEL, DIV_SEL = [Cell(PUBLISHED, method, SEL) for method in ("erm", "div")]
QUESTIONS = (
    ("(Div) - (ERM)", DIV, ERM),
    ("(ERM + Sel) - (ERM)", ERM_SEL, ERM),
    ("(Div + Sel) - (ERM + Sel)", DIV_SEL, ERM_SEL),
)
TWENTY = Study(
    [Part(PUBLISHED, range(10, 30))],
    QUESTIONS,
    also=(ALL, SEL, "l_erm", "l_div", "val", "rank", "heads."),
)
