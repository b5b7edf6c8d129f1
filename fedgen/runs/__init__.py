"""A run and its folder: what is stored, and the server's half from releases to a result."""
