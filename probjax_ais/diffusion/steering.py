"""What `diffusion_smc` asks of a guide, for a whole population at once."""

import abc
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probjax_ais.core.checks import check_count
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status
from probjax_ais.diffusion.schedules import Level, NoiseSchedule
from probjax_ais.population.noise import Noise


class Stride(NamedTuple):
    """One step down the time grid."""

    start: Level
    end: Level

    @property
    def kept(self) -> jax.Array:
        """The share of the squared blur that is left at the end, which is below 1."""
        share = (self.end.blur / self.start.blur) ** 2
        return jnp.minimum(share, 1 - jnp.finfo(share.dtype).eps)


class Scene(NamedTuple):
    """All that a guide is told in one step, besides the particles.

    `denoised` is that of the `Transition` that made them.
    """

    params: PyTree
    memory: PyTree
    denoised: jax.Array | None
    stride: Stride
    batch_size: int | None
    reject_nan: bool


class Outlook(NamedTuple):
    """What a guide sees ahead of n particles.

    Attributes:
        log_twist: Shape (n,). The sampler replaces entries that are not finite.
        hints: What the guide needs to move each particle; leaves have shape (n, ...).
    """

    log_twist: jax.Array
    hints: PyTree


class Transition(NamedTuple):
    """New particles, and the log of the factor that each one's untwisted weight gains.

    A multistep guide adds the `denoised` estimates that they came from: NaN at the start.
    """

    particles: jax.Array
    log_factors: jax.Array
    denoised: jax.Array | None = None


class Steering(abc.ABC):
    """The base of all guides.

    A path's final weight is the product of the factors of its moves. Twists only decide which
    paths are resampled, and are divided out again. So they, like the proposals, may be noisy
    and may depend on the whole population, and the estimate of Z stays unbiased.
    """

    schedule: NoiseSchedule
    shape: tuple[int, ...]

    def default_params(self) -> PyTree:
        """Return the params to use when `run` is given None."""
        return None

    def spans(self, first: Level, last: Level) -> jax.Array | bool:
        """Whether a grid between these levels leads to the target."""
        return True

    def status(self, memory: PyTree) -> jax.Array:
        """Return the `Status` code that what `start` learned deserves."""
        return jnp.int32(Status.OK)

    @abc.abstractmethod
    def functions(self, params: PyTree, time: jax.Array) -> list[Callable[[jax.Array], Any]]:
        """Return the user's functions, as ones of a single particle. The target comes first."""

    @abc.abstractmethod
    def start(
        self, key: jax.Array, level: Level, num_particles: int, batch_size: int | None
    ) -> tuple[Transition, PyTree]:
        """Draw the first particles, and return with them what the guide wants to remember."""

    @abc.abstractmethod
    def look(self, noise: Noise, scene: Scene, particles: jax.Array) -> Outlook:
        """Evaluate the twist at the start of the stride."""

    @abc.abstractmethod
    def advance(
        self, noise: Noise, scene: Scene, particles: jax.Array, hints: PyTree
    ) -> Transition:
        """Move to the end of the stride."""

    @abc.abstractmethod
    def finish(self, noise: Noise, scene: Scene, particles: jax.Array, hints: PyTree) -> Transition:
        """Make the last move, whose factors include the target."""


def as_shape(shape: Any) -> tuple[int, ...]:
    """Return the shape of one particle as a tuple."""
    sizes = (shape,) if isinstance(shape, Integral) else shape
    if not isinstance(sizes, tuple | list):
        raise TypeError(f"shape must be that of one particle, such as (2,), but got {shape!r}.")
    return tuple(check_count("Each entry of shape", size) for size in sizes)
