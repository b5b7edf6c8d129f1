"""Suites of runs: a grid of cells, computed in parallel, and the tables and plots that compare them."""
