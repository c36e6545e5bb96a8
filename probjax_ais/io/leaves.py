"""Any pytree as its leaves alone, for storing what a later call can give the structure of."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core.pytrees import PyTree, is_key
from probjax_ais.io import records

_SEPARATORS = str.maketrans("./", "__")


class Leaf(NamedTuple):
    """A leaf, its path in stored names, and whether older files lack it."""

    name: str
    value: Any
    is_optional: bool


def find(tree: PyTree) -> list[Leaf]:
    """Return the leaves that have entries, in JAX's order. Orbax refuses the others."""
    found = [leaf for leaf in _walk((), tree, False) if leaf.value.size]
    names = numbered(leaf.name for leaf in found)
    return [leaf._replace(name=name) for leaf, name in zip(found, names, strict=True)]


def by_name(tree: PyTree) -> dict[str, Any]:
    """Return the leaves that have entries, with keys as their words."""
    return {leaf.name: words_of(leaf.value) for leaf in find(tree)}


def in_order(tree: PyTree) -> list[Any]:
    """Like `by_name`, without the names."""
    return list(by_name(tree).values())


def fill(template: PyTree, values: Mapping[str, Any] | Iterable[Any]) -> PyTree:
    """Undo `by_name` or `in_order`. Only the empty leaves are taken from `template`."""
    if isinstance(values, Mapping):
        values = [values[leaf.name] for leaf in find(template)]
    given = iter(values)

    def take(leaf: Any) -> Any:
        if leaf.size:
            return next(given)
        return leaf if isinstance(leaf, jax.Array) else np.zeros(leaf.shape, leaf.dtype)

    return jax.tree.map(take, template)


def numbered(names: Iterable[str]) -> Iterator[str]:
    """Tell apart names that are alike, as those of `a.b` and `a_b` are."""
    counts: Counter[str] = Counter()
    for name in names:
        counts[name] += 1
        yield name if counts[name] == 1 else f"{name}#{counts[name]}"


def words_of(leaf: Any) -> Any:
    """Return an array that can be stored."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def type_of(leaf: Any) -> dict[str, Any]:
    """Return the dtype and shape of a leaf as it is stored."""
    return {"dtype": words_of(leaf).dtype.name, "shape": list(words_of(leaf).shape)}


def like(template: Any, array: Any) -> Any:
    """Give `array` all that JAX tells arrays apart by, so that no program is compiled again."""
    if not isinstance(template, jax.Array):
        return array
    if not is_key(template) and template.weak_type and not template.ndim:
        array = jnp.asarray(array.item())
    elif not template.committed:
        array = jnp.asarray(np.asarray(array))
    if template.committed:
        array = jax.device_put(array, words_of(template).sharding)
    if is_key(template):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(template))
    return array


def children(node: Any) -> list[tuple[str, Any]] | None:
    """Return what JAX finds directly inside `node`, by key; None if it is a leaf."""
    found = jax.tree.leaves_with_path(node, lambda other: other is not node)
    if found and not found[0][0]:
        return None
    return [(jax.tree_util.keystr(keys, simple=True), child) for keys, child in found]


def _walk(path: tuple[str, ...], node: Any, is_optional: bool) -> Iterator[Leaf]:
    if (inside := children(node)) is None:
        yield Leaf("_".join(path).translate(_SEPARATORS), node, is_optional)
        return
    entry = records.entry_of(node)
    stored = {attribute: name for name, attribute in entry.attributes.items()} if entry else {}
    for key, child in inside:
        name = stored.get(key, key)
        is_added = entry is not None and name in entry.optional
        yield from _walk((*path, name), child, is_optional or is_added)
