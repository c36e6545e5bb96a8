"""Where a population lives, and tracing a program for that place.

XLA partitions most of a step by itself. The code that it cannot partition asks `current()`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from probjax_ais.core.checks import is_traced
from probjax_ais.core.compilation import compiled
from probjax_ais.core.pytrees import PyTree, is_key, pytree_dataclass, static
from probjax_ais.core.recording import placement_context


@pytree_dataclass
class Placement:
    """A population of `size` particles in equal, consecutive blocks along some axes of a mesh."""

    mesh: Mesh | AbstractMesh = static()
    axes: tuple[str, ...] = static()
    size: int = static()

    @property
    def num_blocks(self) -> int:
        """How many devices share the population."""
        return math.prod(self.mesh.shape[name] for name in self.axes)

    def along(self, axis: int, ndim: int) -> P:
        """Return the spec of an array with particles along `axis`."""
        return P(*(self.axes if i == axis % ndim else None for i in range(ndim)))

    def check_divides(self, what: str, count: int) -> None:
        """Refuse a `count` that the devices cannot share equally."""
        if count % self.num_blocks:
            raise ValueError(
                f"{what}, {count}, must be a multiple of the {self.num_blocks} devices that "
                "share them."
            )


def current() -> Placement | None:
    """Return the placement of the program that is being traced, if it is sharded."""
    return placement_context.value


def choose(mesh: Mesh | None, size: int, particles: PyTree = None) -> Placement | None:
    """Return the placement over all of `mesh`; or else the one that `particles` have, if any."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must come from jax.make_mesh, but got {mesh!r}.")
    found = [] if mesh is None else [Placement(mesh, tuple(mesh.axis_names), size)]
    for leaf in jax.tree.leaves(particles):
        sharding = getattr(jax.typeof(leaf) if is_traced(leaf) else leaf, "sharding", None)
        if isinstance(sharding, NamedSharding) and len(sharding.spec) and sharding.spec[0]:
            found.append(Placement(sharding.mesh, tuple(jax.tree.leaves(sharding.spec[0])), size))
    if not found:
        return None
    found[0].check_divides("The number of particles", size)
    return found[0]


def spread[T](placement: Placement | None, tree: T) -> T:
    """Put arrays on the devices, so that a program that gets them runs there."""
    if placement is None or isinstance(placement.mesh, AbstractMesh):
        return tree
    mesh, axes, size = placement.mesh, placement.axes, placement.size

    def put(leaf: Any) -> jax.Array:
        if is_key(leaf):  # JAX cannot put typed keys on the devices of other processes.
            words = jax.device_put(jax.random.key_data(leaf), NamedSharding(mesh, P()))
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
        return jax.device_put(leaf, NamedSharding(mesh, _spec(leaf, size, axes)))

    return jax.tree.map(put, tree)


def find(tree: PyTree) -> Placement | None:
    """Return the placement that a state holds."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Placement))
    return next((node for node in nodes if isinstance(node, Placement)), None)


def call_at[T](placement: Placement | None, fn: Callable[..., T], *args: Any) -> T:
    """Inside a `jit`, call `fn` with the particles among its arguments and results sharded."""
    if placement is None or current() is not None:
        return fn(*args)

    @jax.jit  # Traced once, for its shapes and for the call.
    def placed(*args: Any) -> T:
        with placement_context(placement):
            return constrain(fn(*constrain(args)))

    mesh = placement.mesh
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        if AxisType.Explicit not in mesh.axis_types:
            return _shard(placement, placed(*args), mesh)
        # Explicit axes refuse every gather, sort and running sum, a user's included.
        shapes = jax.eval_shape(jax.sharding.auto_axes(placed, out_sharding=P()), *args)
        typed = tuple(name for name in placement.axes if name in mesh.explicit_axes)
        specs = jax.tree.map(lambda x: NamedSharding(mesh, _spec(x, placement.size, typed)), shapes)
        return jax.sharding.auto_axes(placed, out_sharding=specs)(*args)


def jit_at[T](placement: Placement | None, fn: Callable[..., T], *args: Any) -> T:
    """`call_at` from anywhere. It compiles a sharded call, so `fn` should outlive it."""
    return fn(*args) if placement is None else compile_at(placement, fn, *args)


# `call_at`, compiled. Unused arguments still say which devices to use.
compile_at = compiled(call_at, static_argnums=1, keep_unused=True)


def constrain[T](tree: T) -> T:
    """Shard the arrays that have an axis of particles, if the program is sharded."""
    placement = current()
    return tree if placement is None else _shard(placement, tree, jax.sharding.get_abstract_mesh())


def on_each_device[T](fn: Callable[..., T], in_specs: Any, out_specs: Any) -> Callable[..., T]:
    """Return `fn`, to be run by each device on its own block as if there were no others."""
    placement = current()
    assert placement is not None

    def local(*args: Any) -> T:
        with placement_context(None):
            return fn(*args)

    names = frozenset(placement.axes)
    return jax.shard_map(
        local, in_specs=in_specs, out_specs=out_specs, axis_names=names, check_vma=False
    )


def _shard[T](placement: Placement, tree: T, mesh: Mesh | AbstractMesh) -> T:
    def shard(leaf: Any) -> Any:
        spec = _spec(leaf, placement.size, placement.axes)
        return jax.lax.with_sharding_constraint(leaf, NamedSharding(mesh, spec))

    return jax.tree.map(shard, tree)


def _spec(leaf: Any, size: int, axes: tuple[str, ...]) -> P:
    # A mistaken axis of this length would cost only time.
    shape = jnp.shape(leaf)
    return P(*[None] * shape.index(size), axes) if size in shape and axes else P()
