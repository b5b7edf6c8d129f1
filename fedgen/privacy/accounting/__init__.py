"""From what was done to private data (`events`) to its ε (`composition`)."""
