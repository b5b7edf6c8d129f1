"""Images from any source as one set, and its division among clients."""
