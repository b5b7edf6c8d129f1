"""Flower grids: the ways in which a ServerApp's messages reach the sites."""
