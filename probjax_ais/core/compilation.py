"""`compiled`: `jax.jit` for programs that call a user's code.

A program is found by what that code computes now, and not by which objects hold it. So data
that have changed are never stale, and new data of the same shapes compile nothing.
"""

import contextlib
import dataclasses
import functools
import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.custom_batching import sequential_vmap
from jax.extend.core import Jaxpr, jaxprs_in_params

from probjax_ais._jax.arrays import (
    is_host,
    on_host,
)
from probjax_ais._jax.fingerprints import Identity
from probjax_ais._jax.staging import Staged, trace
from probjax_ais.core import recording
from probjax_ais.core.derivatives import refuse_derivatives
from probjax_ais.core.packing import UserCode, full_precision
from probjax_ais.core.precision import is_narrow
from probjax_ais.core.pytrees import PyTree, Static
from probjax_ais.core.recording import Call, Recording, Signature

# Programs are kept while they have this many equations in all. Each takes about 10 kB, compiled.
_MAX_EQUATIONS, _OVERHEAD_IN_EQUATIONS = 50_000, 200
_EFFORT = "xla_backend_optimization_level"


@dataclasses.dataclass(eq=False)
class _Program:
    """A jitted function of some of the data of `calls`, by their `sources`, and of arguments."""

    calls: list[tuple[Call, Hashable]]
    sources: list[tuple[int, int]]
    assumed: dict[tuple[int, int], Any]
    function: Callable[..., Any]
    size: int
    pins_data: bool


class _Cache:
    """The programs that were used last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_key: dict[Hashable, list[_Program]] = {}
        self._by_age: OrderedDict[_Program, Hashable] = OrderedDict()

    def candidates(self, key: Hashable) -> list[_Program]:
        with self._lock:
            return self._by_key.get(key, [])[::-1]

    def note_use(self, key: Hashable, program: _Program) -> None:
        with self._lock:
            if program in self._by_age:
                self._by_age.move_to_end(program)
                return
            self._by_age[program] = key
            self._by_key.setdefault(key, []).append(program)
            while sum(kept.size for kept in self._by_age) > max(_MAX_EQUATIONS, program.size):
                self._drop(next(iter(self._by_age)))

    def release_data(self) -> None:
        """Drop the programs that would make JAX read an old copy of a user's array."""
        with self._lock:
            if any(program.pins_data for program in self._by_age):
                for program in [x for x in self._by_age if x.pins_data]:
                    self._drop(program)
                del program
                gc.collect()

    def _drop(self, program: _Program) -> None:
        key = self._by_age.pop(program)
        self._by_key[key].remove(program)
        if not self._by_key[key]:
            del self._by_key[key]


class _Snapshot(threading.local):
    traces: dict[Hashable, Any] | None = None


_cache, _snapshot, _compilers = _Cache(), _Snapshot(), ThreadPoolExecutor()


@contextlib.contextmanager
def one_snapshot() -> Iterator[None]:
    """Trace each call of a user's code once, for all the programs that run inside."""
    if _snapshot.traces is not None:
        yield
        return
    _cache.release_data()
    _snapshot.traces = {}
    try:
        yield
    finally:
        _snapshot.traces = None


def compiled[Function: Callable[..., Any]](
    function: Function,
    static_argnums: int | tuple[int, ...] = (),
    donate_argnums: int | None = None,
    keep_unused: bool = False,
    effort: int | None = None,
    in_turn: bool = False,
) -> Function:
    """Compile a module-level function, whose arguments may hold `Code`; see `call_often`.

    If `in_turn`, a CPU takes the members of a `vmap` one by one.
    """
    fixed = (static_argnums,) if isinstance(static_argnums, int) else static_argnums
    options = _Options(function, fixed, donate_argnums, keep_unused, effort, in_turn)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if is_host():
            with on_host(False):
                return _fetch(call(*args))
        if jax.config.values["jax_disable_jit"]:
            return function(*args)
        if (outer := recording.current()) is not None:
            if options not in outer.jits:
                outer.jits[options] = jax.jit(functools.partial(function), static_argnums=fixed)
            return outer.jits[options](*args)
        run, inputs, codes = _prepare(options, args)
        return recording.without_slots(run(*inputs), codes) if codes else run(*inputs)

    return cast(Function, call)


def call_often(
    function: Callable[..., Any], first: PyTree, *arrays: PyTree, effort: int | None = None
) -> Any:
    """Call `compiled(function)` from the host, sooner if `first` has been seen in this snapshot.

    With an `effort` of 1 LLVM skips its slowest passes, and with 0 nearly all.
    """
    return _fetch(compile_ahead(function, first, *arrays, effort=effort)())


def compile_ahead(
    function: Callable[..., Any], first: PyTree, *arrays: PyTree, effort: int | None = None
) -> Callable[[], Any]:
    """Let another thread compile for `call_often`, and return what would wait and make the call."""
    leaves, structure = jax.tree.flatten(arrays)
    key = function, Identity(first), structure, is_narrow(), *((x.shape, x.dtype) for x in leaves)
    assert _snapshot.traces is not None
    if key not in _snapshot.traces:
        with on_host(False):
            run, inputs, _ = _prepare(_Options(function, effort=effort), (first, *arrays))
        inputs, start = jax.device_put(inputs), len(Signature.of(recording.with_slots(first)[0])[1])
        before, after = inputs[:start], inputs[start + len(leaves) :]
        job = _compilers.submit(cast(Any, run).lower(*before, *leaves, *after).compile)
        _snapshot.traces[key] = job, run, before, after
    job, run, before, after = _snapshot.traces[key]
    return lambda: job.result() and run(*before, *leaves, *after)


