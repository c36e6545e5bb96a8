"""Bayes factors and model probabilities, with their Monte Carlo errors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais.core.checks import check_values, is_traced
from probjax_ais.core.status import Status
from probjax_ais.diagnostics.runs import warn_if_tempered
from probjax_ais.inference.tables import format_table, with_error


class Comparison(NamedTuple):
    """Each field maps a model's name to an array shaped like one result's `log_evidence`.

    Attributes:
        log_bayes_factor: Against the model with the most evidence, whose own is 0.
        log_bayes_factor_stderr: Its standard error.
        probability: The posterior probability of the model.
        probability_stderr: Its standard error, to first order.
    """

    log_bayes_factor: dict[Any, jax.Array]
    log_bayes_factor_stderr: dict[Any, jax.Array]
    probability: dict[Any, jax.Array]
    probability_stderr: dict[Any, jax.Array]

    def __repr__(self) -> str:
        if is_traced(self) or any(map(np.ndim, self.probability.values())):
            return f"Comparison({self._asdict()})"
        rows = [["", "log Bayes factor", "probability"]]
        for name in sorted(self.probability, key=lambda name: -float(self.probability[name])):
            factor, factor_stderr, probability, stderr = (field[name] for field in self)
            rows.append(
                [str(name), with_error(factor, factor_stderr), f"{probability:.3g} +- {stderr:.2g}"]
            )
        return format_table(rows)


def compare(
    results: Mapping[Any, Any], *, prior_odds: Mapping[Any, ArrayLike] | None = None
) -> Comparison:
    """Compare models of the same data by their evidence.

    Args:
        results: Maps names to results of `infer`, or of `run` if they have an error bar. The
            errors count as independent, so give each model its own key.
        prior_odds: Maps the same names to positive numbers. By default they are equal.

    Raises:
        ValueError: If a result has failed. Under a trace, it makes every figure NaN.

    Example:
        >>> from types import SimpleNamespace as Result
        >>> compare({
        ...     "line": Result(log_evidence=-4.0, log_evidence_stderr=0.03, status=Status.OK),
        ...     "curve": Result(log_evidence=-2.0, log_evidence_stderr=0.04, status=Status.OK),
        ... })
               log Bayes factor      probability
        curve    0.000 +- 0.000  0.881 +- 0.0052
        line    -2.000 +- 0.050  0.119 +- 0.0052
    """
    if not isinstance(results, Mapping) or not results:
        raise TypeError(f"results must be a dict from names to results, but got {results!r}.")
    for name, result in results.items():
        _check_result(name, result)
        warn_if_tempered(f"results[{name!r}]", result, stacklevel=2)
    odds = dict.fromkeys(results, 1.0) if prior_odds is None else prior_odds
    if set(odds) != set(results):
        raise ValueError(f"prior_odds names {list(odds)}, but the models are {list(results)}.")
    check_values("prior_odds", list(odds.values()), lambda v: np.isfinite(v) & (v > 0), "positive")

    rows = [(r.log_evidence, r.log_evidence_stderr, odds[name]) for name, r in results.items()]
    columns = _compare(rows)
    return Comparison(*(dict(zip(results, column, strict=True)) for column in columns))


def _check_result(name: Any, result: Any) -> None:
    stderr = getattr(result, "log_evidence_stderr", None)
    if stderr is None:
        raise TypeError(
            f"results[{name!r}] must be a result of infer, but got a {type(result).__name__}."
        )
    if is_traced((result.status, stderr)):
        return
    if failures := [Status(code) for code in np.ravel(result.status) if code != Status.OK]:
        raise ValueError(f"results[{name!r}] failed with {failures[0].name}. {failures[0].message}")
    if np.isnan(stderr).any():
        raise ValueError(f"results[{name!r}] has no error bar. Use infer, or ais.")


@jax.jit
def _compare(rows: list[tuple[Any, Any, Any]]) -> list[list[jax.Array]]:
    logs, stderrs, odds = (jnp.stack(jnp.broadcast_arrays(*x), -1) for x in zip(*rows, strict=True))
    logs = jnp.where(jnp.isnan(stderrs), jnp.nan, logs)
    is_best = jax.nn.one_hot(jnp.argmax(logs, axis=-1), len(rows))
    factors = logs - jnp.max(logs, axis=-1, keepdims=True)
    probabilities = jax.nn.softmax(factors + jnp.log(odds))

    def spread(centre: jax.Array) -> jax.Array:
        """Return the standard error of each log evidence less a weighted mean of them all."""
        slopes = jnp.eye(len(rows)) - centre[..., None, :]
        return jnp.linalg.norm(slopes * stderrs[..., None, :], axis=-1)

    columns = factors, spread(is_best), probabilities, probabilities * spread(probabilities)
    return [list(jnp.moveaxis(column, -1, 0)) for column in columns]
