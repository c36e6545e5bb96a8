"""`certified_rerank` against enumeration. The classes are data, so they share one program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import special

import probjax_ais as pa
from tests.helpers import KEY, assert_estimates

SIZE, LOG_2 = 8, np.log(2)
STATES = (np.arange(2**SIZE)[:, None] >> np.arange(SIZE)) & 1
RUGGED = np.random.default_rng(0).normal(size=(3, 2**SIZE))
OK, EMPTY, INVALID = pa.Status.OK, pa.Status.ZERO_WEIGHTS, pa.Status.INVALID_DENSITY


def energy(tables, x, candidate):
    """A class is the states whose first sites are zero."""
    is_inside = jnp.all((x == 0) | (jnp.arange(SIZE) >= candidate["num_fixed"]))
    return jnp.where(is_inside, tables[candidate["row"], x @ 2 ** jnp.arange(SIZE)], jnp.inf)


def sample_base(key, candidate):
    return jax.random.randint(key, (SIZE,), 0, 2) * (jnp.arange(SIZE) >= candidate["num_fixed"])


def exact(tables, num_fixed=(0, 0, 0)):
    inside = [~STATES[:, :count].any(axis=1) for count in num_fixed]
    return special.logsumexp(-np.asarray(tables), axis=1, b=np.array(inside))


def with_log_partitions(tables, wanted, num_fixed=(0, 0, 0)):
    return tables + (exact(tables, num_fixed) - wanted)[:, None]


@jax.jit
def _rerank(keys, tables, num_fixed, log_sizes, fallback):
    def one(key):
        candidates = {"row": jnp.arange(3), "num_fixed": num_fixed}
        options = {"log_cardinality": log_sizes, "fallback": fallback, "num_temperatures": 64}
        model = Partial(energy, tables), candidates, sample_base
        return pa.certified_rerank(key, *model, move=pa.discrete_gibbs(2), **options)

    return jax.lax.map(one, keys, batch_size=2)


def rerank(tables, num_fixed=(0, 0, 0), log_sizes=None, fallback=-1):
    log_sizes = (SIZE - np.array(num_fixed)) * LOG_2 if log_sizes is None else np.array(log_sizes)
    keys = jax.random.split(KEY, 40)
    return jax.device_get(_rerank(keys, tables, np.array(num_fixed), log_sizes, fallback))


def test_estimates_count_class_sizes_and_a_gap_of_one_nat_is_certified():
    num_fixed, wanted = (5, 0, 2), np.array([0.0, 1.0, -3.0])
    results = rerank(with_log_partitions(1.5 * RUGGED, wanted, num_fixed), num_fixed)
    assert_estimates(np.exp(results.log_partition - wanted), 1.0, 0.012)
    assert_estimates(results.probabilities, special.softmax(wanted), 0.005)
    assert np.all(results.prediction == 1) and results.ess.min() > 0.2
    assert np.all(results.mean_log_weight_gaps[:, 0] < 0)  # The diagnostic prefers the wrong class.
    assert np.mean(results.lower_bounds[:, [0, 2]] < [1, 4]) >= 0.85
    assert np.mean(results.lower_bounds[:, 0]) > 0.8


def test_near_tie_with_unequal_weight_variances_is_seldom_certified():
    tables = with_log_partitions(RUGGED * [[2], [0], [1]], np.array([0.01, 0.0, 0.0]))
    results = rerank(tables, fallback=2)
    assert np.sum(results.certified & (results.best != 0)) <= 2
    assert np.all(results.prediction[~results.certified] == 2)


def test_common_random_numbers_separate_similar_classes_and_ties_abstain():
    similar = with_log_partitions(RUGGED[0] + 0.01 * RUGGED, np.array([0.0, 0.05, 0.0]))
    results = rerank(similar)
    gaps = results.log_partition[:, 1] - results.log_partition[:, 0]
    assert gaps.var() < results.log_partition[:, 0].var() / 4
    assert np.mean(results.prediction == 1) > 0.8
    for tables in (RUGGED[[0, 0, 0]], np.outer([1e3, 1e3 - 1e-4, 1e3], np.ones(2**SIZE))):
        assert np.all(rerank(tables).prediction == -1)
    assert np.all(rerank(RUGGED[[0, 0, 0]]).best == 0)


def test_degenerate_weights_abstain_whatever_the_gap():
    needle = np.where(STATES.sum(axis=1) == 0, -60.0, -5.0 * STATES.sum(axis=1))
    needle[np.arange(2**SIZE) % 16 > 0] = np.inf
    results = rerank(np.stack([RUGGED[0] - 100, RUGGED[1], needle]))
    assert np.all(results.best == 0) and np.all(results.num_temperatures == 64)
    assert np.all(results.statuses[:, 2] == pa.Status.HEAVY_TAILS) and not results.certified.any()


def test_empty_classes_lose_and_nan_abstains():
    tables = RUGGED - [[9], [0], [5]]
    no_states = np.where([[True], [False], [False]], np.inf, tables)
    for results, prediction in [
        (rerank(tables, log_sizes=[-np.inf, 0, 0]), 2),
        (rerank(no_states), -1),
    ]:
        assert np.all(results.best == 2) and np.all(results.prediction == prediction)
        assert np.all(results.statuses == [EMPTY, OK, OK]) and not results.probabilities[:, 0].any()
    assert np.all(rerank(tables, log_sizes=[-np.inf] * 3).prediction == -1)

    tables[1, 77] = np.nan
    results = rerank(tables)
    assert (
        np.all(results.statuses == [OK, INVALID, OK])
        and np.isnan(results.log_partition[:, 1]).all()
    )
    assert np.all(results.best == 0) and np.all(results.prediction == -1)


def test_infinite_mass_at_a_neighbour_abstains_though_nan_is_rejected():
    def energy(p, depth):
        return jnp.where(p["state"].all(), depth, -2.0 * p["state"].sum())

    def draw(key, depth):
        return {"state": jax.random.bernoulli(key, 0.5, (20,))}

    options = {"move": pa.blocks({"state": pa.locally_balanced(2)}), "num_runs": 64}
    result = pa.certified_rerank(
        KEY, energy, [np.nan, -np.inf], draw, log_cardinality=0, on_nan="reject", **options
    )
    assert np.isnan(result.log_partition).tolist() == [False, True] and result.prediction == -1


def test_one_continuous_candidate_in_float64_with_nan_rejected():
    def energy(x, width):
        return jnp.where(jnp.abs(x) < 1, jnp.abs(x) / width, jnp.nan)

    def draw(key, width):
        return jax.random.uniform(key, minval=-2, maxval=2)

    options = {"move": pa.slice_sampler(), "on_nan": "reject", "common_random_numbers": False}
    with jax.enable_x64():
        result = pa.certified_rerank(
            KEY, energy, [0.01], draw, log_cardinality=2 * LOG_2, **options
        )
        result = jax.device_get(result)
    assert abs(result.log_partition - np.log(0.02)) < 4 * result.log_partition_stderr < 0.4
    assert result.prediction == 0 and result.probabilities == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"candidates": []}, "candidates must be arrays"),
        ({"log_cardinality": [0.0] * 3}, "one for each of the 2 candidates"),
        ({"log_cardinality": np.nan}, "finite, or -inf"),
        ({"alpha": 0}, "alpha must be"),
        ({"alpha": 1e-3}, "num_bootstrap must be at least 2000"),
        ({"num_runs": 8}, "num_runs must be at least 48"),
        ({"fallback": 2}, "fallback must be"),
        ({"on_nan": "raise"}, "on_nan must be"),
        ({"energy": lambda x, c: c * x}, "energy must return one number"),
    ],
)
def test_bad_argument_is_named(options, message):
    arguments = {
        "energy": lambda x, c: c * x.sum(),
        "candidates": [1.0, 2.0],
        "sample_base": lambda key, c: jax.random.bernoulli(key, 0.5, (3,)),
        "log_cardinality": 0.0,
        "move": pa.discrete_gibbs(2),
    }
    with pytest.raises((TypeError, ValueError), match=message):
        pa.certified_rerank(KEY, **{**arguments, **options})
