"""An empirical check of the guarantee. No release depends on it."""
