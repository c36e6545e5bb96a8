"""Every public kernel lowers for CUDA and TPU, with no host call, float64 or coarse product."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import probjax_ais as pa
from tests.helpers import KEY, normal_prior
from tests.ssm.exact import GAPS, SEEN, TRACK, TRACKING, tracking_posterior

pytestmark = pytest.mark.extended
INPUTS, VP = np.random.default_rng(0).normal(size=(20, 3)).astype("f4"), pa.VPNoiseSchedule()
REAL, DISCRETE = np.zeros((64, 3), "f4"), np.zeros((64, 3), "i4")


def regression(weights):
    return -jnp.sum((INPUTS @ weights - 1) ** 2) / 2e-4


def draw(key):
    return jax.random.normal(key, (3,))


def run(key, kernel, start, *args):
    state = kernel.init(key, start)
    params, adaptor = kernel.init_params(state), kernel.default_adaptation()
    return pa.run(key, kernel, state, params, 3, args=args, adaptor=adaptor)


def smc(move, particles=REAL, **options):
    kernel = pa.smc(normal_prior, regression, move=move, target_ess=0.5, **options)
    return lambda key: run(key, kernel, particles)


def diffuse(guide):
    return lambda key: run(key, pa.diffusion_smc(guide, VP.times(3)), 64)


def by_hand(key, x, target):
    proposal = x + draw(key)
    return jnp.where(target(proposal) > target(x), proposal, x)


def infer_and_update(key):
    result = pa.infer(key, normal_prior, regression, draw)
    return pa.update(key, result, normal_prior, regression, regression)


CONTINUOUS = pa.hmc(2, dense=True), pa.mala(), pa.pcn(), pa.slice_sampler(), pa.custom_move(by_hand)
SITES = pa.discrete_gibbs(3), pa.discrete_metropolis(3), pa.locally_balanced(3)
MODEL = pa.neural.DiffusionModel(lambda params, x, t: x * t, VP, (3,))
JOBS = {
    "smc": smc(pa.cycle(*CONTINUOUS), resampling=pa.resampling.residual, target_correlation=0.5),
    "waste-free": smc(pa.random_walk(), waste_free=4, resampling=pa.resampling.stratified),
    "ais": lambda key: run(
        key, pa.ais(normal_prior, regression, move=pa.cycle(*SITES)), DISCRETE, np.ones(3)
    ),
    "blocks": lambda key: run(
        key, pa.blocks({0: pa.hmc(2)})(lambda x: regression(x[0])), (REAL[0],)
    ),
    "score_guide": diffuse(pa.score_guide(regression, VP, (3,), num_components=2)),
    "diffusion_guide": diffuse(pa.neural.diffusion_guide(MODEL, jnp.sum)),
    "infer": infer_and_update,
    "certified_rerank": lambda key: pa.certified_rerank(
        key,
        lambda x, label: -label * regression(x),
        jnp.arange(2.0),
        lambda key, label: jax.random.randint(key, (3,), 0, 3),
        log_cardinality=3.0,
        move=SITES[0],
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_lowering(name):
    lowered = jax.jit(lambda key: jax.tree.leaves(JOBS[name](key)))
    text = jax.export.export(lowered, platforms=["cuda", "tpu"])(KEY).mlir_module()
    assert "callback" not in text and "f64" not in text
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products or name == "diffusion_guide"
    assert [line for line in products if "HIGHEST" not in line] == []


def test_a_precision_that_the_user_sets_is_kept():
    with jax.default_matmul_precision("default"):
        text = jax.jit(JOBS["waste-free"]).lower(KEY).as_text()
    assert "dot_general" in text and "HIGHEST" not in text


def test_populations_grow_on_an_accelerator_unless_the_model_is_dear(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def size_of_infer(loglikelihood, **options):
        fit = jax.eval_shape(lambda: pa.infer(KEY, normal_prior, loglikelihood, draw, **options))
        return fit.plan.num_particles

    assert size_of_infer(regression) == 8192
    assert size_of_infer(regression, max_evaluations=1e5) == 512
    assert size_of_infer(lambda x: jnp.cos(x[0] * jnp.arange(1e5)).sum()) == 512

    filtered = pa.ssm.filter(KEY, TRACKING, None, TRACK, inputs=GAPS, observed=SEEN)
    assert len(filtered.state.particles) == 16_384
    assert filtered.log_likelihood == pytest.approx(tracking_posterior(29)[0], abs=0.01)
