from .chains import PathState, particle_gibbs, pmmh
from .distributions import Gaussian
from .filtering import Filtering, filter, fit_twist
from .forecasting import Forecast, forecast
from .inferring import infer
from .kernel import particle_filter
from .model import Model
from .sequential import Smc2State, smc2
from .smoothing import smooth
from .state import FilterInfo, FilterState

__all__ = [
    "FilterInfo",
    "FilterState",
    "Filtering",
    "Forecast",
    "Gaussian",
    "Model",
    "PathState",
    "Smc2State",
    "filter",
    "fit_twist",
    "forecast",
    "infer",
    "particle_filter",
    "particle_gibbs",
    "pmmh",
    "smc2",
    "smooth",
]
