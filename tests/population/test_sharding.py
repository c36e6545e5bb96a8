"""One population on several simulated devices, and on two processes."""

import json
import re
import socket
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import probjax_ais as pa
from benchmarks import mixture_prior
from probjax_ais.core import placement
from probjax_ais.population import cross_fitting
from probjax_ais.population.particles import take
from tests.helpers import (
    G_LOG_Z,
    KEY,
    Spy,
    exact_g_draw,
    linear,
    mesh_of,
    normal_prior,
    observe_two,
)
from tests.ssm.exact import tracking_posterior

pytestmark = pytest.mark.extended
SIZE, VP = 4096, pa.VPNoiseSchedule()
PARTICLES = np.random.default_rng(0).normal(size=(SIZE, 2)).astype("f4")
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
smc = partial(pa.smc, normal_prior, observe_two)


def assert_nearly_all_close(found, expected):
    """Rounding may flip a rare choice of parent, or of accepting."""
    assert np.mean(np.isclose(found, expected, atol=1e-3)) > 0.995


@pytest.mark.parametrize("scheme", pa.resampling.__all__)
def test_resampling_is_that_of_one_device_wherever_the_weight_lies(scheme):
    place = placement.choose(mesh_of((2, 4), AUTO, EXPLICIT), 64)

    def resample(log_weights, values):
        parents = getattr(pa.resampling, scheme)(KEY, log_weights, 64)
        return take(values, parents), take(values, parents[-1]), take(values, parents[:3])

    rng, values = np.random.default_rng(0), np.arange(128.0, dtype="f4").reshape(64, 2)
    for kept in (slice(None), slice(0, 1), slice(63, 64), slice(20, 40), slice(0, 64, 63)):
        log_weights = np.full(64, -np.inf, "f4")
        log_weights[kept] = 2 * rng.normal(size=64)[kept]
        inputs = placement.spread(place, (log_weights, values))
        found = placement.jit_at(place, resample, *inputs)
        jax.tree.map(np.testing.assert_array_equal, found, resample(log_weights, values))


@pytest.mark.parametrize("count", [3, 8])
def test_halves_are_those_of_one_device(count):
    place, values = placement.choose(mesh_of((count,), AUTO), 48), np.arange(96).reshape(2, 48)
    both = lambda x: (
        cross_fitting.split(x, 1),
        cross_fitting.join(cross_fitting.split(x, 1), 48, 1),
    )
    split, joined = placement.jit_at(place, both, placement.spread(place, values))
    np.testing.assert_array_equal(split, np.split(values, 2, axis=1))
    np.testing.assert_array_equal(joined, values)


