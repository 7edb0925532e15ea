"""Gives every object that fits a query a score of its own, as a detector does.

The probabilities of a query's instances are relative to its best one, so they can't be compared
across queries and photos. A logistic regression therefore joins each instance's probability with
the detector's own logit and with the trained head's outputs. The verifier isn't asked about a bare
noun, so that a photo can be asked for many categories at little cost.
"""

import dataclasses
import functools

import numpy as np
from jaxtyping import Float
from scipy import special

from crec_jax.parsing.tree import Description, Group, Selection, Tree, words_of
from crec_jax.photos.class_names import names_a_class
from crec_jax.photos.instances import SAME_OBJECT_IOU, Instances, find_instances
from crec_jax.predict import matches
from crec_jax.predict.calibration import Calibration
from crec_jax.predict.compose import Composer
from crec_jax.predict.evidence import Evidence
from crec_jax.predict.forward import query_logit
from crec_jax.predict.matches import Match
from input_pipeline.boxes import iou

# `launch/fit_instance_scores.py` fits these on training photos, asked for COCO's categories.
_WEIGHTS = {
    "bias": -3.26,
    "instance_logit": 0.26,
    "detector_logit": 0.78,
    "match_logit": 0.57,
    "member_logit": 0.29,
    "log_area": -0.43,
}
_SURE_MATCH = 6.0  # The head's log-odds of a match are clipped to this size.
_NO_MEMBER = -8.0  # The lowest membership logit, which a box gets if the head never proposed it.
# Tiles cost several times as much as the whole photo, so a noun must first score this much there.
_WORTH_TILING = 0.1
# Checking a condition on each instance is slow, and can only lower its score. So it is skipped
# unless some instance of the noun scores this much.
_WORTH_VERIFYING = 0.15


def match_every_instance(tree: Tree, evidence: Evidence, calibration: Calibration) -> Match:
    """Evaluates a tree so that each object has a score of its own.

    Args:
        tree: A query's tree, from `with_every_instance`.
        evidence: The evidence of a `photos` model.
        calibration: Turns logits into probabilities.

    Returns:
        A match whose probability is the best object's score. The score of any other object is
        that times its probability in `objects`.
    """
    if isinstance(tree, Group):
        members = [match_every_instance(member, evidence, calibration) for member in tree.members]
        match = matches.all_of(members) if tree.kind == "and" else matches.any_of(members)
        scored = functools.reduce(Instances.followed_by, map(_scored, members))
        boxes, scores = scored.first(0).with_others(scored)
        return _with_scores(match, Instances(boxes, np.minimum(scores, match.probability)))
    unverified = calibration.without_verifier()
    if names_a_class(tree) and (tuned := evidence.class_instances(tree)):
        match = evidence.match_one(tree, unverified)
        return _with_scores(match._replace(blame=matches.blaming(tree.noun[-1:])), tuned)
    # The weights don't hold for a noun whose logits fine-tuning has moved, nor for a part or a
    # text, which the detector finds only with the help of its owner or of the reader.
    is_detectable = bool(tree.noun) and not (evidence.is_tuned(tree) or tree.owner)
    is_detectable &= tree.selection.kind == "all"
    is_detectable &= not any(x.kind in ("text", "purpose") for x in tree.conditions)
    nouns = _scored_nouns(tree, evidence, calibration) if is_detectable else None
    if nouns and not (tree.conditions or tree.excluded):
        return _with_scores(evidence.match_one(tree, unverified), nouns)
    if nouns and nouns.probabilities.max() < _WORTH_VERIFYING:
        match = evidence.match_one(tree, unverified)
        return _with_scores(match, nouns.scaled(match.probability))
    match = Composer(evidence, calibration).match(tree)
    scored = _scored(
        match if tree.selection.kind == "all" else match._replace(objects=match.answer)
    )
    if nouns:  # An object is no likelier to be a red car than to be a car.
        as_noun = scored.support(nouns)
        scores = np.minimum(scored.probabilities, np.where(as_noun > 0, as_noun, 1))
        scored = Instances(scored.boxes, scores)
    return _with_scores(match, scored)


def with_every_instance(tree: Tree) -> Tree:
    """Turns "a dog" into "all the dogs". A count, a rank and an anchor object stay as they are."""
    if isinstance(tree, Group):
        return dataclasses.replace(tree, members=tuple(map(with_every_instance, tree.members)))
    if tree.selection.kind != "one":
        return tree
    owner = tree.owner and with_every_instance(tree.owner)
    assert not isinstance(owner, Group)
    return dataclasses.replace(tree, selection=Selection("all"), owner=owner)


def score_features(
    description: Description, evidence: Evidence, calibration: Calibration, may_tile: bool
) -> tuple[Float[np.ndarray, "N 4"], dict[str, Float[np.ndarray, " N"]]]:
    """Lists the instances of a description's noun, with the inputs of their scores.

    Args:
        description: It has a noun.
        evidence: The evidence of a `photos` model.
        calibration: Turns the head's logit into the probability of a match.
        may_tile: Whether to add the detections of tiles, on a large, wide or crowded photo.

    Returns:
        The boxes, and their features by name.
    """
    assert evidence.inspector
    detected, logits = evidence.detections(words_of(description.noun), may_tile)
    boxes, probabilities = find_instances(detected, logits)
    outputs, ones = evidence.outputs[words_of(description.phrase)], np.ones(len(boxes))
    match_logit = special.logit(calibration.match_probability(query_logit(outputs.word_logits)))
    # On a photo without common objects, the head's acceptance is no evidence.
    most = _SURE_MATCH if evidence.inspector.is_familiar(evidence.photo) else 0
    member_logits = 0 * ones  # Version 0.1's head has none.
    if outputs.member_logits is not None:
        is_same = iou(boxes[:, None], outputs.boxes) > SAME_OBJECT_IOU
        member_logits = np.where(is_same, outputs.member_logits, -np.inf).max(-1).clip(_NO_MEMBER)
    return boxes, {
        "bias": ones,
        "instance_logit": special.logit(probabilities),
        "detector_logit": logits[(boxes[:, None] == detected.boxes).all(-1).argmax(-1)],
        "match_logit": np.clip(match_logit, -_SURE_MATCH, most) * ones,
        "member_logit": member_logits,
        "log_area": detected.log_areas(boxes),
    }


def _scored_nouns(tree: Description, evidence: Evidence, calibration: Calibration) -> Instances:
    """Gives each instance of a noun the probability that it is one."""
    for may_tile in (False, True):
        boxes, features = score_features(tree, evidence, calibration, may_tile)
        scores = special.expit(sum(_WEIGHTS[name] * x for name, x in features.items()))
        if scores.max() < _WORTH_TILING:
            break
    return Instances(boxes, scores)


def _scored(match: Match) -> Instances:
    return match.objects.scaled(match.probability)


def _with_scores(match: Match, scored: Instances) -> Match:
    best = float(scored.probabilities.max())
    return match.with_probability(best)._replace(objects=scored.given_the_best(), number=None)
