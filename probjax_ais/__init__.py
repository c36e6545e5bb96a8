"""Annealed importance sampling and sequential Monte Carlo on JAX."""

import lazy_loader

# Each name in the stub beside this file is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
