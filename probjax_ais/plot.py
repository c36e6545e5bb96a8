"""Pictures of runs. They need Matplotlib, and return a figure to show, change or save."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from probjax_ais.core.status import Status
from probjax_ais.diagnostics.runs import Run, as_runs, pooled_evidence

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["bands", "corner", "evidence", "reranking", "stages", "weights"]

_LABELS = {"ess": "ESS, as a fraction", "acceptance_rate": "acceptance rate"}
_STDERRS, _LEAST_DECADE, _MAX_ROWS, _MAX_CORNER_SIZE = 1.96, -3, 30, 16


def bands(states: Any, observations: Any = None, *, times: Any = None, index: Any = ()) -> "Figure":
    """Plot one coordinate of a series of states, with central bands of 50% and 95%, and the data.

    Args:
        states: Paths of shape (num_draws, T, ...), as from `ssm.smooth` or `ssm.forecast`. Or a
            result of `ssm.filter`, whose bands are those of normal laws with its moments.
        observations: Shape (T,), in the units of the states. NaN is left out.
        times: Shape (T,). By default, the rows are counted from 0.
        index: Picks the coordinate: a key of a dict, indices of an array, or a tuple of these.
    """

    def pick(tree: Any, num_leading: int) -> np.ndarray:
        for part in index if isinstance(index, tuple) else (index,):
            tree = tree[part] if isinstance(tree, Mapping) else np.take(tree, part, num_leading)
        if isinstance(tree, Mapping) or np.ndim(tree) != num_leading:
            shapes = jax.tree.map(np.shape, tree)
            raise ValueError(f"index must pick one coordinate of some states, but leaves {shapes}.")
        return np.asarray(tree, float)

    levels = [0.025, 0.25, 0.5, 0.75, 0.975]
    if hasattr(states, "variances"):
        scores = np.array([NormalDist().inv_cdf(level) for level in levels])[:, None]
        curves = pick(states.means, 1) + scores * np.sqrt(pick(states.variances, 1))
    else:
        curves = np.quantile(pick(states, 2), levels, axis=0)
    times = np.arange(curves.shape[1]) if times is None else times
    figure, (axes,) = _figure(1, 1, height=3)
    for rank, label in enumerate(("95%", "50%")):
        axes.fill_between(
            times,
            curves[rank],
            curves[-1 - rank],
            color="C0",
            alpha=0.2 + 0.2 * rank,
            lw=0,
            label=label,
        )
    axes.plot(times, curves[2], color="C0", label="median")
    if observations is not None:
        axes.plot(times, observations, ".", color="black", markersize=3, label="data")
    axes.set_xlabel("time")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def corner(
    result: Any, model: Any = None, var_names: Sequence[str] | None = None, **options: Any
) -> "Figure":
    """Plot the draws of each pair of coordinates, with each marginal. It needs ArviZ too.

    Args:
        result: As for `interop.to_arviz`, or what that returned.
        model: Likewise.
        var_names: The variables to show, with up to 16 coordinates in all. By default, all.
        **options: Others of `arviz.plot_pair`, such as `coords`.
    """
    import arviz
    import matplotlib

    from probjax_ais.interop import to_arviz

    data = result if hasattr(result, "posterior") else to_arviz(result, model)
    shown = data.posterior.to_dataset().sel(options.get("coords") or {})
    names = list(shown) if var_names is None else var_names
    if isinstance(names, str):
        names = [names]
    size = sum(shown[name][0, 0].size for name in names)
    if not 2 <= size <= _MAX_CORNER_SIZE:
        raise ValueError(
            f"A corner plot shows 2 to {_MAX_CORNER_SIZE} coordinates, but these have {size}. "
            f"Choose var_names among {list(shown)}."
        )
    options.setdefault("figure_kwargs", {"figsize": (1.9 * size + 1,) * 2, "layout": "constrained"})
    with (
        arviz.rc_context({"plot.max_subplots": size**2}),
        matplotlib.rc_context({"text.parse_math": False}),
    ):
        return (
            arviz.plot_pair(data, var_names=names, backend="matplotlib", **options)
            .viz["figure"]
            .item()
        )


def stages(result: Any) -> "Figure":
    """Plot temperature (or diffusion time), ESS and acceptance rate at each step.

    Args:
        result: From `run` with `collect=("temperature", "ess", "acceptance_rate")`, or some of
            those. A batch or a list gives a line for each replicate.
    """
    runs = as_runs(result)
    fields = list(dict.fromkeys(field for run in runs for field in run.stages))
    if not fields:
        raise ValueError(
            "This result has no stages to plot. Take one from run, with "
            "collect=('temperature', 'ess', 'acceptance_rate')."
        )
    figure, panels = _figure(len(fields), 1, height=0.6 + 1.7 * len(fields), sharex=True)
    for field, axes in zip(fields, panels, strict=True):
        lines = [run.stages[field] for run in runs if field in run.stages]
        for rows in lines:
            marker = "." if len(rows) <= 60 else ""
            axes.plot(1 + np.arange(len(rows)), rows, "C0", marker=marker, alpha=_opacity(runs))
        values = np.concatenate(lines)
        if field in _LABELS:
            axes.set_ylim(0, 1.05)
        elif len(values) and values.min() > 0 and values.max() > 30 * values.min():
            axes.set_yscale("log")
        axes.set_ylabel(_LABELS.get(field, field))
    panels[-1].set_xlabel("recorded step")
    panels[-1].xaxis.get_major_locator().set_params(integer=True)
    return figure


def weights(result: Any) -> "Figure":
    """Plot how uneven the final weights are: their histogram, and what the heaviest carry.

    Args:
        result: From `run` with `ais`, `diffusion_smc` or `smc`; or a batch or list of such.
    """
    runs = as_runs(result)
    if any(run.log_weights is None for run in runs):
        raise ValueError("The draws of infer are equally weighted. Plot a result of run.")
    figure, (left, right) = _figure(1, 2, height=3.2)
    for run in runs:
        assert run.log_weights is not None
        size = len(run.log_weights)
        logs = np.sort(run.log_weights[np.isfinite(run.log_weights)].astype(float))[::-1]
        style = {"color": "C0", "alpha": _opacity(runs)}
        decades = np.maximum((logs + np.log(size)) / np.log(10), _LEAST_DECADE)
        left.hist(decades, 40, histtype="step", **style)
        right.plot(np.arange(len(logs) + 1) / size, np.cumsum([0, *np.exp(logs)]), **style)
    right.plot([0, 1], [0, 1], ":", color="gray")
    left.set(xlabel=f"log10 of weight over its mean, cut at {_LEAST_DECADE}", ylabel="particles")
    right.set(xlabel="heaviest share of the particles", ylabel="their share of the weight")
    zeros = np.mean([np.mean(np.isneginf(np.asarray(run.log_weights))) for run in runs])
    title = f"ESS {np.mean([run.ess for run in runs]):.3g}"
    figure.suptitle(title + (f"; {100 * zeros:.3g}% of the weights are zero" if zeros else ""))
    return figure


def evidence(results: Any) -> "Figure":
    """Plot log Z with its 95% interval, for each replicate or each model.

    Args:
        results: Replicates, as a batch or a list; or a dict from the names of models to a result
            or replicates each. Replicates are pooled by the mean of Z.
    """
    if isinstance(results, Mapping) and results:
        rows = [(name, as_runs(x, f"results[{name!r}]")) for name, x in results.items()]
    else:
        runs = as_runs(results, "results")
        rows = [(f"run {index}", [run]) for index, run in enumerate(runs)]
        rows = (rows if len(runs) <= _MAX_ROWS else []) + [("pooled", runs)] * (len(runs) > 1)
    figure, (axes,) = _figure(1, 1, height=1.2 + 0.3 * len(rows))
    for row, (_, runs) in enumerate(rows):
        if len(runs) > 1:
            axes.plot([run.log_evidence for run in runs], [row] * len(runs), "|", color="gray")
        log_evidence, stderr = pooled_evidence(runs)
        axes.errorbar(log_evidence, row, xerr=_STDERRS * stderr, fmt="o", color="C0", capsize=3)
    _label_rows(axes, [f"{name}{_failures(run.status for run in runs)}" for name, runs in rows])
    axes.set_xlabel("log Z, with its 95% interval where known")
    return figure


def reranking(result: Any, labels: Sequence[Any] | None = None) -> "Figure":
    """Plot each candidate's log Z, and the lead of the best with its lower confidence bound.

    Args:
        result: One result of `certified_rerank`, for c candidates.
        labels: The c names of the candidates; by default, their indices.
    """
    if np.ndim(getattr(result, "log_partition", 0)) != 1:
        raise TypeError(f"result must be one result of certified_rerank, but got {result!r}.")
    result = jax.device_get(result)
    logs, best = result.log_partition, int(result.best)
    names = range(len(logs)) if labels is None else labels
    if len(names) != len(logs):
        raise ValueError(f"labels must name all {len(logs)} candidates, but got {labels!r}.")
    figure, (left, right) = _figure(1, 2, height=1.6 + 0.3 * len(logs), sharey=True)
    for row in np.flatnonzero(np.isfinite(logs)):
        error, bound = _STDERRS * result.log_partition_stderr[row], result.lower_bounds[row]
        colour = "C0" if row == best else "gray"
        left.errorbar(logs[row], row, xerr=error, fmt="o", color=colour, capsize=3)
        if row != best:
            lead, colour = logs[best] - logs[row], "C2" if bound > 0 else "C3"
            right.plot([bound, lead], [row, row], marker="|", color=colour)
            right.plot(lead, row, "o", color=colour)
    right.axvline(0, linestyle=":", color="gray")
    notes = (_failures([Status(int(code))]) for code in result.statuses)
    _label_rows(left, [f"{name}{note}" for name, note in zip(names, notes, strict=True)])
    left.set_xlabel("log Z, with its 95% interval")
    right.set_xlabel("lead of the best, and its lower bound")
    verdict = "certified" if result.certified else "not certified"
    figure.suptitle(f"{names[best]} is best: {verdict}", parse_math=False, usetex=False)
    return figure


def _figure(rows: int, columns: int, height: float, **options: Any) -> tuple["Figure", Any]:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(
        rows, columns, figsize=(7, height), layout="constrained", squeeze=False, **options
    )
    for axes in panels.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.ticklabel_format(useOffset=False)
    return figure, panels.ravel()


def _label_rows(axes: Any, labels: list[str]) -> None:
    axes.set_yticks(range(len(labels)), labels, parse_math=False, usetex=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)


def _failures(statuses: Iterable[Status]) -> str:
    names = sorted({status.name for status in statuses if status != Status.OK})
    return f" ({', '.join(names)})" if names else ""


def _opacity(runs: list[Run]) -> float:
    return max(len(runs) ** -0.5, 0.1)
