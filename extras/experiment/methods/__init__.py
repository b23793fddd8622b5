"""Our losses, our rules for choosing heads, and the short cuts."""
