"""The same work, written for each library as `(key, particles) -> Outcome`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.smc.waste_free import waste_free_smc
from jax.flatten_util import ravel_pytree

import probjax_ais as pa
from benchmarks.models import Model

NUM_LEAPFROG_STEPS = 4
TARGET_ESS = 0.5
CHAIN_LENGTH = 16


class Work(NamedTuple):
    """What to run. `mode` is fixed, adaptive, waste-free (on the fixed schedule) or ais."""

    model: Model
    num_particles: int
    move: str
    mode: str
    dense: bool = False

    @property
    def schedule(self) -> np.ndarray:
        if self.mode == "ais":
            return np.linspace(0, 1, 101, dtype=np.float32)[1:]
        return np.linspace(0, 1, 11, dtype=np.float32)[1:] ** 3

    @property
    def num_moves(self) -> int:
        return {"ais": 1, "waste-free": CHAIN_LENGTH - 1}.get(self.mode, 10)

    @property
    def num_chains(self) -> int:
        return self.num_particles // (CHAIN_LENGTH if self.mode == "waste-free" else 1)

    def draw(self, key: jax.Array) -> Any:
        return self.model.sample_prior(key, self.num_particles)


class Outcome(NamedTuple):
    """What every side must produce."""

    particles: Any
    log_evidence: Any
    num_steps: Any


Program = Callable[[jax.Array, Any], Outcome]


def ours(work: Work) -> Program:
    """Call `init` and `run` as a user does, with no `jit` around them."""
    move = {
        "hmc": pa.hmc(NUM_LEAPFROG_STEPS, dense=work.dense),
        "mala": pa.mala(dense=work.dense),
        "rw": pa.random_walk(dense=work.dense),
    }[work.move]
    moves = {"num_mcmc_steps": work.num_moves}
    options = {
        "adaptive": {"target_ess": TARGET_ESS, **moves},
        "waste-free": {"waste_free": CHAIN_LENGTH},
    }
    sampler = pa.ais if work.mode == "ais" else pa.smc
    kernel = sampler(*work.model[:2], move=move, **options.get(work.mode, moves))
    args = () if work.mode == "adaptive" else (work.schedule,)
    num_steps = 1000 if work.mode == "adaptive" else len(work.schedule)
    key = jax.random.key(0)
    params = kernel.init_params(kernel.init(key, work.draw(key)), step_size=work.model.step_size)

    def program(key: jax.Array, particles: Any) -> Outcome:
        state = kernel.init(key, particles)
        # Nothing is tuned, so some runs rightly end in a status.
        result = pa.run(key, kernel, state, params, num_steps, args=args, throw=False)
        return Outcome(result.state.particles, result.state.log_evidence, result.num_steps_taken)

    return program


def _blackjax_move(work: Work) -> tuple[Any, Any]:
    step_size = work.model.step_size
    size = ravel_pytree(work.model.sample_prior(jax.random.key(0), 1))[0].size
    metric = jnp.eye(size) if work.dense else jnp.ones(size)
    if work.move == "hmc":
        module, settings = blackjax.hmc, (step_size, metric, NUM_LEAPFROG_STEPS)
    elif work.move == "mala":
        module, settings = blackjax.mala, (step_size**2 / 2,)
    else:
        module = blackjax.additive_step_random_walk
        settings = (blackjax.mcmc.random_walk.normal(step_size * metric),)
    kernel = module.build_kernel()
    return lambda key, state, logdensity: kernel(key, state, logdensity, *settings), module.init


def blackjax_smc(work: Work) -> Program:
    """BlackJAX's whole loop in one program, which stops at temperature 1."""
    common = *work.model[:2], *_blackjax_move(work), {}, blackjax.smc.resampling.systematic
    if work.mode == "adaptive":
        sampler = blackjax.adaptive_tempered_smc(*common, TARGET_ESS, num_mcmc_steps=10)
    elif work.mode == "waste-free":
        strategy = waste_free_smc(work.num_particles, CHAIN_LENGTH)
        sampler = blackjax.tempered_smc(*common, num_mcmc_steps=None, update_strategy=strategy)
    else:
        sampler = blackjax.tempered_smc(*common, num_mcmc_steps=10)

    def program(key: jax.Array, particles: Any) -> Outcome:
        def step(carry: Any) -> Any:
            state, log_evidence, index = carry
            args = () if work.mode == "adaptive" else (jnp.asarray(work.schedule)[index],)
            state, info = sampler.step(jax.random.fold_in(key, index), state, *args)
            return state, log_evidence + info.log_likelihood_increment, index + 1

        zero = jnp.zeros(())
        first = sampler.init(particles)._replace(tempering_param=zero), zero, jnp.int32(0)
        state, *rest = jax.lax.while_loop(lambda c: c[0].tempering_param < 1, step, first)
        return Outcome(state.particles, *rest)

    return jax.jit(program)


def tfp_ais(work: Work) -> Program:
    """TensorFlow Probability's AIS in one program. It offers only a linear schedule."""
    from tensorflow_probability.substrates import jax as tfp

    model, step_size = work.model, work.model.step_size

    def make_kernel(logdensity: Any) -> Any:
        if work.move == "hmc":
            return tfp.mcmc.HamiltonianMonteCarlo(logdensity, step_size, NUM_LEAPFROG_STEPS)
        if work.move == "mala":
            return tfp.mcmc.MetropolisAdjustedLangevinAlgorithm(logdensity, step_size**2)
        proposal = tfp.mcmc.random_walk_normal_fn(step_size)
        return tfp.mcmc.RandomWalkMetropolis(logdensity, proposal)

    def program(key: jax.Array, particles: Any) -> Outcome:
        particles, log_weights, _ = tfp.mcmc.sample_annealed_importance_chain(
            num_steps=len(work.schedule),
            proposal_log_prob_fn=jax.vmap(model.logprior),
            target_log_prob_fn=jax.vmap(lambda x: model.logprior(x) + model.loglikelihood(x)),
            current_state=particles,
            make_kernel_fn=make_kernel,
            seed=key,
        )
        return Outcome(particles, jax.nn.logmeanexp(log_weights), len(work.schedule))

    return jax.jit(program)
