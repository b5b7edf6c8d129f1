"""Frozen pretrained image encoders: their files (`weights`), the network (`model`), and `features`."""
