"""A web page on which to try a model."""

import pathlib

# NASA's portrait of Eileen Collins, which is in the public domain.
EXAMPLE = pathlib.Path(__file__).with_name("astronaut.jpg")
