"""The places that read a model's jaxpr, where a mistake would be silent."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

from probjax_ais.densities.batch import Columns
from probjax_ais.densities.full_support import has_full_support
from probjax_ais.population.layout import Layout
from probjax_ais.population.particles import lift, lower
from probjax_ais.population.rewriting import map_model


def call_rewritten(fn, x):
    return lower(map_model(fn, lift(x), None))


MATRIX = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum(),
        lambda x: x.sum(axis=(0, 2), keepdims=True),
        lambda x: (x > 0).sum(axis=1),
        lambda x: x[:0].sum(),
        lambda x: jax.jit(lambda y: {"inner": (y * MATRIX[None]).sum(axis=-1)})(x),
        lambda x: jax.grad(lambda y: jax.nn.logsumexp(y, axis=1).sum())(x),
        lambda x: jax.lax.scan(lambda c, row: (c + row.sum(), c), 0.0, x),
    ],
)
def test_unrolled_sums_change_no_result(fn, precision):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(2, 2, 3)))
    found = jax.jit(lambda x: call_rewritten(fn, x))(x)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5, strict=True), found, fn(x)
    )


def test_rewriting_gives_way_to_disable_jit():
    with jax.disable_jit():
        assert call_rewritten(jnp.sum, jnp.ones(3)) == 3


def test_only_short_sums_are_unrolled():
    def program(size):
        return str(jax.make_jaxpr(lambda x: call_rewritten(jnp.sum, x))(jnp.ones(size)))

    assert "reduce_sum" not in program(5)
    assert "reduce_sum" in program(500)


@pytest.mark.parametrize(
    ("logprior", "expected"),
    [
        (lambda x: stats.norm.logpdf(x, 1.0, np.array([1.0, 2, 3])).sum(), True),
        (lambda x: -jnp.sum((MATRIX @ x) ** 2) - jnp.abs(x[0]) / 2, True),
        (lambda x: stats.uniform.logpdf(x).sum(), False),
        (lambda x: stats.expon.logpdf(x).sum(), False),
        (lambda x: jax.jit(jnp.log)(x).sum(), False),
        (lambda x: jnp.sum(-1 / x), False),
        (lambda x: jnp.sum(x**-2), False),
        (lambda x: jnp.array([0.0, -jnp.inf])[x[0].astype(int)], False),
        (lambda x: -1e30 * (x[0] < 0), False),
        (lambda x: jax.lax.cond(x[0] > 0, lambda: 0.0, lambda: -jnp.inf), False),
    ],
)
def test_full_support_is_claimed_only_where_it_holds(logprior, expected):
    assert has_full_support(logprior, jnp.ones(3)) == expected


CONVOLUTIONS = {
    "channels first": ((2, 4, 6, 5), (6, 4, 3, 2), ("NCHW", "OIHW", "NCHW"), 1),
    "shuffled, in groups": ((6, 2, 5, 4), (2, 2, 6, 3), ("HNWC", "WIOH", "CWNH"), 2),
    "one axis": ((2, 7, 4), (3, 4, 6), ("NWC", "WIO", "NWC"), 1),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_and_their_gradients_get_one_layout_at_any_depth(name):
    x_shape, kernel_shape, layout, groups = CONVOLUTIONS[name]
    rng = np.random.default_rng(0)
    xs, kernel = (rng.normal(size=shape).astype("f4") for shape in ((3, *x_shape), kernel_shape))

    @jax.checkpoint
    def energy(x, kernel):
        strides = (2,) * (x.ndim - 2)
        y = jax.lax.conv_general_dilated(x, kernel, strides, "SAME", None, None, layout, groups)
        return jnp.sin(y).sum()

    def fn(xs):
        either = lambda x: jax.lax.cond(x.sum() > -99, energy, lambda *_: jnp.float32(0), x, kernel)
        return jax.lax.map(lambda x: (jax.grad(either)(x), jax.grad(energy, 1)(x, kernel)), xs)

    rewritten = jax.jit(lambda xs: call_rewritten(fn, xs))
    for found, expected in zip(rewritten(xs), fn(xs), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3)
    layouts = re.findall(r"dim_numbers = (\S.*?), window", rewritten.lower(xs).as_text())
    assert len(layouts) > 2 and len(set(layouts)) == 1


def test_large_gradients_are_batched_and_stay_the_same():
    rng = np.random.default_rng(0)
    data, matrix = rng.normal(size=(3000, 2)), rng.normal(size=(2, 2100)).astype("f4")
    term = lambda x: -jnp.sum(jnp.log1p((data @ x) ** 2))
    layout = Layout.of(matrix.T)
    evaluate = lambda matrix: Columns(matrix, layout, True, None).evaluate(term)
    assert "scan" in str(jax.make_jaxpr(evaluate)(matrix))
    assert "scan" not in str(jax.make_jaxpr(evaluate)(matrix[:, :512]))
    (values,), (gradients,) = jax.jit(evaluate)(matrix)
    inner = data @ matrix
    np.testing.assert_allclose(values, -np.log1p(inner**2).sum(0), 1e-4)
    np.testing.assert_allclose(gradients, -data.T @ (2 * inner / (1 + inner**2)), 1e-3, 0.05)
