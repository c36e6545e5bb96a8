"""Markov chains over the parameters and the path: `pmmh` and `particle_gibbs`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from probjax_ais.core.checks import check_count, check_key
from probjax_ais.core.compilation import compiled
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.packing import Code, Packed, pack, pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.densities.density import LogDensity, scalar
from probjax_ais.densities.noisy import key_of, noisy
from probjax_ais.moves.ensemble import Move
from probjax_ais.moves.random_walk import random_walk
from probjax_ais.population.noise import fork
from probjax_ais.population.particles import has_moved, lower
from probjax_ais.ssm.conditional import logjoint, next_path
from probjax_ais.ssm.model import Model, check_model
from probjax_ais.ssm.passes import Pass
from probjax_ais.ssm.series import Series, as_arrays
from probjax_ais.ssm.smoothing import draw_paths


class PathState(NamedTuple):
    """The state of `pmmh` or `particle_gibbs`.

    Attributes:
        position: The parameters, `theta`.
        path: The states, with leaves of shape (T, ...).
        chain: Internal: the state of the move.
    """

    position: PyTree
    path: PyTree
    chain: PyTree


@pytree_dataclass
class PathChain:
    """See `Kernel` for the methods. Its params and info are its move's."""

    filtering: Pass
    logprior: Code
    move: Code
    is_gibbs: bool = static()

    def init(self, key: jax.Array, theta: PyTree) -> PathState:
        """Start at `theta`, with a path that a filter draws."""
        return self._init(check_key(key), as_arrays(theta))

    def init_params(self, state: PathState, /, **overrides: Any) -> PyTree:
        """Return the move's params, with some fields overridden."""
        return self._chain(state.path).init_params(state.chain, **overrides)

    def default_adaptation(self) -> Adaptor:
        """Return the move's adaptor."""
        return self._chain(None).default_adaptation()

    def step(self, key: jax.Array, state: PathState, params: PyTree) -> tuple[PathState, PyTree]:
        """Move the parameters and the path once."""
        return self._step(check_key(key), state, params)

    def refresh(self, state: PathState) -> PathState:
        """Evaluate the move's target again."""
        return state._replace(chain=self._chain(state.path).init(jax.random.key(0), state.position))

    def status(self, state: PathState) -> jax.Array:
        """Fail unless the move's target is finite."""
        return self._chain(state.path).status(state.chain)

    def probe(self, state: PathState, params: PyTree) -> jax.Array:
        """Return the move's target at the position."""
        return self._chain(state.path).probe(state.chain, params)

    def try_moves(self, state: PathState, params: PyTree) -> PyTree:
        """Return what a user's moves do at the position, by which a checkpoint knows them."""
        chain = self._chain(state.path)
        return chain.try_moves(state.chain, params) if hasattr(chain, "try_moves") else None

    def _chain(self, path: PyTree) -> Any:
        given = Partial(logjoint, self.filtering, path) if self.is_gibbs else noisy(self.filtering)
        return self.move.unpack()(Partial(_logposterior, self.logprior, pack(given)))

    def _path_at(self, theta: PyTree) -> PyTree:
        """Draw through the very pass whose estimate the chain holds."""
        return lower(draw_paths(key_of(theta), self.filtering, theta, 1))

    @compiled
    def _init(self, key: jax.Array, theta: PyTree) -> PathState:
        theta = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), theta)
        path = self._path_at(theta)
        return PathState(theta, path, self._chain(path).init(key, theta))

    @compiled
    def _step(self, key: jax.Array, state: PathState, params: PyTree) -> tuple[PathState, PyTree]:
        if self.is_gibbs:
            path = next_path(fork(key, 0), self.filtering, state.position, state.path)
            state = self.refresh(state._replace(path=path))
        chain, info = self._chain(state.path).step(key, state.chain, params)
        path = state.path
        if not self.is_gibbs:
            moved = has_moved(chain.position, state.position)
            path = jax.lax.cond(moved, self._path_at, lambda _: state.path, chain.position)
        return PathState(chain.position, path, chain), info


def pmmh(
    model: Model,
    logprior: LogDensity,
    observations: PyTree,
    *,
    inputs: PyTree = None,
    observed: PyTree = None,
    num_particles: int = 128,
    move: Move | None = None,
) -> PathChain:
    """Particle marginal Metropolis-Hastings, on the filter that `filter` would choose.

    Args:
        model: The model.
        logprior: Maps real parameters `theta` to a number.
        observations: As for `filter`.
        inputs: Likewise.
        observed: Likewise.
        num_particles: Of each filter. Aim for an error of about 1 in the log-likelihood.
        move: One that needs no gradient; by default, `random_walk()`.
    """
    series = Series.of(observations, inputs, observed)
    return _path_chain(model, logprior, series, num_particles, move, is_gibbs=False)


def particle_gibbs(
    model: Model,
    logprior: LogDensity,
    observations: PyTree,
    *,
    inputs: PyTree = None,
    observed: PyTree = None,
    num_particles: int = 32,
    move: Move | None = None,
) -> PathChain:
    """Particle Gibbs with ancestor sampling. The transition needs a density.

    The arguments are as for `pmmh`, but `move` acts given the path, so it may use gradients.
    """
    series = Series.of(observations, inputs, observed)
    return _path_chain(model, logprior, series, num_particles, move, is_gibbs=True)


def _path_chain(
    model: Model, logprior: LogDensity, series: Series, size: int, move: Move | None, is_gibbs: bool
) -> PathChain:
    filtering = Pass(check_model(model), series, check_count("num_particles", size, minimum=2))
    return PathChain(
        filtering, pack_function("logprior", logprior), Packed.of(move or random_walk()), is_gibbs
    )


def _logposterior(logprior: Code, loglikelihood: Code, theta: PyTree) -> jax.Array:
    prior = scalar("logprior", logprior)(theta)
    return prior + jax.lax.cond(
        prior > -jnp.inf, loglikelihood.__call__, lambda _: jnp.zeros((), float), theta
    )
