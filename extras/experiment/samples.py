"""`python data.py`: build a data set's cache, and draw samples of each group with their counts."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import data
from extras.experiment import datasets, settings, store, terminal


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    add: Callable[..., object] = parser.add_argument
    for name in ("dataset", "data", "correlation", "seed"):
        option = settings.OPTIONS[name]
        meaning = f"{option.metadata['help']} (default: {option.default})"
        add(settings.flag(name), type=type(option.default), help=meaning)
    add("--out", default="runs", help="the folder for samples.png (default: runs)")
    flags = vars(parser.parse_args(argv))
    path = Path(flags.pop("out")).expanduser() / "samples.png"
    with terminal.plain_errors():
        settings.configure(**flags)  # which refuses those that do not apply
        dataset = datasets.load(**flags)
        print(dataset.source)
        for name in ("train", "val", "test"):
            for group, members in getattr(dataset, name).groups().items():
                print(f"{name:<6}{len(members):>7,}  {dataset.group_name(*group)}")
        store.write_figure(path, data.draw_groups(dataset))
        print(f"Wrote {path}")
