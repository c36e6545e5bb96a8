"""One step of a particle filter: look ahead, resample, propose, and weigh by the observation."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from probjax_ais._jax.control import select
from probjax_ais.core import placement
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status, first_failure
from probjax_ais.population import weights
from probjax_ais.population.fusion import materialise
from probjax_ais.population.genealogy import Genealogy
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import map_particles, take
from probjax_ais.population.reweighting import multiply
from probjax_ais.population.selection import Selected, Selection
from probjax_ais.population.step import Weighed, keep_last_good, resample_and_move
from probjax_ais.ssm import model as calls
from probjax_ais.ssm.model import Model
from probjax_ais.ssm.series import Series
from probjax_ais.ssm.small import times
from probjax_ais.ssm.state import Bookkeeping, FilterInfo, FilterState
from probjax_ais.ssm.twist import Tilted, Twist

# Mirrored pairs cancel best while the weights are still nearly equal.
TWISTED_THRESHOLD, PLAIN_THRESHOLD = 0.96, 0.5


class Scene(NamedTuple):
    """A model at one time."""

    model: Model
    theta: PyTree
    row: Series
    is_first: jax.Array

    def loglikelihood(self, x: PyTree) -> jax.Array:
        """Return the log density of the observation, given one state."""
        y, u, observed = self.row
        return calls.logdensity(self.model.observation, y, observed, self.theta, x, u)

    def logtransition(self, old: PyTree, new: PyTree) -> jax.Array:
        """Return the log density of one state, given the one before."""
        return calls.logdensity(self.model.transition, new, None, self.theta, old, self.row.inputs)

    def propagate(self, noise: Noise, particles: PyTree) -> PyTree:
        """Draw from the transition. The first states have been drawn already."""
        new = calls.propagate(self.model.transition, noise, self.theta, particles, self.row.inputs)
        return select(self.is_first, particles, new)


class Proposer(Protocol):
    """A way to choose parents and draw their successors."""

    def look_ahead(self, scene: Scene, particles: PyTree) -> jax.Array | None:
        """Return the log of each particle's promise, shape (n,), or None if all are equal."""

    def propose(self, scene: Scene, noise: Noise, parents: PyTree) -> tuple[PyTree, Any]:
        """Return successors, and the log of the transition over the proposal and the promise."""


class Guided(NamedTuple):
    """A user's `proposal` and `lookahead`. Without both, the bootstrap filter."""

    proposal: Any = None
    lookahead: Any = None

    def look_ahead(self, scene: Scene, particles: PyTree) -> jax.Array | None:
        if self.lookahead is None:
            return None
        y, u, _ = scene.row
        logs = map_particles(
            lambda x: jnp.sum(self.lookahead(scene.theta, x, y, u)), particles, None
        )
        return jnp.where(_is_guided(scene), logs, 0)

    def propose(self, scene: Scene, noise: Noise, parents: PyTree) -> tuple[PyTree, Any]:
        promises, (y, u, _) = self.look_ahead(scene, parents), scene.row
        factors = 0.0 if promises is None else -promises
        if self.proposal is None:
            return scene.propagate(noise, parents), factors

        def log_ratio(pair: tuple[PyTree, PyTree]) -> jax.Array:
            own = calls.logdensity(self.proposal, pair[1], None, scene.theta, pair[0], y, u)
            return scene.logtransition(*pair) - own

        new = calls.propagate(self.proposal, noise, scene.theta, parents, y, u)
        plain = parents if scene.row.observed is None else scene.propagate(noise, parents)
        ratios, is_guided = map_particles(log_ratio, (parents, new), None), _is_guided(scene)
        return select(is_guided, new, plain), factors + jnp.where(is_guided, ratios, 0)


