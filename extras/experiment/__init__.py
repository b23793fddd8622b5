"""The tool around the paper's two files. Programs reach it through `diversevit` and its `data`.

the way in     door, data_door (the names), command, samples (the two commands), settings
the run        run, methods, losses, controls, layers, training, selection, workers, fast, devices
its files      records, results, digests, store, models, export, scoring
what it shows  table, report, attention, diagram, terminal
users' data    datasets, folders, listing, metadata, images, rows, tensors
their weights  pretrained, authors
"""
