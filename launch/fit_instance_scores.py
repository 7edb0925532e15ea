"""Fits the weights of the scores of `predict --all`, for `crec_jax/predict/every_instance.py`.

From a checkout:

    python -m launch.fit_instance_scores IMAGES INSTANCES ANNOTATIONS

It asks the shipped model for every category of the COCO file INSTANCES, on the photos of the
training rows of ANNOTATIONS, and prints the weights.

The categories that a photo's rows refer to are left out. RefCOCO chose each photo for having
several large objects of such a category, so there even a weak detection is usually right. Weights
that are fitted on those give too high a score on ordinary photos.
"""

import argparse
import json
import pathlib

import numpy as np
import tqdm
from sklearn.linear_model import LogisticRegression

from crec_jax import devices
from crec_jax.parsing.tree import Description
from crec_jax.photos.rebuild.calibrate import matched
from crec_jax.predict.decode import raw_predictions
from crec_jax.predict.every_instance import score_features
from crec_jax.predict.forward import Runner
from crec_jax.predict.loading import TrainedModel
from input_pipeline.boxes import iou
from input_pipeline.records import by_photo
from input_pipeline.sources import read_annotations
from input_pipeline.sources.instances import read_instances

SMALLEST_PHOTO = 320  # Photos that were stretched to a thumbnail have lost their small objects.
INVERSE_PENALTY = 100.0


def main() -> None:
    """Prints the weight of each feature as JSON."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", help="the folder of photos")
    parser.add_argument("instances", help="COCO's instances.json")
    parser.add_argument("annotations", help="a file whose train split names the photos to use")
    parser.add_argument("--photos", type=int, default=220, help="default: %(default)s")
    args = parser.parse_args()
    annotated = read_instances(args.instances)
    names = [x["name"] for x in json.loads(pathlib.Path(args.instances).read_bytes())["categories"]]
    rows = (x for x in read_annotations([args.annotations], args.images) if x.split == "train")
    rows_of = by_photo(rows)
    photos = [x for x in rows_of if x.key in annotated and max(x.size()) > SMALLEST_PHOTO]

    devices.cache_compiles()
    model = TrainedModel.load()
    runner = Runner(model.family, 1, 1)
    weights, tables, labels = runner.place(model.weights), [], []
    for photo in tqdm.tqdm(photos[: args.photos], unit="photo", disable=None):
        objects = annotated[int(photo.key)].objects
        object_boxes = [x.box for x in objects]
        referred = {
            objects[iou(x.box, object_boxes).argmax()].category for x in rows_of[photo] if x.box
        }
        others = [name for name in names if name not in referred]
        for raw in raw_predictions(runner, weights, [(photo, others)], all_instances=True):
            things = [x for x in objects if x.category == raw.query.text]
            tree = raw.query.tree
            # Within a crowd, a right box would count as a wrong one.
            if isinstance(tree, Description) and not any(x.is_crowd for x in things):
                boxes, features = score_features(tree, raw.evidence, model.calibration, False)
                targets = [thing.box for thing in things]
                tables.append(np.stack(list(features.values()), -1))
                labels.append(matched(boxes, targets) if targets else np.zeros(len(boxes), bool))
    regression = LogisticRegression(
        C=INVERSE_PENALTY, fit_intercept=False, solver="newton-cholesky"
    )
    regression.fit(np.concatenate(tables), np.concatenate(labels))
    print(json.dumps(dict(zip(features, regression.coef_[0].round(3).tolist(), strict=True))))


if __name__ == "__main__":
    main()
