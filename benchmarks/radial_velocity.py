"""Count the planets in simulated radial velocities, with `infer` and `compare`."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm, uniform
from scipy import integrate, special

import probjax_ais as pa
from benchmarks import calibration
from benchmarks.models import Model

NOISE, OFFSET_SCALE, AMPLITUDE_SCALE, PERIODS = 2.0, 5.0, 6.0, (3.0, 60.0)
_RNG = np.random.default_rng(0)
TIMES = np.sort(_RNG.uniform(-50, 50, 40))
# One planet, whose phase is on the seam.
VELOCITIES = 1 + 6 * np.sin(2 * np.pi * TIMES / 11.3) + NOISE * _RNG.normal(size=40)
SUPPORT = {
    "amplitude": pa.support.positive(),
    "period": pa.support.log_scaled(*PERIODS),
    "phase": pa.support.periodic(),
}


def model(num_planets: int) -> Model:
    """Circular orbits: Rayleigh amplitudes, log-uniform periods and uniform phases."""

    def logprior(x: dict[str, jax.Array]) -> jax.Array:
        amplitude, period = x["amplitude"] / AMPLITUDE_SCALE, x["period"]
        terms = jnp.log(amplitude) - amplitude**2 / 2 - jnp.log(period)
        terms += uniform.logpdf(x["phase"], 0, 2 * np.pi)
        is_inside = (amplitude > 0) & (PERIODS[0] <= period) & (period <= PERIODS[1])
        return (
            norm.logpdf(x["offset"], 0, OFFSET_SCALE) + jnp.where(is_inside, terms, -jnp.inf).sum()
        )

    def sample_prior(key: jax.Array, n: int) -> dict[str, jax.Array]:
        first, second = jax.random.split(key)
        u = jax.random.uniform(first, (3, n, num_planets))
        return {
            "offset": OFFSET_SCALE * jax.random.normal(second, (n,)),
            "amplitude": AMPLITUDE_SCALE * jnp.sqrt(-2 * jnp.log1p(-u[0])),
            "period": PERIODS[0] * (PERIODS[1] / PERIODS[0]) ** u[1],
            "phase": 2 * np.pi * u[2],
        }

    def loglikelihood(x: dict[str, jax.Array]) -> jax.Array:
        waves = x["amplitude"] * jnp.sin(2 * np.pi * TIMES[:, None] / x["period"] + x["phase"])
        return norm.logpdf(VELOCITIES, x["offset"] + waves.sum(axis=1), NOISE).sum()

    return Model(logprior, loglikelihood, sample_prior, 0.1, exact_log_evidence(num_planets))


def exact_log_evidence(num_planets: int) -> float:
    """Given its periods the model is linear and Gaussian, so integrate only over them."""
    frequencies = np.linspace(1 / PERIODS[1], 1 / PERIODS[0], 1201)
    widths = integrate.trapezoid(np.eye(len(frequencies)), frequencies)
    log_masses = np.log(widths / frequencies / np.log(PERIODS[1] / PERIODS[0]))
    angles = 2 * np.pi * frequencies[:, None] * TIMES
    waves = AMPLITUDE_SCALE * np.stack([np.sin(angles), np.cos(angles)], axis=-1)

    def integral(design: np.ndarray, num_left: int) -> Any:
        if num_left == 0:
            inner = np.eye(design.shape[-1]) + design.mT @ design / NOISE**2
            pull = (design.mT @ VELOCITIES / NOISE**2)[..., None]
            gain = (pull * np.linalg.solve(inner, pull)).sum((-1, -2)) - np.linalg.slogdet(inner)[1]
            return gain / 2 - np.sum((VELOCITIES / NOISE) ** 2 + np.log(2 * np.pi * NOISE**2)) / 2
        wider = np.concatenate([np.broadcast_to(design, (len(waves), *design.shape)), waves], -1)
        logs = integral(wider, 0) if num_left == 1 else [integral(x, num_left - 1) for x in wider]
        return special.logsumexp(log_masses + logs)

    return float(integral(np.full((len(TIMES), 1), OFFSET_SCALE), num_planets))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = parser.parse_args().seeds
    print(calibration.HEADER)
    for name, support in [("declared", SUPPORT), ("undeclared", None)]:
        results = {}
        for count in range(3):
            results[f"{count} planets"] = calibration.report(
                f"{count} planets, {name}", model(count)._replace(support=support), seeds
            )
        print(pa.compare(results))


if __name__ == "__main__":
    main()
