"""`update`: carrying a finished posterior, and its evidence, to another likelihood."""