class _Options(NamedTuple):
    function: Callable[..., Any]
    static_argnums: tuple[int, ...] = ()
    donate_argnums: int | None = None
    keep_unused: bool = False
    effort: int | None = None
    in_turn: bool = False


def _prepare(
    options: _Options, args: tuple[Any, ...]
) -> tuple[Callable[..., Any], list[Any], list[UserCode]]:
    """Return the program for these arguments, its inputs, and the user's objects among them."""
    marked = tuple(Static(x) if i in options.static_argnums else x for i, x in enumerate(args))
    slotted, codes = recording.with_slots(marked)
    signature, numbers = Signature.of(slotted)
    key = options, signature, _context.eval_shape()
    with one_snapshot():
        stage = functools.cache(functools.partial(_stage, tuple(codes)))
        program = next((x for x in _cache.candidates(key) if _serves(x, stage)), None)
        program = program or _record(options, signature, stage)
        _cache.note_use(key, program)
        data = [stage(call).data for call, _ in program.calls]
    return program.function, [*numbers, *(data[i][j] for i, j in program.sources)], codes


def _fetch(tree: PyTree) -> PyTree:
    return jax.tree.map(np.asarray, tree)


@jax.jit
def _context() -> Static:
    """Traced anew whenever an option changes that bears on tracing, such as `jax_enable_x64`."""
    return Static(object())


def _stage(codes: tuple[UserCode, ...], call: Call) -> Staged:
    traces = _snapshot.traces
    assert traces is not None
    # The same object may have another slot in another program.
    arguments = call.arguments.fill([0] * len(call.arguments.types))
    resolved = Signature.of(recording.without_slots(arguments, codes))[0]
    key = call._replace(arguments=resolved._replace(types=call.arguments.types)), is_narrow()
    if key not in traces:
        traces[key] = call.stage(codes)
    return traces[key]


def _serves(program: _Program, stage: Callable[[Call], Staged]) -> bool:
    try:
        if not all(stage(call).fingerprint == old for call, old in program.calls):
            return False
    except Exception:  # Tracing the whole program raises it again, and explains it.
        return False
    data = [stage(call).data for call, _ in program.calls]
    found = ((data[i][j], value) for (i, j), value in program.assumed.items())
    return all(recording.is_known_scalar(new) and new == old for new, old in found)


def _numbers_of(args: tuple[Any, ...], index: int | None) -> tuple[int, ...]:
    """Return where the numbers of one argument stand among those of all."""
    if index is None:
        return ()
    return tuple(range(*(len(Signature.of(args[:end])[1]) for end in (index, index + 1))))


def _record(options: _Options, signature: Signature, stage: Callable[[Call], Staged]) -> _Program:
    record = Recording(stage, jax.default_matmul_precision.value)

    def whole(*numbers: Any) -> Any:
        marked = enumerate(signature.fill(numbers))
        args = (x.value if index in options.static_argnums else x for index, x in marked)
        # Around the whole trace, since JAX runs a custom derivative after its function.
        with record.begun(), full_precision():
            return options.function(*args)

    traced, outputs = trace(whole, signature.types)
    stand_ins = [x for x in traced.eqns if x.primitive is recording.data_p]
    program = traced.replace(
        invars=[*traced.invars, *(x.outvars[0] for x in stand_ins)],
        eqns=[x for x in traced.eqns if x.primitive is not recording.data_p],
    )
    calls: list[Any] = [(call, staged.fingerprint) for call, (staged, _) in record.calls.items()]
    function = _evaluator(options.function.__name__, program, outputs)
    if outputs.num_leaves:
        donated = _numbers_of(signature.fill([0] * len(signature.types)), options.donate_argnums)
        is_in_turn = options.in_turn and jax.default_backend() == "cpu"
        function = jax.jit(
            _in_turn(function) if is_in_turn else function,
            donate_argnums=donated,
            keep_unused=options.keep_unused,
            compiler_options=None if options.effort is None else {_EFFORT: options.effort},
        )
    return _Program(
        calls,
        [x.params["source"] for x in stand_ins],
        record.assumed,
        function,
        _OVERHEAD_IN_EQUATIONS + _count_equations(program, set()),
        any(fingerprint[0].pins_data for _, fingerprint in calls),
    )


def _evaluator(name: str, program: Jaxpr, outputs: Any) -> Callable[..., Any]:
    def evaluate(*inputs: Any) -> Any:
        if not outputs.num_leaves:  # Tracing has shown all there is to know.
            return outputs.unflatten(())
        return outputs.unflatten(jax.core.eval_jaxpr(program, program.consts, *inputs))

    evaluate.__name__ = evaluate.__qualname__ = name
    return evaluate


def _in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    mapped = sequential_vmap(jax.jit(function))  # It has no reverse mode, and would not say why.
    return functools.wraps(function)(lambda *inputs: mapped(*refuse_derivatives(inputs)))


def _count_equations(program: Jaxpr, seen: set[Jaxpr]) -> int:
    if program in seen:
        return 0
    seen.add(program)
    inner = (x for equation in program.eqns for x in jaxprs_in_params(equation.params))
    return len(program.eqns) + sum(_count_equations(x, seen) for x in inner)
