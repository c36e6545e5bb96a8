"""BlackJAX's kernels as moves, results in ArviZ, and plots."""

import arviz
import blackjax
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import probjax_ais as pa
from benchmarks.blackjax_moves import (
    ALGORITHMS,
    DENSE,
    MEAN,
    SETTINGS,
    draw_gumbel,
    gumbel,
    is_refused,
    make_move,
)
from probjax_ais.interop import from_blackjax, to_arviz
from tests.helpers import (
    G_LOG_Z,
    KEY,
    STAY,
    assert_estimates,
    normal_prior,
    normals,
    observe_two,
    sample,
)
from tests.inference.test_infer_at_scale import STORED

matplotlib.use("agg")


def assert_invariant(move, **options):
    pa.testing.check_invariance(
        KEY, move, gumbel, draw_gumbel, num_chains=20_000, num_moves=3, **options
    )


@pytest.mark.extended
@pytest.mark.parametrize(
    "case",
    [
        "nuts diagonal direct",
        "normal_random_walk diagonal direct",
        "ghmc diagonal direct",
        "ghmc dense wrapped",
        "elliptical_slice diagonal direct",
        "elliptical_slice dense wrapped",
        "mgrad_gaussian dense wrapped",
        "adjusted_mclmc dense direct",
        "rmhmc diagonal wrapped",
    ],
)
def test_blackjax_kernels_keep_a_skewed_target(case):
    assert_invariant(make_move(*case.split()))


def test_a_wrapped_gaussian_kernel_may_take_the_likelihood_or_be_tuned():
    def on_the_likelihood(target):
        likelihood = lambda x: target.temperature * target.loglikelihood(x)
        return blackjax.elliptical_slice(likelihood, mean=jnp.zeros(3), cov=jnp.ones(3))

    def tuned(target, inverse_mass_matrix):
        return blackjax.mgrad_gaussian(target, jnp.diag(inverse_mass_matrix), MEAN)

    pa.testing.check_invariance(
        KEY,
        from_blackjax(on_the_likelihood),
        normal_prior,
        normals(3),
        loglikelihood=gumbel,
        num_chains=20_000,
        num_moves=3,
    )
    assert_invariant(from_blackjax(tuned), params={"inverse_mass_matrix": np.array([0.3, 4, 9])})


def test_adjusted_mclmc_uses_its_dense_metric():
    """With the target's own covariance for a metric, it accepts as on a standard normal."""

    def rate(covariance):
        move = from_blackjax(
            blackjax.adjusted_mclmc, num_integration_steps=3, inverse_mass_matrix=covariance
        )
        chain = move(lambda x: -x @ np.linalg.inv(covariance) @ x / 2)
        params = chain.init_params(chain.init(KEY, jnp.zeros(3)), step_size=3.0)
        starts = jax.random.multivariate_normal(KEY, jnp.zeros(3), covariance, (4000,))
        step = lambda key, x: chain.step(key, chain.init(key, x), params)[1]["acceptance_rate"]
        return jax.jit(jax.vmap(step))(jax.random.split(jax.random.key(1), 4000), starts)

    assert_estimates(rate(DENSE) - rate(np.eye(3, dtype="f4")), 0, 0.01)


def test_each_blackjax_algorithm_is_in_the_benchmark_or_refused():
    covered = [ALGORITHMS[name] for name in SETTINGS]
    assert [n for n, x in ALGORITHMS.items() if (x in covered) == is_refused(x)] == []


def own_step(target):
    inner = blackjax.elliptical_slice(target, mean=MEAN, cov=DENSE)
    return inner._replace(step=lambda key, state: inner.step(key, state))


HIDDEN = {
    "mclmc": lambda target: blackjax.mclmc(target, 1.0, 0.1),
    "multinomial": lambda target: blackjax.mhmc(target, 0.1, DENSE, 3),
    "dmhmc": lambda target: blackjax.dmhmc(target, 0.1, DENSE),
    "laplace_hmc": lambda target: blackjax.laplace_hmc(
        lambda a, x: target(x) - a @ a, MEAN, 0.1, DENSE, 3
    ),
    "implicit_midpoint": lambda target: blackjax.nuts(
        target, 0.1, DENSE, integrator=blackjax.mcmc.integrators.implicit_midpoint
    ),
    "proposal_logdensity_fn": lambda target: blackjax.irmh(target, draw_gumbel),
    "step of your own": own_step,
    "single coordinate": lambda target: blackjax.adjusted_mclmc(
        target, 0.1, num_integration_steps=2
    ),
}


@pytest.mark.parametrize("message", HIDDEN)
def test_a_function_does_not_hide_an_unsuitable_algorithm(message):
    with pytest.raises(ValueError, match=message):
        from_blackjax(HIDDEN[message])(gumbel).init(KEY, jnp.ones(1))


def test_a_dense_blackjax_metric_is_tuned_in_smc():
    move = from_blackjax(blackjax.hmc, num_integration_steps=3, inverse_mass_matrix=np.eye(2))
    kernel = pa.smc(normal_prior, observe_two, move=move, num_mcmc_steps=3, target_ess=0.8)
    result = sample(kernel, normals(4096, 2), collect="is_divergent")
    assert abs(result.log_evidence - 2 * G_LOG_Z) < 0.1
    np.testing.assert_allclose(result.params["inverse_mass_matrix"], np.eye(2) / 2, atol=0.06)


def test_a_blackjax_chain_is_refreshed_and_checked():
    chain, other = map(from_blackjax(blackjax.mala), (normal_prior, lambda x: jnp.log(x[0] - 1)))
    state = chain.init(KEY, jnp.zeros(2))
    with pytest.raises(pa.InferenceError, match="INVALID_DENSITY"):
        pa.run(KEY, other, state, chain.init_params(state), 5)


