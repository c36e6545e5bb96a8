"""Steering pretrained diffusion models."""

from probjax_ais.diffusion.model import DiffusionModel
from probjax_ais.diffusion.model_guide import diffusion_guide

__all__ = ["DiffusionModel", "diffusion_guide"]