KERNELS = {
    "dense": (smc(move=pa.hmc(2, dense=True), num_mcmc_steps=2), mesh_of((8,), EXPLICIT)),
    "until mixed": (smc(move=pa.random_walk(), resampling_threshold=0.9), mesh_of((4,), EXPLICIT)),
    "waste-free": (smc(move=pa.random_walk(), waste_free=8), mesh_of((8,), AUTO)),
    "ais": (
        pa.ais(normal_prior, observe_two, move=pa.custom_move(exact_g_draw)),
        mesh_of((2,), AUTO),
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_step_is_that_of_one_device_and_a_run_is_right_and_gathers_nothing(name):
    kernel, mesh = KERNELS[name]
    state = kernel.init(KEY, jax.device_put(PARTICLES, NamedSharding(mesh, P("a"))))
    params, schedule = kernel.init_params(state), linear(8)
    run = partial(pa.run, KEY, kernel, num_steps=8, args=(schedule,), collect="particles")
    program = (
        jax.jit(partial(run, adaptor=kernel.default_adaptation())).lower(state, params).compile()
    )
    result = program(state, params)
    alone, _ = kernel.step(
        jax.random.fold_in(KEY, 0), kernel.init(KEY, PARTICLES), jax.device_get(params), schedule[0]
    )
    assert_nearly_all_close(np.asarray(result.trace["particles"])[0], alone.particles)
    assert abs(result.log_evidence - 2 * G_LOG_Z) < 0.15
    stderrs = result.state.log_evidence_stderr, jax.device_get(result.state).log_evidence_stderr
    np.testing.assert_allclose(jax.device_get(stderrs), result.log_evidence_stderr, rtol=1e-3)
    np.testing.assert_allclose(pa.expectation(result.state, jnp.square), 1.5, atol=0.25)
    assert pa.population_diagnostics(result.state.particles).num_distinct > SIZE / 10
    assert result.state.particles.addressable_shards[0].data.shape == (SIZE // mesh.size, 2)
    gathered = re.findall(r"\[([\d,]+)\]\S* all-gather", program.as_text())
    assert all(np.prod(json.loads(f"[{shape}]")) < SIZE // 4 for shape in gathered)


def test_diffusion_under_an_explicit_mesh_that_is_set():
    guide = mixture_prior.guides(VP, 2, 0.5)["default"]
    sampler, mesh = pa.diffusion_smc(guide, VP.times(8)), mesh_of((8,), EXPLICIT)
    alone, _ = sampler.step(KEY, sampler.init(KEY, SIZE), None)
    with jax.set_mesh(mesh):
        shared, _ = sampler.step(KEY, sampler.init(KEY, SIZE, mesh=mesh), None)
    assert_nearly_all_close(shared.particles, alone.particles)
    assert len(shared.particles.sharding.device_set) == 8


def test_batches_are_for_each_device():
    spy = Spy(observe_two)
    kernel = pa.ais(normal_prior, spy, move=pa.random_walk(), batch_size=12)
    state = kernel.init(KEY, PARTICLES[:64], mesh=mesh_of((2,), AUTO))
    jax.block_until_ready(kernel.step(KEY, state, kernel.init_params(state), 0.5))
    assert {len(batch) for batch in spy.batches} == {12, 8}


@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map"])
def test_replicates(how):
    kernel, keys = smc(move=pa.random_walk(), target_ess=0.5), jax.random.split(KEY, 8)

    def replicate(key):
        state = kernel.init(key, jax.random.normal(jax.random.fold_in(key, 1000), (1024,)))
        return pa.run(key, kernel, state, kernel.init_params(state), 20).log_evidence

    mesh, many = mesh_of((8,), AUTO if how == "Auto" else EXPLICIT), jax.vmap(replicate)
    if how == "Explicit":
        many = jax.sharding.auto_axes(many, out_sharding=P("a"))
    if how == "shard_map":
        many = jax.shard_map(many, in_specs=P("a"), out_specs=P("a"), check_vma=False)
    with jax.set_mesh(mesh):
        estimates = jax.jit(many)(jax.device_put(keys, P("a")))
    assert estimates.addressable_shards[0].data.shape == (1,)
    assert (
        0 < np.std(np.asarray(estimates)) < 0.1
        and abs(np.mean(np.asarray(estimates)) - G_LOG_Z) < 0.06
    )


def test_sizes_that_do_not_divide_are_refused():
    mesh = mesh_of((8,), AUTO)
    with pytest.raises(ValueError, match="particles, 12, must be a multiple of the 8"):
        smc(move=pa.mala()).init(KEY, PARTICLES[:12], mesh=mesh)
    with pytest.raises(ValueError, match="chains, 4, must be"):
        smc(move=pa.mala(), waste_free=4).init(KEY, PARTICLES[:16], mesh=mesh)


def test_two_processes_share_runs_and_checkpoints(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.two_processes", str(port), str(tmp_path)]
    workers = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE) for rank in "01"]
    try:
        # The limit only ends a deadlock. Slow, busy cores take minutes to compile all this.
        outputs = [worker.communicate(timeout=900)[0].splitlines()[-1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    first, second = map(json.loads, outputs)
    assert first == second and first["resumed"] == first["whole"]
    assert abs(first["whole"] - 2 * G_LOG_Z) < 0.15 and first["step_agrees"] > 0.995
    assert abs(first["infer"] - 2 * G_LOG_Z) < 0.15
    assert first["filter"] == pytest.approx(tracking_posterior(29)[0], abs=0.01)
    assert pa.load(tmp_path / "result").state.particles.shape == (SIZE, 2)


@pytest.mark.parametrize(
    ("spec", "has_mesh", "is_jitted"),
    [(P(), True, False), (P("a"), True, True), (P("a"), False, False)],
)
def test_a_model_may_close_over_arrays_on_explicit_axes(spec, has_mesh, is_jitted):
    mesh, rows = mesh_of((2,), EXPLICIT), PARTICLES[-8:]

    def log_evidence(rows, mesh=None):
        def loglikelihood(x):
            shrunk = jnp.linalg.solve(jnp.eye(2) + jnp.square(rows).mean(axis=0), x)
            fits = jax.nn.log_sigmoid(rows @ shrunk).sum()  # Both have custom derivatives.
            return jax.lax.fori_loop(0, 2, lambda _, total: total + fits, 0 * fits)

        kernel = pa.smc(normal_prior, loglikelihood, move=pa.mala(), num_mcmc_steps=1)
        state = kernel.init(KEY, PARTICLES[:256], mesh=mesh)
        return pa.run(
            KEY, kernel, state, kernel.init_params(state), 4, args=(linear(4),)
        ).log_evidence

    job = partial(log_evidence, mesh=mesh if has_mesh else None)
    found = (jax.jit(job) if is_jitted else job)(jax.device_put(rows, NamedSharding(mesh, spec)))
    np.testing.assert_allclose(found, log_evidence(rows), atol=0.01)
