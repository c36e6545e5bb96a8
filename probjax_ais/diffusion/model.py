"""`DiffusionModel`: any network, as a function from a noisy point to a denoised one."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from probjax_ais.core.checks import check_values
from probjax_ais.core.packing import Code, pack, pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.diffusion.guide import Variance
from probjax_ais.diffusion.schedules import NoiseSchedule, check_schedule
from probjax_ais.diffusion.steering import as_shape
from probjax_ais.population.particles import is_real

_DENOISERS: dict[str, Callable[..., jax.Array]] = {
    "noise": lambda output, x, signal, noise: (x - noise * output) / signal,
    "score": lambda output, x, signal, noise: (x + noise**2 * output) / signal,
    "denoised": lambda output, x, signal, noise: output,
    "velocity": lambda output, x, signal, noise: (
        (signal * x - noise * output) / (signal**2 + noise**2)
    ),
}


@pytree_dataclass
class DiffusionModel:
    """A trained network, with what is needed to sample from it.

    Attributes:
        network: A function `(params, x, t)`; a Flax Linen module, called as
            `network.apply(params, x, t)`; or a module that holds its own weights as a pytree, as
            Equinox's do, called as `network(x, t)`. Its output is shaped like `x`.
        schedule: The `NoiseSchedule` that it was trained with.
        shape: That of one particle.
        predicts: What it returns for `x = signal * clean + noise * z`: "noise" for z, "score",
            "denoised" for the clean point, or "velocity" for `signal * z - noise * clean`.
        params: The weights to use when `run` is given None. For a module that holds its own,
            they are the module with None in place of every leaf that is no array.
        batched: Whether the network wants a leading batch axis on `x` and `t`.
        clip: If given, keep each coordinate of the denoised estimate within plus or minus this.
        variance: That of a step's noise; see `Guide`.
        multistep: Whether a step extrapolates the denoised estimate; see `Guide`.

    Example:
        >>> from probjax_ais import VENoiseSchedule
        >>> network = lambda params, x, t: params * x
        >>> model = DiffusionModel(network, VENoiseSchedule(), (2,), predicts="denoised")
        >>> model.denoise(0.5, jnp.ones(2), 0.3)
        Array([0.5, 0.5], dtype=float32)
    """

    network: Any
    schedule: NoiseSchedule
    shape: tuple[int, ...] = static()
    predicts: Literal["noise", "score", "denoised", "velocity"] = static(default="noise")
    params: PyTree = None
    batched: bool = static(default=False)
    clip: float | None = None
    variance: Variance = static(default="posterior")
    multistep: bool = static(default=True)

    def __post_init__(self) -> None:
        check_schedule(self.schedule)
        if self.predicts not in _DENOISERS:
            raise ValueError(f"predicts must be one of {list(_DENOISERS)}, not {self.predicts!r}.")
        if self.clip is not None:
            check_values("clip", self.clip, lambda v: v.ndim == 0 and v > 0, "one positive number")
        network, own_weights = _as_function(self.network)
        object.__setattr__(self, "network", network)
        object.__setattr__(self, "shape", as_shape(self.shape))
        object.__setattr__(self, "params", own_weights if self.params is None else self.params)

    def denoise(self, params: PyTree, x: jax.Array, t: Any) -> jax.Array:
        """Return the mean of the clean point, given one noisy point `x` of `shape` at time `t`."""
        time = self.schedule.network_time(jnp.asarray(t))
        inputs = (x[None], time[None]) if self.batched else (x, time)
        output = pack(self.network).unpack()(params, *inputs)
        if getattr(output, "shape", None) != inputs[0].shape:
            raise ValueError(
                f"network must return an array shaped like its input, {inputs[0].shape}, but "
                f"returned shapes {jax.tree.map(jnp.shape, output)}."
            )
        output = output.reshape(x.shape).astype(x.dtype)
        denoised = _DENOISERS[self.predicts](output, x, *self.schedule.scales(t))
        return denoised if self.clip is None else jnp.clip(denoised, -self.clip, self.clip)


@pytree_dataclass
class _Skeleton:
    """All of a module but its arrays. Its numbers may be sizes, so they stay in the program."""

    structure: Any = static()
    others: tuple[Any, ...] = static()

    def __call__(self, params: PyTree, x: jax.Array, t: jax.Array) -> jax.Array:
        params = jax.tree.map(jnp.asarray, params)
        arrays = self.structure.flatten_up_to(params)
        # A convolution takes only inputs of its weights' dtype.
        if dtypes := [a.dtype for a in jax.tree.leaves(params) if is_real(a)]:
            x = x.astype(jnp.result_type(*dtypes))
        pairs = zip(arrays, self.others, strict=True)
        return self.structure.unflatten(a if other is None else other for a, other in pairs)(x, t)


def _as_function(network: Any) -> tuple[Callable[..., Any], PyTree]:
    """Return the network as a function of `(params, x, t)`, and any weights that it holds."""
    leaves, structure = jax.tree.flatten(network)
    is_array = [isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves]
    is_function = isinstance(network, functools.partial | Code | _Skeleton)
    if callable(network) and not is_function and not jax.tree_util.all_leaves([network]):
        others = tuple(None if array else x for x, array in zip(leaves, is_array, strict=True))
        arrays = (x if array else None for x, array in zip(leaves, is_array, strict=True))
        return _Skeleton(structure, others), jax.tree.unflatten(structure, arrays)
    if hasattr(network, "apply") and not is_function:
        return pack(Partial(_apply, network)), None
    return pack_function("network", network), None


def _apply(module: Any, params: PyTree, x: jax.Array, t: jax.Array) -> jax.Array:
    if params is None:
        raise TypeError(
            "A Flax module needs its variables, as the params of run or DiffusionModel."
        )
    return module.apply(params, x, t)
