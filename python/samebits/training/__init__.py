"""What samebits.torch and samebits.jax share. Nothing here imports a framework."""
