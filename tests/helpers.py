"""Small models with exact answers, and ways to run and judge samplers."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import probjax_ais as pa
from probjax_ais.io.store import Store

KEY = jax.random.key(0)
# Model G: x ~ N(0, 1), with 2 observed under unit noise. Its posterior is N(1, 1/2).
G_LOG_Z = -np.log(4 * np.pi) / 2 - 1
MOVES = {"hmc": pa.hmc(4), "mala": pa.mala(), "random_walk": pa.random_walk()}
# The state of a run that ends so still holds an unbiased estimate.
TOO_FEW = pa.Status.WEIGHTS_COLLAPSED, pa.Status.POOR_MIXING


def normal_prior(x):
    return norm.logpdf(x).sum()


def observe_two(x):
    return norm.logpdf(2.0, x).sum()


def exponential_prior(x):
    return jnp.where(x > 0, -x, -jnp.inf)


def normals(*shape):
    return lambda key: jax.random.normal(key, shape)


def exponentials(*shape):
    return lambda key: jax.random.exponential(key, shape)


def mesh_of(shape, *kinds):
    """Simulated CPU devices, so that the test also runs beside a single GPU."""
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(shape, tuple("ab"[: len(shape)]), kinds or None, devices=devices)


def linear(num_steps):
    return np.linspace(0, 1, num_steps + 1)[1:]


def exact_g_draw(key, x, target):
    b = target.temperature
    return 2 * b / (1 + b) + jax.random.normal(key, x.shape) / jnp.sqrt(1 + b)


def walk(key, x, target, params):
    step_key, accept_key = jax.random.split(key)
    proposal = x + params["step_size"] * jax.random.normal(step_key, x.shape)
    rate = jnp.minimum(1, jnp.exp(target(proposal) - target(x)))
    accepted = jax.random.uniform(accept_key) < rate
    return jnp.where(accepted, proposal, x), {"acceptance_rate": rate, "accepted": accepted}


STAY = pa.custom_move(lambda key, x, target: x)


def sample(kernel, draw, schedule=None, *, key=KEY, start=0.0, params=(), cap=200, **options):
    """Run on a schedule, or else adaptively with the default adaptation."""
    draw_key, run_key = jax.random.split(key)
    state = kernel.init(run_key, draw(draw_key), start)
    params = kernel.init_params(state, **dict(params))
    if schedule is None:
        options.setdefault("adaptor", kernel.default_adaptation())
        return pa.run(run_key, kernel, state, params, cap, **options)
    return pa.run(run_key, kernel, state, params, len(schedule), args=(schedule,), **options)


def replicate(kernel, draw, schedule=None, *, runs=32, allowed=(), **options):
    """Return independent runs of `sample`, batched, having checked their statuses."""

    def one_run(key, particles):
        return sample(kernel, lambda _: particles, schedule, key=key, **options)

    draw_keys, run_keys = jax.random.split(KEY, (2, runs))
    results = jax.jit(jax.vmap(one_run))(run_keys, jax.vmap(draw)(draw_keys))
    assert set(np.asarray(results.status)) <= {pa.Status.OK, *allowed}
    return results


def means(results, fn=lambda x: x):
    return jax.jit(jax.vmap(lambda state: pa.expectation(state, fn)))(results.state)


def assert_estimates(estimates, exact, max_stderr):
    """The mean is within five standard errors of `exact`, and that error is small."""
    estimates = np.asarray(estimates, float)
    stderr = estimates.std(axis=0, ddof=1) / np.sqrt(len(estimates))
    assert np.all(stderr < max_stderr), f"the standard error is {stderr}"
    error = estimates.mean(axis=0) - exact
    assert np.all(np.abs(error) < 5 * stderr), f"off by {error}, with standard error {stderr}"


def assert_evidence(results, exact, max_stderr=0.02):
    assert_estimates(np.exp(np.asarray(results.log_evidence, float) - exact), 1.0, max_stderr)


class Spy:
    """Wraps a function of one particle, to record every batch that it is evaluated on."""

    def __init__(self, fn):
        self.fn, self.batches = fn, []

    def __call__(self, x):
        def record(batch):
            self.batches.append(np.array(batch))
            return np.zeros_like(batch)

        seen = jax.lax.stop_gradient(x)
        return self.fn(x + jax.pure_callback(record, seen, seen, vmap_method="broadcast_all"))

    @property
    def points(self):
        return np.concatenate([batch.ravel() for batch in self.batches])


def interrupted(call, num_saves, **options):
    """Call with a save after every stretch, and press Ctrl-C after so many saves."""
    write, saves = Store.write, iter(range(num_saves - 1, -1, -1))

    def write_and_count(*args):
        write(*args)
        if next(saves) == 0:
            raise KeyboardInterrupt

    with mock.patch.object(Store, "write", write_and_count), pytest.raises(KeyboardInterrupt):
        call(checkpoint_seconds=0, **options)


def assert_identical(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@contextlib.contextmanager
def compilations():
    """Collect the names of the programs that XLA compiles."""
    names = []

    def note(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
