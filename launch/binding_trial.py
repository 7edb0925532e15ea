"""Tries the binding module in C-REC on the built-in scenes, with word combinations held out.

    python -m launch.binding_trial crec OUTPUT [ARM ...]

An arm is one variant of the binding module. Each finished run is kept in the folder OUTPUT and is
not repeated. The printed table covers all runs in that folder.
"""

import argparse
import collections
import dataclasses
import functools
import itertools
import json
import pathlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline

from crec_jax import devices
from crec_jax.config import load_config
from crec_jax.data import read_records
from crec_jax.diagnostics.pairs import pipeline
from crec_jax.diagnostics.pairs.sources.annotated import make_scenes
from crec_jax.diagnostics.suite import FACTORS, Pair, Side
from crec_jax.diagnostics.wrappers.under_test import Blank
from crec_jax.models.binding import slot_maps
from crec_jax.models.build import CRecFamily
from crec_jax.models.outputs import counterfactual_logit
from crec_jax.reporting.bootstrap import Bootstrap
from crec_jax.reporting.table import Table
from crec_jax.training.state import first_state, initial_weights, replicate
from crec_jax.training.step import box_loss_fn, make_train_step
from crec_jax.weights import nest
from input_pipeline import boxes
from input_pipeline.loader import Layout, TrainingBatches, batch_of_run
from input_pipeline.records import AttributeType, Record
from input_pipeline.sources.scenes import SIDE, Scene
from input_pipeline.stages import plan_stages
from input_pipeline.text import split_words

# Word evidence is left out, since it too lets each word look at the photo.
BASE = ["data.max_words=9", "model.word_evidence=False", "scenes.anchor_share=0"]
REGULARISERS = ["binding.invariance_weight=0.5", "binding.change_weight=0.5"]
ARMS = {
    "plain": ["binding.kind=plain"],
    "full": ["binding.kind=full"],
    "full_regularised": ["binding.kind=full", *REGULARISERS],
    "grouped": ["binding.kind=grouped"],
    "chained": ["binding.kind=chained"],
    "chained_regularised": ["binding.kind=chained", *REGULARISERS],
    "factors_only": ["binding.kind=factors_only"],
}
# No training phrase has all the words of one of these entries, even after it is mirrored.
UNSEEN = [
    *("red circle", "green square", "blue triangle", "yellow diamond"),
    *("circle square left", "circle square right"),
    *("triangle diamond above", "triangle diamond below"),
]
SPLIT = "trial"  # The designs were chosen on other scenes than this split's.
GROUPS = (*FACTORS, "swap")
EDITS = {
    "attribute": AttributeType.COLOR,
    "relation": AttributeType.RELATION,
    "quantifier": AttributeType.HEAD_NOUN,
}
MIN_IOU = 0.5  # The threshold of Acc-Box.
EVAL_BATCH = 50


def is_held_out(words: Iterable[str]) -> bool:
    """Whether a phrase has one of the combinations in `UNSEEN`."""
    singular = {word.removesuffix("s") for word in words}
    return any(singular.issuperset(held.split()) for held in UNSEEN)


def is_unseen(pair: Pair) -> bool:
    """Whether either side of a pair has a held-out combination."""
    return any(is_held_out((side.phrase or "").split()) for side in pair.sides)


def phrase_pairs(split: str, count: int) -> list[Pair]:
    """Makes pairs of yes-or-no questions, each with a referring phrase, on `count` scenes."""
    pairs = pipeline.from_pictures(make_scenes(split, count, 0), pipeline.Drops(), per_factor=12)
    return [
        with_sides(pair, sentence=None)
        for pair in pipeline.finish(pairs)
        if pair.mode == "prompt" and pair.sides[0].phrase
    ]


def with_sides(pair: Pair, **fields: Any) -> Pair:
    """Replaces the given fields on both sides of a pair."""
    first, second = (dataclasses.replace(side, **fields) for side in pair.sides)
    return dataclasses.replace(pair, sides=(first, second))


def balanced(pairs: Sequence[Pair], most: int | None = None) -> list[Pair]:
    """Samples up to `most` pairs of each factor, by default as many as the rarest factor has."""
    groups = [[pair for pair in pairs if pair.factor == factor] for factor in FACTORS]
    most = most or min(map(len, groups))
    return [pair for x in groups for pair in random.Random(0).sample(x, min(most, len(x)))]


