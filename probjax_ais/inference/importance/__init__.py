"""Adaptive importance sampling in NumPy, for likelihoods that are dear and have no gradient."""
