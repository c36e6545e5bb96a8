"""Making a BlackJAX algorithm keep its target invariant, or refusing it.

A user's function hides which algorithm it makes, and with what arguments. The closure of the
algorithm's `step` holds both, so one repair serves that route and the direct one.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from blackjax.base import SamplingAlgorithm, build_sampling_algorithm
from blackjax.mcmc import elliptical_slice, ghmc, hmc, integrators, marginal_latent_gaussian
from blackjax.mcmc.metrics import LowRankInverseMassMatrix, default_metric
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import solve_triangular

from probjax_ais.core.pytrees import PyTree
from probjax_ais.densities.density import LogDensity

# Their `logdensity` leaves out a Gaussian, which the kernel adds.
GAUSSIAN_STATES = elliptical_slice.EllipSliceState, marginal_latent_gaussian.MarginalState
# Modules of blackjax.mcmc whose chains do not follow the density that they are given.
_UNSUITED = "mclmc", "periodic_orbital", "coupled_hmc", "laplace_hmc", "laplace_dynamic_hmc"
NEEDS_PROPOSAL_DENSITY = (
    "An independent proposal needs proposal_logdensity_fn. Without it BlackJAX takes the proposal "
    "for symmetric, which would bias log Z."
)
_BIASED = "{} does not keep its target invariant, so it would bias log Z. {}"


def suitable_module(made: Any) -> str | None:
    """Return the module of blackjax.mcmc that defines a function or class, if one does."""
    if made is hmc.multinomial_hmc_proposal:
        raise ValueError(
            _BIASED.format(
                "BlackJAX's multinomial HMC (mhmc, dmhmc)",
                "It draws from a trajectory that only runs forward. Use hmc, dhmc or nuts.",
            )
        )
    package, *path = str(getattr(made, "__module__", None)).split(".")
    if package != "blackjax" or not path:
        return None
    if path[0] != "mcmc" or path[-1] in _UNSUITED:
        remedy = "Use a kernel with a Metropolis correction, such as nuts or adjusted_mclmc."
        raise ValueError(_BIASED.format(f"blackjax.{'.'.join(path)}", remedy))
    return path[-1]


def repaired(algorithm: Any, logdensity: LogDensity, position: PyTree) -> Any:
    """Return `algorithm` such that it keeps `logdensity` invariant, at points like `position`."""
    parts = _closure(algorithm.step)
    kernel: Any = parts.get("kernel")
    is_whole = getattr(algorithm.step, "__module__", None) == build_sampling_algorithm.__module__
    functions = [*_functions_in(algorithm.step, set())]
    if any(function is hmc.multinomial_hmc_proposal for function in functions):
        suitable_module(hmc.multinomial_hmc_proposal)
    module = suitable_module(kernel) if is_whole else None
    if any(function is integrators.implicit_midpoint for function in functions):
        if module != "hmc":
            remedy = "Use it through rmhmc or hmc, whose steps are checked."
            raise ValueError(_BIASED.format("Here implicit_midpoint", remedy))
        settings = _closure(kernel)
        settings["integrator"] = partial(_reversible, settings["integrator"])
        kernel = hmc.build_kernel(**settings)
    if module is None:
        _check_assembled(algorithm, position)
        return algorithm
    signature = inspect.signature(kernel)
    given = signature.bind(None, None, parts["logdensity_fn"], *parts["kernel_args"]).arguments
    arguments = dict([*given.items()][2:])
    init = algorithm.init
    if module in _GAUSSIANS:
        remainder = arguments["logdensity_fn"] = partial(
            _without_gaussian, logdensity, _GAUSSIANS[module](**_closure(kernel))
        )
        start = _closure(algorithm.init)
        init = build_sampling_algorithm(
            kernel, start["init_state"], remainder, start["init_args"]
        ).init
    elif module == "ghmc":
        kernel = partial(_with_white_momentum, kernel)
    elif module.startswith("adjusted_mclmc"):
        arguments["inverse_mass_matrix"] = _mclmc_metric(arguments["inverse_mass_matrix"], position)
    elif "proposal_distribution" in arguments and arguments["proposal_logdensity_fn"] is None:
        raise ValueError(NEEDS_PROPOSAL_DENSITY)
    return SamplingAlgorithm(init, lambda key, state: kernel(key, state, **arguments))


def _closure(function: Any) -> dict[str, Any]:
    found = {}
    if inspect.isfunction(function):
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with contextlib.suppress(ValueError):  # Never bound.
                found[name] = cell.cell_contents
    return found


def _functions_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield the functions that `value` is built of."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, SamplingAlgorithm):
        inner = [value.step]
    elif inspect.isfunction(function := inspect.unwrap(value) if callable(value) else None):
        yield function
        inner = [*_closure(function).values()]
    else:
        return
    for part in inner:
        yield from _functions_in(part, seen)


def _check_assembled(algorithm: Any, position: PyTree) -> None:
    """Refuse what needs a repair, in an algorithm whose `step` the user has written."""
    state = jax.eval_shape(algorithm.init, position, jax.random.key(0))
    if isinstance(state, (*GAUSSIAN_STATES, ghmc.GHMCState)):
        raise ValueError(
            f"A kernel whose state is a {type(state).__name__} needs a correction to keep its "
            "target invariant, which a step of your own hides. Return what elliptical_slice, "
            "mgrad_gaussian or ghmc returns, as it is; or use custom_move."
        )


def _whiten_elliptical(mean: Any, momentum_generator: Any) -> Callable[[jax.Array], jax.Array]:
    root = _closure(momentum_generator)["cov_matrix_sqrt"]
    if root.ndim == 1:
        return lambda x: (x - jnp.asarray(mean)) / root
    return lambda x: solve_triangular(root, x - jnp.asarray(mean), lower=True)


def _whiten_marginal(**svd: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """This kernel's Gaussian is centred: BlackJAX puts any mean into the likelihood."""
    return lambda x: jnp.matmul(svd["U_t"], x, precision="highest") / jnp.sqrt(svd["Gamma"])


