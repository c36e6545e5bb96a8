import jax
import jax.numpy as jnp
import numpy as np
import pytest

import probjax_ais as pa
from tests.helpers import KEY, STAY, normal_prior


@pytest.mark.parametrize("seed", range(5))
def test_population_diagnostics_match_numpy(seed, precision):
    rng = np.random.default_rng(seed)
    table, weights = rng.integers(0, 2, size=(60, 6)), rng.random(60)
    particles = {
        "matrix": table[:, :4].reshape(-1, 2, 2) * 1e-30,
        "flag": table[:, 4] > 0,
        "label": 2**30 + table[:, 5],
        "key": jax.vmap(jax.random.key)(table[:, 0]),
        "empty": np.zeros((60, 0)),
    }
    ancestors = rng.integers(0, 60, 60)
    report = jax.jit(pa.population_diagnostics)(particles, np.log(weights) + 50, ancestors)
    assert report.num_distinct == len(np.unique(table, axis=0))
    assert report.num_ancestors == len(np.unique(ancestors))
    np.testing.assert_allclose(report.ess, weights.sum() ** 2 / (60 * (weights**2).sum()), 1e-4)
    np.testing.assert_allclose(report.max_weight, weights.max() / weights.sum(), 1e-4)


def test_signed_zeros_nans_and_zero_weights():
    report = pa.population_diagnostics(
        jnp.array([0.0, jnp.nan, -0.0, jnp.nan]), np.full(4, -np.inf)
    )
    assert report == (0, 0, 2, None)
    with pytest.raises(ValueError, match=r"log_weights must have shape \(4,\)"):
        pa.population_diagnostics(jnp.zeros(4), jnp.zeros(3))


def test_replicates_match_numpy():
    values = np.random.default_rng(0).exponential(size=(9, 2))
    values[0] = 0
    mean, stderr = values.mean(0), values.std(0, ddof=1) / 3
    np.testing.assert_allclose(pa.summarize_replicates(values), [mean, stderr], 1e-5)
    summary = pa.summarize_replicates(jnp.log(values) - 500, log=True)
    np.testing.assert_allclose(summary, [np.log(mean) - 500, stderr / mean], 1e-4)


def test_failed_or_single_replicates_give_no_answer():
    assert np.isnan(pa.summarize_replicates([0.0, np.nan, 1.0], log=True)).all()
    assert pa.summarize_replicates([-np.inf, -np.inf], log=True).mean == -np.inf
    with pytest.raises(ValueError, match="at least 2 runs"):
        pa.summarize_replicates([1.0])


@pytest.mark.parametrize("batch_size", [None, 2])
def test_expectation_of_a_pytree(batch_size):
    state = pa.ais(normal_prior, normal_prior, move=STAY).init(KEY, jnp.array([1.0, jnp.nan, 3.0]))
    state = state._replace(log_weights=jnp.log(jnp.array([0.25, 0, 0.75])))
    found = pa.expectation(state, lambda x: {"x": x, "big": x > 2}, batch_size=batch_size)
    assert found == pytest.approx({"x": 2.5, "big": 0.75})
    assert np.isnan(pa.expectation(state._replace(log_weights=jnp.full(3, -jnp.inf)), jnp.sin))
