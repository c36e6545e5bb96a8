"""Fitting a mixture to an unnormalised density, by rounds of refitting and searching for modes."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from probjax_ais._jax.control import select, when
from probjax_ais.diffusion.exploration import relocate, scatter
from probjax_ais.diffusion.frame import Frame
from probjax_ais.diffusion.hidden_modes import Search
from probjax_ais.diffusion.mixture import GaussianMixture
from probjax_ais.diffusion.refitting import Warmup, refit
from probjax_ais.population import weights
from probjax_ais.population.noise import Noise

_MIN_DRAWS, _MAX_DRAWS, _DRAWS_PER_COORDINATE = 128, 1024, 16
_SHARE_OF_SEARCH_ROUNDS, _COMPONENTS_PER_SEARCH = 0.6, 8
# Components learn alone at first, since small tiles would hide the target's correlations.
_LONE_ROUNDS = 0.35
_MARGIN, _WIDE_SHARE, _WIDE_FACTOR = 0.3, 0.03, 1.5


def warm_up(
    key: jax.Array,
    log_target: Callable[[jax.Array], jax.Array],
    location: jax.Array,
    scale: jax.Array,
    num_components: int,
    num_rounds: int,
    search: Search | None,
) -> Warmup:
    """Fit to a density of (d, n) points. The search starts from `location` and `scale`, (d, 1)."""
    size, dtype = len(location), location.dtype
    num_draws = min(max(_DRAWS_PER_COORDINATE * size, _MIN_DRAWS), _MAX_DRAWS)
    num_searches = math.ceil(num_components / _COMPONENTS_PER_SEARCH)

    def valid_target(points: jax.Array) -> jax.Array:
        values = log_target(points)
        return jnp.where(values < jnp.inf, values, -jnp.inf)

    def fresh_start(
        noise: Noise, frame: Frame, centres: jax.Array, scales: jax.Array
    ) -> GaussianMixture:
        means, deviations = scatter(noise, centres, scales)
        return GaussianMixture(
            weights.uniform(num_components), frame.to_inner(means), deviations / 2
        )

    def restart(key: jax.Array, fit: Warmup, along_diagonal: jax.Array) -> GaussianMixture:
        # Orthants and boxes, which chance would not hit in many dimensions, hold the diagonal.
        noise = Noise.of(key, num_components)
        log_widening, offset = noise.normal(2, dtype)
        scales = scale * jnp.exp(2 * log_widening)
        centres, scales = select(
            along_diagonal, (location + offset * scales, scales / 16), (location, scales)
        )
        fresh = fresh_start(noise.skip(2), fit.frame, centres, scales)
        return fresh._replace(log_shares=fit.mixture.log_shares)

    def explore(key: jax.Array, fit: Warmup, spareness: jax.Array) -> GaussianMixture:
        # Half search where the user pointed, and half around what has been found.
        noise = Noise.of(key, 2 * num_searches * num_draws)
        pointed = fit.frame.to_inner(scatter(noise, location, scale)[0])
        nearby, _ = scatter(noise.skip(size + 1), *fit.mixture.moments())
        starts = jnp.concatenate([x.reshape(size, num_searches, -1) for x in (pointed, nearby)], 2)
        return relocate(fit, valid_target, starts, spareness)

    def one_round(index: jax.Array, old: Warmup) -> Warmup:
        keys = jax.random.split(jax.random.fold_in(key, index + 1), 3)
        noise = Noise.of(keys[0], num_components * num_draws)
        fit, is_lost, spareness = refit(noise, valid_target, old, index < _LONE_ROUNDS * num_rounds)
        # A component that saw none of the support starts again, on some other scale.
        fresh = restart(keys[1], fit, index % 2 == 0)
        fit = fit._replace(mixture=select(is_lost, fresh, fit.mixture))
        is_early = index < _SHARE_OF_SEARCH_ROUNDS * num_rounds
        mixture = jax.lax.cond(
            is_early, lambda: explore(keys[2], fit, spareness), lambda: fit.mixture
        )
        is_due = search is not None and index == math.ceil(_SHARE_OF_SEARCH_ROUNDS * num_rounds)
        return when(is_due, lambda fit: search(keys[2], fit), fit._replace(mixture=mixture))  # type: ignore[misc]

    frame = Frame.at(location)
    mixture = fresh_start(
        Noise.of(jax.random.fold_in(key, 0), num_components), frame, location, scale
    )
    first = Warmup(frame, mixture, jnp.zeros((), dtype), jnp.int32(0))
    fit = jax.lax.fori_loop(0, num_rounds, one_round, first)
    return fit._replace(mixture=_widened(fit.mixture))


def _widened(mixture: GaussianMixture) -> GaussianMixture:
    """Widen each component a little, and add one for the tails and the gaps between them."""
    mean, deviation = mixture.moments()
    scales = mixture.scales * (1 + _MARGIN / math.sqrt(len(mean)))
    return GaussianMixture(
        jnp.append(mixture.log_shares + math.log1p(-_WIDE_SHARE), math.log(_WIDE_SHARE)),
        jnp.hstack([mixture.means, mean]),
        jnp.hstack([scales, _WIDE_FACTOR * deviation]),
    )
