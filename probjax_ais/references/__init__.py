"""Densities that are fitted to a posterior, and that can be drawn from exactly."""
