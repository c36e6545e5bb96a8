"""One of two processes on loopback. Arguments: a port, a folder, and this one's rank."""

import json
import sys

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather


def main(port, folder, rank):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    import probjax_ais as pa
    from benchmarks import mixture_prior
    from probjax_ais.io.store import Store
    from tests.helpers import KEY, interrupted, linear, normal_prior, observe_two
    from tests.ssm import exact

    particles = np.random.default_rng(0).normal(size=(4096, 2)).astype("f4")
    kernel = pa.smc(normal_prior, observe_two, move=pa.random_walk())
    mesh = jax.make_mesh((2,), ("particles",))
    state = kernel.init(KEY, particles, mesh=mesh)
    params = kernel.init_params(state, step_size=1.0)

    def run(**options):
        return pa.run(
            KEY, kernel, state, params, 8, args=(linear(8),), collect="particles", **options
        )

    whole = run(progress=True)
    interrupted(run, 1, checkpoint=f"{folder}/checkpoint")
    resumed = run(checkpoint=f"{folder}/checkpoint")
    pa.save(f"{folder}/result", resumed)
    other_job = Store(f"{folder}/result", "save").locked()
    with other_job, pytest.raises(pa.CheckpointError, match="in use"):  # In both processes.
        pa.save(f"{folder}/result", whole)

    guide = mixture_prior.guides(pa.VPNoiseSchedule(), 2, 0.5)["default"]
    sampler = pa.diffusion_smc(guide, guide.schedule.times(8))
    noise = process_allgather(sampler.init(KEY, 64, mesh=mesh).particles, tiled=True)
    np.testing.assert_allclose(noise, sampler.init(KEY, 64).particles, atol=1e-5)

    alone, _ = kernel.step(jax.random.fold_in(KEY, 0), kernel.init(KEY, particles), params, 1 / 8)
    shared = process_allgather(whole.trace["particles"], tiled=True)[0]
    agrees = np.mean(np.isclose(shared, alone.particles, atol=1e-3))
    estimates = {"whole": float(whole.log_evidence), "resumed": float(resumed.log_evidence)}

    levels = jax.device_put(np.ones(2, "f4"), jax.NamedSharding(mesh, jax.P()))
    model = (
        normal_prior,
        lambda x: observe_two(levels * x),
        lambda key: jax.random.normal(key, (2,)),
    )
    fit = pa.infer(KEY, *model, mesh=mesh)
    options = {"inputs": exact.GAPS, "observed": exact.SEEN, "mesh": mesh}
    filtered = pa.ssm.filter(KEY, exact.TRACKING, None, exact.TRACK, **options)
    estimates |= {"infer": float(fit.log_evidence), "filter": float(filtered.log_likelihood)}
    print(json.dumps({**estimates, "step_agrees": agrees}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
