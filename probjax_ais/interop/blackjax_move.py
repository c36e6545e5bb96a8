"""`from_blackjax`: a BlackJAX kernel as a move."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probjax_ais.adaptation.acceptance import acceptance_rate_adaptor
from probjax_ais.adaptation.compose import compose_adaptors
from probjax_ais.adaptation.metric import population_only_adaptor, rough_variances
from probjax_ais.core.checks import check_fraction
from probjax_ais.core.contract import Adaptor
from probjax_ais.core.derivatives import refuse_derivatives
from probjax_ais.core.packing import Code, Packed, UserCode, is_number, pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, replace_params, static
from probjax_ais.densities.density import LogDensity, scalar
from probjax_ais.interop import blackjax_repairs as repairs
from probjax_ais.moves.chain import status_at
from probjax_ais.moves.ensemble import Probe
from probjax_ais.moves.mapped import MappedMove
from probjax_ais.moves.params import make_params
from probjax_ais.population.layout import Layout
from probjax_ais.population.particles import has_moved

_STEP_SIZES, _METRIC = ("step_size", "sigma"), "inverse_mass_matrix"
# The fields of a state that are drawn, not computed from the position.
_DRAWN = "momentum", "slice", "random_generator_arg"


def from_blackjax(
    algorithm: Callable[..., Any], /, *, target_acceptance: float = 0.65, **parameters: Any
) -> "BlackjaxMove":
    """Return a BlackJAX MCMC algorithm as a move for `smc`, `ais`, `infer`, `cycle` or `blocks`.

    The move's params are a dict with the algorithm's `step_size` (or `sigma`), shape (), and its
    `inverse_mass_matrix`, shape (d,) or (d, d), if it has them. Both may be left out, and the
    default adaptation tunes both. A dense metric brings `half_factors`, as in `MoveParams`.

    Args:
        algorithm: Such as `blackjax.nuts`, not yet called; or a function of your own,
            `(logdensity, **parameters) -> algorithm`.
        target_acceptance: The rate that the default adaptation aims for.
        **parameters: The algorithm's arguments after the log density.

    Raises:
        ValueError: If the algorithm does not keep its target invariant, as `mclmc` does not.

    Example:
        >>> import blackjax
        >>> move = from_blackjax(blackjax.hmc, num_integration_steps=8, step_size=0.25)
        >>> chain = move(lambda x: -x @ x / 2)
        >>> params = chain.init_params(chain.init(jax.random.key(0), jnp.zeros(3)))
        >>> float(params["step_size"]), params["inverse_mass_matrix"].shape
        (0.25, (3,))
    """
    if not callable(algorithm):
        raise TypeError(
            "algorithm must be one such as blackjax.nuts, not yet called with a log density, but "
            f"got a {type(algorithm).__name__}. Pass its parameters to from_blackjax by name."
        )
    check_fraction("target_acceptance", target_acceptance)
    factory = getattr(algorithm, "differentiable", algorithm)
    while type(factory) is partial and not factory.args:  # As mhmc and its relatives are.
        parameters = factory.keywords | parameters
        factory = getattr(factory.func, "differentiable", factory.func)
    module = repairs.suitable_module(factory)
    repairs.suitable_module(parameters.get("build_proposal"))
    signature = inspect.signature(factory)
    tuned = {
        name: parameters.pop(name, None)
        for name in (*_STEP_SIZES, _METRIC)
        if name in signature.parameters and _is_tunable(name, parameters.get(name))
    }
    try:
        signature.bind(None, **tuned, **parameters)
    except TypeError as error:
        names = list(signature.parameters)[1:]
        raise TypeError(f"The algorithm's parameters are {names}: {error}.") from None
    if "proposal_distribution" in parameters and parameters.get("proposal_logdensity_fn") is None:
        raise ValueError(repairs.NEEDS_PROPOSAL_DENSITY)
    counts: dict[str, Any] = {
        name: x for name, x in parameters.items() if isinstance(x, int | np.integer)
    }
    others = {name: x for name, x in parameters.items() if name not in counts}
    recipe = _Recipe(factory, tuned, others, target_acceptance, (*counts.items(),), module)
    # BlackJAX's own code reads no data, so it need not be traced again in every call.
    is_pure = module is not None and all(map(is_number, jax.tree.leaves(others)))
    packed = Packed.of(recipe) if is_pure else UserCode(recipe)
    return BlackjaxMove(packed, module is not None, tuned)


def _is_tunable(name: str, value: Any) -> bool:
    if value is None:
        return True
    is_array = isinstance(value, int | float | np.ndarray | np.number | jax.Array)
    return is_array and (name == _METRIC or np.ndim(value) == 0)


@pytree_dataclass
class BlackjaxMove(MappedMove):
    """See `from_blackjax`. Its params need no chain to be started."""

    tuned: dict[str, Any]

    def __call__(self, target: LogDensity) -> "BlackjaxChain":
        """Return the kernel of a single chain that targets the log density `target`."""
        return self.move.unpack()(target)

    def params_for(self, particles: PyTree, overrides: dict[str, Any], probe: Probe) -> PyTree:
        return _params(self.tuned, Layout.of(particles), overrides)

    def rough_overrides(self, particles: PyTree) -> dict[str, Any]:
        is_free = _METRIC in self.tuned and not jax.tree.leaves(self.tuned)  # No scale was given.
        return {_METRIC: rough_variances(particles)} if is_free else {}


@pytree_dataclass
class _Recipe:
    """How to make the algorithm. An entry of `tuned` is None unless the user gave it."""

    factory: Callable[..., Any]
    tuned: dict[str, Any]
    others: dict[str, Any]
    target_acceptance: float
    counts: tuple[tuple[str, int], ...] = static()
    module: str | None = static()

    def __call__(self, target: LogDensity) -> "BlackjaxChain":
        return BlackjaxChain(self, pack_function("target", target))


def _params(tuned: dict[str, Any], layout: Layout, overrides: dict[str, Any]) -> dict[str, Any]:
    given = replace_params(tuned, **overrides)
    named = {_METRIC if name == _METRIC else "step_size": x for name, x in given.items()}
    known = {name: x for name, x in named.items() if x is not None}
    checked = make_params(layout, 0.5 * layout.size**-0.25, False, known)
    params = {x: checked.inverse_mass_matrix if x == _METRIC else checked.step_size for x in given}
    return params | ({} if checked.half_factors is None else {"half_factors": checked.half_factors})


@pytree_dataclass
class BlackjaxChain:
    """One chain, whose state is BlackJAX's own. See `Kernel` for the methods."""

    move: _Recipe
    target: Code

    def init(self, key: jax.Array, position: PyTree) -> Any:
        """Start the chain at `position`."""
        position = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), position)
        params = _params(self.move.tuned, Layout.of_one(position), {})
        return self._algorithm(params, position).init(position, key)

    def init_params(self, state: Any, /, **overrides: Any) -> dict[str, Any]:
        """Return the step size and metric, with some fields overridden."""
        return _params(self.move.tuned, Layout.of_one(state.position), overrides)

    def step(self, key: jax.Array, state: Any, params: dict[str, Any]) -> tuple[Any, Any]:
        """Make one move. The info keeps the numbers of BlackJAX's, and not its trajectories."""
        state = refuse_derivatives(state)
        algorithm = self._algorithm(params, state.position)
        if self.move.module is None and params and isinstance(state, repairs.GAUSSIAN_STATES):
            state = algorithm.init(state.position)  # Its Gaussian may be made of the params.
        new, info = algorithm.step(key, state)
        repairs.suitable_module(type(info))  # A user's function may hide which algorithm it makes.
        names = "acceptance_rate", "is_divergent", "num_integration_steps"
        kept = {name: jnp.asarray(getattr(info, name)) for name in names if hasattr(info, name)}
        if "acceptance_rate" not in kept:
            kept["acceptance_rate"] = has_moved(new.position, state.position).astype(float)
        return refuse_derivatives(new), kept

    def default_adaptation(self) -> Adaptor:
        """Tune the step size by the acceptance rate and, in a sampler, the metric too."""
        by_rate = partial(acceptance_rate_adaptor, self.move.target_acceptance)
        return compose_adaptors(
            *(
                population_only_adaptor() if x == _METRIC else by_rate(parameter=x)
                for x in self.move.tuned
            )
        )

    def refresh(self, state: Any) -> Any:
        """Evaluate the target at the position again."""
        drawn = {name: getattr(state, name) for name in _DRAWN if hasattr(state, name)}
        return self.init(jax.random.key(0), state.position)._replace(**drawn)

    def status(self, state: Any) -> jax.Array:
        """Fail unless the log density at the position is finite."""
        return status_at(state.logdensity)

    def probe(self, state: Any, params: PyTree) -> jax.Array:
        """Return the log density at the position."""
        return jnp.sum(self.target(state.position))

    def _algorithm(self, params: dict[str, Any], position: PyTree) -> Any:
        move = self.move
        if move.tuned and not isinstance(params, dict):
            raise TypeError(f"params must come from kernel.init_params, but got {params!r}.")
        parameters = move.others | dict(move.counts)
        parameters |= {name: params[name] for name in move.tuned}
        logdensity: LogDensity = scalar("The log density", self.target)
        # A user's function may read the prior or the temperature.
        given = self.target.unpack() if move.module is None else logdensity
        return repairs.repaired(move.factory(given, **parameters), logdensity, position)
