"""Selective edit consistency (TransBind, section 6.1), for text and, adapted, for boxes."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from crec_jax.diagnostics import edited, words
from crec_jax.diagnostics.suite import Pair
from input_pipeline import boxes
from input_pipeline.boxes import Box

EPSILON = 1e-9
SAME_OBJECT = 0.5  # The IoU above which two boxes count as one, as in Acc-Box.


class Change(NamedTuple):
    """One member of the paper's Delta: characters of one side's output that the other lacks."""

    side: int
    start: int
    stop: int
    is_factor: bool


def selective_edit_consistency(edits: Sequence[Change]) -> float:
    """The share of the edits that belong to the factor; 0 when nothing changed."""
    return sum(edit.is_factor for edit in edits) / (len(edits) + EPSILON)


def text_edits(first: str, second: str, factor_words: Container[str]) -> list[Change]:
    """The words that a Levenshtein alignment removes or adds. A replacement does both."""
    tokens = [words.tokenize(first), words.tokenize(second)]
    texts = [[token.word for token in side] for side in tokens]
    # Equally short alignments can differ, so a fixed order keeps the score symmetric.
    source, target = sorted((0, 1), key=texts.__getitem__)
    places = []
    for edit in Levenshtein.editops(texts[source], texts[target]):
        places += [(source, edit.src_pos)] * (edit.tag != "insert")
        places += [(target, edit.dest_pos)] * (edit.tag != "delete")
    changed = [(side, tokens[side][place]) for side, place in sorted(places)]
    return [Change(side, t.start, t.stop, t.word in factor_words) for side, t in changed]


class BoxOutput(NamedTuple):
    """What C-REC says of a phrase."""

    found: bool
    box: Box  # The likeliest one, found or not.
    mismatch: str | None

    def parts(self) -> list[str]:
        """The verdict, the referent and the blamed word, as the report writes them."""
        corners = ", ".join(f"{value:.0f}" for value in self.box)
        blame = f"because of \u201c{self.mismatch}\u201d" if self.mismatch else ""
        return ["Found" if self.found else "Not found", f"[{corners}]", blame]


def box_edits(pair: Pair, first: BoxOutput, second: BoxOutput) -> list[Change]:
    """This project's adaptation. The three parts of the output stand for words, one edit each.

    Where one side fits nothing, the factor should change the verdict and blame the edited word.
    Where both fit something, it should move the box.
    """
    outputs = (first, second)
    flips = moves_verdict(pair)
    corners = [output.box for output in outputs]
    for index, side in enumerate(pair.sides):
        if isinstance(side.photo, edited.Mirrored):
            size = side.photo.size()
            corners[index] = tuple(boxes.Frame(size, (0, 0, *size), True).to_photo(corners[index]))
    # On two photos a box has no place to stay in: it can only move, if the factor should move it.
    moved = boxes.iou(*corners) <= SAME_OBJECT and (pair.mode != "mined" or not flips)
    blamed = words.canonical_words(" ".join(output.mismatch or "" for output in outputs))
    changes = [
        (first.found != second.found, flips),
        (bool(moved), not flips),
        (first.mismatch != second.mismatch, flips and edited_words(pair).issuperset(blamed)),
    ]
    marked = int(second.mismatch is not None or first.mismatch is None)  # The side, in the report.
    edits, start = [], 0
    for part, (is_changed, is_factor) in zip(outputs[marked].parts(), changes, strict=True):
        edits += [Change(marked, start, start + len(part), is_factor)] * is_changed
        start += len(part) + 1
    return edits


def moves_verdict(pair: Pair) -> bool:
    """Whether one side's phrase fits something and the other's nothing."""
    return (pair.sides[0].box is None) != (pair.sides[1].box is None)


def edited_words(pair: Pair) -> frozenset[str]:
    """The words in which the two phrases differ or, in one phrase on two photos, the factor's."""
    first, second = (frozenset(words.canonical_words(side.phrase or "")) for side in pair.sides)
    own = words.canonical_words(" ".join(w for side in pair.sides for w in side.factor_words))
    return first ^ second or first.intersection(own) or first & words.LEXICON[pair.factor]
