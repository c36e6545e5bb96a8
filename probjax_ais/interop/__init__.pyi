from .arviz_data import to_arviz
from .blackjax_move import from_blackjax
from .numpyro_model import NumPyroModel, from_numpyro

__all__ = ["NumPyroModel", "from_blackjax", "from_numpyro", "to_arviz"]