class Twisted(NamedTuple):
    """Draws from a Gaussian transition times a twist, in mirrored pairs."""

    twist: Twist

    def look_ahead(self, scene: Scene, particles: PyTree) -> jax.Array:
        return map_particles(lambda x: self._tilted(scene, x).log_mass, particles, None)

    def propose(self, scene: Scene, noise: Noise, parents: jax.Array) -> tuple[PyTree, Any]:
        count, size = len(parents), len(self.twist.centre)
        # What the twist misses is mostly odd in the noise, and so cancels in a pair.
        paired = Noise(tuple(seed[::2] for seed in noise.seeds))  # type: ignore[arg-type]
        half = materialise(paired.normal(size, parents.dtype).T)
        normals = jnp.stack([half, -half], axis=1).reshape(-1, size)[:count]

        def move(pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            law = self._tilted(scene, pair[0])
            new = (law.mean + times(law.root, pair[1])).astype(parents.dtype)
            return new.reshape(pair[0].shape), -self.twist(new)

        return map_particles(move, (parents, normals), None)

    def _tilted(self, scene: Scene, x: jax.Array) -> Tilted:
        model, theta, row, is_first = scene
        law = calls.gaussian(model.transition, theta, x, row.inputs)
        if law is None or jnp.shape(law.mean) != jnp.shape(x):
            raise ValueError("A twist needs a Gaussian transition, of a state that is one array.")
        (mean, root), first = law.flat(), calls.gaussian(model.initial, theta)
        start = (x.ravel(), jnp.zeros_like(root)) if first is None else first.flat()
        return self.twist.tilt(*select(is_first, start, (mean, root)))


def first_state(
    key: jax.Array, model: Model, theta: PyTree, num_particles: int, has_genealogy: bool
) -> FilterState:
    """Return draws of the first state."""
    keys, zero = Noise.of(key, num_particles).fork(1).keys(0), jnp.zeros((), float)
    particles = map_particles(lambda key: calls.draw(model.initial, key, theta), keys, None)
    bookkeeping = Bookkeeping(
        theta=theta,
        ess=zero + 1,
        evidence_remainder=zero,
        offender=take(particles, 0),
        sound_until=jnp.int32(0),
        genealogy=Genealogy.start(num_particles) if has_genealogy else None,
        placement=placement.current(),
    )
    log_weights, ok = weights.uniform(num_particles), jnp.int32(Status.OK)
    return FilterState(particles, log_weights, jnp.int32(0), zero, ok, zero, bookkeeping)


def take_step(
    key: jax.Array,
    state: FilterState,
    model: Model,
    theta: PyTree,
    row: Series,
    proposer: Proposer,
    selection: Selection,
) -> tuple[FilterState, FilterInfo]:
    """Take in one observation, or else keep the last good population."""
    scene = Scene(model, theta, row.filled(), state.time == 0)
    promises = proposer.look_ahead(scene, state.particles)
    ahead = state if promises is None else _reweight(state, promises)

    def move(old: FilterState, selected: Selected) -> tuple[FilterState, None]:
        noise = Noise.of(key, len(old.log_weights))
        parents = take(old.particles, selected.parents)  # type: ignore[arg-type]
        particles, factors = proposer.propose(scene, noise, parents)
        particles = jax.tree.map(materialise, particles)
        factors = factors + map_particles(scene.loglikelihood, particles, None)
        new = _reweight(old._replace(particles=particles, time=old.time + 1), factors)
        if (genealogy := old.bookkeeping.genealogy) is not None:
            until = jnp.where(genealogy.has_collapsed, old.bookkeeping.sound_until, old.time)
            new = new._replace(bookkeeping=new.bookkeeping._replace(sound_until=until))
        return keep_last_good(state, new, new.bookkeeping.offender), None

    weighed = Weighed(ahead, ahead.bookkeeping.ess, lambda: ahead.bookkeeping.offender)
    is_running = state.status == Status.OK
    stepped = resample_and_move(key, state, weighed, selection, move, is_running=is_running)
    return stepped.state, FilterInfo(stepped.ess, stepped.resampled, stepped.ancestors)


def probe_model(model: Model, theta: PyTree, row: Series) -> jax.Array:
    """Return the sizes of a few fixed first and second states, and their log-likelihoods."""
    scene, keys = (
        Scene(model, theta, row.filled(), jnp.array(False)),
        jax.random.split(jax.random.key(0), 7),
    )
    first = jax.vmap(lambda key: calls.draw(model.initial, key, theta))(keys)
    second = jax.vmap(lambda key, x: calls.draw(model.transition, key, theta, x, row.inputs))(
        keys, first
    )
    sizes = [jnp.sum(jnp.abs(x), dtype=float) for x in jax.tree.leaves((first, second))]
    return jnp.append(jnp.stack(sizes), jax.vmap(scene.loglikelihood)(first))


def _is_guided(scene: Scene) -> jax.Array:
    """A user's guesses need a state before, and a whole observation."""
    masks = [jnp.all(mask) for mask in jax.tree.leaves(scene.row.observed)]
    return ~scene.is_first & jnp.all(jnp.array(masks, bool))


def _reweight(state: FilterState, log_factors: jax.Array) -> FilterState:
    product = multiply(
        state.log_weights, materialise(log_factors.astype(float)), state.nan_share, False
    )
    failures = {Status.INVALID_DENSITY: product.is_invalid, Status.ZERO_WEIGHTS: product.is_zero}
    offender = jax.lax.cond(
        product.is_invalid,
        lambda: take(state.particles, jnp.argmax(product.offends)),
        lambda: state.bookkeeping.offender,
    )
    new = product.onto(state)
    bookkeeping = new.bookkeeping._replace(ess=product.ess, offender=offender)
    return new._replace(status=first_failure(failures), bookkeeping=bookkeeping)
