"""Reads published data sets of pairs: C-RefCOCO, VALSE, SugarCrepe, Winoground and NLVR2.

Their authors have already proposed and instantiated the pairs. This module only identifies each
pair's factor and checks that the edit is minimal.
"""

import collections
import dataclasses
import difflib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from etils import epath

from crec_jax.diagnostics import edited, suite
from crec_jax.diagnostics.pairs.pictures import Picture
from crec_jax.diagnostics.pairs.pipeline import Drops
from crec_jax.diagnostics.pairs.sources.checks import with_photos
from crec_jax.diagnostics.pairs.verify import YES_NO
from crec_jax.diagnostics.suite import Pair, Side
from input_pipeline import boxes, lexicon, text
from input_pipeline.errors import InputError
from input_pipeline.records import AttributeType, Photo, Record
from input_pipeline.sources import files
from input_pipeline.sources.fields import Fields
from input_pipeline.sources.photos import PhotoFinder
from input_pipeline.text import Words

_NO_FACTOR = "the edit is none of the four factors"
_TYPE_FACTORS = {
    AttributeType.COLOR: "attribute",
    AttributeType.SIZE: "attribute",
    AttributeType.GENERIC: "attribute",
    AttributeType.ABSOLUTE_LOCATION: "relation",
    AttributeType.RELATION: "relation",
}
_QUANTIFIERS = re.compile(
    "|".join(lexicon.NUMBER_WORDS[1:13])
    + r"|\d+|single|some|several|many|few|fewer|more|less|all|both|each|every"
)
# A replacement of at most this many words counts as one edit.
_MAX_EDIT_WORDS = 3
_VALSE_FACTORS = {
    "relations": "relation",
    "counting": "quantifier",
    "plurals": "quantifier",
    "existence": "negation",
}
_SUGARCREPE_FACTORS = {
    **dict.fromkeys(["add_att", "replace_att", "swap_att"], "attribute"),
    **dict.fromkeys(["replace_rel", "swap_obj"], "relation"),
    **dict.fromkeys(["add_obj", "replace_obj"], None),
}
# NLVR2's sentences say which of their two images they mean. Those words are not the factor.
_WHICH_IMAGE = re.compile(
    r"(left|right|one|each|both|all|two)( of the)? (image|picture|photo)s?|"
    r"(image|picture|photo) (on|to) the (left|right)"
)


def from_records(records: Iterable[Record], drops: Drops) -> Iterator[Pair]:
    """Makes pairs from C-RefCOCO records, or from a table with a false row after each true one.

    Args:
        records: The records of an annotation file, in its order.
        drops: Counts the pairs that are dropped, by reason.

    Yields:
        Each true query against its first counterfactual, if the edit is of one of the four factors.
    """
    rows = list(records)
    for record, following in zip(rows, [*rows[1:], None], strict=False):
        if record.box is None:
            continue
        if not (counterfactual := _counterfactual(record, following)):
            drops["the true query has no counterfactual"] += 1
            continue
        texts = " ".join(record.query), " ".join(counterfactual)
        factor = _logical_factor(*texts) or _TYPE_FACTORS.get(record.attribute_type)  # type: ignore[arg-type]
        if record.attribute_type is None:
            factor = next(iter(_factors(sum(_edit(*texts)[0], ()))), None)
        evidence = f"record {record.origin.rpartition(', ')[2]}"
        for pair in _on_one_photo(record.photo, texts, factor, "crefcoco", evidence, drops):
            true, false = (
                dataclasses.replace(
                    side,
                    prompt=f'Does "{phrase}" describe something in the image?',
                    phrase=phrase,
                    region=record.boxes,
                )
                for side, phrase in zip(pair.sides, texts, strict=True)
            )
            yield dataclasses.replace(
                pair, sides=(dataclasses.replace(true, box=record.box), false)
            )


