"""Annotations, photos and batches. NumPy only, so that data workers never start JAX."""