_GAUSSIANS: dict[str, Callable[..., Any]] = {
    "elliptical_slice": _whiten_elliptical,
    "marginal_latent_gaussian": _whiten_marginal,
}


def _without_gaussian(logdensity: LogDensity, whiten: Any, position: PyTree) -> jax.Array:
    """The one likelihood that gives `logdensity`, so it replaces whichever the kernel had."""
    return jnp.sum(whiten(ravel_pytree(position)[0]) ** 2) / 2 + logdensity(position)


def _with_white_momentum(kernel: Any, key: jax.Array, state: Any, **arguments: Any) -> Any:
    """Keep a standard normal momentum between steps, which is what `init` draws for any metric."""
    scale = default_metric(arguments["momentum_inverse_scale"]).scale
    momentum = scale(state.position, state.momentum, inv=False, trans=False)
    new, info = kernel(key, state._replace(momentum=momentum), **arguments)
    return new._replace(momentum=scale(new.position, new.momentum, inv=True, trans=True)), info


def _mclmc_metric(metric: Any, position: PyTree) -> Any:
    """MCLMC takes a dense metric only as a low-rank one, which may have full rank."""
    if sum(map(jnp.size, jax.tree.leaves(position))) < 2:
        raise ValueError("adjusted_mclmc cannot move a single coordinate. Use hmc or nuts.")
    if isinstance(metric, LowRankInverseMassMatrix) or jnp.ndim(metric) < 2:
        return metric
    scales = jnp.sqrt(jnp.diag(metric))
    values, vectors = jnp.linalg.eigh(metric / jnp.outer(scales, scales))
    return LowRankInverseMassMatrix(scales, vectors, values)


def _reversible(integrator: Any, *model: Any) -> Callable[[Any, jax.Array], Any]:
    """Reject a step that cannot be retraced, as when its implicit equation went unsolved."""
    step = integrator(*model)

    def checked(state: Any, step_size: jax.Array) -> Any:
        new = step(state, step_size)
        trip = state, new, step(new, -step_size)
        returns = _returns(*(x.position for x in trip)) & _returns(*(x.momentum for x in trip))
        spoil = jnp.where(returns, 1, jnp.nan)
        return new._replace(momentum=jax.tree.map(lambda x: spoil * x, new.momentum))

    return checked


def _returns(*trip: PyTree) -> jax.Array:
    start, end, back = (ravel_pytree(x)[0] for x in trip)
    rounding = 8 * jnp.finfo(start.dtype).eps * (jnp.abs(start) + jnp.abs(end))
    return jnp.all(jnp.abs(back - start) <= 1e-3 * jnp.abs(end - start).max() + rounding)
