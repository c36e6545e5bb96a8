"""What `prior` and `from_numpyro` know of NumPyro's distributions, without importing NumPyro."""

import copy
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from probjax_ais.core.checks import is_traced

# Each entry of a bounded site may round to an edge, so the chances of many add up.
_MAX_BOUNDED_ENTRIES = 32


def map_layers(change: Callable[[Any], Any], node: Any) -> Any:
    """Apply `change` to each of NumPyro's distributions in `node`, and edit none in place.

    Not `jax.tree.map`, which drops every attribute that a class has not declared.
    """
    if type(node) in (list, tuple):
        parts = [map_layers(change, part) for part in node]
        return node if all(a is b for a, b in zip(node, parts, strict=True)) else type(node)(parts)
    numpyro = sys.modules.get("numpyro.distributions")
    if numpyro is None or not isinstance(node, numpyro.Distribution):
        return node
    fields = vars(node)
    changed = {x: new for x, old in fields.items() if (new := map_layers(change, old)) is not old}
    if changed:
        node = copy.copy(node)
        vars(node).update(changed)
    return change(node)


def with_validation(distribution: Any) -> Any:
    """Undo what a trip through `scan`, `cond` or `jit` does to NumPyro's default validation.

    It comes back as None, and then `log_prob` is finite outside the support.
    """

    def restore(layer: Any) -> Any:
        if layer._validate_args is None:
            layer = copy.copy(layer)
            del layer._validate_args
        return layer

    return map_layers(restore, distribution)


def unwrapped(distribution: Any) -> Any:
    """Return the distribution inside any `expand`, `to_event` and `mask`."""
    while family(distribution) in ("ExpandedDistribution", "Independent", "MaskedDistribution"):
        distribution = distribution.base_dist
    return distribution


def is_ordinary(distribution: Any) -> bool:
    """Whether its parameters show that float32 resolves its draws, so none need be compiled."""
    base = unwrapped(distribution)
    if (test := _ORDINARY.get(family(base))) is None:
        return False
    parameters = base.get_args()
    if family(base) == "LeftTruncatedDistribution" and family(base.base_dist) == "Normal":
        parameters = {"low": base.low, **base.base_dist.get_args()}
    is_bounded = family(base) in ("Beta", "Uniform")
    if is_traced(parameters) or (
        is_bounded and math.prod(distribution.shape()) > _MAX_BOUNDED_ENTRIES
    ):
        return False
    return bool(np.all(test(**{name: np.asarray(x, float) for name, x in parameters.items()})))


def is_normalised(distribution: Any) -> bool:
    """Whether its density is known to be that of its draws, over the whole of its support."""
    base = unwrapped(distribution)
    return family(base) in _NORMALISED and "support" not in vars(base)


def family(distribution: Any) -> str:
    """Return the name of one of NumPyro's own classes, and "" for any other."""
    kind = type(distribution)
    return kind.__name__ if kind.__module__.startswith("numpyro.distributions.") else ""


def _within(low: float, value: np.ndarray, high: float) -> np.ndarray:
    return (low <= value) & (value <= high)


def _is_scale(scale: np.ndarray) -> np.ndarray:
    return _within(1e-10, scale, 1e10)


def _is_wide(loc: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return _is_scale(scale) & (np.abs(loc) <= 100 * scale)


def _is_shape(concentration: np.ndarray) -> np.ndarray:
    return _within(0.5, concentration, 1e4)


_ORDINARY: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys(("Normal", "Cauchy", "Laplace", "Logistic"), _is_wide),
    **dict.fromkeys(("HalfNormal", "HalfCauchy"), _is_scale),
    **dict.fromkeys(
        ("Gamma", "InverseGamma"),
        lambda concentration, rate: _is_shape(concentration) & _is_scale(rate),
    ),
    "Exponential": lambda rate: _is_scale(rate),
    "LogNormal": lambda loc, scale: _within(-20, loc, 20) & _within(0.01, scale, 5),
    "Uniform": lambda low, high: _is_wide(10 * low, high - low),
    "Beta": lambda **both: (
        _within(1, both["concentration0"], 20) & _within(1, both["concentration1"], 20)
    ),
    "Dirichlet": _is_shape,
    "LKJCholesky": lambda concentration: _within(1, concentration, 1e4),
    "LeftTruncatedDistribution": lambda low=np.nan, loc=np.nan, scale=np.nan: (
        _is_wide(loc, scale) & _is_wide(low, scale) & (low < loc + 3 * scale)
    ),
}
_NORMALISED = frozenset(
    """BernoulliLogits BernoulliProbs Beta BinomialLogits BinomialProbs CategoricalLogits
    CategoricalProbs Cauchy Dirichlet DiscreteUniform Exponential Gamma GaussianRandomWalk
    HalfCauchy HalfNormal InverseGamma LKJCholesky Laplace LeftTruncatedDistribution LogNormal
    Logistic MultivariateNormal Normal StudentT TwoSidedTruncatedDistribution Uniform""".split()  # noqa: SIM905
)
