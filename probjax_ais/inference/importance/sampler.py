"""Playing rounds until the goal is met, with a progress bar and checkpoints."""

import contextlib
from functools import partial
from typing import Any

import numpy as np

from probjax_ais.core.bar import Bar
from probjax_ais.inference.errors import LikelihoodError
from probjax_ais.inference.importance import rounds
from probjax_ais.inference.importance.calls import Calls, OutOfBudget
from probjax_ais.inference.importance.conclusion import Outcome, conclude, find_invalid
from probjax_ais.inference.importance.estimate import Estimate, best_estimate
from probjax_ais.inference.importance.job import Job
from probjax_ais.inference.importance.plan import ImportancePlan
from probjax_ais.inference.importance.resuming import NUM_PROBES, Saver
from probjax_ais.inference.importance.state import State, Window
from probjax_ais.inference.importance.target import Target

# Beyond this many coordinates, the fits cost more than annealing's calls would.
MAX_SIZE = 50
# The search's little batches are saved together.
_LEAST_SAVED = 64


def sample(target: Target, job: Job) -> Outcome:
    """Learn a proposal and weigh its draws, or replay a plan."""
    calls = Calls(
        target, job.budget - max(NUM_PROBES, target.width) if job.plan is None else np.inf
    )
    saver = None if job.folder.path is None else Saver(job.folder, job.budget)
    start = saver.opened(calls) if saver else contextlib.nullcontext(State())
    with start as first, Bar(job.style) as bar:
        state = _play(job, calls, first, saver, bar)
    estimate = best_estimate(state) if job.plan is None else Estimate.of(state, 1)
    return conclude(job, state, estimate, calls)


def _play(job: Job, calls: Calls, state: State, saver: Saver | None, bar: Bar) -> State:
    num_saved = calls.count

    def save(is_last: bool, least: int = _LEAST_SAVED) -> None:
        nonlocal num_saved
        if saver and (saver.checkpoints.is_due() or (is_last and calls.count - num_saved >= least)):
            saver.write(state, calls)
            num_saved = calls.count

    calls.on_answers = save
    try:
        while not _is_over(job, state):
            bar.show(calls.count, {"temperature": state.temperature})
            rng = job.rng(0, state.num_rounds)
            if job.plan is None:
                state = rounds.play(rng, calls, job.goal, state)
            else:
                state = _replay(rng, calls, job.plan)
            calls.journal = {}
    except OutOfBudget:
        pass
    except LikelihoodError as error:
        error.write_checkpoint = partial(_write, job, state, calls)
        raise
    finally:
        save(True, least=1)
    return state


def _is_over(job: Job, state: State) -> bool:
    if job.plan is not None or not state.batches:
        return bool(state.batches)
    is_invalid = find_invalid(state, job) is not None
    return is_invalid or rounds.is_done(state, job.goal) or rounds.has_stalled(state)


def _replay(rng: np.random.Generator, calls: Calls, plan: ImportancePlan) -> State:
    batch, derived = calls.draw(rng, plan.proposal, int(plan.num_runs))
    window = Window((plan.proposal,), batch.logproposals[None])
    fitted = plan.proposal and plan.proposal.without_scouts()
    return State(1, (batch,), window, fitted, 1.0, float(plan.floor), derived=(derived,))


def _write(job: Job, state: State, calls: Calls, path: Any) -> None:
    saver = Saver(job.folder._replace(path=path), job.budget)
    with saver.checkpoints.opened():
        saver.write(state, calls)
