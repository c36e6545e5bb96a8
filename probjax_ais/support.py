"""Declarations of where parameters live, for `infer(..., support=...)`."""

from probjax_ais.densities.supports import Support, interval, log_scaled, periodic, positive

__all__ = ["Support", "interval", "log_scaled", "periodic", "positive"]
