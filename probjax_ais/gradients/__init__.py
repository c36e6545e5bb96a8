"""Gradients that are right: of log Z in hyperparameters, and of a lower bound on it."""
