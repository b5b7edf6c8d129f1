"""The Flower apps, and the grids that carry their messages."""
