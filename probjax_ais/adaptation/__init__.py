"""Adaptors, which tune a move between steps."""
