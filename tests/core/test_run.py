"""The driver, mostly on kernels that have nothing to do with sampling."""

import dataclasses
import pickle
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import probjax_ais as pa
from tests.helpers import KEY, MOVES, Spy, linear, normal_prior, normals, observe_two, sample


class Total(NamedTuple):
    total: jax.Array


class Adder:
    """Adds `params * arg`; a plain class, not a pytree."""

    def step(self, key, state, params, arg=1.0):
        info = {"draw": jax.random.uniform(key), "count": jnp.int32(1), "flag": jnp.array(True)}
        return Total(state.total + params * arg), info


@dataclasses.dataclass
class AddUntil(Adder):
    """Not hashable either."""

    goal: float

    def is_done(self, state):
        return state.total >= self.goal


ZERO = Total(jnp.zeros(()))
DOUBLING = pa.Adaptor(
    init=lambda state, params: 0,
    update=lambda calls, state, params, info: (calls + 1, 2 * params),
    finalize=lambda calls, params: -params,
)


def test_args_trace_and_thinning():
    collect = {"twice": lambda state, info: {"total": 2 * state.total}}
    result = pa.run(KEY, Adder(), ZERO, 1.0, 7, args=(np.arange(7.0),), collect=collect, thin=3)
    np.testing.assert_array_equal(result.trace["twice"]["total"], [6, 30])
    assert (result.state.total, result.num_steps_taken, result.status) == (21, 7, pa.Status.OK)
    assert result.log_evidence is None


def test_step_keys_depend_on_key_and_index_alone():
    result = pa.run(KEY, Adder(), ZERO, 1.0, 4, collect="draw")
    expected = [jax.random.uniform(jax.random.fold_in(KEY, i)) for i in range(4)]
    np.testing.assert_array_equal(result.trace["draw"], expected)


def test_rows_after_the_end():
    names = ("total", "params", "draw", "count", "flag")
    result = pa.run(KEY, AddUntil(5), ZERO, 1.0, 5, adaptor=DOUBLING, collect=names)
    assert (result.num_steps_taken, result.adaptor_state, result.params) == (3, 3, -8)
    np.testing.assert_array_equal(result.trace["total"], [1, 3, 7, 7, 7])
    np.testing.assert_array_equal(result.trace["params"], [1, 2, 4, 8, 8])
    np.testing.assert_array_equal(result.trace["count"], [1, 1, 1, -1, -1])
    np.testing.assert_array_equal(np.isnan(result.trace["draw"]), ~result.trace["flag"])


@pytest.mark.parametrize("thin", [1, 2, 20])
def test_nested_vmap_equals_separate_runs(thin):
    def solve(params):
        return pa.run(
            KEY, AddUntil(9), ZERO, params, 6, adaptor=DOUBLING, collect=("total", "count"),
            thin=thin, throw=False,
        )  # fmt: skip

    grid = jnp.array([[0.01, 1.0], [9.0, 3.0]])
    together = jax.vmap(jax.vmap(solve))(grid)
    for index in np.ndindex(2, 2):
        member = jax.tree.map(lambda x, index=index: x[index], together)
        chex.assert_trees_all_equal(member, solve(grid[index]))
    assert together.status[0, 0] == pa.Status.STEP_CAP


@pytest.mark.parametrize("batched", [False, True])
def test_generous_cap_does_no_more_work(batched):
    def count_calls(cap):
        spy = Spy(observe_two)
        kernel = pa.smc(
            normal_prior, spy, move=MOVES["random_walk"], target_ess=0.8, num_mcmc_steps=10
        )

        def solve(key):
            return sample(kernel, normals(64), key=key, cap=cap).num_steps_taken

        steps = jax.vmap(solve)(jax.random.split(KEY, 3)) if batched else solve(KEY)
        return int(steps.max()), len(spy.batches)

    steps, calls = count_calls(10**9)
    assert calls == 1 + 10 * steps + 2  # The last two test for rounding.


def test_replaying_params_and_temperatures_repeats_a_tuned_run():
    move = pa.mala(dense=True)
    adaptive = pa.smc(normal_prior, observe_two, move=move, target_ess=0.8, num_mcmc_steps=2)
    tuned = sample(adaptive, normals(64, 2), collect=("temperature", "params"))
    plan = jax.tree.map(lambda rows: rows[: tuned.num_steps_taken], tuned.trace)
    fixed = pa.smc(normal_prior, observe_two, move=move, num_mcmc_steps=2)
    replayed = sample(fixed, normals(64, 2), plan["temperature"], params_schedule=plan["params"])
    np.testing.assert_allclose(replayed.state.particles, tuned.state.particles, atol=1e-3)
    np.testing.assert_allclose(replayed.log_evidence, tuned.log_evidence, atol=1e-4)


@pytest.mark.parametrize("register", [False, True])
def test_look_alike_kernels_do_not_share_a_program(register):
    def make(sign):
        @dataclasses.dataclass(frozen=True)
        class Signed:
            size: float

            def step(self, key, state, params):
                return state + sign * self.size, None

        return (jax.tree_util.register_dataclass(Signed) if register else Signed)(1.0)

    assert [pa.run(KEY, make(sign), 0.0, None, 2).state for sign in (1, -1)] == [2, -2]
    assert jax.tree.structure(pa.mala()) != jax.tree.structure(pa.random_walk())


def test_result_holds_no_data_and_spares_the_callers_buffers():
    data = jnp.linspace(0, 1, 77)
    likelihood = Partial(lambda y, x: -jnp.mean((y - x) ** 2), data)
    kernel = pa.smc(normal_prior, likelihood, move=MOVES["hmc"])
    state = kernel.init(KEY, normals(32)(KEY))
    params = kernel.init_params(state)
    solve = jax.jit(lambda kernel, state: pa.run(KEY, kernel, state, params, 3, args=(linear(3),)))
    first = pa.run(KEY, kernel, state, params, 3, args=(linear(3),))
    chex.assert_trees_all_close(first, solve(kernel, state), atol=1e-4)
    chex.assert_trees_all_equal_structs(first.state, state)
    assert all(77 not in leaf.shape for leaf in jax.tree.leaves(first))
    assert "callback" not in solve.lower(kernel, state).as_text()


def test_error_survives_pickling():
    with pytest.raises(pa.InferenceError) as caught:
        pa.run(KEY, AddUntil(5), ZERO, 1.0, 2)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.result.state.total) == (pa.Status.STEP_CAP, 2)
    assert str(error).startswith("STEP_CAP after 2 steps.")
