"""The one source of both notebooks. Rebuild with `python -m extras.exercises.build --force`.

A line `# %%` starts a cell: `[markdown]` after it makes it text, and any other word is a tag.
The student's version has `raise NotImplementedError` in place of each marked solution.
"""

# ruff: noqa: E402

# %% [markdown]
# # Build DiverseViT yourself
#
# A classifier often learns a **shortcut**: an easy cue that agrees with the label in training, and
# stops agreeing later. In eight tasks you build a small vision transformer (ViT), push its
# attention heads to read different cues, and switch off the heads that read the shortcut. Two
# open tasks then go beyond the paper.
# Equation numbers are those of Nicolicioiu et al., *Learning Diverse Features in Vision
# Transformers for Improved Generalization* (2023).
#
# In each task, replace `raise NotImplementedError` with your code, run the cell, and then run the
# check below it. Take the tasks in any order, and keep the functions' names. Use PyTorch
# operations, so that gradients can flow through your code. Loops are fine.
#
# | axis | counts |
# |---|---|
# | B | images |
# | N | tokens: one vector for each patch, and a learnt *class token* from which the model answers |
# | D | channels of a token |
# | H | attention heads |
# | d | channels of one head |

# %%
import importlib.util
import subprocess
import sys
from pathlib import Path

ADDRESS = ""  # for a hosted notebook: where pip finds DiverseViT, such as "git+https://..."

here = [Path.cwd(), *Path.cwd().parents]
sys.path[:0] = [str(folder) for folder in here if (folder / "extras/experiment").is_dir()][:1]
if not getattr(importlib.util.find_spec("diversevit"), "origin", None):
    if not ADDRESS:
        raise ModuleNotFoundError("DiverseViT is not installed: set ADDRESS, and run this again")
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", ADDRESS], check=True)
    importlib.invalidate_caches()

# %%
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diversevit
from diversevit import data

check, ready = diversevit.exercises().check, diversevit.exercises().ready

# %% [markdown]
# ## The data
#
# `shapes` is synthetic. The label is the bright figure below: a ring (0) or a cross (1). The bar
# above is the shortcut: in 90% of the training images it lies over a ring and stands over a cross.
# In the validation and test images it agrees only half the time, so these are **out of
# distribution** (OOD).

# %%
shapes = data.load("shapes")


def show(split: data.Split) -> None:
    _, axes = plt.subplots(1, 10, figsize=(10, 2.4))
    for i, axis in enumerate(axes):
        axis.imshow(split.picture(i))
        axis.set_title(shapes.classes[split.labels[i]])
        axis.axis("off")
    plt.show()


show(shapes.train)

# %% [markdown]
# ## Task 1: patches
# *5 minutes, easy*
#
# A transformer reads a sequence, so a ViT cuts the image into squares of `size` × `size` pixels.
# List them row by row, and flatten each with all its C colour channels into one vector. The order
# inside a vector is your choice. `size` divides both height and width.
#
# <details><summary>Hint</summary>
#
# Reshape to (B, C, rows, size, columns, size), permute, and reshape again.
# </details>


