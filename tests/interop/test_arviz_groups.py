"""The groups that `to_arviz` makes of a NumPyro model."""

import arviz
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from scipy import stats

import probjax_ais as pa

KEY = jax.random.key(0)
X = np.linspace(-1, 1, 12)
Y = np.where(np.arange(12) % 5 == 1, np.nan, 0.5 * X + 0.4 * np.sin(7 * X))


def line(x, y=None, is_seen=True):
    with plate("terms", 2):
        beta = sample("beta", dist.Normal(0, 2))
    noise = sample("$noise^$", dist.LogNormal(-1, 0.3))
    with plate("rows", len(x)):
        mean = numpyro.deterministic("mean", beta[0] + beta[1] * x)
        sample("y", dist.Normal(mean, noise).mask(is_seen), obs=y)


@pytest.fixture(scope="module")
def fitted():
    model = pa.interop.from_numpyro(line, X, Y, is_seen=~np.isnan(Y))
    return pa.infer(KEY, *model), model


def test_groups_have_named_axes_and_the_right_values(fitted, tmp_path):
    flags = dict.fromkeys(("log_likelihood", "log_prior", "prior", "posterior_predictive"), True)
    data = pa.interop.to_arviz(
        *fitted, coords={"terms": ["level", "slope"]}, dims={"x": ["rows"]}, **flags
    )
    assert (
        data.posterior["mean"].dims
        == data.posterior_predictive["y"].dims
        == ("chain", "draw", "rows")
    )
    assert data.observed_data["y"].dims == data.constant_data["x"].dims == ("rows",)
    assert set(data.constant_data) == {"x", "is_seen"}
    np.testing.assert_allclose(data.observed_data["y"], Y, 1e-6)
    slopes = data.posterior["beta"].sel(terms="slope")
    np.testing.assert_allclose(
        data.log_prior["beta"].sel(terms="slope"), stats.norm.logpdf(slopes, 0, 2), 1e-5
    )
    for sites, new in (
        (data.posterior, data.posterior_predictive),
        (data.prior, data.prior_predictive),
    ):
        residuals = (new["y"] - sites["mean"]) / sites["$noise^$"]
        assert stats.kstest(residuals.values.ravel(), "norm").pvalue > 1e-3
    assert stats.kstest(data.prior["beta"].values.ravel() / 2, "norm").pvalue > 1e-3

    assert list(data.log_likelihood["y_kept"]) == list(np.flatnonzero(~np.isnan(Y)))
    loo = arviz.loo(data)
    assert loo.n_data_points == 9 and np.isfinite(loo.elpd)
    data.to_netcdf(tmp_path / "fit.nc")


def test_draws_feed_predictive_as_they_are(fitted):
    draws = fitted[1].constrain(fitted[0].particles)
    new = Predictive(line, draws)(KEY, np.array([3.0]))
    np.testing.assert_allclose(new["mean"][:, 0], draws["beta"] @ np.array([1, 3]), atol=1e-5)


def test_new_data_in_a_scan_follow_from_each_other():
    def walk(y):
        drift = sample("drift", dist.Normal(0, 0.01))
        scan(lambda last, now: (sample("y", dist.Normal(last + drift), obs=now), None), 0.0, y)

    model = pa.interop.from_numpyro(walk, np.zeros(9))
    data = pa.interop.to_arviz(pa.infer(KEY, *model), model, posterior_predictive=True)
    assert abs(data.posterior_predictive["y"][..., -1].std() - 3) < 0.3


def test_bad_labels_are_named(fitted):
    with pytest.raises(ValueError, match=r"coords\['terms'\] must have 2 labels"):
        pa.interop.to_arviz(*fitted, coords={"terms": ["level"]})
    with pytest.raises(ValueError, match=r"dims names \['gamma'\]"):
        pa.interop.to_arviz(*fitted, dims={"gamma": ["terms"]})


def test_a_corner_plot_shows_names_as_they_are(fitted, tmp_path):
    figure = pa.plot.corner(*fitted, var_names=["beta", "$noise^$"])
    figure.savefig(tmp_path / "corner.png")
    assert "$noise^$" in [axes.get_xlabel() for axes in figure.axes]
    with pytest.raises(ValueError, match="these have 1"):
        pa.plot.corner(*fitted, var_names="$noise^$")
