"""Resampling schemes, each `(key, log_weights, num_samples) -> indices`."""

from probjax_ais.population.resampling import multinomial, residual, stratified, systematic

__all__ = ["multinomial", "residual", "stratified", "systematic"]
