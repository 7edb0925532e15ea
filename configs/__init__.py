"""Shipped as `crec_jax.configs`."""
