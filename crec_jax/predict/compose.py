"""Evaluates a query's tree on a photo: not, and, or, except, counts, ranks, parts and text.

A description with operators is answered in three steps. The trained network and the verifier say
whether any object fits its positive, singular phrase. The detector lists every instance of its
noun, and each condition scales their probabilities. The selection then counts or ranks them.
"""

import dataclasses

import numpy as np
from scipy import special

from crec_jax.parsing.tree import Condition, Description, Group, Tree, text_of, words_of
from crec_jax.photos import verifier
from crec_jax.photos.instances import Instances, find_instances
from crec_jax.predict import matches, selection
from crec_jax.predict.calibration import Calibration
from crec_jax.predict.evidence import Evidence
from crec_jax.predict.matches import Match, blaming
from crec_jax.result import Check
from input_pipeline import lexicon
from input_pipeline.boxes import inside, iou

# If no object fits the positive phrase with this probability, the operators are not worked out.
_CLEARLY_ABSENT = 0.05

# The verifier checks a condition on each instance of at least this probability.
_LEAST_VERIFIED = 0.15
# The one object without a hat is often half hidden, so a negation takes this power of the
# detector's probabilities, which favours the faint ones.
_FAINT_OBJECT_POWER = 0.5

# The reader is ten times as slow as the verifier. It reads this many of the likeliest instances,
# and any others of at least this probability.
_ALWAYS_READ, _LEAST_READ = 4, 0.5
# The probability that a text is there, for none and for all of it having been read.
_UNREAD, _READ = 0.03, 0.97
# Reading the very text on a box also shows that the box is an object, and that it is the one that
# the query names. Each then has at least this probability.
_READ_INSTANCE, _READ_NOUN = 0.8, 0.6
_READ_IN_FULL = 0.9

# A part lies inside its owner. A belonging, as in "the girl's dog", costs this many logits for
# lying outside, and as many again for each owner's side that lies between them.
_OUTSIDE_PENALTY = 3.0
# A box that overlaps its owner's by this IoU is the owner itself.
_WHOLE_OWNER_IOU = 0.6


