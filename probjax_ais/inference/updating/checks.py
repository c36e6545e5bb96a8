"""Whether `update` was given the model that a result was fitted to."""

from typing import Any

import jax
import numpy as np

from probjax_ais._jax.arrays import xp
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status, first_failure
from probjax_ais.densities.batch import Rows
from probjax_ais.inference import prior_check
from probjax_ais.inference.model import Model
from probjax_ais.inference.result import Inference
from probjax_ais.population import particles as population

# Near a pole of the prior, rounding changes the density of a few draws beyond any slack.
_MAX_SHARE_ROUNDED = 0.02


def terms_at(model: Model, particles: PyTree, anchor: PyTree, has_likelihood: bool = True) -> Any:
    """Return the log prior and the log-likelihood."""
    batch = Rows(particles, model.profile.batch_size)
    return model.evaluate(batch, anchor, has_likelihood).values


def check_model(key: jax.Array, result: Inference, old: Model, anchor: PyTree) -> jax.Array:
    """Return a status for whether `old` is the model that the result was fitted to."""

    def differs(found: jax.Array, stored: jax.Array, slack: float) -> jax.Array:
        rounding = 64 * np.finfo(np.float32).eps * xp.abs(stored)
        return ~((found == stored) | (xp.abs(found - stored) <= slack + rounding))

    draws, stored = result.traits.prior_draws, result.traits.prior_logdensities
    is_other_prior: Any = False
    if stored is not None:
        changed = differs(terms_at(old, draws, anchor, False)[0], stored, 1e-3)
        is_other_prior = xp.mean(changed) > _MAX_SHARE_ROUNDED
    # A prior may also have gained mass where no draw lies.
    if population.is_real(draws) and population.num_coordinates(anchor):
        drifts = prior_check.count_drifts(key, old, anchor, draws, None)
        is_other_prior |= xp.max(prior_check.scores_of(drifts)) > prior_check.MAX_SCORE
    changed = differs(terms_at(old, result.particles, anchor)[1], result.loglikelihoods, 0.01)
    is_other_likelihood = xp.mean(changed) > _MAX_SHARE_ROUNDED
    return first_failure(
        {Status.OTHER_PRIOR: is_other_prior, Status.OTHER_LIKELIHOOD: is_other_likelihood}
    )
