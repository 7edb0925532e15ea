"""From a trained model and a photo to answers."""

from crec_jax.predict.detections import to_detections
from crec_jax.predict.predictor import Explanation, Predictor
from crec_jax.predict.restored import Restored, restore
from crec_jax.result import Check, Result

__all__ = ["Check", "Explanation", "Predictor", "Restored", "Result", "restore", "to_detections"]
