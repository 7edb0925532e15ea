"""Public pretrained models, run in JAX from their published weights."""
