"""The bare cost of a run's likelihood evaluations, with no sampler around them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.contestants import NUM_LEAPFROG_STEPS, Work


def bare_evaluations(work: Work) -> Callable[[int], Any]:
    """Return a function that makes the evaluations of that many steps' moves."""
    loglikelihood = work.model.loglikelihood
    draws = work.model.sample_prior(jax.random.key(0), work.num_chains)
    columns = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), draws)

    def nudge(x: Any, gradient: Any) -> Any:
        # Each evaluation needs a new point, or the compiler lifts it out of the loop.
        return jax.tree.map(lambda a, b: a + 1e-6 * b, x, gradient)

    def move(_: int, carry: Any) -> Any:
        x, total = carry
        if work.move == "rw":
            return nudge(x, x), total + jax.vmap(loglikelihood, -1)(x)
        if work.move == "hmc":
            gradient = jax.vmap(jax.grad(loglikelihood), -1, -1)
            x = jax.lax.fori_loop(1, NUM_LEAPFROG_STEPS, lambda _, x: nudge(x, gradient(x)), x)
        value, gradient = jax.vmap(jax.value_and_grad(loglikelihood), -1, -1)(x)
        return nudge(x, gradient), total + value

    @jax.jit
    def program(x: Any, num_moves: int) -> Any:
        return jax.lax.fori_loop(0, num_moves, move, (x, jnp.zeros(work.num_chains)))

    return lambda num_steps: program(columns, num_steps * work.num_moves)
