"""The old place of `answer_split`."""

from crec_jax.evaluation.run import answer_split

__all__ = ["answer_split"]