# %%
def patches(images: Tensor, size: int) -> Tensor:
    """(B, C, height, width) to (B, number of patches, C * size * size)."""
    # BEGIN SOLUTION
    B, C, height, width = images.shape
    grid = images.reshape(B, C, height // size, size, width // size, size)
    return grid.permute(0, 2, 4, 1, 3, 5).reshape(B, -1, C * size * size)
    # END SOLUTION


# %%
check("patches", patches)

# %% [markdown]
# ## Task 2: one head
# *8 minutes, medium*
#
# Each token has a query, a key and a value: $Q = x W_q$, $K = x W_k$, $V = x W_v$. Its output is a
# weighted mean of all tokens' values, with more weight where the key matches its query (Eq. 1):
#
# $$h = \mathrm{softmax}\left(Q K^\top / \sqrt{d}\right) V$$
#
# <details><summary>Hint</summary>
#
# `k.mT` swaps the last two axes. The scores are (B, N, N): along which axis must they sum to 1?
# </details>


# %%
def attention_head(x: Tensor, w_q: Tensor, w_k: Tensor, w_v: Tensor) -> Tensor:
    """Tokens (B, N, D) and three matrices (D, d) to the head's output (B, N, d)."""
    # BEGIN SOLUTION
    q, k, v = x @ w_q, x @ w_k, x @ w_v
    scores = q @ k.mT / q.shape[-1] ** 0.5  # (B, N, N): a row for each query
    return scores.softmax(dim=-1) @ v
    # END SOLUTION


# %%
check("attention_head", attention_head)

# %% [markdown]
# ## Task 3: pruning
# *5 minutes, easy*
#
# A layer joins its H heads and mixes them with one matrix (Eq. 2):
# $\mathrm{concat}(h_1, \dots, h_H)\, W_o$. The classifier reads only the class token, so from here
# on a head's output is one vector for each image.
#
# To **prune** is to set the heads that are not in `keep` to zero before $W_o$, and to multiply the
# others by H / (number kept), so that the sum keeps roughly its size. Leave `heads` unchanged.
#
# <details><summary>Hint</summary>
#
# Multiply by a tensor of shape (H, 1).
# </details>


# %%
def prune(heads: Tensor, keep: list[int]) -> Tensor:
    """(B, H, d) to (B, H, d)."""
    # BEGIN SOLUTION
    H = heads.shape[1]
    scale = heads.new_zeros(H, 1)
    scale[keep] = H / len(keep)
    return heads * scale
    # END SOLUTION


# %%
check("prune", prune)

# %% [markdown]
# ## Your model
#
# Nothing to write here, but read `inside`: it uses your three functions, and the next tasks use it.
# Two convolutions come before the patches, as they help a small ViT to learn quickly.


# %%
class TinyViT(nn.Module):
    """A ViT of one attention layer, for the 48 × 24 images of `shapes`."""

    def __init__(self, D: int = 64, H: int = 4, d: int = 16) -> None:
        super().__init__()
        self.H = H
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, stride=2, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
        )
        self.embed = nn.Sequential(nn.Linear(32 * 2 * 2, D), nn.ReLU(), nn.Linear(D, D))
        self.class_token = nn.Parameter(torch.randn(1, 1, D))
        self.position = nn.Parameter(0.1 * torch.randn(1 + 6 * 3, D))
        self.norm = nn.LayerNorm(D)
        self.w_qkv = nn.Parameter(torch.randn(H, 3, D, d) / (3 * D) ** 0.5)
        self.w_o = nn.Linear(H * d, D)
        self.classifier = nn.Linear(D, 2)

    def inside(
        self, images: Tensor, keep: list[int] | None = None
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """The logits (B, 2), a list of H heads (B, d), and the attention's input x (B, N, D)."""
        maps = self.stem(images - 0.5).contiguous()  # (B, 32, 12, 6)
        tokens = self.embed(patches(maps, 2).float())  # (B, 18, D)
        tokens = torch.cat([self.class_token.expand(len(images), 1, -1), tokens], dim=1)
        x = self.norm(tokens + self.position)
        heads = [attention_head(x, *weights)[:, 0] for weights in self.w_qkv]
        stacked = torch.stack(heads, dim=1)  # (B, H, d)
        if keep is not None:
            stacked = prune(stacked, keep)
        mixed = self.w_o(stacked.flatten(1).float())
        return self.classifier(F.gelu(mixed)), heads, x

    def forward(self, images: Tensor, keep: list[int] | None = None) -> Tensor:
        return self.inside(images, keep)[0]


# %% [markdown]
# ## Task 4: each head's gradient
# *14 minutes, hard*
#
# Let $p^*$ be an image's largest logit. The **input gradient** (Eq. 3),
# $\nabla x = \partial p^* / \partial x$, says which changes to the tokens would move the answer.
# Every path from $x$ to $p^*$ passes through one head, so the chain rule gives H shares (Eq. 4):
#
# $$\nabla x_i = \frac{\partial p^*}{\partial h_i} \frac{\partial h_i}{\partial x},
# \qquad \sum_i \nabla x_i = \nabla x$$
#
# The arguments are what `model.inside(images)` returns. Task 6 trains on your result, so it must
# itself be differentiable with respect to the weights.
#
# <details><summary>Hint 1</summary>
#
# `torch.autograd.grad(y, inputs)` needs a single number `y`, and returns a tuple. Each image's
# $p^*$ depends on its own tokens alone, so their sum gives all B gradients at once.
# </details>
# <details><summary>Hint 2</summary>
#
# First take the gradient with respect to `heads`. Then `torch.autograd.grad(head, x,
# grad_outputs=g)` carries a gradient `g` from one head back to `x`. Look up `create_graph`.
# </details>


# %%
def head_gradients(logits: Tensor, heads: list[Tensor], x: Tensor) -> Tensor:
    """Logits (B, classes), H heads (B, d) and x (B, N, D) to the shares (B, H, N, D)."""
    # BEGIN SOLUTION
    top = logits.max(dim=1).values.sum()
    at_heads = torch.autograd.grad(top, heads, create_graph=True)
    shares = []
    for head, at_head in zip(heads, at_heads, strict=True):
        (share,) = torch.autograd.grad(head, x, grad_outputs=at_head, create_graph=True)
        shares.append(share)
    return torch.stack(shares, dim=1)
    # END SOLUTION


# %%
check("head_gradients", head_gradients)

# %% [markdown]
# ## Task 5: the diversity loss
# *10 minutes, medium*
#
# Heads that rely on the same feature have parallel gradients. Let $c_{n,i,j}$ be the cosine between
# $\nabla x_i$ and $\nabla x_j$ at token $n$, two vectors of D numbers (Eq. 5). Then (Eq. 6)
#
# $$L_\mathrm{Div} = \frac{1}{N} \sum_{i \ne j} \sum_n c_{n,i,j}^2$$
#
# Return its mean over the images. Both $(i, j)$ and $(j, i)$ count. A gradient of length zero
# must not give NaN.
#
# <details><summary>Hint</summary>
#
# After `F.normalize`, a cosine is a dot product. Build all of them as (B, N, H, H).
# </details>


# %%
def diversity_loss(grads: Tensor) -> Tensor:
    """(B, H, N, D) to a tensor of one number."""
    # BEGIN SOLUTION
    units = F.normalize(grads, dim=3).transpose(1, 2)  # (B, N, H, D)
    cosines = units @ units.mT  # (B, N, H, H)
    other_heads = 1 - torch.eye(grads.shape[1])
    return (cosines.square() * other_heads).sum(dim=(2, 3)).mean()
    # END SOLUTION


# %%
check("diversity_loss", diversity_loss)

# %% [markdown]
# ## Task 6: the training step
# *6 minutes, medium*
#
# Plain training is called **ERM** (empirical risk minimisation), and its loss is the mean
# cross-entropy. **Div** adds your loss with a weight $\lambda$, here `lam` (Eq. 7):
#
# $$L = L_\mathrm{ERM} + \lambda L_\mathrm{Div}$$
#
# Take one optimiser step on $L$. Call `model.inside`, `head_gradients` and `diversity_loss`. The
# check lends you right versions of the last two, so you can pass before you finish tasks 4 and 5.
#
# <details><summary>Hint</summary>
#
# `backward()` adds to the gradients that are already there.
# </details>


# %%
def training_step(
    model: TinyViT, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor, lam: float
) -> None:
    """Change the model's weights once."""
    # BEGIN SOLUTION
    logits, heads, x = model.inside(images)
    l_div = diversity_loss(head_gradients(logits, heads, x))
    loss = F.cross_entropy(logits, labels) + lam * l_div
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    # END SOLUTION


# %%
check("training_step", training_step)

# %% [markdown]
# ## Task 7: choose a head
# *6 minutes, easy*
#
# The paper's **Sel** keeps the one head that, alone, is the most accurate on labelled OOD images.
# Afterwards we report that head's accuracy on `dataset.test`. Which split should choose it?
#
# | split | the shortcut |
# |---|---|
# | `dataset.train`, `dataset.id_test` | holds |
# | `dataset.val`, `dataset.test` | is broken |
#
# A split's images are `split.batch(slice(None))` and its labels `split.labels`. There are
# `model.H` heads, and `model(images, keep=[i])` gives the logits of head `i` alone.


# %%
def select_head(model: TinyViT, dataset: data.Dataset) -> int:
    """The number of the head to keep."""
    # BEGIN SOLUTION
    images, labels = dataset.val.batch(slice(None)), dataset.val.labels
    correct = [(model(images, keep=[i]).argmax(dim=1) == labels).sum() for i in range(model.H)]
    return int(torch.stack(correct).argmax())
    # END SOLUTION


# %%
check("select_head", select_head)

# %% [markdown]
# ## Task 8: a shortcut of your own
# *8 minutes, medium*
#
# You get the images with their bars removed: the upper 24 rows are black. Give each a **cue**, 0
# or 1, that equals its label with probability `correlation` and is the opposite otherwise. Then
# show the cue in the image in any way you like: a tint, a dot, a frame, stripes, noise. Keep the
# pixels between 0 and 1, and the ring or cross visible where it is.
#
# <details><summary>Hint</summary>
#
# `torch.rand(n) < correlation` says where to copy the label. `images[cues == 1, 0]` is the red
# channel of the images whose cue is 1.
# </details>


# %%
def add_shortcut(images: Tensor, labels: Tensor, correlation: float) -> tuple[Tensor, Tensor]:
    """Images (n, 3, 48, 24) and labels (n,) to marked images of that shape and cues (n,)."""
    # BEGIN SOLUTION
    agrees = torch.rand(len(labels)) < correlation
    cues = torch.where(agrees, labels, 1 - labels)
    marked = images.clone()
    marked[cues == 0, 0, 8:16, 8:16] = 1  # a red square
    marked[cues == 1, 1, 8:16, 8:16] = 1  # a green one
    return marked, cues
    # END SOLUTION


# %%
check("add_shortcut", add_shortcut)

# %% [markdown]
# ## Train it, and draw Figure 2
#
# Your functions now train two models from the same first weights, without and with
# $L_\mathrm{Div}$. The paper's Figure 2 scores each head alone on OOD images: how often does it
# name the real cue, and how often the shortcut? 50% is chance. Training takes about a minute.
#
# **Guess first:** which matters more, the loss or the choice of a head?

# %%
config = diversevit.configure(epochs=8, batch_size=100)  # the rest is the project's recipe


def train(split: data.Split, lam: float, seed: int) -> TinyViT:
    torch.manual_seed(seed)
    model = TinyViT()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=config.decay)
    batches = [
        batch
        for _ in range(config.epochs)
        for batch in torch.randperm(len(split)).split(config.batch_size)
    ]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, config.lr, len(batches))
    for batch in batches:
        training_step(model, optimizer, split.batch(batch), split.labels[batch], lam)
        schedule.step()
    return model.eval()


