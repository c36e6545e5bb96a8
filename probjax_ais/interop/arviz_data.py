"""`to_arviz`: a result as the groups of labelled arrays that ArviZ reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xarray

from probjax_ais.core.pytrees import PyTree
from probjax_ais.core.status import Status
from probjax_ais.diagnostics.runs import Run, as_runs, pooled_evidence, warn_if_tempered
from probjax_ais.interop.arviz_labels import Labels
from probjax_ais.interop.numpy_model import NumpyModel
from probjax_ais.population.resampling import systematic


def to_arviz(
    result: Any,
    model: Any = None,
    *,
    log_likelihood: bool = False,
    log_prior: bool = False,
    prior: bool = False,
    posterior_predictive: bool = False,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    key: jax.Array | None = None,
) -> Any:
    """Return a result as the `xarray.DataTree` that ArviZ reads.

    Each independent run is a chain. Weighted particles are resampled to equal weights, and
    copies stand side by side, so that ArviZ's effective sample size counts them as one.

    Args:
        result: From `infer`, or from `run` with `smc`, `ais` or `diffusion_smc`. For replicates,
            a batch from `vmap` or a list; each must have as many particles.
        model: What `from_numpyro` returned, to give draws in the model's own names and space,
            with the plates' names for dims, and the groups `observed_data` and `constant_data`.
            One from `from_numpy` gives its parameters.
        log_likelihood: Whether to add each observation's log-likelihood at each draw, as
            `arviz.loo` needs. This and the next three take a `model`.
        log_prior: Whether to add each latent site's log density at each draw.
        prior: Whether to add the groups `prior` and `prior_predictive`.
        posterior_predictive: Whether to add new data for each draw.
        dims: Names for the leading axes of some variables.
        coords: Labels for the entries along some dims.
        key: For the draws of `prior` and `posterior_predictive`; a fixed one by default.

    Returns:
        The groups `posterior`, with any `derived` too, shape (chain, draw, ...), and the attributes
        `log_evidence` and `log_evidence_stderr` of all runs together; `evidence`, with each run's
        and the `ess` of its weights; and `stages`, with what was collected of `temperature`,
        `time`, `ess` and `acceptance_rate`, shape (chain, stage) and NaN after a run's end.

    Raises:
        ValueError: If a run has failed.

    Example:
        >>> from probjax_ais import ais, random_walk, run
        >>> kernel = ais(lambda x: -x**2 / 2, lambda x: -x**2, move=random_walk())
        >>> key, draw_key = jax.random.split(jax.random.key(0))
        >>> state = kernel.init(key, jax.random.normal(draw_key, (500,)))
        >>> result = run(key, kernel, state, kernel.init_params(state), 2, args=([0.5, 1.0],))
        >>> to_arviz(result).posterior["x"].shape
        (1, 500)
    """
    runs = as_runs(result)
    wishes = {"log_likelihood": log_likelihood, "log_prior": log_prior, "prior": prior}
    wishes["posterior_predictive"] = posterior_predictive
    wanted = [name for name, is_wanted in wishes.items() if is_wanted]
    _check(runs, model, wanted)
    for part in result if type(result) in (list, tuple) else [result]:
        warn_if_tempered("A run", part, stacklevel=2)
    draws = [_equally_weighted(run, seed) for seed, run in enumerate(runs)]
    particles, derived = jax.tree.map(lambda *chains: np.stack(chains), *draws)
    labels = Labels({}, dims or {}, coords or {})
    if model is None or isinstance(model, NumpyModel):
        groups = {"posterior": labels.dataset(model.constrain(particles) if model else particles)}
    else:
        groups = _model_groups(
            jax.random.key(0) if key is None else key, model, particles, labels, wanted
        )
    if derived is not None:
        extras = labels.dataset(derived if isinstance(derived, Mapping) else {"derived": derived})
        clashes = {name: f"derived_{name}" for name in extras if name in groups["posterior"]}
        groups["posterior"] = groups["posterior"].assign(extras.rename(clashes))
    labels.check_all_are_used(groups)
    log_evidence, stderr = pooled_evidence(runs)
    groups["posterior"].attrs = {
        "inference_library": "probjax_ais",
        "log_evidence": log_evidence,
        "log_evidence_stderr": stderr,
    }
    chains = {"chain": np.arange(len(runs))}
    fields = "log_evidence", "log_evidence_stderr", "ess"
    evidence = {field: ("chain", [getattr(run, field) for run in runs]) for field in fields}
    groups["evidence"] = xarray.Dataset(evidence, chains)
    if stages := [xarray.Dataset(_stages(run)) for run in runs if run.stages]:
        groups["stages"] = xarray.concat(stages, "chain", join="outer").assign_coords(chains)
    return xarray.DataTree.from_dict(groups)


def _model_groups(
    key: jax.Array, model: Any, particles: PyTree, labels: Labels, wanted: list[str]
) -> dict[str, xarray.Dataset]:
    from probjax_ais.interop import numpyro_groups as reading

    labels = labels._replace(plates=reading.plate_dims(model, particles))
    groups, observed = (
        {"posterior": model.constrain(particles)},
        reading.observed_data(model, particles),
    )
    first, second = jax.random.split(key)
    if "log_prior" in wanted:
        groups["log_prior"] = reading.log_prior(model, particles)
    if "prior" in wanted:
        groups["prior"], groups["prior_predictive"] = reading.prior_groups(first, model, particles)
    if "posterior_predictive" in wanted:
        groups["posterior_predictive"] = reading.posterior_predictive(second, model, particles)
    datasets = {name: labels.dataset(draws) for name, draws in groups.items()}
    if "log_likelihood" in wanted:
        terms, kept = (
            model.loglikelihoods_by_site(particles),
            reading.kept_entries(model, particles),
        )
        datasets["log_likelihood"] = labels.dataset(terms, kept=kept)
    fixed = {"observed_data": observed, "constant_data": reading.constant_data(model, observed)}
    return datasets | {name: labels.dataset(x, leading=()) for name, x in fixed.items() if x}


def _check(runs: list[Run], model: Any, wanted: list[str]) -> None:
    if model is not None and not hasattr(model, "constrain"):
        raise TypeError(
            f"model must be what from_numpyro or from_numpy returned, but got {model!r}."
        )
    if wanted and (model is None or isinstance(model, NumpyModel)):
        raise ValueError(f"{wanted[0]} needs the model that from_numpyro returned.")
    for index, run in enumerate(runs):
        if run.status != Status.OK:
            raise ValueError(f"Run {index} failed with {run.status.name}. {run.status.message}")
        shapes = [jax.tree.map(np.shape, other.particles) for other in (runs[0], run)]
        if shapes[0] != shapes[1] or run.stages.keys() != runs[0].stages.keys():
            raise ValueError(
                f"Replicates must have like particles and collect the same, but run 0 has shapes "
                f"{shapes[0]} and {list(runs[0].stages)}, and run {index} has {shapes[1]} and "
                f"{list(run.stages)}."
            )


def _equally_weighted(run: Run, seed: int) -> tuple[PyTree, PyTree]:
    if run.log_weights is None:
        leaves = jax.tree.leaves(run.particles)
        if not any(leaf.dtype.kind == "f" for leaf in leaves):  # Equal draws need not be copies.
            return run.particles, run.derived
        rows = np.column_stack([leaf.reshape(len(leaf), -1) for leaf in leaves])
        _, firsts, kinds = np.unique(rows, return_index=True, return_inverse=True, axis=0)
        order = np.argsort(firsts[kinds.ravel()], kind="stable")
    else:  # This keeps the order of the particles, in which relatives are neighbours.
        order = np.asarray(systematic(jax.random.key(seed), run.log_weights, len(run.log_weights)))
    return jax.tree.map(lambda leaf: leaf[order], (run.particles, run.derived))


def _stages(run: Run) -> dict[str, xarray.DataArray]:
    return {
        field: xarray.DataArray(rows, {"stage": 1 + np.arange(len(rows))})
        for field, rows in run.stages.items()
    }
