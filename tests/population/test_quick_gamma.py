import jax
import numpy as np
from scipy import stats

from probjax_ais.population.quick_gamma import with_quick_gamma

SHAPES = np.array([0.05, 0.7, 1.0, 3.0, 500.0])


def test_the_draws_keep_their_law_and_stay_independent(precision):
    def sample(key):
        first, second = jax.random.split(key)
        mapped = jax.vmap(jax.random.beta, (0, 0, None))(jax.random.split(second, 5), SHAPES, 2.0)
        return jax.random.loggamma(first, SHAPES), mapped

    quick, keys = with_quick_gamma(sample), jax.random.split(jax.random.key(0), 20_000)
    assert "random_gamma" in str(jax.make_jaxpr(sample)(keys[0]))
    assert "random_gamma" not in str(jax.make_jaxpr(quick)(keys[0]))
    logs, shares = (np.asarray(x, float) for x in jax.jit(jax.vmap(quick))(keys))
    uniforms = np.hstack(
        [stats.loggamma.cdf(logs, SHAPES), stats.beta.cdf(shares, SHAPES, 2)[:, 1:]]
    )
    assert min(stats.kstest(x, "uniform").pvalue for x in uniforms.T) > 1e-4
    np.testing.assert_allclose(np.corrcoef(uniforms.T), np.eye(9), atol=0.03)
