"""MCMC moves, for single chains and for whole populations."""
