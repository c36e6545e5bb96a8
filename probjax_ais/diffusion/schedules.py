"""Noise schedules: how much of a clean point is left at each time."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from probjax_ais.core.checks import check_count, check_values, is_traced
from probjax_ais.core.packing import Code, Packed, call_method, pack
from probjax_ais.core.pytrees import pytree_dataclass

_TABLE_SIZE = 2048


class Level(NamedTuple):
    """One time of a schedule, at which a point is `signal * clean + noise * normal draw`."""

    time: jax.Array
    signal: jax.Array
    noise: jax.Array

    @property
    def blur(self) -> jax.Array:
        """The standard deviation of `point / signal` about the clean point."""
        return self.noise / self.signal


class NoiseSchedule(abc.ABC):
    """The base of all schedules. For your own, set `t_min` and `t_max` and write `scales`.

    Example:
        >>> class Linear(NoiseSchedule):
        ...     t_min, t_max = 0.002, 80.0
        ...     def scales(self, t):
        ...         return 1.0, t
        >>> [round(float(t), 3) for t in Linear().times(2)]
        [80.0, 0.4, 0.002]
    """

    t_min: Any
    t_max: Any

    @abc.abstractmethod
    def scales(self, t: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
        """Return positive `(signal, noise)`, shaped like `t`. Their ratio falls as `t` rises."""

    def level(self, t: ArrayLike) -> Level:
        """Return `t` with its scales, as arrays."""
        t = jnp.asarray(t, float)
        return Level(t, *(jnp.asarray(scale, float) for scale in self.scales(t)))

    def times(self, num_steps: int) -> jax.Array:
        """Return `num_steps + 1` times from `t_max` to `t_min`, even in log(signal / noise)."""
        table = jnp.geomspace(self.t_min, self.t_max, _TABLE_SIZE)
        times = self._spread(table, num_steps)
        return times.at[0].set(self.t_max).at[-1].set(self.t_min)

    def has_time(self, t: jax.Array) -> jax.Array:
        """Which entries of `t` are times of this schedule, to within rounding."""
        slack = 2 * np.finfo(np.float32).eps * self.t_max
        return (t >= self.t_min - slack) & (t <= self.t_max + slack) & (t > 0)

    def network_time(self, t: jax.Array) -> jax.Array:
        """Return `t` as a network takes it."""
        return t

    def _spread(self, table: jax.Array, num_steps: int) -> jax.Array:
        log_blur = jnp.log(self.level(table).blur)
        wanted = jnp.linspace(log_blur[-1], log_blur[0], check_count("num_steps", num_steps) + 1)
        return jnp.interp(wanted, log_blur, table)


@pytree_dataclass
class VPNoiseSchedule(NoiseSchedule):
    """Variance preserving: `signal**2 + noise**2` is 1, and the noising rate is linear in time.

    Attributes:
        t_min: The earliest time, above 0.
        t_max: The latest time.
        beta_min: The rate at time 0.
        beta_max: The rate at time 1.

    Example:
        >>> [round(float(scale), 3) for scale in VPNoiseSchedule().scales(0.5)]
        [0.281, 0.96]
    """

    t_min: Any = 1e-3
    t_max: Any = 1.0
    beta_min: Any = 0.1
    beta_max: Any = 20.0

    def __post_init__(self) -> None:
        _check_range("t", self.t_min, self.t_max)
        _check_range("beta", self.beta_min, self.beta_max, strict=False)

    def scales(self, t: Any) -> tuple[jax.Array, jax.Array]:
        """Return `(signal, noise)`, each shaped like `t`."""
        return _preserve_variance(-t * (self.beta_min + t * (self.beta_max - self.beta_min) / 2))


@pytree_dataclass
class VENoiseSchedule(NoiseSchedule):
    """Variance exploding: the signal stays 1, and the noise grows geometrically in time.

    Attributes:
        t_min: The earliest time, above 0.
        t_max: The latest time.
        sigma_min: The noise at time 0.
        sigma_max: The noise at time 1, which should dwarf the data.
    """

    t_min: Any = 1e-3
    t_max: Any = 1.0
    sigma_min: Any = 0.01
    sigma_max: Any = 50.0

    def __post_init__(self) -> None:
        _check_range("t", self.t_min, self.t_max)
        _check_range("sigma", self.sigma_min, self.sigma_max)

    def scales(self, t: Any) -> tuple[jax.Array, jax.Array]:
        """Return `(signal, noise)`, each shaped like `t`."""
        noise = self.sigma_min * jnp.power(self.sigma_max / self.sigma_min, t)
        return jnp.ones_like(noise), noise


@pytree_dataclass
class DiscreteNoiseSchedule(NoiseSchedule):
    """The schedule of a model trained on whole times, from 0 to `len(betas) - 1`.

    Its networks get the time as an int32.

    Attributes:
        betas: The variance that each training step adds, between 0 and 1; shape (m,).

    Example:
        >>> DiscreteNoiseSchedule.linear(1000).times(4)
        Array([999, 722, 302,  30,   0], dtype=int32)
    """

    betas: Any

    def __post_init__(self) -> None:
        check_values("betas", self.betas, lambda b: (b > 0) & (b < 1), "between 0 and 1")
        object.__setattr__(self, "betas", jnp.asarray(self.betas, float))
        if self.betas.ndim != 1 or len(self.betas) < 2:
            raise ValueError(f"betas must be a vector of 2 or more, but got {self.betas.shape}.")

    @classmethod
    def linear(
        cls, length: int = 1000, first: float = 1e-4, last: float = 0.02
    ) -> "DiscreteNoiseSchedule":
        """Return evenly spaced betas, as in DDPM."""
        return cls(np.linspace(first, last, length))

    @classmethod
    def scaled_linear(
        cls, length: int = 1000, first: float = 0.00085, last: float = 0.012
    ) -> "DiscreteNoiseSchedule":
        """Return betas with evenly spaced square roots, as in Stable Diffusion."""
        return cls(np.linspace(first**0.5, last**0.5, length) ** 2)

    @classmethod
    def cosine(cls, length: int = 1000, offset: float = 0.008) -> "DiscreteNoiseSchedule":
        """Return betas, capped at 0.999, under which the signal follows a quarter of a cosine."""
        signal = np.cos((np.linspace(0, 1, length + 1) + offset) / (1 + offset) * np.pi / 2)
        return cls(np.minimum(1 - (signal[1:] / signal[:-1]) ** 2, 0.999))

    @property
    def t_min(self) -> int:
        """The earliest time."""
        return 0

    @property
    def t_max(self) -> int:
        """The latest time."""
        return len(self.betas) - 1

    def scales(self, t: Any) -> tuple[jax.Array, jax.Array]:
        """Return `(signal, noise)`, each shaped like `t`."""
        return _preserve_variance(jnp.cumsum(jnp.log1p(-self.betas))[self.network_time(t)])

    def times(self, num_steps: int) -> jax.Array:
        """Return `num_steps + 1` falling int32 times, as even in log(signal / noise) as may be."""
        if check_count("num_steps", num_steps) > self.t_max:
            raise ValueError(f"num_steps must be at most {self.t_max}, but got {num_steps}.")
        times = self.network_time(self._spread(jnp.arange(self.t_max + 1.0), num_steps))
        # Rounding makes ties, so keep the times that are skipped after each from rising.
        steps_left = jnp.arange(num_steps, -1, -1, dtype=jnp.int32)
        skipped = jax.lax.cummin(times - steps_left)
        return steps_left + jnp.maximum(skipped, 0)

    def has_time(self, t: jax.Array) -> jax.Array:
        """Which entries of `t` are whole numbers from 0 to `t_max`."""
        return (t >= 0) & (t <= self.t_max) & (t == t // 1)

    def network_time(self, t: jax.Array) -> jax.Array:
        """Return `t` as an int32."""
        return jnp.round(jnp.asarray(t)).astype(jnp.int32)


def check_schedule(schedule: Any) -> None:
    """Refuse anything but a `NoiseSchedule`."""
    if not isinstance(schedule, NoiseSchedule):
        raise TypeError(
            f"schedule must be a NoiseSchedule, such as VPNoiseSchedule(), but got {schedule!r}."
        )


def _preserve_variance(log_signal_squared: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.exp(log_signal_squared / 2), jnp.sqrt(-jnp.expm1(log_signal_squared))


def _check_range(name: str, low: Any, high: Any, strict: bool = True) -> None:
    check_values(f"{name}_min", low, lambda v: v.ndim == 0 and v > 0, "one positive number")
    if not is_traced(low):
        check_values(
            f"{name}_max",
            high,
            lambda v: v.ndim == 0 and np.isfinite(v) and (v > low if strict else v >= low),
            f"one finite number above {name}_min={low}",
        )


def as_input(schedule: NoiseSchedule) -> NoiseSchedule:
    """Return a schedule that can be an argument of a compiled program."""
    code = pack(schedule)
    return schedule if isinstance(code, Packed) else _Own(schedule.t_min, schedule.t_max, code)


@pytree_dataclass
class _Own(NoiseSchedule):
    """A user's schedule."""

    t_min: Any
    t_max: Any
    code: Code

    def scales(self, t: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
        return call_method(self.code, "scales", t)

    def level(self, t: ArrayLike) -> Level:
        return call_method(self.code, "level", t)

    def has_time(self, t: jax.Array) -> jax.Array:
        return call_method(self.code, "has_time", t)
