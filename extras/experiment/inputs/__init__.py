"""Users' folders, tensors and weights, as a `Dataset` or a `ViT`."""
