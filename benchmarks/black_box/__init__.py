"""Likelihoods in NumPy and SciPy, on which the cost is the number of calls."""
