"""`run`: checks its arguments, calls the compiled loop and reports failure."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.core import loop
from probjax_ais.core.bar import Style
from probjax_ais.core.checks import check_count, check_key, check_narrowing, is_traced
from probjax_ais.core.compilation import one_snapshot
from probjax_ais.core.contract import Adaptor, as_adaptor
from probjax_ais.core.pacing import pace
from probjax_ais.core.packing import Methods, Packed
from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.result import Result
from probjax_ais.core.resuming import Directory, run_with_checkpoints
from probjax_ais.core.status import InferenceError, has_failed
from probjax_ais.core.trace import Collect, as_observers

_METHODS = "step", "refresh", "status", "is_done", "finalize", "judge", "probe"


@one_snapshot()
def run(
    key: jax.Array,
    kernel: Any,
    state: PyTree,
    params: PyTree,
    num_steps: int,
    *,
    args: tuple[PyTree, ...] = (),
    adaptor: Adaptor | None = None,
    params_schedule: PyTree = None,
    collect: Collect = (),
    thin: int = 1,
    progress: bool = False,
    checkpoint: Directory | None = None,
    checkpoint_seconds: float = 30.0,
    throw: bool = True,
) -> Result:
    """Drive a kernel in one compiled loop. Works under `jit` and `vmap`.

    Args:
        key: A random key. Step `i` gets `jax.random.fold_in(key, i)`.
        kernel: Any `Kernel`.
        state: From `kernel.init` or an earlier result.
        params: From `kernel.init_params` or an earlier result.
        num_steps: The number of steps; for a kernel that finishes by itself, a cap.
        args: Arrays or pytrees with `num_steps` rows. Step `i` gets row `i` of each.
        adaptor: Updates the params after each step.
        params_schedule: Params with `num_steps` rows, such as `trace["params"]` of an earlier
            run. Step `i` uses row `i` in place of `params`.
        collect: Names of state or info fields, or "params" for those that each step used; or
            a dict from names to functions `(state, info) -> pytree`. In rows after the run
            has stopped, the state repeats and the info is NaN, -1 or False.
        thin: Record steps `thin`, `2 * thin` and so on, counted from 1.
        progress: Whether to show a progress bar.
        checkpoint: A folder to save the run in as it goes. The same call resumes from it, and
            so does one with more steps.
        checkpoint_seconds: The least time between saves.
        throw: Whether to raise on failure. Under a trace, check `result.status` instead.

    Returns:
        A `Result`.

    Raises:
        InferenceError: If the status is not OK. It holds the partial result.
        CheckpointError: If the checkpoint is damaged, of another problem, or cannot be written.

    Example:
        >>> from probjax_ais import mala
        >>> chain = mala()(lambda x: -0.5 * jnp.sum(x**2))
        >>> key = jax.random.key(0)
        >>> state = chain.init(key, jnp.zeros(3))
        >>> params = chain.init_params(state)
        >>> result = run(key, chain, state, params, 100, collect=("position",), thin=5)
        >>> result.trace["position"].shape
        (20, 3)
    """
    num_steps, thin = check_count("num_steps", num_steps), check_count("thin", thin)
    key = check_key(key)
    _check_parts(kernel, adaptor, params_schedule)
    _check_params(params)
    args = _as_args(args)
    _check_rows("args", args, num_steps)
    _check_rows("params_schedule", params_schedule, num_steps)
    if hasattr(kernel, "check_args"):
        kernel.check_args(*args)
    else:
        check_narrowing("args", args)
    observers = as_observers(collect)

    parts = Packed.of((Methods.of(kernel, *_METHODS), as_adaptor(adaptor), observers))
    num_rows = num_steps // thin if observers else 0
    job = loop.Loop(key, parts, num_steps, args, params_schedule, num_rows, thin)
    style = None
    if progress:
        style = Style("steps", None if _is_open_ended(kernel, state) else num_steps)
    if checkpoint is not None:
        arguments = {"key": key, "kernel": kernel, "state": state, "params": params}
        arguments |= {"adaptor": adaptor, "thin": thin, "collect": list(observers)}
        last = run_with_checkpoints(checkpoint, checkpoint_seconds, arguments, job, style)
        result = loop.conclude(job, last)
    elif style is None:
        result, _ = loop.drive(job, state, params)
    else:
        last = pace(loop.advance, job, loop.start(job, state, params), style, None)
        result = loop.conclude(job, last)
    if throw and has_failed(result.status):
        explained = hasattr(kernel, "explain") and not is_traced(result.state)
        raise InferenceError(result, kernel.explain(result.state) if explained else "")
    return result


def _is_open_ended(kernel: Any, state: PyTree) -> bool:
    """Whether the kernel decides when to stop, so that `num_steps` is only a cap."""
    return hasattr(kernel, "is_done") and kernel.is_done(state) is not None


def _check_parts(kernel: Any, adaptor: Any, params_schedule: PyTree) -> None:
    if not hasattr(kernel, "step"):
        raise TypeError(
            f"kernel must have a step method, but got {kernel!r}. A move becomes a kernel "
            "when called with a log density, or when given to smc or ais."
        )
    if adaptor is not None and params_schedule is not None:
        raise ValueError("adaptor and params_schedule both set each step's params; pass one.")


def _check_params(params: PyTree) -> None:
    if functions := [leaf for leaf in jax.tree.leaves(params) if callable(leaf)]:
        raise TypeError(
            f"params must hold only numbers, but holds {functions[0]!r}. Use "
            "kernel.init_params(state), or for a module, equinox.filter(module, equinox.is_array)."
        )


def _as_args(args: Any) -> tuple[PyTree, ...]:
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple, but got {type(args).__name__}. Write args=(schedule,)."
        )

    def as_rows(arg: PyTree) -> PyTree:
        numbers = isinstance(arg, tuple) and all(np.isscalar(entry) for entry in arg)
        if not (isinstance(arg, list | range) or numbers):
            return arg
        return jnp.asarray(arg) if is_traced(arg) else np.asarray(arg)

    return tuple(as_rows(arg) for arg in args)


def _check_rows(name: str, tree: PyTree, num_steps: int) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if np.shape(leaf)[:1] != (num_steps,):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has shape {np.shape(leaf)}, but needs "
                f"one row for each of the num_steps={num_steps} steps."
            )
