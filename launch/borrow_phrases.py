"""Writes a table of further phrases for training photos, which the shipped model can then label.

From a checkout:

    python -m launch.borrow_phrases --annotations train.json --images photos \
        --pool more_expressions.json > phrases.jsonl

Each photo borrows phrases from the photos of the pool whose expressions are most like its own. Such
a phrase is often true of it, and is otherwise a plausible false one. Only the split "train" is
read, both of the annotations and of the pool. The pool needs no photo files.
"""

import argparse
import collections
import itertools
import json
import random
from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from crec_jax.commands import flags
from crec_jax.parsing.parse import parse
from crec_jax.parsing.tree import Description
from crec_jax.predict.folders.questions import image_name
from input_pipeline.records import Photo, Record, by_photo
from input_pipeline.sources import read_annotations

# A phrase is left out if one of its words is rarer than this in the pool, since it may be a typo.
MIN_WORD_COUNT = 20
MAX_WORDS = 10
PHRASES_PER_LENDER = 2  # A few phrases from each of many photos are more varied than the reverse.


def true_phrases(records: Sequence[Record]) -> dict[Photo, list[str]]:
    """Lists the distinct true phrases of each training photo."""
    rows = by_photo(row for row in records if row.split == "train" and row.box)
    return {photo: sorted({" ".join(x.query) for x in each}) for photo, each in rows.items()}


def borrow(
    own: dict[Photo, list[str]], pool: dict[Photo, list[str]], count: int, seed: int = 0
) -> dict[Photo, list[str]]:
    """Chooses up to `count` phrases of the pool for each photo, none of which it has already."""
    counts = collections.Counter(w for each in pool.values() for x in each for w in x.split())

    def is_usable(phrase: str) -> bool:
        words = phrase.split()
        if len(words) > MAX_WORDS or min(counts[word] for word in words) < MIN_WORD_COUNT:
            return False
        tree = parse(phrase)  # A count or a negation would need the verifier, which is slow.
        return isinstance(tree, Description) and tree.is_plain

    vectorizer, lenders = TfidfVectorizer(sublinear_tf=True), list(pool)
    documents = vectorizer.fit_transform(" ".join(each) for each in pool.values())
    rng, borrowed = random.Random(seed), {}
    for photo, phrases in own.items():
        likeness = (documents @ vectorizer.transform([" ".join(phrases)]).T).toarray()[:, 0]
        chosen: dict[str, None] = {}
        for index in np.argsort(-likeness, kind="stable"):
            if len(chosen) >= count:
                break
            if lenders[index] != photo:
                offered = rng.sample(pool[lenders[index]], len(pool[lenders[index]]))
                new = (x for x in offered if x not in chosen and x not in phrases and is_usable(x))
                chosen |= dict.fromkeys(list(itertools.islice(new, PHRASES_PER_LENDER)))
        borrowed[photo] = list(chosen)[:count]
    return borrowed


def main() -> None:
    """Prints one JSON line for each photo and phrase."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_data_arguments(parser, required=True)
    parser.add_argument("--pool", action="append", required=True, help="annotations to borrow from")
    parser.add_argument("--per_photo", type=int, default=48, help="default: %(default)s")
    args = parser.parse_args()
    own = true_phrases(read_annotations(args.annotations, args.images, args.columns))
    pool = true_phrases(read_annotations(args.pool, args.images))
    for photo, phrases in borrow(own, pool, args.per_photo).items():
        for phrase in phrases:
            print(json.dumps({"image": image_name(photo), "query": phrase}))


if __name__ == "__main__":
    main()