def _counterfactual(true: Record, following: Record | None) -> Words | None:
    """Returns a query's own counterfactual, or else the next row if that is a false edit of it."""
    if true.counterparts:
        return true.counterparts[0]
    if following and following.box is None and following.photo == true.photo:
        is_one_edit = _edit(" ".join(true.query), " ".join(following.query))[1]
        return following.query if is_one_edit else None
    return None


def read_valse(path: epath.Path, images: str | None, drops: Drops) -> Iterator[Pair]:
    """Reads a VALSE file. Like its authors, it keeps what two of three annotators accepted.

    Args:
        path: The JSON file.
        images: The folder of photos, or None for the file's own folder.
        drops: Counts the records that are dropped, by reason.

    Yields:
        Each caption against its foil.

    Raises:
        InputError: The file is malformed.
    """
    finder = PhotoFinder(path, images)
    for row in _keyed_rows(path):
        texts = _caption(row, "caption"), _caption(row, "foil")
        votes = Fields(row["mturk"], f"{row.origin}, mturk").integer("caption")
        photo = finder.by_path(row.text("image_file"), row.origin)
        phenomenon = row.text("linguistic_phenomena")
        factor = _VALSE_FACTORS.get(phenomenon)
        # These records swap the agent and the patient of the action.
        if phenomenon == "actions" and "foiling_method" not in row:
            factor = "relation"
        if votes < 2:
            drops["VALSE's annotators rejected it"] += 1
            continue
        evidence = f"{row.origin.rpartition(', ')[2]}: {votes} of 3 annotators accepted it"
        for pair in _on_one_photo(photo, texts, factor, "valse", evidence, drops):
            yield dataclasses.replace(pair, checklist={**pair.checklist, "unanimous": votes >= 3})


def read_sugarcrepe(path: epath.Path, images: str | None, drops: Drops) -> Iterator[Pair]:
    """Reads a SugarCrepe file.

    Args:
        path: The JSON file, under its published name, which says what was edited.
        images: The folder of photos, or None for the file's own folder.
        drops: Counts the records that are dropped, by reason.

    Yields:
        Each caption against its hard negative.

    Raises:
        InputError: The file is malformed, or its name doesn't say what was edited.
    """
    kind = next((name for name in _SUGARCREPE_FACTORS if name in path.name.lower()), None)
    if kind is None:
        raise InputError(
            f"{path}: a SugarCrepe file's name says what was edited; expected it to hold one of "
            f"{', '.join(_SUGARCREPE_FACTORS)}."
        )
    finder = PhotoFinder(path, images)
    for row in _keyed_rows(path):
        texts = _caption(row, "caption"), _caption(row, "negative_caption")
        photo = finder.by_path(row.text("filename"), row.origin)
        factor = _SUGARCREPE_FACTORS[kind] and (
            _logical_factor(*texts) or _SUGARCREPE_FACTORS[kind]
        )
        evidence = f"{kind}, {row.origin.rpartition(', ')[2]}"
        yield from _on_one_photo(photo, texts, factor, "sugarcrepe", evidence, drops)


def read_winoground(path: epath.Path, images: str | None, drops: Drops) -> Iterator[Pair]:
    """Reads Winoground's examples.jsonl.

    Args:
        path: The file.
        images: The folder of photos, or None for the file's own folder.
        drops: Counts the pairs that are dropped, by reason.

    Yields:
        Four pairs per example: both captions on each photo, and each caption on both photos.

    Raises:
        InputError: The file is malformed.
    """
    finder = PhotoFinder(path, images)
    for row in files.json_lines(path):
        texts = _caption(row, "caption_0"), _caption(row, "caption_1")
        names = row.text("image_0"), row.text("image_1")
        photos = [finder.by_path(n if "." in n else f"{n}.png", row.origin) for n in names]
        tag = row.text("tag")
        # Any other swap, such as of two nouns, changes who does what to whom, which is a relation.
        factors = {"Negation": "negation", "Numeral": "quantifier", "Adjective": "attribute"}
        factor = next((factors[word] for word in factors if word in tag), "relation")
        evidence = f"example {row['id']}, tagged {tag}"
        for own, other in ((0, 1), (1, 0)):
            ordered = texts[own], texts[other]
            yield from _on_one_photo(photos[own], ordered, factor, "winoground", evidence, drops)
            both = photos[own], photos[other]
            yield from _on_two_photos(both, texts[own], [factor], "winoground", evidence, drops)


