"""The time and memory of `diffusion_smc`, beside its bare network calls and a plain `vmap`."""

import argparse
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import probjax_ais as pa
from benchmarks.timing import compile_cold, ratio
from docs.examples import denoiser

KEY, SCHEDULE = jax.random.key(0), pa.VPNoiseSchedule()


def overhead(name: str, model: Any, weights: Any, size: int, num_steps: int) -> None:
    def potential(x: jax.Array) -> jax.Array:
        return -jnp.sum((x.ravel()[::2] - 0.4) ** 2) / 0.02

    def twist(weights: Any, t: jax.Array, x: jax.Array) -> jax.Array:
        return potential(model.denoise(weights, x, t))

    @partial(jax.jit, static_argnums=0)
    def bare(use_gradient: bool, weights: Any, points: jax.Array) -> Any:
        def call(x: jax.Array, t: jax.Array) -> tuple[jax.Array, None]:
            fn = partial(twist, weights, t)
            fn = jax.grad(fn) if use_gradient else partial(model.denoise, weights, t=t)
            return x + 1e-9 * jax.vmap(fn)(x), None

        # Unrolled, convolutions escape the slow layouts of a plain loop.
        return jax.lax.scan(call, points, times[:-1], unroll=num_steps <= 3)[0]

    times = model.schedule.times(num_steps)
    for use_gradient in (True, False):
        guide = pa.neural.diffusion_guide(model, potential, use_gradient=use_gradient)
        sampler = pa.diffusion_smc(guide, times)
        state = sampler.init(KEY, size)
        ours = partial(pa.run, KEY, sampler, state, weights, num_steps, throw=False)
        floor = partial(bare, use_gradient, weights, state.particles)
        jitted = jax.jit(lambda *args, kernel=sampler: pa.run(KEY, kernel, *args, num_steps))
        plain = ratio(ours, floor, 2.0).split(" | ")[-1]
        cells = f"{ratio(partial(jitted, state, weights), floor, 2.0)} | {plain}"
        print(f"| {name} | {size} | {'yes' if use_gradient else 'no'} | {cells} |", flush=True)


def small_networks() -> None:
    model = pa.neural.DiffusionModel(denoiser.network, SCHEDULE, (2,), predicts="velocity")
    for width, size in ((32, 4096), (128, 64), (128, 4096), (512, 1024)):
        layers = denoiser.new_layers(KEY, (21, width, width, width, 2))
        overhead(f"3 layers of {width}", model, layers, size, 50)


def pretrained() -> None:
    from docs.examples.ddpm_unet import load_weights, unet

    schedule = pa.DiscreteNoiseSchedule.linear()
    model = pa.neural.DiffusionModel(unet, schedule, (32, 32, 3), batched=True, clip=1.0)
    overhead("U-Net", model, load_weights(), 2, 3)


