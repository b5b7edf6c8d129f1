# A ridge head on noised moments of scattering features.
strategy: statistics
