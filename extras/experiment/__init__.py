"""The tool around the paper's two files. Programs reach it through `diversevit`.

settings/  flags and presets, read once on the way in
inputs/    users' folders, tensors and weights, as a `Dataset` or a `ViT`
methods/   our losses, our rules for choosing heads, and the short cuts
runs/      which models to train, side by side, and what is stored
views/     tables, CSVs, pictures, the page and exports. They only read a run

`api` and `cli` are the ways in. `edits`, `files` and `terminal` serve every room.
"""
