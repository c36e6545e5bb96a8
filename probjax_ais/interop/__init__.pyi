from .arviz_data import to_arviz
from .blackjax_move import from_blackjax
from .numpy_model import NumpyModel, from_numpy
from .numpyro_model import NumPyroModel, from_numpyro

__all__ = ["NumPyroModel", "NumpyModel", "from_blackjax", "from_numpy", "from_numpyro", "to_arviz"]
