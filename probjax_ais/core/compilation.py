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
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from probjax_ais._jax.staging import Staged, trace
from probjax_ais.core import recording
from probjax_ais.core.packing import UserCode, full_precision
from probjax_ais.core.pytrees import pytree_dataclass, static
from probjax_ais.core.recording import Call, Recording, Signature

Function = TypeVar("Function", bound=Callable[..., Any])
# Programs are kept while they have this many equations in all. Each takes about 10 kB, compiled.
_MAX_EQUATIONS, _OVERHEAD_IN_EQUATIONS = 50_000, 200


@dataclasses.dataclass(eq=False)
class _Program:
    """A jitted function of some of the data of `calls`, by their `sources`, and of arguments."""

    calls: list[tuple[Call, Hashable]]
    sources: list[tuple[int, int]]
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
    traces: dict[Hashable, Staged] | None = None


_cache, _snapshot = _Cache(), _Snapshot()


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


def compiled(
    function: Function,
    static_argnums: int | tuple[int, ...] = (),
    donate_argnums: int | None = None,
    keep_unused: bool = False,
) -> Function:
    """Compile a module-level function, whose arguments may hold `Code`."""
    fixed = (static_argnums,) if isinstance(static_argnums, int) else static_argnums

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if jax.config.values["jax_disable_jit"]:
            return function(*args)
        if (outer := recording.current()) is not None:
            if call not in outer.jits:
                outer.jits[call] = jax.jit(functools.partial(function), static_argnums=fixed)
            return outer.jits[call](*args)
        marked = tuple(_Static(x) if index in fixed else x for index, x in enumerate(args))
        slotted, codes = recording.with_slots(marked)
        signature, numbers = Signature.of(slotted)
        key = call, signature, _context.eval_shape()
        with one_snapshot():
            stage = functools.partial(_stage, tuple(codes))
            program = next((x for x in _cache.candidates(key) if _serves(x, stage)), None)
            if program is None:
                donated = _numbers_of(slotted, donate_argnums)
                program = _record(function, signature, stage, donated, keep_unused)
            _cache.note_use(key, program)
            data = [stage(user_call).data for user_call, _ in program.calls]
        result = program.function(*numbers, *(data[i][j] for i, j in program.sources))
        return recording.without_slots(result, codes) if codes else result

    return cast(Function, call)


@pytree_dataclass
class _Static:
    value: Hashable = static()


@jax.jit
def _context() -> _Static:
    """Traced anew whenever an option changes that bears on tracing, such as `jax_enable_x64`."""
    return _Static(object())


def _stage(codes: tuple[UserCode, ...], call: Call) -> Staged:
    traces = _snapshot.traces
    assert traces is not None
    nodes = jax.tree.leaves(call.arguments.fill(call.arguments.types), recording.is_slot)
    key = call, tuple(codes[node.index] for node in nodes if recording.is_slot(node))
    if key not in traces:
        traces[key] = call.stage(codes)
    return traces[key]


def _serves(program: _Program, stage: Callable[[Call], Staged]) -> bool:
    try:
        return all(stage(call).fingerprint == old for call, old in program.calls)
    except Exception:  # Tracing the whole program raises it again, and explains it.
        return False


def _numbers_of(args: tuple[Any, ...], index: int | None) -> range:
    """Return where the numbers of one argument stand among those of all."""
    if index is None:
        return range(0)
    return range(*(len(Signature.of(args[:end])[1]) for end in (index, index + 1)))


def _record(
    function: Callable[..., Any],
    signature: Signature,
    stage: Callable[[Call], Staged],
    donated: Sequence[int],
    keep_unused: bool,
) -> _Program:
    record = Recording(stage, jax.default_matmul_precision.value)

    def whole(*numbers: Any) -> Any:
        args = (x.value if isinstance(x, _Static) else x for x in signature.fill(numbers))
        # Around the whole trace, since JAX runs a custom derivative after its function.
        with record.begun(), full_precision():
            return function(*args)

    traced, outputs = trace(whole, signature.types)
    stand_ins = [x for x in traced.eqns if x.primitive is recording.data_p]
    program = traced.replace(
        invars=[*traced.invars, *(x.outvars[0] for x in stand_ins)],
        eqns=[x for x in traced.eqns if x.primitive is not recording.data_p],
    )
    calls: list[Any] = [(call, staged.fingerprint) for call, (staged, _) in record.calls.items()]
    return _Program(
        calls,
        [x.params["source"] for x in stand_ins],
        jax.jit(
            _evaluator(function.__name__, program, outputs),
            donate_argnums=tuple(donated),
            keep_unused=keep_unused,
        ),
        _OVERHEAD_IN_EQUATIONS + _count_equations(program, set()),
        any(fingerprint[0].pins_data for _, fingerprint in calls),
    )


def _evaluator(name: str, program: Jaxpr, outputs: Any) -> Callable[..., Any]:
    def evaluate(*inputs: Any) -> Any:
        return outputs.unflatten(jax.core.eval_jaxpr(program, program.consts, *inputs))

    evaluate.__name__ = evaluate.__qualname__ = name
    return evaluate


def _count_equations(program: Jaxpr, seen: set[Jaxpr]) -> int:
    if program in seen:
        return 0
    seen.add(program)
    inner = (x for equation in program.eqns for x in jaxprs_in_params(equation.params))
    return len(program.eqns) + sum(_count_equations(x, seen) for x in inner)
