"""The classifier that a run produces: its networks, their training and their storage."""
