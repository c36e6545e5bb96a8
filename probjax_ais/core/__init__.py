"""The kernel contract and its driver. Nothing here knows an algorithm."""
