"""`diffusion_guide`: the potential at the denoised estimate as the twist."""

import jax
import jax.numpy as jnp

from probjax_ais._jax.arrays import finite_or_zero
from probjax_ais.core.packing import Code, UserCode, pack_function
from probjax_ais.core.pytrees import PyTree, pytree_dataclass, static
from probjax_ais.densities.density import LogDensity, scalar
from probjax_ais.diffusion.guide import Guide, Hints
from probjax_ais.diffusion.model import DiffusionModel
from probjax_ais.diffusion.steering import Outlook, Scene
from probjax_ais.population.noise import Noise
from probjax_ais.population.particles import take
from probjax_ais.population.rewriting import map_model

_MIN_PROBES, _MAX_PROBES = 32, 256


@pytree_dataclass
class ModelGuide(Guide):
    """The `Guide` that `diffusion_guide` returns."""

    weights: PyTree = None
    soften: bool = static(default=True)

    def default_params(self) -> PyTree:
        """Return the weights that the model holds."""
        return self.weights

    def look(self, noise: Noise, scene: Scene, particles: jax.Array) -> Outlook:
        """Evaluate the network once for each particle."""
        outlook = super().look(noise, scene, particles)
        if not self.soften:
            return outlook
        log_twist, hints = outlook
        power = 1 / (1 + self._stiffness(scene, hints, log_twist))
        gradient = None if hints.gradient is None else power * hints.gradient
        return Outlook(power * log_twist, hints._replace(gradient=gradient))

    def _stiffness(self, scene: Scene, hints: Hints, potentials: jax.Array) -> jax.Array:
        """Estimate the potential's curvature, where it has any, times the clean point's variance.

        For a Gaussian potential, the drop over a normal probe is this number times a chi-square
        variable. So it is the drops' variance over twice their mean, whatever the dimension.
        """
        num_probes = min(max(len(potentials), _MIN_PROBES), _MAX_PROBES)
        chosen = jnp.arange(num_probes) * len(potentials) // num_probes
        centres, heights, gradients = take((hints.denoised, potentials, hints.gradient), chosen)
        spread = scene.stride.start.blur * jnp.sqrt(self._gain(scene, centres, gradients))
        # The same probes serve every step, or their noise would shake the weights.
        probes = spread * self._normal(Noise.of(jax.random.key(0), num_probes))
        points = jnp.concatenate([centres + probes, centres - probes])
        drops = 2 * heights - self._potentials(points, scene).reshape(2, -1).sum(axis=0)
        known = jnp.isfinite(drops)
        mean, variance = jnp.mean(drops, where=known), jnp.var(drops, where=known)
        stiffness = jnp.minimum(variance / (2 * jnp.abs(mean)), jnp.sqrt(variance + mean**2))
        return jnp.where(jnp.isnan(stiffness), 0, stiffness)

    def _gain(self, scene: Scene, denoised: jax.Array, gradients: jax.Array | None) -> jax.Array:
        """Estimate the clean point's variance over blur**2, or else return its bound of 1.

        By Tweedie's formula that is the denoiser's Jacobian, which has scaled the potential's own
        gradients to those of the twist.
        """
        if gradients is None:
            return jnp.ones(())
        own = map_model(jax.grad(scalar("V", self.log_potential)), denoised, scene.batch_size)
        after, before = (jnp.sum(finite_or_zero(x) ** 2) for x in (gradients, own))
        return jnp.fmin(scene.stride.start.signal * jnp.sqrt(after / before), 1)


def diffusion_guide(
    model: DiffusionModel,
    V: LogDensity,
    *,
    use_gradient: bool = True,
    soften: bool = True,
) -> Guide:
    """Steer a trained model towards `prior(x) * exp(V(x))`, with no retraining.

    The twist is `V` at the model's denoised estimate. Each step evaluates the network once for
    each particle. The params of the run are the model's weights.

    Args:
        model: A `DiffusionModel`.
        V: Maps one clean particle to a number: a log-likelihood or a reward. It may be -inf.
        use_gradient: Whether to shift each step along the twist's gradient, which takes a
            backward pass through `V` and the network.
        soften: Whether to scale the twist down while the denoised estimate is less certain than
            `V` is sharp. Each step then also evaluates `V` at 64 to 512 points, some of them
            far from any data.

    Example:
        >>> from probjax_ais import VPNoiseSchedule, diffusion_smc, expectation, run
        >>> schedule = VPNoiseSchedule()
        >>> score = lambda params, x, t: -x  # That of standard normal data.
        >>> model = DiffusionModel(score, schedule, (), predicts="score")
        >>> guide = diffusion_guide(model, lambda x: -((x - 2) ** 2) / 2)
        >>> sampler, key = diffusion_smc(guide, schedule.times(30)), jax.random.key(0)
        >>> result = run(key, sampler, sampler.init(key, 4096), None, 30)
        >>> bool(abs(expectation(result.state, lambda x: x) - 1) < 0.1)
        True
    """
    if not isinstance(model, DiffusionModel):
        raise TypeError(
            f"model must be a DiffusionModel, but got a {type(model).__name__}. Write "
            "DiffusionModel(network, schedule, shape)."
        )
    potential = pack_function("V", V)
    return ModelGuide(
        predict=UserCode(_PlugIn(model, potential)),
        log_potential=potential,
        schedule=model.schedule,
        shape=model.shape,
        use_gradient=use_gradient,
        variance=model.variance,
        multistep=model.multistep,
        weights=model.params,
        soften=soften,
    )


@pytree_dataclass
class _PlugIn:
    model: DiffusionModel
    potential: Code

    def __call__(
        self, key: jax.Array, params: PyTree, x: jax.Array, t: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        denoised = self.model.denoise(params, x, t)
        return denoised, scalar("V", self.potential)(denoised)
