"""Counterfactual referring expression comprehension in JAX."""
