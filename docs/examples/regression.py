"""Does a line or a parabola explain the data? Compare their evidence, and read the posterior."""

import jax
import jax.numpy as jnp
from jax.scipy.stats import multivariate_normal, norm
from jax.tree_util import Partial

import probjax_ais as pa

NOISE = 0.3
inputs = jnp.linspace(-1, 1, 40)
outputs = 0.5 - inputs + 0.8 * inputs**2 + NOISE * jax.random.normal(jax.random.key(0), (40,))


def logprior(weights):
    return norm.logpdf(weights).sum()


def loglikelihood(design, weights):
    return norm.logpdf(outputs, design @ weights, NOISE).sum()


@jax.jit
def fit(keys, design):
    """Make one independent run for each key."""
    kernel = pa.smc(logprior, Partial(loglikelihood, design), move=pa.hmc(4), target_ess=0.7)

    def one_run(key):
        draw_key, run_key = jax.random.split(key)
        state = kernel.init(run_key, jax.random.normal(draw_key, (2048, design.shape[1])))
        params, adaptor = kernel.init_params(state), kernel.default_adaptation()
        return pa.run(run_key, kernel, state, params, 100, adaptor=adaptor)

    return jax.vmap(one_run)(keys)


for name, degree in [("line", 1), ("parabola", 2)]:
    design = jnp.vander(inputs, degree + 1, increasing=True)
    results = fit(jax.random.split(jax.random.key(degree), 16), design)
    evidence = pa.summarize_replicates(results.log_evidence, log=True)
    covariance = design @ design.T + NOISE**2 * jnp.eye(len(inputs))
    exact = multivariate_normal.logpdf(outputs, jnp.zeros_like(outputs), covariance)
    print(
        f"{name}: log Z = {evidence.mean:.3f} +- {evidence.standard_error:.3f}, exact {exact:.3f}"
    )
    for power, draws in enumerate(results.state.particles.reshape(-1, degree + 1).T):
        print(f"  weight of x^{power}: {draws.mean():+.2f} +- {draws.std():.2f}")
