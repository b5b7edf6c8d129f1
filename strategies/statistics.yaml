# A linear discriminant from noised moments, with no generator.
strategy: statistics