def swaps(scene: Any) -> Iterator[Pair]:
    """Pairs a question on a scene with the same question after two objects exchange colours."""
    for (i, first), (j, second) in itertools.permutations(enumerate(scene.things), 2):
        things, color, shape = list(scene.things), first.color, first.shape
        if color != second.color and sum(thing.shape == shape for thing in things) == 1:
            things[i], things[j] = first._replace(color=second.color), second._replace(color=color)
            true = Side(scene, f"Is the {shape} {color}?", "yes", phrase=f"{color} {shape}")
            other = Scene(f"{scene.key} {i} {j}", tuple(things))
            false = dataclasses.replace(true, photo=other, answer="no")
            yield Pair("", "swap", "recolored", (dataclasses.replace(true, box=first.box), false))


def split_pairs(
    train_scenes: int, test_scenes: int, pool: int, per_group: int
) -> tuple[list[Pair], list[Pair]]:
    """Makes the training pairs and the test pairs.

    Args:
        train_scenes: The number of training scenes.
        test_scenes: The number of test scenes. Those with the most unseen pairs are taken.
        pool: The number of scenes from which the test scenes are chosen.
        per_group: The most unseen test pairs of each factor. Swaps and seen pairs get half as many.

    Returns:
        The training pairs, none of which is unseen, and the test pairs.
    """
    train = balanced([pair for pair in phrase_pairs("train", train_scenes) if not is_unseen(pair)])
    pairs = phrase_pairs(SPLIT, pool)
    counts = collections.Counter(pair.photo for pair in pairs if is_unseen(pair))
    scenes = dict(counts.most_common(test_scenes))
    pairs = [pair for pair in pairs if pair.photo in scenes]
    swapped = filter(None, (next(filter(is_unseen, swaps(scene)), None) for scene in scenes))
    seen = balanced([pair for pair in pairs if not is_unseen(pair)], per_group // 2)
    return train, [
        *balanced(list(filter(is_unseen, pairs)), per_group),
        *itertools.islice(swapped, per_group // 2),
        *(dataclasses.replace(pair, factor="seen") for pair in seen),
    ]


def text_only(train: Sequence[Pair], pairs: Sequence[Pair]) -> list[bool]:
    """Says for each pair whether a text-only baseline ranks its true side above its false one."""
    sides = [side for pair in train for side in pair.sides]
    model = make_pipeline(CountVectorizer(ngram_range=(1, 2)), LogisticRegression(max_iter=500))
    model.fit([side.phrase for side in sides], [side.answer == "yes" for side in sides])
    ordered = [sorted(pair.sides, key=lambda side: side.answer) for pair in pairs]
    scores = model.decision_function([side.phrase for both in ordered for side in both])
    return (scores[::2] < scores[1::2]).tolist()


def foreground_ari(maps: np.ndarray, scenes: Sequence[Any]) -> float:
    """Returns the mean adjusted Rand index between objects and slots, on the objects' pixels.

    The slots' attention maps are upsampled bilinearly, and each pixel goes to its strongest slot.
    """
    scores, empty = [], np.asarray(Scene("", ()).load())
    rows = np.linspace(-0.5, maps.shape[2] - 0.5, 2 * SIDE + 1)[1::2]
    upsample = np.array([np.interp(rows, range(len(x)), x) for x in np.eye(maps.shape[2])])
    for scene_maps, scene in zip(maps, scenes, strict=True):
        masks = np.array([(empty != Scene("", (t,)).load()).any(-1) for t in scene.things])
        slots, inside = (upsample.T @ scene_maps @ upsample).argmax(0), masks.any(0)
        scores.append(adjusted_rand_score(masks.argmax(0)[inside], slots[inside]))
    return float(np.mean(scores))


def slot_figures(maps: Any, scenes: Sequence[Any]) -> dict[str, Any]:
    """Returns the ARI, and a control on another scene's maps that shows what position gives."""
    maps = np.asarray(maps)
    return {
        "ari": foreground_ari(maps, scenes),
        "ari_of_another_scene": foreground_ari(np.roll(maps, 1, 0), scenes),
    }


class CRecTrial:
    """Trains the default recipe without unseen phrases, then each arm on its frozen backbone."""

    seeds, steps = 3, 800

    def __init__(self, output: pathlib.Path) -> None:
        self.train_pairs, self.pairs = split_pairs(800, 300, 500, 200)
        self.scenes = [picture.photo for picture in make_scenes(SPLIT, 100, 0)]
        self.rows = [row for pair in self.train_pairs for row in self.records(pair)]
        config = load_config(overrides=BASE)
        rows = [
            dataclasses.replace(row, counterparts=tuple(kept))
            for row in read_records(config, ["train"])
            if not is_held_out(row.query) and not is_held_out(row.counterparts[0])
            if (kept := [words for words in row.counterparts if not is_held_out(words)])
        ]
        self.base = CRecFamily.create(config, rows, None)
        self.train_steps: dict[int, Callable[..., Any]] = {}
        if not (file := output / "base.npz").exists():
            shares = np.array(config.train.epochs) / sum(config.train.epochs)
            steps = (config.train.num_steps * shares).astype(int)
            np.savez(file, **self.train(self.base, rows, 16, steps, 0))
        self.weights = dict(np.load(file))
        self.families = {"base": self.base}

    @staticmethod
    def records(pair: Pair) -> list[Record]:
        """Turns a minimal pair into a true query and its counterfactual."""
        true, false = sorted(pair.sides, key=lambda side: side.box is None)
        both = split_words(true.phrase or ""), split_words(false.phrase or "")
        kind = EDITS.get(pair.factor)
        edits = [i for i, (a, b) in enumerate(zip(*both, strict=False)) if a != b]
        index = edits[0] if len(edits) == 1 and len(both[0]) == len(both[1]) else None
        return [
            Record(pair.photo, query, side.box, "train", (other,), index, kind)
            for side, query, other in zip((true, false), both, both[::-1], strict=True)
        ]

    def train(
        self,
        family: CRecFamily,
        rows: Sequence[Record],
        photos: int,
        steps: Sequence[int],
        seed: int,
        inherited: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Trains for each stage's `steps`, on `photos` a batch, and returns the EMA weights."""
        config = family.config
        stages = [
            TrainingBatches(stage, family.featurizer, Layout(photos), 1, seed)
            for stage in plan_stages(rows, 8, True)
        ]
        batches = functools.partial(batch_of_run, stages, steps[0])
        photo, query = jax.tree.map(lambda x: x[0, :1], (batches(0).photo, batches(0).query))
        frozen = ["backbone", *(f"project_{scale}" for scale in range(config.model.scales))]
        weights = initial_weights(family, photo, query, seed, inherited)
        state = replicate(first_state(config, weights, frozen if inherited else ()))
        if id(family) not in self.train_steps:  # Compiled once for all seeds.
            self.train_steps[id(family)] = make_train_step(box_loss_fn(family), config)
        step = self.train_steps[id(family)]
        for number in range(sum(steps)):
            state, _ = jax.block_until_ready(step(state, batches(number), np.array(steps), None))
        return jax.device_get(state.averaged_weights())

    def run(self, arm: str, seed: int) -> dict[str, Any]:
        """Trains one arm, and scores each test pair with its photo and with a blank one."""
        if arm not in self.families:
            shared = [*BASE, "loss.contrastive_weight=0", "binding.hidden=128"]
            config = load_config(overrides=shared + ARMS[arm])
            self.families[arm] = CRecFamily.create(config, self.rows, self.base)
        family, weights = self.families[arm], self.weights
        if arm != "base":
            weights = self.train(family, self.rows, 8, (0, self.steps), seed, weights)
        blind = [with_sides(pair, photo=Blank.of((SIDE, SIDE))) for pair in self.pairs]
        result = {"right": self.are_right(family, weights, self.pairs)}
        result["blind"] = self.are_right(family, weights, blind)
        if family.model.design and family.model.design.has_slots:
            sides = [Side(scene, "", "", phrase="circle") for scene in self.scenes]
            maps = self.in_batches(slot_maps, family, weights, sides)
            result |= slot_figures(maps, self.scenes)
        return result

    @staticmethod
    def answer(model: Any, variables: Any, photo: Any, query: Any) -> tuple[Any, Any]:
        """Returns whether each query is accepted, and its best box."""
        out = model.apply(variables, photo, query)
        found = counterfactual_logit(out.word_logits, query["word_mask"])[:, 0] < 0
        return found, out.boxes[np.arange(len(found)), 0, out.box_logits[:, 0].argmax(-1)]

    @staticmethod
    def in_batches(
        function: Callable[..., Any],
        family: CRecFamily,
        weights: dict[str, Any],
        sides: Sequence[Side],
    ) -> Any:
        """Applies `function` to every side. The last batch is padded, so that it compiles once."""
        parts, featurizer = [], family.featurizer
        view = functools.cache(lambda photo: featurizer.view(photo, None).arrays)
        for start in range(0, len(sides), EVAL_BATCH):
            some = [sides[min(start + row, len(sides) - 1)] for row in range(EVAL_BATCH)]
            photo = jax.tree.map(lambda *x: np.stack(x), *(view(side.photo) for side in some))
            query = featurizer.encode([split_words(side.phrase or "") for side in some])
            query = jax.tree.map(lambda x: x[:, None], query)
            parts.append(jitted(function)(family.model, nest(weights), photo, query))
        return jax.tree.map(lambda *x: np.concatenate(x)[: len(sides)], *parts)

    def are_right(
        self, family: CRecFamily, weights: dict[str, Any], pairs: Sequence[Pair]
    ) -> list[bool]:
        """Says for each pair whether its true side is boxed and its false side rejected."""
        sides = [side for pair in pairs for side in pair.sides]
        answers = self.in_batches(self.answer, family, weights, sides)
        scale = SIDE / family.config.data.image_size
        right = [
            found and boxes.iou(scale * box, side.box) > MIN_IOU if side.box else not found
            for side, found, box in zip(sides, *answers, strict=True)
        ]
        return [bool(a and b) for a, b in zip(right[::2], right[1::2], strict=True)]


@functools.cache
def jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function whose first argument is a module, once for all its callers."""
    return jax.jit(function, static_argnums=0)


def table(pairs: Sequence[Pair], output: pathlib.Path) -> Table:
    """Tabulates the finished runs, averaged over seeds, with paired bootstraps over the scenes."""
    runs = collections.defaultdict(list)
    for file in sorted(output.glob("*.json")):
        runs[file.stem.split()[0]].append(json.loads(file.read_text()))
    photos, groups = Bootstrap([p.photo for p in pairs]), np.array([p.factor for p in pairs])
    unseen, rows = groups != "seen", []

    def mean(arm: str, name: str) -> Any:
        return np.mean([run.get(name, np.nan) for run in runs[arm]], 0)

    for arm, seeds in runs.items():
        right = 100 * mean(arm, "right")
        gain = right - 100 * mean("plain" if "plain" in runs else arm, "right")
        slots = ("ari", "ari_of_another_scene")
        cells = [
            photos.mean(right, unseen).text(),
            photos.mean(gain, unseen).text(1, "+"),
            ", ".join(f"{100 * np.mean(run['right'], where=unseen):.1f}" for run in seeds),
            *(f"{right[groups == name].mean():.1f}" for name in (*GROUPS, "seen")),
            f"{100 * mean(arm, 'blind')[unseen].mean():.1f}",
            *(f"{mean(arm, name):.3f}" for name in slots),
        ]
        rows.append([arm, *cells])
    header = ["Arm", "Unseen", "Over plain", "Seeds", *GROUPS, "seen", "Blind"]
    title = f"Pair accuracy on {dict(collections.Counter(groups.tolist()))}"
    return Table(title, [*header, "ARI", "Control"], rows)


def main() -> None:
    """Runs the arms that OUTPUT still lacks, and prints the table after each."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["crec"], help="the model that gets the module")
    parser.add_argument("output", type=pathlib.Path, help="the folder that keeps finished runs")
    parser.add_argument("arms", nargs="*", help=f"any of {', '.join(ARMS)} (default: all)")
    args = parser.parse_args()
    if unknown := set(args.arms).difference(ARMS):
        parser.error(f"unknown arms {sorted(unknown)}; choose from {', '.join(ARMS)}.")
    devices.cache_compiles()
    (output := args.output.absolute()).mkdir(parents=True, exist_ok=True)
    trial = CRecTrial(output)
    right = text_only(trial.train_pairs, trial.pairs)
    (output / "text_only 0.json").write_text(json.dumps({"right": right, "blind": right}))
    for arm in ("base", *(args.arms or ARMS)):
        for seed in range(1 if arm == "base" else trial.seeds):
            if not (file := output / f"{arm} {seed}.json").exists():
                file.write_text(json.dumps(trial.run(arm, seed)))
        print(table(trial.pairs, output).text(), flush=True)


if __name__ == "__main__":
    main()
