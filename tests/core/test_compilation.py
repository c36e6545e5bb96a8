"""Every call sees the data as they are now, and compiles only if the model computes anew."""

import dataclasses
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from jax.tree_util import Partial

import probjax_ais as pa
from probjax_ais.core import compilation
from probjax_ais.core.packing import pack
from tests.helpers import KEY, STAY, compilations, normal_prior, normals, sample

LEVEL = 1.0


def level_of_module(x):
    return LEVEL + 0 * x


class Slotted:
    __slots__ = ("level",)

    @property
    def hidden(self):
        return self.level

    def __call__(self, x):
        return self.hidden + 0 * x


def evidence(loglikelihood):
    """The mean likelihood, which for a constant is that constant."""
    return sample(pa.ais(normal_prior, loglikelihood, move=STAY), normals(4), [1.0]).log_evidence


@compilation.compiled
def value_and_gradient(function, x):
    return jax.value_and_grad(function)(x)


def test_changed_data_are_never_stale_and_compile_nothing(monkeypatch):
    settings, model = {}, Slotted()
    wide, narrow = np.zeros(1), np.zeros(1, "f4")
    models = [
        level_of_module,
        model,
        model.__call__,
        lambda x: settings["level"] + 0 * x,
        functools.partial(lambda data, x: jnp.sum(data + 0 * x), wide),
        Partial(lambda data, x: jnp.sum(data + 0 * x), narrow),
        lambda x: jax.lax.scan(lambda total, y: (total + y, None), 0 * x, wide)[0],
    ]
    for level in (3.0, 2.0, 0.0):
        monkeypatch.setitem(globals(), "LEVEL", level)
        settings["level"] = model.level = wide[:] = narrow[:] = level
        with compilations() as compiled:
            assert [evidence(model) for model in models] == pytest.approx([level] * len(models))
        assert level == 3 or not compiled


def test_a_number_that_was_compiled_in_because_it_was_simple_is_not_stale():
    for level in (1.0, 0.0, -2.0, 2.5, 1.0):
        value, gradient = value_and_gradient(pack(lambda x, c=level: c * jnp.sinh(x)), 0.0)
        assert (value, gradient) == (0, level)


def test_a_kernel_that_was_built_earlier_sees_the_change():
    y = np.zeros(3)
    kernel = pa.ais(normal_prior, lambda x: jnp.sum(y + 0 * x), move=STAY)
    for total in (0, 9, 18):
        assert sample(kernel, normals(4), [1.0]).log_evidence == pytest.approx(total)
        y += 3


def test_moves_kernels_adaptors_observers_and_schemes_see_the_change():
    data = np.zeros(1)

    class Drift:
        def step(self, key, state, params):
            return state + data[0], None

    class Tuner:
        init = finalize = staticmethod(lambda _, params: params)
        update = staticmethod(lambda own, state, params, info: (own, params + data[0]))

    move = pa.custom_move(lambda key, x, target: x + data[0])
    pick = lambda key, log_weights, count: jnp.full(count, data[0].astype(int))
    kernel = pa.smc(normal_prior, lambda x: 0.0, move=move, num_mcmc_steps=1, resampling=pick)
    collect = {"data": lambda state, info: data[0]}
    for value in (3.0, 2.0):
        data[:] = value
        with compilations() as compiled:
            result = pa.run(KEY, Drift(), 0.0, 0.0, 1, adaptor=Tuner(), collect=collect)
            moved = sample(kernel, lambda _: np.arange(4, dtype="f4"), [1.0]).state.particles
        assert result.state == result.params == result.trace["data"] == value
        assert np.all(moved == 2 * value) and (value == 3 or not compiled)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_custom_derivatives_see_the_change(kind, dtype):
    y = np.ones(2, dtype)
    if kind == "jvp":
        scaled = jax.custom_jvp(lambda x: jnp.sum(x * y))
        scaled.defjvp(lambda x, dx: (jnp.sum(x[0] * y), jnp.sum(dx[0] * y)))
    else:
        scaled = jax.custom_vjp(lambda x: jnp.sum(x * y))
        scaled.defvjp(lambda x: (jnp.sum(x * y), None), lambda _, g: (g * y,))
    for _ in range(3):
        value, gradient = value_and_gradient(pack(scaled), jnp.ones(2))
        assert value == y.sum() and np.all(gradient == y)
        y += 1


def test_a_custom_derivative_multiplies_in_full_precision():
    square = jax.custom_vjp(lambda x: jnp.sum(x @ x))
    square.defvjp(lambda x: (jnp.sum(x @ x), x), lambda x, g: (g * (x @ x.T),))
    text = jax.jit(Partial(value_and_gradient, pack(square))).lower(jnp.eye(2)).as_text()
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") == 2


