"""The evidence about one query on one photo: the trained network's outputs and the verifier's."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from jaxtyping import Float
from scipy import special

from crec_jax.models.outputs import Outputs
from crec_jax.parsing.tree import Description, Tokens, text_of, words_of
from crec_jax.photos import verifier
from crec_jax.photos.class_names import class_name
from crec_jax.photos.inspector import Inspector
from crec_jax.photos.instances import SAME_OBJECT_IOU, Detected, Instances
from crec_jax.photos.regions import suppressed
from crec_jax.predict.calibration import Calibration
from crec_jax.predict.forward import query_logit
from crec_jax.predict.matches import Match
from crec_jax.result import Check
from input_pipeline.boxes import inside, iou
from input_pipeline.records import Photo
from input_pipeline.text import Words

# A box with this share of its area inside another is a part of that object, or a member of a group.
_NESTED = 0.9
# The verifier is not asked if the trained network gives a match less than this probability.
_CLEARLY_FALSE = 0.02
# If the verifier doubts the best box, it is also shown this many others of at least this
# probability.
_RERANKED, _LEAST_RERANKED = 2, 0.05
_CONVINCED = 2.0  # The verifier's log-odds from which the search stops.
_MOST_CANDIDATES = 200
_SURE = 10.0  # The log-odds of a part of the description are clipped here.


@dataclasses.dataclass(frozen=True, eq=False)
class Evidence:
    """What the models say about the phrases of one query, on one photo.

    Attributes:
        photo: The photo.
        outputs: The trained network's outputs for each phrase, with boxes in the photo's pixels.
        inspector: The pretrained models of a `photos` model. The paper's network has none.
        noun_offset: Gives what fine-tuning added to a noun's embedding, or None for other nouns.
    """

    photo: Photo
    outputs: Mapping[Words, Outputs]
    inspector: Inspector | None = None
    noun_offset: Callable[[str], Float[np.ndarray, " C"] | None] = lambda _: None

    def match_one(self, description: Description, calibration: Calibration) -> Match:
        """Finds the one object that fits a description's phrase, and checks it.

        The trained network picks the box, and the verifier checks a crop of it.

        Args:
            description: Its operators are ignored.
            calibration: Turns the logits of both into probabilities.

        Returns:
            The match.
        """
        phrase, outputs = description.phrase, self.outputs[words_of(description.phrase)]
        logit = query_logit(outputs.word_logits)
        box_logits = np.asarray(outputs.box_logits)
        box_probabilities = calibration.box_probability(box_logits, logit)
        objects = self.candidates(description, box_logits, box_probabilities)
        probability, question = calibration.match_probability(logit), None
        if self.is_verified(description, calibration) and probability >= _CLEARLY_FALSE:
            question = verifier.question_about(description)
        blame_logits = outputs.word_logits if outputs.blame_logits is None else outputs.blame_logits
        parts = list(_parts(description))
        part_logits = [self._part_logit(description, tokens, calibration) for _, tokens, _ in parts]
        weighed = np.where(np.isnan(outputs.word_logits), np.nan, blame_logits)
        doubts = dict(zip(phrase, weighed, strict=False))
        if question:
            objects, yes_logit = self._reranked(description, objects, question)
            assert self.inspector
            if not (self.inspector.is_familiar(self.photo) or self.is_tuned(description)):
                logit = max(logit, 0.0)  # On such a photo, the head's acceptance is no evidence.
            probability = calibration.match_probability(logit, yes_logit)
            asked = {index: part[2] for index, part in enumerate(parts) if part[2]}
            if len(parts) > 1:
                answers = self.yes_logits(objects.boxes[0], list(asked.values()))
            else:
                answers = [yes_logit] * len(asked)
            for index, answer in zip(asked, answers, strict=True):
                part_logits[index] = (part_logits[index] + answer) / 2
                for token in doubts.keys() & parts[index][1]:
                    doubts[token] += np.logaddexp(0, -answer)
            # The verifier's "yes" says nothing about a position, so it can't outweigh that doubt.
            unseen = [x for index, x in enumerate(part_logits) if index not in asked]
            probability = min([probability, *special.expit(unseen).tolist()])
        checks = tuple(
            Check(kind, text_of(tokens), float(special.expit(x)))
            for (kind, tokens, _), x in zip(parts, part_logits, strict=True)
        )
        known = {token.position: x for token, x in doubts.items() if not np.isnan(x)}
        shares = special.softmax(list(known.values())).tolist() if known else []
        check = Check("object", text_of(phrase), probability, checks if len(checks) > 1 else ())
        return Match(check, objects, 1, dict(zip(known, shares, strict=True)))

    def candidates(
        self,
        description: Description,
        scores: Float[np.ndarray, " N"],
        probabilities: Float[np.ndarray, " N"],
    ) -> Instances:
        """Returns the best box of each object among the trained network's boxes, best first.

        Args:
            description: Whose phrase the network was asked.
            scores: Rank the boxes.
            probabilities: Are attached to the boxes that are kept.

        Returns:
            The objects. A box's duplicates, its parts and the groups that hold it are dropped.
        """
        boxes = np.asarray(self.outputs[words_of(description.phrase)].boxes, np.float32)
        kept = _distinct(boxes, scores)[:_MOST_CANDIDATES]
        return Instances(boxes[kept], probabilities[kept])

    def is_verified(self, description: Description, calibration: Calibration) -> bool:
        """Whether the verifier has a weight in the match of this description.

        It has none for a noun that the user fine-tuned on, which it may never have seen, unless
        its weight was fitted on the user's own rows.
        """
        is_trusted = calibration.verifies_tuned_nouns or not self.is_tuned(description)
        return bool(self.inspector and calibration.verifier_scale and is_trusted)

    def yes_logits(
        self, box: np.ndarray, questions: list[str], is_tight: bool = False
    ) -> list[float]:
        """Returns the verifier's log-odds of "yes" for each question about a box."""
        assert self.inspector
        return self.inspector.yes_logits(self.photo, box, questions, is_tight)

    def share_written(self, box: np.ndarray, text: Words) -> float:
        """Returns the share of a text that the reader sees on a box."""
        assert self.inspector
        return self.inspector.share_written(self.photo, box, text)

    def class_instances(self, description: Description) -> Instances | None:
        """Returns every object of the fine-tuned class that a description names, or None."""
        assert self.inspector
        return self.inspector.class_instances(self.photo, class_name(description))

    def instances(self, noun: Words) -> Instances:
        """Returns every object that a noun names, assuming that there is at least one."""
        assert self.inspector
        return self.inspector.instances(self.photo, noun, self._offset(noun))

    def detections(self, noun: Words, may_tile: bool = True) -> tuple[Detected, np.ndarray]:
        """Returns the detector's boxes, and their logits for a noun."""
        assert self.inspector
        return self.inspector.detections(self.photo, noun, self._offset(noun), may_tile)

    def is_tuned(self, description: Description) -> bool:
        """Whether the model was fine-tuned on a description's noun."""
        return any(self.noun_offset(token.word) is not None for token in description.noun[-1:])

    def _offset(self, noun: Words) -> np.ndarray | float:
        offset = self.noun_offset(noun[-1])
        return 0.0 if offset is None else offset

    def _reranked(
        self, description: Description, objects: Instances, question: str
    ) -> tuple[Instances, float]:
        """Lets the verifier choose among the few best boxes, and gives its logit for the choice."""
        boxes, probabilities = objects
        count = 1 + min(int((probabilities[1:] >= _LEAST_RERANKED).sum()), _RERANKED)
        if any(condition.kind == "position" for condition in description.conditions):
            count = 1  # The verifier can't tell which of two like objects is on the left.
        logits: list[float] = []
        for box in boxes[:count]:
            logits += self.yes_logits(box, [question])
            if logits[-1] >= _CONVINCED:
                break
        seen = len(logits)
        weights = probabilities[:seen] * special.expit(logits) + 1e-12
        shared = np.minimum(probabilities[:seen].sum(), 1) * weights / weights.sum()
        if seen == 1:
            return objects, logits[0]
        order = [*np.argsort(-weights, kind="stable"), *range(seen, len(boxes))]
        probabilities = np.concatenate([shared, probabilities[seen:]])
        return Instances(boxes[order], probabilities[order]), logits[order[0]]

    def _part_logit(
        self, description: Description, tokens: Tokens, calibration: Calibration
    ) -> float:
        """Returns the trained network's log-odds that the least likely of some words holds."""
        word_logits = self.outputs[words_of(description.phrase)].word_logits
        own = [
            x for token, x in zip(description.phrase, word_logits, strict=False) if token in tokens
        ]
        worst = np.nanmax([*own, -_SURE])
        return float(special.logit(calibration.match_probability(float(worst))).clip(-_SURE, _SURE))


def _parts(description: Description) -> Iterator[tuple[str, Tokens, str | None]]:
    """Yields the kind, the words and the verifier's question of each part of the phrase."""
    if description.noun:
        yield "noun", description.noun, verifier.question_about_noun(description)
    for condition in description.conditions:
        if not (condition.negation or condition.kind in ("text", "purpose")):
            is_visible = condition.kind != "position"
            question = verifier.question_about_condition(description, condition)
            yield condition.kind, condition.tokens, question if is_visible else None


def _distinct(boxes: Float[np.ndarray, "N 4"], scores: Float[np.ndarray, " N"]) -> np.ndarray:
    """Returns the indices of the boxes that neither repeat nor nest with a better one."""
    order = np.argsort(-scores, kind="stable")
    pairs = boxes[order, None], boxes[order]
    is_nested = inside(*pairs) >= _NESTED
    return order[~suppressed((iou(*pairs) > SAME_OBJECT_IOU) | is_nested | is_nested.T)]
