"""`tune_annealing`: raising the lower bound by stochastic gradients."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais._jax.control import select
from probjax_ais.core.checks import check_count, check_key, is_traced
from probjax_ais.core.compilation import compiled
from probjax_ais.core.packing import Code, Packed, call_method, pack, pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.densities.density import LogDensity
from probjax_ais.gradients.annealing import Annealing
from probjax_ais.gradients.lower_bound import evidence_lower_bound
from probjax_ais.population.noise import split

# After an iteration in which a run diverged, of the log step sizes.
_RETREAT = 0.1


class Tuned(NamedTuple):
    """What `tune_annealing` returns.

    Attributes:
        annealing: The fitted `Annealing`.
        bounds: Each iteration's estimate of the lower bound, shape (num_iterations,). NaN
            where it or its gradient was not finite, and the update was skipped.
    """

    annealing: Annealing
    bounds: jax.Array


def tune_annealing(
    key: jax.Array,
    logtarget: LogDensity,
    annealing: Annealing,
    *,
    optimizer: Any = None,
    num_iterations: int = 1000,
    num_particles: int = 32,
    support: PyTree = None,
) -> Tuned:
    """Fit the base, schedule and step sizes to maximise `evidence_lower_bound`.

    An iteration whose gradient is not finite only shortens the steps. Like any variational fit,
    the result may settle on one mode.

    Args:
        key: A random key.
        logtarget: See `annealed_draws`.
        annealing: Where to start, from `Annealing.start`.
        optimizer: Any optax optimiser. By default Adam on clipped gradients, with a rate that
            falls from 0.05 to 0.
        num_iterations: The number of gradient steps.
        num_particles: The runs in each.
        support: See `annealed_draws`.

    Raises:
        ValueError: If most of the last iterations were skipped. Under a trace, check `bounds`.

    Example:
        >>> logtarget = lambda x: -2 * (x - 3) ** 2
        >>> tuned = tune_annealing(jax.random.key(0), logtarget, Annealing.start(0.0, 2))
        >>> bool(abs(tuned.bounds[-100:].mean() - jnp.log(jnp.pi / 2) / 2) < 0.02)
        True
    """
    key = check_key(key)
    num_iterations = check_count("num_iterations", num_iterations)
    if optimizer is None:
        optimizer = _default_optimizer(num_iterations)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be like optax.adam(0.01), but got {optimizer!r}.")
    parts = pack_function("logtarget", logtarget), pack(optimizer), Packed.of(support)
    tuned = _tune(key, *parts, annealing, num_iterations, num_particles)
    if not is_traced(tuned) and jnp.isnan(tuned.bounds[-1 - num_iterations // 10 :]).mean() > 0.5:
        raise ValueError(
            "The lower bound or its gradient is still not finite. logtarget must be finite and "
            "twice differentiable wherever a run can go: declare its bounds with support=, or "
            "start from a narrower base."
        )
    return tuned


def _default_optimizer(num_iterations: int) -> Any:
    import optax  # Here, to keep importing the package quick.

    rate = optax.cosine_decay_schedule(0.05, num_iterations)
    return optax.chain(optax.clip_by_global_norm(100.0), optax.adam(rate, b2=0.99))


@functools.partial(compiled, static_argnums=(5, 6))
def _tune(
    key: jax.Array,
    logtarget: Code,
    optimizer: Code,
    support: Code,
    annealing: Annealing,
    num_iterations: int,
    num_particles: int,
) -> Tuned:
    import optax

    def iterate(carry: tuple[Annealing, PyTree], key: jax.Array) -> PyTree:
        (old, state), loss = carry, _Loss(key, logtarget, support, num_particles)
        value, gradient = jax.value_and_grad(loss)(old)
        updates, new_state = optimizer.apply(_update, state, old, loss, value, gradient)
        is_sound = jnp.isfinite(value + optax.tree.norm(gradient) + optax.tree.norm(updates))
        cautious = old._replace(log_step_sizes=old.log_step_sizes - _RETREAT)
        carry = select(is_sound, (optax.apply_updates(old, updates), new_state), (cautious, state))
        return carry, jnp.where(is_sound, -value, jnp.nan)

    first = annealing, call_method(optimizer, "init", annealing)
    (annealing, _), bounds = jax.lax.scan(iterate, first, split(key, num_iterations))
    return Tuned(annealing, bounds)


@pytree_dataclass
class _Loss:
    key: jax.Array
    logtarget: Code
    support: Code
    num_particles: int = static()

    compares_fields = False

    def __call__(self, annealing: Annealing) -> jax.Array:
        options = {"num_particles": self.num_particles, "support": self.support.unpack()}
        return -evidence_lower_bound(self.key, self.logtarget, annealing, **options)


def _update(
    optimizer: Any, state: PyTree, old: Annealing, loss: _Loss, value: jax.Array, gradient: PyTree
) -> tuple[PyTree, PyTree]:
    import optax

    solver = optax.with_extra_args_support(optimizer)
    return solver.update(gradient, state, old, value=value, grad=gradient, value_fn=loss)
