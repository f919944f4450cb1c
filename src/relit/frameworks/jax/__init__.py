"""`jax.distributed`."""
