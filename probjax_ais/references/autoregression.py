"""Many coordinates that are correlated like a Gaussian's, and each skewed by a term of its own."""

from typing import Any, NamedTuple

import jax

from probjax_ais._jax import control
from probjax_ais._jax.arrays import as_float, product, xp
from probjax_ais.population.noise import Noise
from probjax_ais.references import skew
from probjax_ais.references.conditional import DEGREES_PER_LOCAL, standard_locals
from probjax_ais.references.student import Gaussian

# In standard deviations of a prediction: where its features level off.
_REACH = 3.0
# These give the features a variance of 1, and a skewed draw a mean of 0.
_LINEAR_SCALE, _SQUARE_SCALE, _MEAN_BEND = 3.3, 0.82, 0.155
_MAX_SKEW = 0.9
# Of its innovation's width. Rounding would swamp a prediction that varies much less.
_LEAST_SPREAD = 0.1
# In standard deviations. Each sweep leaves a fraction of the last change to do.
_LAST_CHANGE = 1e-3


class Autoregression(NamedTuple):
    """The law of `frame.place(w)`, whose root is lower triangular.

    So each coordinate is a prediction from those before it, plus an innovation `w`. That is a
    standard draw with a shift, a log scale and a skew, which depend on the prediction.

    Attributes:
        coefficients: For those three, and for each of three `features`, shape (3, 3, d, 1).
        log_peak: That of the standard draws' t law, less the frame's log volume.
    """

    frame: Gaussian
    coefficients: jax.Array
    log_peak: jax.Array

    def draw(self, noise: Noise, size: int) -> jax.Array:
        """Return independent draws, shape (d, n)."""
        return self.place(standard_locals(noise, size, self.coefficients.dtype))

    def place(self, z: jax.Array) -> jax.Array:
        """Map standard draws, shape (d, n), to positions. Sweep k makes coordinate k exact."""
        bends, widths = skew.bend(z) - _MEAN_BEND, self._widths()

        def sweep(carry: Any) -> Any:
            index, _, old, offsets = carry
            shifts, logs, skews = self._shapes(_features(offsets, old, *widths))
            new = shifts + xp.exp(logs) * (z + skews * bends)
            return index + 1, xp.max(xp.abs(new - old)), new, product(self.frame.root, new)

        first = xp.int32(0), as_float(xp.inf), z, product(self.frame.root, z)
        last = control.while_loop(lambda x: (x[0] < len(z)) & (x[1] > _LAST_CHANGE), sweep, first)
        return self.frame.mean[:, None] + last[-1]

    def features(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the two functions of each prediction that are not constant, each (d, n)."""
        offsets = columns - self.frame.mean[:, None]
        return _features(offsets, self.frame.whiten(columns), *self._widths())

    def evaluate(self, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the log density (n,) and its gradient (d, n)."""
        w, (own, spreads) = self.frame.whiten(columns), self._widths()
        features = _features(columns - self.frame.mean[:, None], w, own, spreads)
        shifts, logs, skews = self._shapes(features)
        shrinks = xp.exp(-logs)
        bent = (w - shifts) * shrinks
        z, slopes, curves = skew.undo(bent + _MEAN_BEND * skews, skews)
        jacobians, degrees = 1 + skews * slopes, DEGREES_PER_LOCAL * len(z)
        spread, power = xp.sum(z * z, axis=0) / degrees, (degrees + len(z)) / 2
        values = self.log_peak - power * xp.log1p(spread) - xp.sum(logs + xp.log(jacobians), axis=0)

        pull = (-2 * power / degrees / (1 + spread) * z - skews * curves / jacobians) / jacobians
        in_skews = pull * (skew.bend(z) - _MEAN_BEND) + slopes / jacobians
        in_shapes = pull * shrinks, 1 + pull * bent, in_skews * (_MAX_SKEW - skews**2 / _MAX_SKEW)
        pairs = zip(self.coefficients, in_shapes, strict=True)
        in_linear = sum((c[1] + 2 * _SQUARE_SCALE * c[2] * features[0]) * x for c, x in pairs)
        in_predictions = in_linear * (features[0] ** 2 / _LINEAR_SCALE - _LINEAR_SCALE)
        in_predictions /= _REACH * spreads
        in_w = in_shapes[0] - own * in_predictions
        return values, product(self.frame.inverse_root.T, in_w) + in_predictions

    def linear_root(self, size: int) -> jax.Array:
        """Return a root of the covariance near the centre, shape (d, d)."""
        return self.frame.root * xp.exp(self.coefficients[1, 0].T)

    def _widths(self) -> tuple[jax.Array, jax.Array]:
        """Return those of the innovations and of the predictions, each (d, 1)."""
        root = self.frame.root
        own, variances = xp.diag(root)[:, None], xp.einsum("ij,ij->i", root, root)[:, None]
        return own, xp.sqrt(variances - (1 - _LEAST_SPREAD**2) * own**2)

    def _shapes(self, features: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        shifts, logs, skews = (
            c[0] + c[1] * features[0] + c[2] * features[1] for c in self.coefficients
        )
        return shifts, logs, _MAX_SKEW * xp.tanh(skews)


def _features(
    offsets: jax.Array, w: jax.Array, own: jax.Array, spreads: jax.Array
) -> tuple[jax.Array, jax.Array]:
    linear = _LINEAR_SCALE * xp.tanh((offsets - own * w) / (_REACH * spreads))
    return linear, _SQUARE_SCALE * (linear * linear - 1)