def read_nlvr2(path: epath.Path, images: str | None, drops: Drops) -> Iterator[Pair]:
    """Reads a split of NLVR2, whose two images per example are shown side by side.

    Args:
        path: The JSON Lines file.
        images: The folder of photos, or None for the file's own folder.
        drops: Counts the examples that are dropped, by reason.

    Yields:
        Pairs of one sentence, on an example for which it is true and one for which it is false.

    Raises:
        InputError: The file is malformed.
    """
    finder = PhotoFinder(path, images)
    groups: dict[tuple[str, str], dict[str, list[Photo]]] = collections.defaultdict(
        lambda: {"true": [], "false": []}
    )
    for row in files.json_lines(path):
        parts = re.fullmatch(r"((\w+-\d+)-\d+)-\d+", row.text("identifier"))
        if not parts:
            raise row.wrong("identifier", "split-set-pair-sentence, such as dev-850-0-0")
        if (label := str(row["label"]).strip().lower()) not in ("true", "false"):
            raise row.wrong("label", "True or False")
        folder = f"{row.integer('directory')}/" if "directory" in row else ""
        halves = (finder.by_path(f"{folder}{parts[1]}-img{n}.png", row.origin) for n in (0, 1))
        groups[parts[2], _caption(row, "sentence")][label].append(edited.side_by_side(*halves))
    for (name, sentence), photos in groups.items():
        factors = _factors(_WHICH_IMAGE.sub("", " ".join(text.split_words(sentence))).split())
        for both in itertools.zip_longest(photos["true"], photos["false"]):
            if None in both:
                drops["no other photo has the other value"] += 1
            else:
                yield from _on_two_photos(both, sentence, factors, "nlvr2", f"set {name}", drops)


def with_annotations(
    pairs: Iterable[Pair], known: Mapping[Photo, Picture], origin: str, drops: Drops
) -> list[Pair]:
    """Checks the photos of published pairs, and adds regions and categories from COCO.

    Args:
        pairs: The pairs of one source.
        known: The completely annotated pictures, by photo.
        origin: The source's name, for messages.
        drops: Counts the pairs whose photo is unusable.

    Returns:
        The pairs whose photos are usable.

    Raises:
        InputError: No photo is usable.
    """
    sizes: dict[Photo, boxes.Size] = {}

    def complete(pair: Pair) -> Pair:
        for side in pair.sides:
            if side.photo not in sizes:
                sizes[side.photo] = side.photo.load().size
            if side.box:
                boxes.clip_to_photo(side.box, sizes[side.photo], f"{origin}, {pair.evidence[0]}")
        prompts = [side.prompt for side in pair.sides]
        first, second = (
            _annotated(side, known.get(side.photo), sizes[side.photo], prompts)
            for side in pair.sides
        )
        return dataclasses.replace(pair, sides=(first, second))

    return list(with_photos(list(pairs), complete, origin, drops))


def _annotated(side: Side, picture: Picture | None, size: boxes.Size, prompts: list[str]) -> Side:
    """Adds the photo's categories, and as the region the objects that either caption names."""
    if picture is None or picture.size != size:
        return side
    entries = lexicon.entries_of(text.split_words(" ".join(prompts)))
    named = {
        "person"
        if entry.group.name in lexicon.PERSON_GROUPS
        else entry.concept.replace("_fruit", "")
        for entry in filter(None, entries)
    }
    region = tuple(
        obj.box
        for obj in picture.objects
        if lexicon.concept_of_category(obj.name).replace("_fruit", "") in named
        and picture.area_fraction(obj) > 0
    )
    return dataclasses.replace(side, region=side.region or region, categories=picture.names)