def accuracy(model: TinyViT, split: data.Split, keep: list[int] | None = None) -> float:
    return split.accuracy(model(split.batch(slice(None)), keep))


def figure_2(dataset: data.Dataset, seed: int = 0, lam: float = config.lam) -> None:
    val, test = dataset.val, dataset.test
    assert val.spurious is not None
    by_shortcut = data.Split(val.inputs, labels=val.spurious)
    _, axes = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
    for axis, name, weight in zip(axes, ("ERM", "Div"), (0, lam), strict=True):
        model = train(dataset.train, weight, seed)
        with torch.no_grad():
            best = int(torch.as_tensor(select_head(model, dataset)))
            print(f"{name}, OOD test accuracy: {accuracy(model, test):.1f}% with all heads,")
            print(f"    {accuracy(model, test, [best]):.1f}% with head {best} alone")
            heads = [
                {
                    "val_robust": accuracy(model, val, [i]),
                    "val_spurious": accuracy(model, by_shortcut, [i]),
                }
                for i in range(model.H)
            ]
        diversevit.draw_heads(axis, heads, name)
    plt.show()


# %% training
if ready(globals(), tasks=7):
    figure_2(shapes)

# %% [markdown]
# Look for heads that follow the shortcut and heads that follow the real cue, in both models. Then
# compare two differences: all heads against the chosen one, and ERM against Div. One seed cannot
# rank ERM and Div: either may lead by ten points, so try `figure_2(shapes, seed=1)` too. Over many
# seeds of the project's own model, pruning helps here and $L_\mathrm{Div}$ does not. Task 9 is
# about why.
#
# Now the same with your shortcut. Does the model fall for it? If every head does, with or without
# $L_\mathrm{Div}$, pruning has nothing to save: then try a fainter mark, or a lower correlation.


