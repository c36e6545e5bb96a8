"""BlackJAX's adaptive SMC with its moves tuned to the particles, over a grid of settings."""

from collections.abc import Callable
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
from blackjax.smc.waste_free import waste_free_smc
from jax.flatten_util import ravel_pytree

from benchmarks.models import Model


class Setting(NamedTuple):
    """No leapfrog steps means a random walk, and one is MALA."""

    num_particles: int
    num_leapfrog_steps: int
    num_moves: int
    target_ess: float
    dense: bool
    waste_free: bool = False

    def __str__(self) -> str:
        move = f"HMC({self.num_leapfrog_steps})" if self.num_leapfrog_steps else "walk"
        extras = ("dense" if self.dense else "diagonal") + ", waste-free" * self.waste_free
        return f"{self.num_particles}, {self.num_moves} x {move}, ESS {self.target_ess}, {extras}"


def grid(name: str) -> list[Setting]:
    """Return the settings worth trying. Cheap targets afford larger populations."""
    if name == "pines":
        return [Setting(256, 8, 1, 0.8, False), Setting(256, 8, 3, 0.5, False)]
    if name in ("sonar", "ionosphere"):
        return [
            Setting(8192, 3, 1, 0.7, True),
            Setting(4096, 4, 3, 0.5, True),
            Setting(2048, 4, 5, 0.5, False),
            Setting(2048, 16, 1, 0.7, False),
        ]
    n = 4096 if name.startswith("pima") else 16384
    return [
        Setting(n, 2, 1, 0.7, True),
        Setting(n, 4, 3, 0.5, False),
        Setting(n // 2, 12, 1, 0.8, False),
        Setting(2 * n, 0, 1, 0.5, True),
        Setting(n, 0, 5, 0.5, True),
        Setting(2 * n, 0, 7, 0.5, True, waste_free=True),
    ]


def wide_grid(sizes: tuple[int, ...]) -> list[Setting]:
    """Return settings with these populations, since the CPU's leave an accelerator idle."""
    moves = (2, 1, 0.7, True), (4, 3, 0.5, False), (4, 3, 0.5, True), (0, 1, 0.5, True)
    return [Setting(size, *move) for size in sizes for move in moves]


def program(model: Model, setting: Setting) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]]:
    """Return one compiled loop from a key to log Z and the number of evaluations."""
    size = ravel_pytree(model.sample_prior(jax.random.key(0), 1))[0].size
    num_steps = setting.num_leapfrog_steps
    module = blackjax.hmc if num_steps else blackjax.additive_step_random_walk
    first_step_size = min(size**-0.25, 3 / num_steps) if num_steps else 2.38 * size**-0.5
    options: dict[str, Any] = {"num_mcmc_steps": setting.num_moves}
    num_chains = setting.num_particles
    if setting.waste_free:
        num_chains //= setting.num_moves + 1
        strategy = waste_free_smc(setting.num_particles, setting.num_moves + 1)
        options = {"num_mcmc_steps": None, "update_strategy": strategy}

    def sampler(particles: Any, step_size: jax.Array) -> Any:
        rows = jax.vmap(lambda x: ravel_pytree(x)[0])(particles)
        metric = jnp.cov(rows.T) if setting.dense else rows.var(axis=0)
        settings: Any = step_size, metric, num_steps
        if not num_steps:
            root = jnp.linalg.cholesky(metric) if setting.dense else jnp.sqrt(metric)
            settings = (blackjax.mcmc.random_walk.normal(step_size * root),)

        def move(key: jax.Array, state: Any, logdensity: Any) -> Any:
            return module.build_kernel()(key, state, logdensity, *settings)

        resample = blackjax.smc.resampling.systematic
        densities = model.logprior, lambda x: model.loglikelihood(x).sum()
        parts = *densities, move, module.init, {}, resample, setting.target_ess
        return blackjax.adaptive_tempered_smc(*parts, **options)

    def estimate(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        def step(carry: Any) -> Any:
            state, step_size, log_evidence, index = carry
            kernel = sampler(state.particles, step_size)
            state, info = kernel.step(jax.random.fold_in(run_key, index), state)
            surplus = info.update_info.acceptance_rate.mean() - (0.65 if num_steps else 0.234)
            log_evidence += info.log_likelihood_increment
            return state, step_size * jnp.exp(surplus), log_evidence, index + 1

        draw_key, run_key = jax.random.split(key)
        particles, zero = model.sample_prior(draw_key, setting.num_particles), jnp.zeros(())
        state = sampler(particles, zero).init(particles)._replace(tempering_param=zero)
        *_, log_evidence, num_stages = jax.lax.while_loop(
            lambda carry: (carry[0].tempering_param < 1) & (carry[3] < 1000),
            step,
            (state, zero + first_step_size, zero, jnp.int32(0)),
        )
        per_chain = setting.num_moves * max(num_steps, 1) + 1
        return log_evidence, num_stages * float(num_chains * per_chain + setting.num_particles)

    return jax.jit(estimate)
