"""References from Laplace's method, which needs no draws of the target. NumPy alone fits them."""
