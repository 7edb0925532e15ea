"""Frozen word vectors, from a GloVe text file or from BERT's embedding table."""

from collections.abc import Collection

import numpy as np
from etils import epath

from crec_jax.pretrained import hub
from input_pipeline.errors import InputError
from input_pipeline.text import split_words

BERT = "google-bert/bert-base-uncased"

# Beside the data's own words, so that the model understands words that users bring later.
COMMON_WORDS = 20_000


def missing(source: str) -> str:
    """What to say if `config.model.word_vectors` names a file that isn't there."""
    if source == "learned" or _is_bert(source) or epath.Path(source).expanduser().is_file():
        return ""
    return (
        f"{source} is missing: give its path as --config.model.word_vectors=FILE. GloVe is at "
        "https://nlp.stanford.edu/projects/glove/; or take BERT's vectors, which download by name: "
        "--config.model.word_vectors=bert."
    )


def read_word_vectors(source: str, words: Collection[str]) -> dict[str, np.ndarray]:
    """Vectors for those of `words` that have one, and for the source's commonest words."""
    if _is_bert(source):
        return _from_bert(source.partition(":")[2] or BERT, words)
    return _from_glove(epath.Path(source).expanduser(), set(words))


def _is_bert(source: str) -> bool:
    return source.partition(":")[0] == "bert"


def _is_plain(word: str) -> bool:
    return split_words(word) == (word,)


def _from_glove(path: epath.Path, words: set[str]) -> dict[str, np.ndarray]:
    vectors: dict[str, np.ndarray] = {}
    width = common = 0
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            head, _, rest = line.partition(b" ")
            word = head.decode("utf-8-sig", "replace")
            is_common = common < COMMON_WORDS and _is_plain(word)
            if word in vectors or not (is_common or word in words):
                continue
            fields = rest.split()
            width = width or len(fields)
            if len(fields) > width:  # A few of glove.840B's entries hold spaces: "at name@host".
                continue
            try:
                vectors[word] = np.array(fields, np.float32).reshape(width)
            except ValueError as error:
                raise InputError(
                    f"{path}, line {number}: expected a word and {width} numbers."
                ) from error
            common += is_common
    if width < 2:
        raise InputError(
            f"{path} is not a GloVe text file, with a word and its numbers on each line."
        )
    return vectors


def _from_bert(name: str, words: Collection[str]) -> dict[str, np.ndarray]:
    """A word of several pieces gets their mean."""
    import transformers  # Slow to import, and needed here alone.

    checkpoint = hub.HubModel(name)
    checkpoint.expect("bert")
    table = np.asarray(checkpoint.tensor("bert.embeddings.word_embeddings.weight"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    pieces = tokenizer.get_vocab()
    common = [word for word in sorted(pieces, key=pieces.get) if word.isascii() and _is_plain(word)]
    wanted = [*words, *common[:COMMON_WORDS]]
    spelled = tokenizer(wanted, add_special_tokens=False)["input_ids"]
    table = table / table.std()  # BERT scales them by a LayerNorm; raw, they are tiny.
    return {
        word: table[ids].mean(0)
        for word, ids in zip(wanted, spelled, strict=True)
        if ids and tokenizer.unk_token_id not in ids
    }
