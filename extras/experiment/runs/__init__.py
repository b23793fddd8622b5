"""Which models to train, side by side, and what is stored."""