# %% training
def with_my_shortcut(split: data.Split, correlation: float) -> data.Split:
    images = split.batch(slice(None)).contiguous()
    images[:, :, :24] = 0
    marked, cues = add_shortcut(images, split.labels.clone(), correlation)
    return data.Split(torch.as_tensor(marked), split.labels, torch.as_tensor(cues).long())


if ready(globals()):
    mine = data.Dataset(
        source="shapes (synthetic) with my shortcut",
        digest="",
        classes=shapes.classes,
        attributes=["cue 0", "cue 1"],
        suggests=[0, 1],
        train=with_my_shortcut(shapes.train, 0.9),
        val=with_my_shortcut(shapes.val, 0.5),
        test=with_my_shortcut(shapes.test, 0.5),
    )
    show(mine.train)
    figure_2(mine)

# %% [markdown]
# ## Open task 9: a loss that bites
# *20 minutes, hard. This loss is the project's own, not the paper's.*
#
# Eq. 6 asks for right angles among all D channels, but real images differ along few directions. Two
# heads can read the same cue there, and differ only where no image ever goes. So compare the heads
# by how they respond to real images. For each of M images, with $x$ detached:
#
# $$u_m = x_m - (\text{the mean of } x \text{ over the images of } m\text{'s class})$$
#
# $$r_{i,m} = \sum_{n,D} \nabla x_i \odot u_m$$
#
# $r_{i,m}$ says how far head $i$'s score moves along $u_m$. The class mean is taken out because two
# good cues must agree about the class. Return the mean of $\cos(r_i, r_j)^2$, a cosine of two
# vectors of M numbers, over the B images of `grads` and the pairs $i \ne j$.
#
# <details><summary>Hint</summary>
#
# `labels[:, None] == labels` says which images share a class. `torch.einsum` can make r, (B, H, M).
# </details>


