"""Each kind of reference is chosen where it should be, is normalised, and knows its gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal, norm

from probjax_ais._jax.arrays import on_host
from probjax_ais.population.noise import Noise
from probjax_ais.references.fitting import fit_reference
from probjax_ais.references.hierarchy import fit_basis
from probjax_ais.references.pool import Pool

ROOT = np.array([[1.0, 0, 0], [0.09, 0.01, 0], [-30, 5, 20]])
WORDS = np.uint32([1, 2])


def two_modes(x):
    return jnp.logaddexp(norm.logpdf(x, 3, 0.5).sum(), norm.logpdf(x, -3, 0.5).sum()) - np.log(2)


def wells(x):
    return jnp.sum(jnp.logaddexp(norm.logpdf(x, 2, 0.4), norm.logpdf(x, -2, 0.4)) - np.log(2))


# A size, a map from normal draws z and signs s to the target's, and its normalised log density.
TARGETS = {
    "gaussian": (
        3,
        lambda z, s: 1 + ROOT @ z,
        lambda x: multivariate_normal.logpdf(x, np.ones(3), ROOT @ ROOT.T),
    ),
    "funnel": (
        3,
        lambda z, s: np.vstack([2 * z[:1], z[1:] * np.exp(z[0])]),
        lambda x: norm.logpdf(x[0], 0, 2) + norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum(),
    ),
    "hierarchy": (
        6,
        lambda z, s: np.vstack([z[:2], z[1] + np.exp(2 * z[0]) * z[2:]]),
        lambda x: norm.logpdf(x[:2]).sum() + norm.logpdf(x[2:], x[1], jnp.exp(2 * x[0])).sum(),
    ),
    "banana": (
        2,
        lambda z, s: np.vstack([z[0], z[0] ** 2 + 0.1 * z[1]]),
        lambda x: norm.logpdf(x[0]) + norm.logpdf(x[1], x[0] ** 2, 0.1),
    ),
    "two modes": (3, lambda z, s: np.where(s[0] > 0, 3 + 0.5 * z, -3 + 0.5 * z), two_modes),
    "wells": (8, lambda z, s: 2 * s + 0.4 * z, wells),
}


def pool_of(name):
    (size, transform, logdensity), rng = TARGETS[name], np.random.default_rng(0)
    columns = transform(rng.normal(size=(size, 1536)), rng.choice([-1, 1], (size, 1536)))
    both = jax.jit(jax.vmap(jax.value_and_grad(logdensity), 1, (0, 1)))(columns)
    return Pool(*jax.device_get((jnp.asarray(columns), *both)))


@pytest.mark.parametrize("name", TARGETS)
def test_the_fit_is_of_the_right_kind_and_gives_the_right_mass(name, precision):
    pool = pool_of(name)
    with on_host():
        reference = fit_reference(pool).reference
        draws = reference.draw(Noise.of(WORDS, 20_000))
        logdensities = reference.evaluate(draws)[0]
        assert reference.coupling.is_active == (name == "banana")
        assert reference.hierarchy.is_active == (name in ("funnel", "hierarchy"))
    assert reference.mixture.num_parts == {"two modes": 2, "wells": 0}.get(name, 1)
    weights = np.exp(jax.jit(jax.vmap(TARGETS[name][2], 1))(draws) - logdensities)
    stderr = weights.std() / np.sqrt(len(weights))
    assert abs(weights.mean() - 1) < 5 * stderr + 1e-4 < 0.03


@pytest.mark.parametrize("name", ["hierarchy", "banana", "two modes", "wells"])
def test_the_gradient_is_that_of_the_density_and_jax_agrees_with_numpy(name):
    with jax.enable_x64():
        pool = pool_of(name)
        with on_host():
            reference, columns = fit_reference(pool).reference, pool.columns[:, :50]
            values, gradients = reference.evaluate(columns)
            for row, step in enumerate(1e-6 * np.eye(len(columns))[..., None]):
                ahead, behind = (reference.evaluate(columns + x)[0] for x in (step, -step))
                np.testing.assert_allclose(gradients[row], (ahead - behind) / 2e-6, 1e-4, 1e-5)
        compiled = jax.jit(type(reference).evaluate)(reference, columns)
    for found, expected in zip(compiled, (values, gradients), strict=True):
        np.testing.assert_allclose(found, expected, 1e-9, 1e-9)


def test_a_pool_that_does_not_vary_raises_nothing_on_the_host():
    pool = Pool(np.ones((2, 64), "f4"), np.zeros(64, "f4"), np.zeros((2, 64), "f4"))
    with on_host():
        assert not np.isnan(fit_reference(pool).loss)


def test_a_basis_inverts_and_knows_its_volume_whatever_the_pool():
    rng, num_sound = np.random.default_rng(0), 0
    for _ in range(40):
        columns = rng.normal(size=(4, 1024)).astype("f4")
        power = np.exp(0.1 * columns[0])
        precisions = 1 + rng.uniform(-4, 4, (4, 1)) * (power - 1)
        pool = Pool(columns, 0 * power, (-precisions * columns).astype("f4"))
        with on_host():
            rates = np.float32([[0], [0.1], [0.1], [0.1]])
            _, root, inverse, log_volume = fit_basis(pool, np.zeros((4, 1), "i4"), rates)[
                0
            ].gaussian
        if np.isfinite(log_volume):
            num_sound += 1
            np.testing.assert_allclose(inverse @ root, np.eye(4), atol=1e-3)
            assert abs(np.linalg.slogdet(root)[1] - log_volume) < 1e-3
    assert num_sound > 20
