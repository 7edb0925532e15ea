"""Evaluates a trained model on splits of records."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from etils import epath

from crec_jax.evaluation.metrics import accuracies, outcomes
from crec_jax.evaluation.predictions import predict_records
from crec_jax.inference import Runner
from crec_jax.workdir import TrainedModel
from input_pipeline.files import write_atomically
from input_pipeline.records import Record

Results = dict[str, dict[str, Any]]


def evaluate(
    model: TrainedModel,
    splits: Mapping[str, Sequence[Record]],
    output: epath.Path | None = None,
    *,
    runner: Runner | None = None,
) -> Results:
    """Every host calls this. Host 0 prints the table and writes `results.json` to `output`."""
    config = model.config
    runner = runner or Runner(
        model.family, config.eval.photos_per_device, config.eval.queries_per_device
    )
    results: Results = {}
    for split, records in splits.items():
        predictions = predict_records(runner, model.weights, records, config.data.workers)
        results[split] = {
            "count": len(records),
            **accuracies(outcomes(records, predictions, model.calibration)),
        }
    if jax.process_index() == 0:
        print(results)
        if output:
            write_atomically(output / "results.json", json.dumps(results, indent=2) + "\n")
    return results
