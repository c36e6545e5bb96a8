"""Weights, resampling, noise and batching for any population of particles."""
