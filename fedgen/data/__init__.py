"""Images from any source as one in-memory set, and its division among clients."""
