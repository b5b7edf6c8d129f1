"""From an image as it is stored to 8-bit pixels of one size."""
