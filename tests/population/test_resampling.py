import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probjax_ais import resampling
from tests.helpers import KEY, assert_estimates

SCHEMES = [getattr(resampling, name) for name in resampling.__all__]


def offspring(scheme, weights, num_samples, num_runs):
    keys = jax.random.split(KEY, num_runs)
    indices = jax.vmap(lambda key: scheme(key, jnp.log(weights), num_samples))(keys)
    assert indices.shape == (num_runs, num_samples)
    assert (np.diff(indices) >= 0).all()
    return np.asarray((indices[..., None] == np.arange(len(weights))).sum(axis=1))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_mean_counts(scheme, precision):
    counts = offspring(scheme, jnp.array([0.15, 0.35, 0.5]), 10, 20_000)
    assert_estimates(counts[:, :2], [1.5, 3.5], 0.012)
    if scheme is resampling.multinomial:
        assert_estimates((counts - [1.5, 3.5, 5]) ** 2, [1.275, 2.275, 2.5], 0.03)
    else:
        assert (counts[:, 2] == 5).all()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("num_samples", [1, 50])
def test_random_weights(scheme, num_samples):
    rng = np.random.default_rng(num_samples)
    for _ in range(10):
        weights = (
            rng.exponential(size=12) ** 3 * (rng.random(12) < 0.7) * 10 ** rng.uniform(-20, 20)
        )
        expected = num_samples * weights / weights.sum()
        counts = offspring(scheme, weights, num_samples, 2000)
        assert not counts[:, weights == 0].any()
        assert (abs(counts.mean(axis=0) - expected) <= 5 * np.sqrt(expected / 2000) + 1e-3).all()
        if scheme in (resampling.systematic, resampling.residual):
            assert (counts >= np.floor(expected - 1e-4)).all()
        if scheme is resampling.systematic:
            assert (counts <= np.ceil(expected + 1e-4)).all()


@pytest.mark.parametrize(
    "scheme", [resampling.systematic, resampling.stratified, resampling.residual]
)
def test_equal_weights_keep_every_particle(scheme):
    np.testing.assert_array_equal(scheme(KEY, np.full(999, -3.7), 999), np.arange(999))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_seven_million_float32_weights(scheme):
    index = np.arange(7_000_000)
    for live in (index >= 2_000_000, index < 5_000_000, index % 7 < 5):
        drawn = scheme(KEY, np.where(live, 0, -np.inf).astype("float32"), len(index))
        counts = np.bincount(drawn, minlength=len(index))
        assert not counts[~live].any()
        np.testing.assert_allclose(counts[live].reshape(10, -1).mean(axis=1), 1.4, atol=0.01)
        if scheme is resampling.systematic:
            assert set(np.unique(counts[live])) == {1, 2}


def test_many_tiny_weights_keep_their_share():
    log_weights = np.full(1_000_001, np.log(1e-8), "float32")
    log_weights[0] = 0
    drawn = resampling.systematic(KEY, log_weights, 1010)
    assert abs(np.sum(drawn > 0) - 10) <= 1


def test_weights_must_be_a_vector():
    with pytest.raises(ValueError, match=r"log_weights must have shape \(n,\)"):
        resampling.systematic(KEY, jnp.zeros((2, 2)), 4)
