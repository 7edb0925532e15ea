"""Files that outlive a run: checkpoints, cached features and journals."""
