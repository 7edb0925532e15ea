"""Speed, measured on the code that `train`, `evaluate` and `predict` run."""
