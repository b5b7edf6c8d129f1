"""The protocol's definition, and the code that `make stubs` generates from it."""