def test_a_callback_compiles_once_and_reaches_its_own_data():
    @compilation.compiled
    def call(function, x):
        return function(x)

    def model(data, x):
        return jax.pure_callback(lambda x: x + np.float32(data[0]), x, x)

    first, second, x = [1.0], [2.0], jnp.zeros(())
    assert call(pack(functools.partial(model, first)), x) == 1
    first[0] = 3.0
    with compilations() as compiled:
        assert call(pack(functools.partial(model, first)), x) == 3
    assert not compiled and call(pack(functools.partial(model, second)), x) == 2


def test_models_that_differ_anywhere_get_their_own_programs():
    def looped(step):
        return lambda x: jax.lax.fori_loop(0, 2, lambda _, y: step(y), x)

    models = [lambda x: x**2.0, lambda x: x**3.0, lambda x: x**2.5, lambda x: x**3.5]
    models += [lambda x: x - 3, lambda x: 3 - x, looped(lambda y: 2 * y), looped(lambda y: 3 * y)]
    models += [jax.jit(lambda x, c=c: jnp.sum(x * np.array([c, 1.0]))) for c in (1.0, 2.0)]
    for model in 2 * models:
        found = value_and_gradient(pack(model), 2.0)
        np.testing.assert_allclose(found, jax.value_and_grad(model)(2.0), 1e-6)


DATES = 2459000 + np.arange(50) / 49


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (lambda t, x: jnp.sum((t - 2459000) ** 2 + 0 * x), DATES),
        (lambda t, x: (t - 2459000) + 0 * x, 2459000.1),
        (lambda t, x: jnp.sum((t - t[0]) / 1e9 + 0 * x), np.array([1_700, 1_702]) * 10**9),
        (lambda d, x: next(iter(d.values())) + 0 * x, {"b": 1.0, "a": 2.0}),
        (lambda column, x: column.std() + 0 * x, pd.Series([1.0, 2.0, 4.0])),
    ],
    ids=["dates", "date", "timestamps", "dict", "column"],
)
def test_a_model_computes_what_it_does_when_called_directly(model, data):
    assert evidence(Partial(model, data)) == pytest.approx(float(model(data, 0.0)), 1e-6)


def test_rows_that_must_be_traced_are_refused_if_32_bits_change_them():
    model = norm.logpdf, lambda t, x: norm.logpdf(t, x), jax.random.normal
    for rows in (np.stack([DATES, DATES + 1e4]), np.array([2**40, 1]), np.array([1e300, 1])):
        with pytest.raises(ValueError, match=r"datasets\['t'\] is .*64.*Subtract an offset"):
            pa.map_problems(KEY, *model, {"t": rows})


def test_a_callable_pytree_still_passes_through_the_users_own_transformations():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Level:
        level: float

        def __call__(self, x):
            return self.level + 0 * x

    kernels = jax.vmap(lambda level: pa.ais(normal_prior, Level(level), move=STAY))(jnp.arange(2.0))
    found = jax.jit(jax.vmap(lambda kernel: sample(kernel, normals(4), [1.0]).log_evidence))(
        kernels
    )
    np.testing.assert_allclose(found, [0, 1], atol=1e-6)


@pytest.mark.extended
def test_old_programs_and_their_models_are_let_go(monkeypatch):
    monkeypatch.setattr(compilation, "_MAX_EQUATIONS", 2000)
    client, references, counts = jax.devices()[0].client, [], []
    for power in range(4, 12):
        model = lambda x, power=power: 0 * x**power
        references.append(weakref.ref(model))
        assert evidence(model) == pytest.approx(0, abs=1e-6)
        del model
        gc.collect()
        counts.append(len(client.live_executables()))
    assert not any(reference() for reference in references) and counts[-1] == counts[-4]


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_each_rbg_key_gives_its_own_run_under_vmap(impl):
    kernel = pa.smc(normal_prior, lambda x: norm.logpdf(2.0, x), move=pa.random_walk())
    state = kernel.init(KEY, normals(64)(KEY))
    params, keys = kernel.init_params(state), jax.random.split(jax.random.key(1, impl=impl), 3)
    one = lambda key: pa.run(key, kernel, state, params, 2, args=([0.5, 1.0],)).state.particles
    together = jax.vmap(one)(keys)
    np.testing.assert_allclose(together, [one(key) for key in keys], atol=1e-4)
    assert len(np.unique(together[:, 0])) == 3
