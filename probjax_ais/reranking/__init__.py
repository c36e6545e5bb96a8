"""Choosing among candidates by their partition functions, with a certificate."""
