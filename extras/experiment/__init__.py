"""The tool around the paper's two files. Programs reach it through `diversevit` and its `data`.

the way in     config (settings, presets), cli (the commands), terminal
the run        run, training, losses, selection, fast, devices
its files      store, models, pretrained
what it shows  table, plots, page, diagram
users' data    datasets, tensors, folders, listing, images
"""
