"""Sharing a batch of calls among workers, and keeping every answer when one of them fails."""

import os
from collections.abc import Iterator
from typing import Any

from probjax_ais.inference.errors import LikelihoodError
from probjax_ais.inference.importance.target import Answer
from probjax_ais.interop import numpy_task as task
from probjax_ais.interop.numpy_task import Done, count_of, rows_of

# A chunk should take this long: enough to hide its sending, and little beside a whole batch.
_CHUNK_SECONDS, _MIN_CHUNKS_EACH = 0.02, 4
_IDLE_SECONDS = 60
_THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"


class Workers:
    """A likelihood and its `pool`: None, a number of processes, or anything with a `map`.

    Attributes:
        is_stale: Whether the next batch must send the likelihood afresh.
    """

    def __init__(self, likelihood: task.Likelihood, pool: Any) -> None:
        self._likelihood, self._pool = likelihood, pool
        self._seconds_each = float("inf")
        self._executor: Any = None
        self._pickled = task.Pickled(likelihood)
        self.num_calls, self.is_stale = 0, False

    def close(self) -> None:
        """Stop our own processes. The next batch sends the likelihood afresh."""
        if self._executor is not None:
            self._executor.shutdown(kill_workers=True)
        self._executor, self._pickled, self.is_stale = None, task.Pickled(self._likelihood), False

    def evaluate(self, parameters: Any) -> Iterator[Answer]:
        """Yield the answers for rows of parameters. A failure comes after all that are finished."""
        if self.is_stale:
            self.close()
        count = count_of(parameters)
        size = self._chunk_size(count)
        starts = range(0, count, size)
        chunks = [rows_of(parameters, slice(start, start + size)) for start in starts]
        error: Exception | None = None
        unfinished, seconds = set(range(len(chunks))), 0.0
        for index, done in self._results(chunks):
            if isinstance(done, Exception):
                error = error or done
                continue
            unfinished.remove(index)
            self.num_calls, seconds = self.num_calls + len(done.answers), seconds + done.seconds
            for row, (value, derived) in enumerate(done.answers, starts[index]):
                yield row, value, derived
            if done.failure and not isinstance(error, LikelihoodError):
                error = _raised(chunks[index], done.failure)
        if isinstance(error, LikelihoodError):
            raise error
        if error is not None:
            raise self._lost([chunks[index] for index in sorted(unfinished)], error) from error
        self._seconds_each = seconds / count

    def _chunk_size(self, count: int) -> int:
        if self._pool is None:
            return count if self._likelihood.is_vectorized else 1
        num_workers = self._pool if isinstance(self._pool, int) else os.cpu_count() or 1
        if self._likelihood.is_vectorized:
            return -(-count // num_workers)
        wanted = _CHUNK_SECONDS / max(self._seconds_each, 1e-9)
        return max(int(min(wanted, count / num_workers / _MIN_CHUNKS_EACH)), 1)

    def _results(self, chunks: list[Any]) -> Iterator[tuple[int, Done | Exception]]:
        """Yield what became of each chunk, and start no more after a failure."""
        if self._pool is None:
            for index, chunk in enumerate(chunks):
                yield index, (done := self._likelihood(chunk))
                if done.failure:
                    return
        elif isinstance(self._pool, int):
            yield from _submitted(self._own_executor(), task.call_installed, chunks)
        elif hasattr(self._pool, "submit"):
            yield from _submitted(self._pool, self._pickled, chunks)
        else:
            try:
                yield from enumerate(
                    getattr(self._pool, "imap", self._pool.map)(self._pickled, chunks)
                )
            except Exception as error:
                yield -1, error

    def _own_executor(self) -> Any:
        if self._executor is None:
            import loky  # It starts fresh interpreters, so JAX is never forked.

            threads = str(max(loky.cpu_count() // self._pool, 1))
            self._executor = loky.ProcessPoolExecutor(
                self._pool,
                timeout=_IDLE_SECONDS,
                initializer=task.install,
                initargs=(self._pickled.payload,),
                env={name: os.environ.get(name, threads) for name in _THREAD_VARIABLES},
            )
        return self._executor

    def _lost(self, chunks: list[Any], error: Exception) -> LikelihoodError:
        """Blame a point for a pool's failure. Our own tries the suspects again, one at a time."""
        is_own = isinstance(self._pool, int)
        num_started = 2 * (self._pool if is_own else os.cpu_count() or 1) + 1
        suspects = [rows_of(x, [row]) for x in chunks[:num_started] for row in range(count_of(x))]
        cause = f"{type(error).__name__}: {error}"
        self.close()
        for suspect in suspects if is_own else ():
            if self._own_executor().submit(task.call_installed, suspect).exception():
                self.close()
                culprit = rows_of(suspect, 0)
                return LikelihoodError(f"A worker failed at {culprit!r}.\n{cause}", culprit)
        points = [rows_of(suspect, 0) for suspect in suspects]
        return LikelihoodError(
            f"The pool failed, with {points[0]!r} the first point unfinished. This error's "
            f"`parameters` lists the suspects.\n{cause}",
            points,
        )


def _submitted(executor: Any, function: Any, chunks: list[Any]) -> Iterator[tuple[int, Any]]:
    futures: list[Any] = []
    try:
        try:
            futures.extend(executor.submit(function, chunk) for chunk in chunks)
        except Exception as error:
            yield len(futures), error
        has_failed = False
        for index, future in enumerate(futures):
            if has_failed and future.cancelled():
                continue
            try:
                done = future.result()
            except Exception as error:
                done = error
            if not has_failed and (isinstance(done, Exception) or done.failure):
                has_failed = True
                _cancel(futures[index + 1 :])
            yield index, done
    finally:
        _cancel(futures)


def _cancel(futures: list[Any]) -> None:
    for future in reversed(futures):
        if not future.done():
            future.cancel()


def _raised(chunk: Any, failure: task.Failure) -> LikelihoodError:
    if failure.row is None:
        points = [rows_of(chunk, row) for row in range(count_of(chunk))]
        where = f"{len(points)} points together, though at none alone"
        return LikelihoodError(f"loglikelihood failed at {where}.\n\n{failure.traceback}", points)
    culprit = rows_of(chunk, failure.row)
    return LikelihoodError(f"loglikelihood failed at {culprit!r}.\n\n{failure.traceback}", culprit)
