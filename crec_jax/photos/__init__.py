"""The shipped model, and the recipe that rebuilds it."""
