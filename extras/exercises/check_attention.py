"""The checks of tasks 1 to 3: patches, one head, pruning."""

import torch

from .feedback import Answer, Mistake, compare, require_graph, shaped


def check_patches(patches: Answer) -> None:
    for B, C, rows, columns, size in ((2, 3, 3, 2, 4), (5, 2, 3, 4, 3)):
        shape = (B, C, rows * size, columns * size)
        # All pixels differ, so that each can be traced to where it came from.
        images = torch.randperm(B * C * rows * columns * size**2).float().view(shape)
        axes = {"images": B, "patches": rows * columns, "values in a patch": C * size**2}
        given = shaped(patches(images.clone().requires_grad_(), size), axes)

        squares = images.unfold(2, size, size).unfold(3, size, size)  # (B, C, rows, columns, ...)
        by_rows = squares.permute(0, 2, 3, 1, 4, 5).reshape(given.shape)
        by_columns = squares.permute(0, 3, 2, 1, 4, 5).reshape(given.shape)
        # A linear map follows, so any order inside a patch will do if all patches share it.
        values, order = given.detach().float().sort(dim=2)
        right_values, right_order = by_rows.sort(dim=2)
        mistakes = {
            "Your patches run down the columns. List them row by row.": by_columns.sort().values,
            "A reshape alone cuts strips, not squares. Split height and width into two axes "
            "each, and permute before you flatten.": images.view(given.shape).sort().values,
        }
        compare(values, right_values, mistakes, "Patch 0 is images[:, :, :size, :size].")
        places = order.gather(2, right_order.argsort(dim=2))
        if not (places == places[0, 0]).all():
            raise Mistake("The values inside a patch must come in the same order in every patch.")
        require_graph(given)


def check_attention_head(attention_head: Answer) -> None:
    for B, N, D, d in ((2, 5, 12, 3), (3, 7, 10, 6)):
        x = torch.randn(B, N, D)
        weights = [torch.randn(D, d) / D**0.5 for _ in range(3)]
        result = attention_head(x.clone().requires_grad_(), *(w.clone() for w in weights))
        axes = {"images": B, "tokens": N, "head channels": d}
        given = shaped(result, axes, others={"channels": D})

        q, k, v = (x @ w for w in weights)
        dots = q @ k.mT  # (B, queries, keys)
        scores = dots / d**0.5
        mistakes = {
            "The scores are not divided by √d.": dots.softmax(2) @ v,
            "You divide by d. Divide by its square root.": (dots / d).softmax(2) @ v,
            "You divide by √D. Use d, the width of one head.": (dots / D**0.5).softmax(2) @ v,
            "The softmax runs over the wrong axis: each query's weights on the keys must sum "
            "to 1.": scores.softmax(1) @ v,
            "The softmax runs over the images. It must run over the keys.": scores.softmax(0) @ v,
            "The softmax is missing.": scores @ v,
            "Queries and keys are swapped: the scores are Q Kᵀ.": scores.mT.softmax(2) @ v,
            "Divide by √d before the softmax, not after it.": dots.softmax(2) @ v / d**0.5,
        }
        compare(given, scores.softmax(2) @ v, mistakes, "Go through Eq. 1 from the inside out.")
        require_graph(given)


def check_prune(prune: Answer) -> None:
    for B, H, d, kept in ((4, 5, 7, 2), (2, 4, 6, 1), (5, 3, 8, 3)):
        heads, keep = torch.randn(B, H, d), torch.randperm(H)[:kept].tolist()
        handed = heads.clone().requires_grad_().clone()  # not a leaf, as inside a model
        axes = {"images": B, "heads": H, "head channels": d}
        given = shaped(prune(handed, list(keep)), axes, others={"kept heads": kept})
        if not handed.equal(heads):
            raise Mistake("You changed `heads` in place, and the caller still needs it.")

        zeroed = heads * torch.tensor([[i in keep] for i in range(H)])
        mistakes = {
            "The rescale is forgotten: multiply the kept heads by H / kept.": zeroed,
            "The rescale is upside down: it is H / kept.": zeroed * kept / H,
            "The rescale is rounded down: divide with /, not //.": zeroed * (H // kept),
            "The other heads are not zeroed.": heads * H / kept,
            "You zero the heads in `keep`. Zero the others.": (heads - zeroed) * H / kept,
        }
        compare(given, zeroed * H / kept, mistakes, "Zero the dropped heads, and scale the rest.")
        require_graph(given)
