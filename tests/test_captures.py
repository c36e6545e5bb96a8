"""A new kernel sees data that was rebound, and otherwise reuses the compiled program."""

import dataclasses
import functools

import jax
import pytest
from jax.tree_util import Partial

import probjax_ais as pa
from probjax_ais.core.packing import pack
from tests.helpers import KEY, STAY, normal_prior, normals, sample

LEVEL = 1.0


def level_of_module(x):
    return LEVEL + 0 * x


def through_a_helper(factor, x):
    return sum(factor * level_of_module(x) for _ in range(1))


class Model:
    level = None

    def __call__(self, x):
        return self.helper(x)

    def helper(self, x):
        return self.level + 0 * x


def evidence(loglikelihood):
    kernel = pa.ais(normal_prior, loglikelihood, move=STAY)
    return sample(kernel, normals(4), [1.0]).log_evidence


def test_rebound_data_is_never_stale(monkeypatch):
    def closure(x):
        return level + 0 * x

    model = Model()
    helped = functools.partial(through_a_helper, 1), Partial(through_a_helper, 1)
    for level in (1.0, 2.0):
        monkeypatch.setitem(globals(), "LEVEL", level)
        model.level = jax.numpy.array(level)
        for loglikelihood in (level_of_module, closure, model, model.helper, *helped):
            assert evidence(loglikelihood) == pytest.approx(level)


def test_own_counters_and_traced_fields_do_not_recompile():
    calls = 0

    def counted(x):
        nonlocal calls
        calls += 1
        return x

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Traced:
        level: float

        def __call__(self, x):
            return self.level + counted(x)

    before = jax.tree.structure(pack(Traced(1.0)))
    counted(0)
    assert jax.tree.structure(pack(Traced(2.0))) == before


def test_an_observer_sees_rebound_data():
    chain, factor = pa.random_walk()(lambda x: -(x**2)), 1.0
    state, collect = chain.init(KEY, 0.0), {"factor": lambda state, info: factor}
    for factor in (1.0, 2.0):
        result = pa.run(KEY, chain, state, chain.init_params(state), 1, collect=collect)
        assert result.trace["factor"] == factor
