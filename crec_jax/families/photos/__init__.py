"""A small trained head on frozen encoders."""
