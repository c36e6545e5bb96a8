"""Sharded runs on simulated CPU devices: memory and collectives, or two devices against one."""

import argparse
import collections
import math
import re
import socket
import subprocess
import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

import probjax_ais as pa
from benchmarks import mixture_prior, models, suite
from benchmarks.calibration import selected
from benchmarks.timing import ratio

SIZE, DIMENSION = 2**20, 16


def normal(x: jax.Array) -> jax.Array:
    return norm.logpdf(x).sum()


def shifted(x: jax.Array) -> jax.Array:
    return norm.logpdf(1.0, x).sum()


def mesh_of(count: int) -> Any:
    return jax.make_mesh((count,), ("particles",), devices=jax.devices()[:count])


def memory() -> None:
    """Print the megabytes on each device, and the collectives in the program for eight."""
    key, schedule = jax.random.key(0), pa.VPNoiseSchedule()
    smc = partial(pa.smc, normal, shifted, target_ess=0.5)
    draws = jax.random.normal(key, (SIZE, DIMENSION))
    guide = mixture_prior.guides(schedule, DIMENSION, 0.5)["default"]
    jobs = {
        "smc": (smc(move=pa.hmc(4)), draws),
        "smc, dense": (smc(move=pa.hmc(4, dense=True)), draws),
        "smc, waste-free": (smc(move=pa.random_walk(), waste_free=16), draws),
        "diffusion_smc": (pa.diffusion_smc(guide, schedule.times(10)), SIZE),
    }
    for name, (kernel, start) in jobs.items():
        cells = []
        for count in (1, 2, 8):
            state = kernel.init(key, start, mesh=mesh_of(count))
            run = partial(pa.run, key, kernel, num_steps=10, adaptor=kernel.default_adaptation())
            program = jax.jit(run).lower(state, kernel.init_params(state)).compile()
            used = program.memory_analysis()
            total = (
                used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
            )
            cells.append(f"{total / 1e6:.0f}")
        print(f"| {name} | {' | '.join(cells)} |\n  {collectives(program.as_text())}", flush=True)


def collectives(program: str) -> str:
    """Count each kind of collective, and give the entries in its largest result."""
    sizes = collections.defaultdict(list)
    for shapes, kind in re.findall(r"= (.*?) (all-[a-z-]+|collective-permute)\(", program):
        lengths = re.findall(r"\w\[([\d,]*)\]", shapes)
        sizes[kind].append(sum(math.prod(map(int, re.findall(r"\d+", x))) for x in lengths))
    return "; ".join(f"{len(found)} {kind}, up to {max(found)}" for kind, found in sizes.items())


def speed() -> None:
    """Print the seconds on two devices and on one, and their ratio."""
    key, targets = jax.random.key(0), {"funnel": suite.funnel, "sonar": models.sonar}
    for name, model in selected(targets, ""):
        kernel = pa.smc(model.logprior, model.loglikelihood, move=pa.hmc(4), num_mcmc_steps=5)
        schedule = jnp.linspace(0, 0.1, 6)[1:]
        for size in (512, 4096, 65_536):
            runs = []
            for mesh in (mesh_of(2), None):
                state = kernel.init(key, model.sample_prior(key, size), mesh=mesh)
                params = kernel.init_params(state, step_size=model.step_size)
                runs.append(
                    partial(pa.run, key, kernel, state, params, 5, args=(schedule,), throw=False)
                )
            print(f"| smc, {name} | {size} | {ratio(*runs, budget=2)} |", flush=True)


def whole_runs() -> None:
    """Print the errors of `infer` in log Z, with each batch shared by 1, 2 and 8 devices."""
    model = suite.neal_mixture()
    functions = model.logprior, model.loglikelihood, model.sample_one
    for count in (1, 2, 8):
        result = pa.infer(jax.random.key(0), *functions, mesh=mesh_of(count))
        error = float(result.log_evidence) - model.log_evidence
        print(f"{count} devices: {error:+.4f} +- {result.log_evidence_stderr:.4f}", flush=True)


def processes() -> None:
    """Run `process` in two processes on loopback, each with one device."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    calls = (f"from {__spec__.name} import process; process({address!r}, {i})" for i in (0, 1))
    workers = [subprocess.Popen([sys.executable, "-c", call]) for call in calls]
    sys.exit(any([worker.wait() for worker in workers]))  # noqa: C419


def process(address: str, rank: int) -> None:
    """Print the errors in log Z of each sampler, with its population on all processes."""
    options: Any = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, rank, **options)
    key, mesh, schedule = jax.random.key(0), mesh_of(2), pa.VPNoiseSchedule()
    exact = 2 * norm.logpdf(1.0, 0, 2**0.5)
    annealer = pa.ais(normal, shifted, move=pa.hmc(4))
    state = annealer.init(key, jax.random.normal(jax.random.key(1), (4096, 2)), mesh=mesh)
    args = (jnp.linspace(0.1, 1, 10),)
    annealed = pa.run(key, annealer, state, annealer.init_params(state), 10, args=args)
    guide = pa.score_guide(lambda x: normal(x) + shifted(x), schedule, (2,))
    sampler = pa.diffusion_smc(guide, schedule.times(20))
    diffused = pa.run(key, sampler, sampler.init(key, 4096, mesh=mesh), None, 20)
    model = suite.neal_mixture()
    inferred = pa.infer(key, model.logprior, model.loglikelihood, model.sample_one, mesh=mesh)
    inferred.summary()
    results = {"ais": annealed, "diffusion_smc": diffused, "infer": inferred}
    for (name, result), truth in zip(
        results.items(), (exact, exact, model.log_evidence), strict=True
    ):
        print(f"process {rank}: {name} is off by {float(result.log_evidence) - truth:+.3f}")


def main() -> None:
    studies = {"memory": memory, "speed": speed, "infer": whole_runs, "processes": processes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    study = parser.parse_args().study
    jax.config.update("jax_num_cpu_devices", 2 if study == "speed" else 8)
    studies[study]()


if __name__ == "__main__":
    main()
