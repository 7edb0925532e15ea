"""What differs between the paper's network and the `photos` head."""