def _on_one_photo(
    photo: Photo,
    texts: tuple[str, str],
    factor: str | None,
    source: str,
    evidence: str,
    drops: Drops,
) -> Iterator[Pair]:
    """Yields the pair of a true and a false text on one photo, or counts it as dropped."""
    words, is_one_edit = _edit(*texts)
    if factor is None or not any(words):
        drops["the answer doesn't change" if factor else _NO_FACTOR] += 1
        return
    true, false = (_side(photo, *parts) for parts in zip(texts, YES_NO, words, strict=True))
    checklist = {
        "one_edit": is_one_edit,
        "same_scene": True,
        "one_factor": set(_factors(words[0] + words[1])) <= {factor},
    }
    yield Pair("", factor, "prompt", (true, false), source, "caption", checklist, (evidence,))


def _on_two_photos(
    photos: tuple[Photo, Photo],
    caption: str,
    factors: list[str],
    source: str,
    evidence: str,
    drops: Drops,
) -> Iterator[Pair]:
    """Yields the pair of a caption on a true and a false photo, or counts it as dropped."""
    if not factors or photos[0] == photos[1]:
        drops["the answer doesn't change" if factors else _NO_FACTOR] += 1
        return
    sides = _side(photos[0], caption, "yes", ()), _side(photos[1], caption, "no", ())
    checklist = {"one_edit": True, "same_scene": False, "one_factor": len(factors) == 1}
    yield Pair("", factors[0], "mined", sides, source, "caption", checklist, (evidence,))


def _side(photo: Photo, caption: str, answer: str, words: Words) -> Side:
    prompt = f'Does "{caption}" describe the image?'
    return Side(photo, prompt, answer, YES_NO, factor_words=words)


def _edit(first: str, second: str) -> tuple[tuple[Words, Words], bool]:
    """Returns the words unique to each text, and whether they are one replacement or a swap."""
    a, b = ([w for w in text.split_words(t) if w not in lexicon.ARTICLES] for t in (first, second))
    opcodes = difflib.SequenceMatcher(None, a, b, autojunk=False).get_opcodes()
    spans = [(a[i:j], b[k:m]) for tag, i, j, k, m in opcodes if tag != "equal"]
    own, others = (tuple(word for span in spans for word in span[n]) for n in (0, 1))
    is_short = len(spans) == 1 and max(len(own), len(others)) <= _MAX_EDIT_WORDS
    return (own, others), is_short or sorted(a) == sorted(b)


def _factors(words: Collection[str]) -> list[str]:
    """Returns the factors that the words belong to, the one with the widest scope first."""
    found = {
        _TYPE_FACTORS.get(entry.group.type)
        for entry in filter(None, map(lexicon.lookup, words))
        if entry.group.name != "possession"
    }
    found |= {"negation" for word in words if word in lexicon.NEGATIONS}
    found |= {"quantifier" for word in words if _QUANTIFIERS.fullmatch(word)}
    return [factor for factor in reversed(suite.FACTORS) if factor in found]


def _logical_factor(first: str, second: str) -> str | None:
    """Returns "negation" or "quantifier" if the edit is of that kind, whatever its label."""
    factors = _factors(sum(_edit(first, second)[0], ()))
    return factors[0] if factors in (["negation"], ["quantifier"]) else None


def _keyed_rows(path: epath.Path) -> Iterator[Fields]:
    for key, values in Fields(files.read_json(path), str(path)).values.items():
        yield Fields(values, f"{path}, record {key}")


def _caption(row: Fields, name: str) -> str:
    caption = " ".join(row.text(name).split()).rstrip(". ")
    text.parse_query(caption, f"{row.origin}, {name}")
    return caption