def plain_score_smc(target: Any, fit: Any, times: Any, size: int, num_inner: int, key: Any) -> Any:
    """Return log Z by the estimator of `score_guide`, written for one particle."""
    frame, mixture = fit.frame, fit.mixture
    means, scales, unit = mixture.means.T, mixture.scales.T, mixture.moments()[1][:, 0]

    def log_joint(x: jax.Array, blur: Any) -> jax.Array:
        return mixture.log_shares + norm.logpdf(x, means, jnp.hypot(scales, blur)).sum(1)

    def draw(key: Any, x: jax.Array, blur: jax.Array, count: int) -> tuple[jax.Array, ...]:
        choice_key, draw_key = jax.random.split(key)
        joint, pulls = log_joint(x, blur), scales**2 / (scales**2 + blur**2)
        shares = jax.nn.softmax(joint)
        centres, variances = means + pulls * (x - means), pulls * blur**2
        chosen = jax.random.choice(choice_key, len(shares), (count,), p=shares)
        normals = jax.random.normal(draw_key, (count, len(x)))
        variance = shares @ (variances + (centres - shares @ centres) ** 2)
        draws = centres[chosen] + jnp.sqrt(variances[chosen]) * normals
        return draws, jax.nn.logsumexp(joint), variance

    def look(key: Any, x: jax.Array, blur: jax.Array) -> tuple[jax.Array, ...]:
        draws, marginal, variance = draw(key, x, blur, num_inner)
        proposed = jax.nn.logsumexp(jax.vmap(log_joint, (0, None))(draws, 0), axis=1)
        ratios = jax.vmap(target)(frame.to_outer(draws.T).T) - proposed
        total, inner = jax.nn.logsumexp(ratios), jax.nn.softmax(ratios)
        trimmed = total + jnp.log1p(-jnp.minimum(inner @ inner, 1))
        padded = jnp.logaddexp(trimmed, fit.log_mass + np.log(4))
        shift = inner @ draws - draws.mean(0)
        credit = 1 - len(x) * (inner @ inner - 1 / num_inner) / jnp.sum(shift**2 / variance)
        shift *= jnp.exp(trimmed - padded) * jnp.clip(jnp.nan_to_num(credit), 0, 1)
        twist = marginal + padded - np.log(num_inner + 4)
        return twist, marginal + total - np.log(num_inner), shift

    def advance(key: Any, x: Any, shift: Any, old: Any, new: Any) -> Any:
        clean_key, step_key = jax.random.split(key)
        (clean,), marginal, _ = draw(clean_key, x, old, 1)
        kept, forward = (new / old) ** 2, jnp.sqrt(old**2 - new**2)
        y = kept * x + (1 - kept) * clean
        y += jnp.sqrt(kept) * forward * jax.random.normal(step_key, x.shape)
        z = y + (1 - kept) * shift
        gain = jnp.sum(norm.logpdf(x, z, forward) - norm.logpdf(x, y, forward))
        return z, gain + marginal - jax.nn.logsumexp(log_joint(y, new))

    def step(carry: Any, row: Any) -> Any:
        (x, offset, log_weights), (key, old, new) = carry, row
        keys = jax.random.split(key, (3, size))
        twist, estimate, shift = jax.vmap(look, (0, 0, None))(keys[0], x, old)
        log_evidence = jax.nn.logsumexp(log_weights + estimate - offset)
        log_weights += twist - offset
        even = jnp.full(size, jax.nn.logsumexp(log_weights) - np.log(size))
        parents, log_weights = jax.lax.cond(
            1 / jnp.sum(jax.nn.softmax(log_weights) ** 2) < size / 2,
            lambda: (pa.resampling.systematic(keys[1, 0], log_weights, size), even),
            lambda: (jnp.arange(size), log_weights),
        )
        moving = keys[2], x[parents], shift[parents], old, new
        x, gain = jax.vmap(advance, (0, 0, 0, None, None))(*moving)
        return (x, twist[parents] - gain, log_weights), log_evidence

    blurs, keys = SCHEDULE.level(times).blur[:, None] * unit, jax.random.split(key, len(times))
    x = blurs[0] * jax.random.normal(keys[0], (size, len(unit)))
    first = x, norm.logpdf(x, 0, blurs[0]).sum(1), jnp.full(size, -np.log(size))
    return jax.lax.scan(step, first, (keys[1:], blurs[:-1], blurs[1:]))[1][-1]


def bimodal(x: jax.Array) -> jax.Array:
    return jnp.logaddexp(norm.logpdf(x, -2, 0.5).sum(), norm.logpdf(x, 2, 0.5).sum()) - np.log(2)


def score() -> None:
    times = jnp.linspace(1.0, 1e-3, 21)
    for dimension, size, num_inner in (
        (1, 256, 32),
        (2, 4096, 32),
        (10, 1024, 256),
        (50, 1024, 32),
    ):
        guide = pa.score_guide(bimodal, SCHEDULE, (dimension,), num_inner=num_inner)
        sampler = pa.diffusion_smc(guide, times)
        state = sampler.init(KEY, size)
        plain = jax.jit(partial(plain_score_smc, bimodal), static_argnums=(2, 3))
        theirs = partial(plain, state.bookkeeping.memory, times, size, num_inner, KEY)
        ours = partial(pa.run, KEY, sampler, state, None, 20)
        print(
            f"| {dimension} | {size} | {num_inner} | {ratio(ours, theirs)} "
            f"| log Z {ours().log_evidence:.2f}, {theirs():.2f} |",
            flush=True,
        )


def memory() -> None:
    model = pa.neural.DiffusionModel(denoiser.network, SCHEDULE, (2,), predicts="velocity")
    guides = {
        "diffusion_guide": (pa.neural.diffusion_guide(model, jnp.sum), denoiser.new_layers(KEY)),
        "score_guide": (pa.score_guide(bimodal, SCHEDULE, (10,)), None),
    }

    def job(guide: Any, size: int, times: jax.Array, weights: Any) -> pa.Result:
        sampler = pa.diffusion_smc(guide, times)
        return pa.run(KEY, sampler, sampler.init(KEY, size), weights, len(times) - 1, throw=False)

    for name, (guide, weights) in guides.items():
        for size, num_steps in ((4096, 10), (4096, 10_000), (409_600, 10)):
            _, elapsed, used = compile_cold(
                partial(job, guide, size), SCHEDULE.times(num_steps), weights
            )
            print(
                f"| {name} | {size} | {num_steps} | {elapsed:.1f} s | {used / 1e6:.2f} MB |",
                flush=True,
            )


def main() -> None:
    studies = {
        "networks": small_networks,
        "pretrained": pretrained,
        "score": score,
        "memory": memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", choices=studies)
    study = parser.parse_args().study
    for name in [study] if study else studies:
        studies[name]()


if __name__ == "__main__":
    main()
