"""Experiments that vary one thing: `python -m extras.studies --help`."""
