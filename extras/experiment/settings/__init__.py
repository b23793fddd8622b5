"""Flags and presets, read once on the way in."""
