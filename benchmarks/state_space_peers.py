"""The filters that ours are compared with."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.state_space_models import Case

# Maps a seed to a log-likelihood.
type Estimator = Callable[[int], Any]


def _functions(case: Case) -> tuple[Any, Any, Any]:
    initial, transition, observation = (x.unpack() for x in vars(case.model).values())
    return (
        lambda key: initial(None).sample(key),
        lambda key, x: transition(None, x, None).sample(key),
        lambda x, y: observation(None, x, None).log_prob(y).sum(),
    )


def plain(case: Case, size: int) -> Estimator:
    """A bootstrap filter by hand, which draws all its noise at once and resamples below half."""
    first, _, loglikelihood = _functions(case)
    transition, even = case.model.transition.unpack(), jnp.full(size, -np.log(size))

    def step(carry: Any, row: Any) -> Any:
        (x, logs), (one, other) = carry, jax.random.split(row[0])
        logs = logs + jax.vmap(loglikelihood, (0, None))(x, row[1])
        gain = jax.nn.logsumexp(logs)
        weights = jnp.exp(logs - gain)

        def resample() -> Any:
            ends = jnp.ceil(size * jnp.cumsum(weights) - jax.random.uniform(one)).astype(int)
            return x[jnp.cumsum(jnp.zeros(size, int).at[ends[:-1]].add(1))], even

        x, logs = jax.lax.cond(size * jnp.sum(weights**2) > 2, resample, lambda: (x, logs - gain))
        place = jax.vmap(lambda x, z: transition(None, x, None).broadcast().place(z))
        return (place(x, jax.random.normal(other, x.shape)), logs), gain

    @jax.jit
    def estimate(seed: int) -> jax.Array:
        one, other = jax.random.split(jax.random.key(seed))
        rows = jax.random.split(one, len(case.observations)), case.observations
        return jax.lax.scan(step, (jax.vmap(first)(jax.random.split(other, size)), even), rows)[
            1
        ].sum()

    return estimate


def cuthbert(case: Case, size: int) -> Estimator:
    from cuthbert import filter
    from cuthbert.smc.particle_filter import build_filter
    from cuthbertlib.resampling import adaptive, systematic

    first, move, loglikelihood = _functions(case)
    built = build_filter(
        first,
        lambda key, x, row: jnp.where(row[0] == 0, x, move(key, x)),
        lambda _, x, row: loglikelihood(x, row[1]),
        size,
        adaptive.ess_decorator(systematic.resampling, 0.5),
    )

    @jax.jit
    def estimate(seed: int) -> jax.Array:
        one, other = jax.random.split(jax.random.key(seed))
        rows = jnp.arange(len(case.observations)), jnp.asarray(case.observations)
        return filter(built, rows, built.init_prepare(key=one), key=other).log_normalizing_constant[
            -1
        ]

    return estimate


def particles(name: str, case: Case, size: int, kind: str) -> Estimator:
    """`kind` is Bootstrap or GuidedPF, which is guided by its own proposals; with SQMC or not."""
    import particles as package
    from particles import distributions as laws
    from particles import state_space_models as models

    class Thalamus(models.StateSpaceModel):
        def PX0(self) -> Any:
            return laws.Normal()

        def PX(self, time: int, x: np.ndarray) -> Any:
            return laws.Normal(0.99 * x, 0.11**0.5)

        def PY(self, time: int, _: np.ndarray, x: np.ndarray) -> Any:
            return laws.Binomial(50, 1 / (1 + np.exp(-x)))

    model, data = {
        "thalamus": lambda: (Thalamus(), case.observations[:, 0]),
        "exchange rates": lambda: (models.StochVol(), case.observations),
        "nutria": lambda: (models.ThetaLogistic(), case.observations),
    }[name]()

    def estimate(seed: int) -> float:
        np.random.seed(seed)
        chosen = getattr(models, kind.split()[0])(ssm=model, data=data)
        run = package.SMC(fk=chosen, N=size, qmc="SQMC" in kind, collect="off")
        run.run()
        return run.logLt

    return estimate
