"""Diffusion models as proposals."""
