"""Models on simulated data that were first run after all tuning."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, plate, sample

from benchmarks.everyday.case import Case


def ordinal() -> Case:
    """800 ratings from 1 to 5 by 30 raters, with cut points that a factor makes proper."""

    def model(rater: Any, x: Any, y: Any) -> None:
        cuts = sample("cuts", dist.ImproperUniform(dist.constraints.ordered_vector, (), (4,)))
        factor("cuts_prior", dist.Normal(0, 3).log_prob(cuts).sum() + np.log(24))
        slope, scale = sample("slope", dist.Normal(0, 2)), sample("scale", dist.HalfNormal(1))
        with plate("raters", 30):
            bias = sample("bias", dist.Normal(0, scale))
        sample("y", dist.OrderedLogistic(slope * x + bias[rater], cuts), obs=y)

    rng = np.random.default_rng(10)
    rater, x = rng.integers(30, size=800), rng.normal(size=800)
    scores = 0.8 * x + rng.normal(0, 0.7, 30)[rater] + rng.logistic(size=800)
    return Case(model, (rater, x, np.digitize(scores, [-2, -0.5, 0.7, 2])))


def occupancy() -> Case:
    """Five visits to each of 300 sites, whose true state is a discrete site."""

    def model(x: Any, y: Any) -> None:
        beta = sample("beta", dist.Normal(0, 2).expand([3]).to_event(1))
        detection = sample("detection", dist.Beta(2, 2))
        with plate("sites", len(y)):
            law = dist.Bernoulli(logits=jnp.dot(x, beta))
            is_there = sample("is_there", law, infer={"enumerate": "parallel"})
            sample("y", dist.Binomial(5, jnp.where(is_there, detection, 1e-4)), obs=y)

    rng = np.random.default_rng(11)
    x = np.column_stack([np.ones(300), rng.normal(size=(300, 2))])
    return Case(model, (x, rng.binomial(5, 0.35 * (x @ [0.3, 1, -0.6] > rng.logistic(size=300)))))


def overdispersed() -> Case:
    """1,000 negative binomial counts, in 80 wards within 10 hospitals."""

    def model(ward: Any, x: Any, y: Any) -> None:
        beta = sample("beta", dist.Normal(0, 2).expand([2]).to_event(1))
        scales = sample("scales", dist.HalfNormal(1).expand([2]).to_event(1))
        hospitals = scales[0] * sample("hospitals", dist.Normal().expand([10]).to_event(1))
        wards = scales[1] * sample("wards", dist.Normal().expand([80]).to_event(1))
        mean = jnp.exp(beta[0] + beta[1] * x + hospitals[ward // 8] + wards[ward])
        sample("y", dist.NegativeBinomial2(mean, sample("size", dist.Gamma(2, 0.5))), obs=y)

    rng = np.random.default_rng(12)
    ward, x = rng.integers(80, size=1000), rng.normal(size=1000)
    mean = np.exp(1 + 0.4 * x + rng.normal(0, 0.5, 10)[ward // 8] + rng.normal(0, 0.3, 80)[ward])
    return Case(model, (ward, x, rng.negative_binomial(4, 4 / (4 + mean))))


CASES: dict[str, Callable[[], Case]] = {
    "ordinal": ordinal,
    "occupancy": occupancy,
    "overdispersed": overdispersed,
}
