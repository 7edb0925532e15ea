"""Losses, optimizer, the pmapped step, checkpoints and the training loop."""
