"""The runs behind the manual's figures: `python -m extras.studies --help`."""
