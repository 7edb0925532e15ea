"""Random values for a module's variables, made without compiling its initialisers."""

import jax
import numpy as np


def random_variables(module, *args, gain=1, **kwargs):
    """No bias is 0 and no scale is 1, so that every term shows in a result."""
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), *args, **kwargs))
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        if path[-1].key in ("var", "scale"):
            return rng.uniform(0.5, 1.5, leaf.shape).astype(np.float32)
        spread = gain * np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.3
        return rng.normal(0, spread, leaf.shape).astype(np.float32)

    return jax.tree.map_with_path(draw, shapes)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)
