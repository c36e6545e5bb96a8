"""Stored formats: the folder, the encoding, checkpoints and migrations. It knows no algorithm."""