@dataclasses.dataclass(frozen=True)
class Composer:
    """Evaluates the nodes of one query's tree."""

    evidence: Evidence
    calibration: Calibration

    def match(self, tree: Tree) -> Match:
        """Returns how well a tree fits the photo, and the objects that it selects."""
        if isinstance(tree, Group):
            members = [self.match(member) for member in tree.members]
            return matches.all_of(members) if tree.kind == "and" else matches.any_of(members)
        match = self.evidence.match_one(tree, self.calibration)
        if _is_text_alone(tree):  # The trained network can't judge a text.
            match = match._replace(check=Check("object", match.check.text, 1.0))
        if tree.is_plain or match.probability < _CLEARLY_ABSENT:
            return match
        match = self._part_of_owner(tree, match) if tree.owner else self._instances(tree, match)
        for condition in sorted(tree.conditions, key=lambda x: x.kind == "text"):  # Slowest last.
            match = self._with_condition(tree, condition, match)
        if tree.excluded and tree.exclusion:
            match = matches.without(match, self.match(tree.excluded), tree.exclusion)
        match = matches.selected(match, tree.selection)
        return match._replace(check=dataclasses.replace(match.check, text=text_of(tree.tokens)))

    def _instances(self, tree: Description, one: Match) -> Match:
        """Lists every object that fits the positive phrase, given that `one` does."""
        evidence = self.evidence
        if not tree.noun or any(map(_needs_network, tree.conditions)):
            found, members = one.objects, evidence.outputs[words_of(tree.phrase)].member_logits
            if members is not None and tree.selection.kind != "one":
                found = evidence.candidates(tree, np.asarray(members), special.expit(members))
            if _is_text_alone(tree):
                texts = find_instances(*evidence.detections(("text",)))
                found = found.with_others(texts).best_first()
        else:
            tuned = evidence.class_instances(tree)  # Its detector has judged the adjectives too.
            found = tuned or evidence.instances(words_of(tree.noun))
            unjudged = [x for x in tree.conditions if not (tuned and x.kind == "attribute")]
            if any(map(_is_visible, unjudged)) and (asked := verifier.question_about(tree)):
                found = _likeliest(found)
                found = found.scaled(special.expit(self._yes_logits(found, asked)))
        check = Check("object", "", one.probability, (one.check,))
        return Match(check, found.given_the_best(), None, one.blame)

    def _part_of_owner(self, tree: Description, one: Match) -> Match:
        """Lists the objects that fit the phrase and lie in or near their owner."""
        assert tree.owner
        owner = self.match(tree.owner)
        name, kind = words_of(tree.noun), words_of(tree.owner.noun[-1:])
        # Asked for a "nose" alone, the detector looks for a person's.
        is_animal = any(lexicon.group_of(word) == "animal" for word in kind)
        detected, logits = self.evidence.detections(kind + name if is_animal else name)
        owners = owner.answer.boxes[:, None]
        outside = 1 - inside(detected.boxes, owners) + selection.gap(detected.boxes, owners)
        is_whole = iou(detected.boxes, owners) > _WHOLE_OWNER_IOU
        found = find_instances(detected, logits - _OUTSIDE_PENALTY * (outside + is_whole).min(0))
        if tree.conditions:  # The trained network knows which of two wheels is the front one.
            found = found.scaled(found.support(one.objects) + matches.PLAUSIBLE)
        found, probability = found.given_the_best(), one.probability
        if self.evidence.is_verified(tree, self.calibration):
            # The best box for the phrase alone may be another owner's.
            question = verifier.question_about(tree) or verifier.question_about_noun(tree)
            (own,) = self.evidence.yes_logits(found.boxes[0], [question])
            probability = float(special.expit((special.logit(probability) + own) / 2))
        check = Check("part", text_of(tree.phrase), probability, (one.check,))
        match = Match(Check("object", "", probability, (check,)), found, None, one.blame)
        return match.requiring(owner.check, owner.blame)

    def _with_condition(self, tree: Description, condition: Condition, match: Match) -> Match:
        """Applies a condition, unless the positive phrase has covered it."""
        found, blame = match.objects, blaming(condition.tokens[:1])
        children: tuple[Check, ...] = ()
        if condition.anchor:
            anchor = self.match(condition.anchor)
            related = selection.related(found, anchor.answer, condition.direction)
            holds, children = anchor.probability * related, (anchor.check,)
            blame = blame if anchor.probability >= 0.5 else dict(anchor.blame)
        elif condition.kind == "text":
            found = _likeliest(found, _LEAST_READ, _ALWAYS_READ)
            holds = self._written_probabilities(found, condition)
            found = Instances(found.boxes, np.maximum(found.probabilities, _READ_INSTANCE))
        elif condition.kind == "purpose":
            found, question = found.first(1), verifier.question_about_condition(tree, condition)
            holds = special.expit(self.evidence.yes_logits(found.boxes[0], [question]))
            blame = blaming(tree.noun[-1:]) or dict(match.blame)
            match = match._replace(blame=blame)
        elif not condition.negation:
            return match
        elif condition.kind == "position":
            holds = selection.placed(found, words_of(condition.tokens))
        else:
            found, question = _likeliest(found), verifier.question_about_condition(tree, condition)
            holds = special.expit(self._yes_logits(found, question))

        if condition.negation:
            fitting = Instances(found.boxes, found.probabilities**_FAINT_OBJECT_POWER * (1 - holds))
        else:
            fitting = found.scaled(holds)
        best = int(fitting.probabilities.argmax())
        probability = float(fitting.probabilities[best])
        check = Check(condition.kind, text_of(condition.tokens), probability, children)
        if condition.negation:
            positive = dataclasses.replace(check, probability=float(holds[best]))
            check = Check("not", condition.negation.word, probability, (positive,))
            blame = blaming((condition.negation,))
        elif condition.kind == "text" and holds[best] > _READ_IN_FULL:
            match = match.with_probability(max(match.probability, _READ_NOUN))
        return match._replace(objects=fitting.given_the_best()).requiring(check, blame)

    def _yes_logits(self, found: Instances, question: str) -> np.ndarray:
        """Asks the verifier one question about a tight crop of each object."""
        return np.array([self.evidence.yes_logits(box, [question], True)[0] for box in found.boxes])

    def _written_probabilities(self, found: Instances, condition: Condition) -> np.ndarray:
        """Reads the objects in turn, until one bears the text."""
        shares = np.zeros(len(found.boxes))
        for index, box in enumerate(found.boxes):
            shares[index] = self.evidence.share_written(box, words_of(condition.tokens))
            if shares[index] == 1 and not condition.negation:
                break
        return _UNREAD + (_READ - _UNREAD) * shares


def _is_text_alone(tree: Description) -> bool:
    return not tree.noun and any(x.kind == "text" for x in tree.conditions)


def _needs_network(condition: Condition) -> bool:
    """Whether only the trained network can list what fits, as with "on the left"."""
    is_placed = condition.kind == "position" and not (condition.anchor or condition.negation)
    return is_placed or condition.kind == "purpose"


def _is_visible(condition: Condition) -> bool:
    """Whether a condition is part of the positive phrase, and can be seen on a crop."""
    is_positive = not (condition.anchor or condition.negation)
    return is_positive and condition.kind in ("attribute", "relation")


def _likeliest(found: Instances, least: float = _LEAST_VERIFIED, fewest: int = 1) -> Instances:
    return found.first(max(int((found.probabilities >= least).sum()), fewest))
