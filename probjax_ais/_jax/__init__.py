"""What only works round JAX or XLA."""
