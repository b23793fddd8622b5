"""Experiments over many settings and seeds: `python -m extras.studies --help`."""

from typing import Any

Record = dict[str, Any]  # a study's settings, or one of its stored runs
