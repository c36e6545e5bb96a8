"""NumPyro models of the kinds that people fit every day, through `infer` and through NUTS."""
