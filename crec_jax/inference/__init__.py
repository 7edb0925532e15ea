"""From a workdir to answers."""
