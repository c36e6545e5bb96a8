import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from probjax_ais.population.noise import Noise, to_normal
from tests.helpers import KEY


def test_every_float32_normal_is_accurate():
    grid = (np.arange(2**23) + 0.5) / 2**23
    draws = jax.jit(to_normal)(grid.astype("float32"))
    np.testing.assert_allclose(draws, 2**0.5 * special.erfinv(grid), rtol=1e-6)


def test_laws(precision):
    noise = Noise.of(KEY, 500_000)
    assert stats.kstest(noise.normal(2, precision).ravel(), "norm").pvalue > 1e-3
    assert stats.kstest(noise.uniform(precision), "uniform").pvalue > 1e-3


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["seeds", "rows", "particles"])
@pytest.mark.parametrize("shift", [0, 28], ids=["low bits", "high bits"])
def test_neighbours_are_independent(axis, shift):
    # Consecutive seeds are the most closely related keys that a user can give.
    bits = jax.vmap(lambda seed: Noise.of(jax.random.key(seed), 96).bits(96))(jnp.arange(96))
    digits = np.moveaxis(np.asarray(bits >> shift) % 16, axis, 0).reshape(32, 3, -1)
    cells = (256 * digits[:, 0] + 16 * digits[:, 1] + digits[:, 2]).ravel()
    assert 1e-4 < stats.chisquare(np.bincount(cells, minlength=4096)).pvalue < 1 - 1e-4