# %%
def on_data_loss(grads: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    """Gradients (B, H, N, D), and M images' x (M, N, D) and labels (M,), to one number."""
    # BEGIN SOLUTION
    H, x = grads.shape[1], x.detach()
    same_class = (labels[:, None] == labels).float()  # (M, M)
    u = x - torch.einsum("MK,KND->MND", same_class / same_class.sum(1, keepdim=True), x)
    r = torch.einsum("BHND,MND->BHM", grads, u)
    units = F.normalize(r, dim=2)
    squares = (units @ units.mT).square() * (1 - torch.eye(H).to(r))  # (B, H, H)
    return squares.sum(dim=(1, 2)).mean() / (H * (H - 1))
    # END SOLUTION


# %%
check("on_data_loss", on_data_loss)

# %% [markdown]
# ## Open task 10: invent a loss
# *As long as you like. There is no check: the experiment is the judge.*
#
# Write a penalty that should make the heads read different cues. `grads` is (B, H, N, D), and
# `batch` holds `.x`, `.labels`, `.heads` and `.attention` (images, H, N). Some starts: make the
# heads attend to different patches; make their outputs uncorrelated; weight Eq. 6 by the gradients'
# lengths. Write down first what you expect.


# %%
def my_loss(grads: Tensor, batch: diversevit.Batch) -> Tensor:
    """One number, which training lowers."""
    # BEGIN SOLUTION
    shared = batch.attention @ batch.attention.mT  # how much two heads attend to the same tokens
    return shared.triu(diagonal=1).sum(dim=(1, 2)).mean()
    # END SOLUTION


# %% [markdown]
# The project's own ViT now trains with ERM, with your task 9 and with your idea, from the same
# seeds, under a shortcut that holds in 99% of the training images. Each seed takes about half a
# minute. Read the rows with Sel: the brackets hold the 95% interval of the gain over ERM, and if
# that includes zero, these seeds cannot tell the gain from luck. Three seeds seldom can. `shapes`
# draws new images for each seed, so try your ideas on seeds from 100 up, and keep seeds 0 to 9 for
# one last run.

# %% training
experiment = diversevit.configure(preset="strong", loss="none", seed=100, seeds=3)
penalties = {}
if diversevit.exercises().judge("on_data_loss", on_data_loss).status == "passed":
    penalties["task 9"] = diversevit.Loss(
        lambda grads, batch: on_data_loss(grads, batch.x, batch.labels), lam=experiment.lam_on_data
    )
if "NotImplementedError" not in my_loss.__code__.co_names:
    penalties["mine"] = diversevit.Loss(my_loss, lam=1.0)
if penalties:
    print(diversevit.table(diversevit.run(experiment, losses=penalties)))
else:
    print("This cell waits for: on_data_loss or my_loss.")
