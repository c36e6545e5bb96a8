"""`check_invariance`: every built-in move passes, and broken ones fail."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import probjax_ais as pa
from probjax_ais.testing import check_invariance
from tests.helpers import KEY, STAY, exact_g_draw, normal_prior, observe_two, walk

TABLE = np.random.default_rng(0).normal(size=(3, 3, 3)).astype(np.float32)
TABLE[0, 1] = -np.inf
SIZE = {"num_chains": 30_000, "num_moves": 6}


def skewed(x):
    """An exponential, and a normal whose mean is its square root."""
    return jnp.where(x[0] > 0, -x[0] - (x[1] - jnp.sqrt(jnp.abs(x[0]))) ** 2 / 2, -jnp.inf)


def draw_skewed(key):
    first, second = jax.random.split(key)
    rate = jax.random.exponential(first)
    return jnp.stack([rate, jnp.sqrt(rate) + jax.random.normal(second)])


def table(x):
    return jnp.asarray(TABLE)[x[0], x[1], x[2]]


def draw_sites(key):
    return jax.random.randint(key, (3,), 0, 3, jnp.int8)


def flat(x):
    return 0.0


@pytest.mark.parametrize(
    "move",
    [
        pa.slice_sampler(),
        pa.cycle(pa.hmc(3), pa.mala()),
        pa.cycle(pa.pcn(), pa.random_walk(), pa.slice_sampler(dense=True)),
    ],
    ids=["slice", "gradients", "no gradients"],
)
def test_continuous_moves_pass(move):
    assert check_invariance(KEY, move, skewed, draw_skewed, **SIZE).moved_share > 0.9


@pytest.mark.parametrize("make", [pa.discrete_gibbs, pa.discrete_metropolis, pa.locally_balanced])
def test_discrete_moves_pass_on_a_target_with_holes(make):
    report = check_invariance(KEY, make(3), flat, draw_sites, loglikelihood=table, **SIZE)
    assert report.moved_share > 0.8


def test_gradient_estimate_that_is_wrong_leaves_the_move_exact():
    def curved(x):
        return jnp.sin(2.0 * x[0] * x[1]) - 0.7 * (x[2] - x[0]) ** 2

    move = pa.locally_balanced(3, use_gradient=True)
    check_invariance(KEY, move, flat, draw_sites, loglikelihood=curved, **SIZE)
    with pytest.raises(TypeError, match="accepts its sites as floats"):
        check_invariance(KEY, move, flat, draw_sites, loglikelihood=table, **SIZE)


def test_nested_blocks_with_a_users_move_pass_in_float64():
    def logprior(p):
        return skewed(p["pair"][0]) + normal_prior(p["shift"])

    def loglikelihood(p):
        x, sites = p["pair"]
        return table(sites) - (jnp.log(x[0]) - p["shift"] - sites[0] * p["on"]) ** 2 / 8

    def draw(key):
        keys = jax.random.split(key, 4)
        pair = draw_skewed(keys[0]), draw_sites(keys[1])
        return {
            "pair": pair,
            "shift": jax.random.normal(keys[2]),
            "on": jax.random.bernoulli(keys[3]),
        }

    def conjugate(key, shift, target):
        (x, sites), on = target.particle["pair"], target.particle["on"]
        gain = target.temperature / 4
        mean = gain * (jnp.log(x[0]) - sites[0] * on) / (1 + gain)
        return mean + jax.random.normal(key) / jnp.sqrt(1 + gain)

    pair = pa.blocks({0: pa.mala(), 1: pa.discrete_metropolis(3)})
    move = pa.blocks(
        {"pair": pair, "shift": pa.custom_move(conjugate), ("on",): pa.discrete_gibbs(2)}
    )
    with jax.enable_x64():
        check_invariance(KEY, move, logprior, draw, loglikelihood=loglikelihood, **SIZE)


class Lifted(NamedTuple):
    position: jax.Array
    velocity: jax.Array


class LiftedWalk(NamedTuple):
    """Keeps the step that it drew in `init` until that is rejected, and then turns round."""

    target: Callable

    def init(self, key, position):
        return Lifted(position, jax.random.normal(key))

    def init_params(self, state):
        return None

    def step(self, key, state, params):
        x, v = state
        accepts = jax.random.exponential(key) > self.target(x) - self.target(x + v)
        return Lifted(jnp.where(accepts, x + v, x), jnp.where(accepts, v, -v)), None


def test_kernel_that_draws_in_init_passes_inside_a_cycle():
    check_invariance(KEY, pa.cycle(LiftedWalk), normal_prior, jax.random.normal, **SIZE)


def drifting_walk(key, x, target):
    """Its proposal is 20% wider above zero, which its acceptance ratio forgets."""
    return walk(key, x, target, {"step_size": jnp.where(x > 0, 1.2, 1.0)})[0]


def reuses_its_key(key, x, target):
    proposal = x + jax.random.normal(key)
    return jnp.where(jnp.log(jax.random.uniform(key)) < target(proposal) - target(x), proposal, x)


@pytest.mark.parametrize(
    ("move", "message"),
    [
        (pa.custom_move(drifting_walk), "not keep its target invariant"),
        (pa.custom_move(reuses_its_key), "not keep its target invariant"),
        (STAY, "does not move"),
        (pa.custom_move(lambda key, x, target: x * jnp.nan), "INVALID_MOVE"),
    ],
    ids=["asymmetric", "key reused", "stays", "NaN"],
)
def test_broken_move_fails(move, message):
    with pytest.raises(AssertionError, match=message):
        check_invariance(KEY, move, normal_prior, jax.random.normal, loglikelihood=observe_two)


def test_move_that_keeps_marginals_but_breaks_dependence_fails():
    def redraw_first(key, x, target):
        return x.at[0].set(jax.random.exponential(key))

    with pytest.raises(AssertionError, match=r"dependence of x\[0\] and x\[1\]"):
        check_invariance(KEY, pa.custom_move(redraw_first), skewed, draw_skewed, **SIZE)


def test_users_sound_move_passes_unless_thinning_leaves_too_few_chains():
    arguments = KEY, pa.custom_move(exact_g_draw), normal_prior, jax.random.normal
    check_invariance(*arguments, loglikelihood=observe_two, **SIZE)
    with pytest.raises(ValueError, match="too few to show"):
        check_invariance(*arguments, loglikelihood=observe_two, temperature=1e4, **SIZE)
