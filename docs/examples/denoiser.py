"""Train a small denoiser on a spiral, then condition it on a noisy reading of one coordinate."""

import itertools
import sys

import jax
import jax.numpy as jnp
import optax
from jax.scipy.stats import norm

import probjax_ais as pa

schedule = pa.VPNoiseSchedule()


def spiral(key, count):
    angle_key, noise_key = jax.random.split(key)
    angle = 3 * jnp.pi * jnp.sqrt(jax.random.uniform(angle_key, (count, 1), minval=0.03))
    points = angle / 4.5 * jnp.hstack([jnp.cos(angle), jnp.sin(angle)])
    return points + 0.06 * jax.random.normal(noise_key, (count, 2))


def loglikelihood(x):
    return norm.logpdf(0.4, x[0], 0.1)


def network(layers, x, t):
    """Predict the velocity of one noisy point."""
    features = jnp.append(x, jnp.log(schedule.level(t).blur) / 3)
    phases = jnp.outer(features, jnp.array([1.0, 2.0, 4.0])).ravel()
    hidden = jnp.concatenate([features, jnp.sin(phases), jnp.cos(phases)])
    for weight, bias in layers[:-1]:
        hidden = jax.nn.silu(hidden @ weight + bias)
    return hidden @ layers[-1][0] + layers[-1][1]


def new_layers(key, sizes=(21, 128, 128, 128, 2)):
    shapes = zip(jax.random.split(key, len(sizes) - 1), itertools.pairwise(sizes), strict=True)
    return [(jax.random.normal(k, (m, n)) / m**0.5, jnp.zeros(n)) for k, (m, n) in shapes]


def loss(layers, key, count=256):
    data_key, time_key, noise_key = jax.random.split(key, 3)
    clean, z = spiral(data_key, count), jax.random.normal(noise_key, (count, 2))
    times = jax.random.choice(time_key, schedule.times(1000), (count,))
    signal, noise = schedule.scales(times[:, None])
    velocity = jax.vmap(network, (None, 0, 0))(layers, signal * clean + noise * z, times)
    return jnp.mean((velocity - (signal * z - noise * clean)) ** 2)


def train(key, num_steps):
    optimiser = optax.adam(optax.cosine_decay_schedule(5e-3, num_steps))

    def step(carry, key):
        layers, state = carry
        updates, state = optimiser.update(jax.grad(loss)(layers, key), state)
        return (optax.apply_updates(layers, updates), state), None

    keys = jax.random.split(key, num_steps + 1)
    layers = new_layers(keys[0])
    return jax.lax.scan(step, (layers, optimiser.init(layers)), keys[1:])[0][0]


def condition(key, layers, V):
    model = pa.neural.DiffusionModel(network, schedule, (2,), predicts="velocity")
    sampler = pa.diffusion_smc(pa.neural.diffusion_guide(model, V), schedule.times(100))
    return pa.run(key, sampler, sampler.init(key, 2048), layers, 100)


def main(path):
    from matplotlib.figure import Figure

    keys = jax.random.split(jax.random.key(0), 5)
    layers, data = train(keys[0], 10_000), spiral(keys[1], 100_000)
    prior = condition(keys[2], layers, lambda x: 0.0).state.particles
    result = condition(keys[3], layers, loglikelihood)
    exact_weights = jnp.exp(jax.vmap(loglikelihood)(data))
    exact = jnp.log(exact_weights.mean())
    print(f"log Z: {result.log_evidence:.3f}; under the true spiral: {exact:.3f}")

    particles, log_weights = result.state.particles, result.state.log_weights
    draws = particles[pa.resampling.systematic(keys[4], log_weights, 500)]
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    plane, marginal = figure.subplots(1, 2, sharey=True)
    plane.scatter(*prior.T, s=2, color="0.75", label="Model")
    plane.scatter(*draws.T, s=3, label="Given the reading")
    plane.set(xlabel="$x_0$", ylabel="$x_1$")
    style = {"bins": jnp.linspace(-2.4, 2.4, 61), "density": True, "orientation": "horizontal"}
    marginal.hist(particles[:, 1], weights=jnp.exp(log_weights), **style)
    marginal.hist(
        data[:, 1],
        weights=exact_weights,
        histtype="step",
        color="k",
        label="True posterior",
        **style,
    )
    marginal.set(xlabel="Density")
    figure.legend(loc="outside upper center", ncols=3, frameon=False, markerscale=3)
    figure.savefig(path, metadata={"Software": None})


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "denoiser.png")