def test_unsuitable_blackjax_algorithms_are_refused():
    for algorithm in (blackjax.mclmc, blackjax.sgld, blackjax.mhmc, blackjax.laplace_mhmc):
        with pytest.raises(ValueError, match="does not keep its target invariant"):
            from_blackjax(algorithm)
    with pytest.raises(TypeError, match="num_integration_steps"):
        from_blackjax(blackjax.hmc)
    with pytest.raises(ValueError, match="needs proposal_logdensity_fn"):
        from_blackjax(blackjax.irmh, proposal_distribution=jax.random.normal)
    with pytest.raises(TypeError, match="not yet called"):
        from_blackjax(blackjax.mala(normal_prior, 0.1))


@pytest.fixture(scope="module")
def weighted():
    """Draws of the prior, whose weights alone make them the posterior."""
    model = (lambda x: normal_prior(x["a/b"])), (lambda x: observe_two(x["a/b"]))
    draw = lambda key: {"a/b": jax.random.normal(key, (20_000, 1))}
    return sample(pa.ais(*model, move=STAY), draw, np.ones(1))


@pytest.fixture(scope="module")
def replicates():
    def one(target_ess, key):
        kernel = pa.smc(normal_prior, observe_two, move=pa.random_walk(), target_ess=target_ess)
        collect = "temperature", "ess", "acceptance_rate"
        return sample(kernel, normals(1000), key=key, cap=30, collect=collect)

    return jax.jit(jax.vmap(one))(np.array([0.6, 0.9, 0.98]), jax.random.split(KEY, 3))


def test_weights_reach_arviz_and_its_effective_sample_size(weighted):
    data = to_arviz(weighted)
    row = arviz.summary(data, round_to="none").loc["a.b[0]"]
    assert abs(row["mean"] - 1) < 0.04 and abs(row["sd"] - 0.5**0.5) < 0.04
    assert 0.7 < row["ess_bulk"] / (20_000 * data["evidence"]["ess"].item()) < 1.1
    assert data["posterior"].attrs["log_evidence_stderr"] == weighted.log_evidence_stderr


def test_replicates_of_unequal_length_survive_netcdf(replicates, tmp_path):
    to_arviz(replicates).to_netcdf(str(tmp_path / "runs.nc"))
    data = arviz.from_netcdf(tmp_path / "runs.nc")
    lengths = data["stages"]["temperature"].count("stage").values
    assert list(lengths) == list(replicates.num_steps_taken) and len(set(lengths)) == 3
    np.testing.assert_array_equal(data["posterior"]["x"], replicates.state.particles)
    attributes = data["posterior"].attrs
    assert abs(attributes["log_evidence"] - G_LOG_Z) < 0.1 > attributes["log_evidence_stderr"] > 0
    listed = to_arviz([jax.tree.map(lambda x, i=i: x[i], replicates) for i in (2, 0)])
    assert list(listed["stages"]["ess"].count("stage").values) == [lengths[2], lengths[0]]


def test_a_result_of_infer_keeps_its_draws_and_a_failure_is_refused(weighted):
    result = pa.load(STORED / "result")
    found = to_arviz(result)["posterior"]["x"].values[0]
    np.testing.assert_array_equal(np.sort(found), np.sort(result.particles))
    assert np.sum(np.diff(found) != 0) + 1 == len(np.unique(found))
    with pytest.raises(ValueError, match="Run 1 failed with STUCK"):
        to_arviz([weighted, weighted._replace(status=np.int32(pa.Status.STUCK))])
    short = weighted._replace(state=weighted.state._replace(temperature=np.float32(0.98)))
    for use in (to_arviz, lambda result: pa.compare({"short": result})):
        with pytest.warns(UserWarning, match="ended at temperature 0.98"):
            use(short)
    with pytest.raises(TypeError, match="must be a result of infer"):
        to_arviz(weighted.state)


def test_plots_show_the_numbers_and_keep_names_as_text(weighted, replicates):
    name = r"$\nosuch$ _model"
    stages, weights = pa.plot.stages(replicates), pa.plot.weights(weighted)
    ends = [line.get_xydata()[-1] for line in stages.axes[0].lines]
    np.testing.assert_array_equal(ends, [(n, 1) for n in replicates.num_steps_taken])
    np.testing.assert_allclose(weights.axes[1].lines[0].get_xydata()[-1], 1, 1e-4)
    failed = weighted._replace(status=np.int32(pa.Status.STUCK), log_evidence=np.float32("nan"))
    evidence = pa.plot.evidence({name: weighted, "many": replicates, "bad": failed})
    assert evidence.axes[0].lines[0].get_xdata()[0] == weighted.log_evidence
    labels = [label.get_text() for label in evidence.axes[0].get_yticklabels()]
    assert labels == [name, "many", "bad (STUCK)"]
    logs, bounds = np.array([2.0, 1.0, -np.inf]), np.array([np.inf, 0.8, np.inf])
    choice = pa.Reranking(
        logs, 0.1 + 0 * bounds[[1] * 3], None, 0, True, 0, bounds, None, None, [0, 0, 2], 1
    )
    reranking = pa.plot.reranking(choice, [name, "b", "c"])
    assert list(reranking.axes[1].lines[0].get_xdata()) == [0.8, 1]
    for figure in (stages, weights, evidence, reranking, pa.plot.evidence(replicates)):
        figure.canvas.draw()
    with pytest.raises(ValueError, match="collect="):
        pa.plot.stages(weighted)
    pyplot.close("all")
