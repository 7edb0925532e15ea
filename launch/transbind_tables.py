"""Repeats TransBind's Tables 3, 4 and 5 with BLIP-VQA, on suites of real photos.

From a checkout:

    python -m launch.transbind_tables --train train.jsonl --train_images train2014 \\
        --test test.jsonl --test_images val2017 --output runs/transbind

Each arm is one variant of the binding module, trained once for each seed by the `lvlm` preset and
measured as `diagnose` measures it. The same command resumes, and prints the tables again.
"""

import argparse
import collections
import contextlib
import dataclasses
import json
import pathlib
import subprocess
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath

from crec_jax import devices, memory
from crec_jax.config import load_config
from crec_jax.diagnostics import edited
from crec_jax.diagnostics.diagnose import evaluate_model
from crec_jax.diagnostics.evaluation import balanced_order
from crec_jax.diagnostics.lvlm import adapter
from crec_jax.diagnostics.settings import Settings
from crec_jax.diagnostics.suite import FACTORS, Pair, read_suite, write_suite
from crec_jax.diagnostics.wrappers.flax_lvlm import FlaxLvlm
from crec_jax.diagnostics.wrappers.under_test import TextModelUnderTest
from crec_jax.reporting.bootstrap import Bootstrap
from crec_jax.reporting.table import Table

PRESET = "configs/crec.py:lvlm"
RECIPE = (
    "lvlm.model=Salesforce/blip-vqa-base",
    "lvlm.layer=10",
    "lvlm.image_side=224",
    "train.epochs=0,1.5",
    # Under the preset's Adam, the plain adapter learns too little in so few steps.
    "optimizer.name=muon",
    "optimizer.learning_rate=1e-2",
)
BASE, PLAIN = "Base", "Plain adapter"
ARMS = {
    PLAIN: ["binding.kind=plain"],
    "TransBind": ["binding.kind=full"],
    "TransBind + cf-reg": [
        "binding.kind=full",
        "binding.invariance_weight=0.5",
        "binding.change_weight=0.5",
    ],
    "Slots only": ["binding.kind=slots_only"],
    "Factorisation only": ["binding.kind=factors_only"],
}
MAX_NEW_TOKENS = 4
# For each arm and figure: an array of seeds x pairs, which is NaN where a pair has no value.
Scores = dict[str, dict[str, np.ndarray]]


def balanced_on_few_photos(pairs: Sequence[Pair], per_factor: int) -> list[Pair]:
    """Takes up to `per_factor` pairs of each factor, photo by photo, since photos cost most."""
    by_photo = collections.defaultdict(list)
    for pair in balanced_order(pairs, 0):
        by_photo[edited.unedited(pair.photo)].append(pair)
    ordered = [x for some in sorted(by_photo.values(), key=len, reverse=True) for x in some]
    return [x for f in FACTORS for x in [p for p in ordered if p.factor == f][:per_factor]]


def train_adapter(overrides: Sequence[str], workdir: pathlib.Path) -> None:
    """Trains in another process. In this one, JAX's caches would keep each run's copy of BLIP."""
    flags = [f"--config={PRESET}", f"--workdir={workdir}", *(f"--config.{x}" for x in overrides)]
    subprocess.run([sys.executable, "-m", "crec_jax.main", *flags], check=True)


def measure(
    model: FlaxLvlm, pairs: Sequence[Pair], folder: pathlib.Path, settings: Settings
) -> None:
    """Diagnoses a model into a folder, unless that is done. Its own tables go to stderr."""
    if not (folder / "results.json").exists():
        with contextlib.redirect_stdout(sys.stderr):
            under_test = TextModelUnderTest(model, MAX_NEW_TOKENS)
            evaluate_model(under_test, folder.name, pairs, epath.Path(folder), settings)


def read_scores(folders: Sequence[pathlib.Path], pairs: Sequence[Pair]) -> dict[str, np.ndarray]:
    """Reads each pair's figures from the diagnoses of one arm's seeds."""
    runs = []
    for folder in folders:
        rows = map(json.loads, (folder / "outputs.jsonl").read_text().splitlines())
        by_id = {row["id"]: row for row in rows}
        runs.append([by_id[pair.id] for pair in pairs])
    scores = {
        name: np.array([[row[name] for row in run] for run in runs], float)
        for name in ("sec", "afc_ig", "afc_gradcam")
    }
    right = [[all(not side["error"] for side in row["sides"]) for row in run] for run in runs]
    return scores | {"accuracy": 100.0 * np.array(right)}


def tables(scores: Scores, blind: Scores, pairs: Sequence[Pair]) -> Iterator[Table]:
    """Tabulates means over the seeds. Intervals resample photos, and differences are paired."""
    photos = Bootstrap([edited.unedited(pair.photo) for pair in pairs])
    factors = np.array([pair.factor for pair in pairs])
    groups = {name: factors == name for name in FACTORS} | {"all": np.ones(len(pairs), bool)}
    groups["high minimality"] = np.array([pair.is_high_minimality for pair in pairs])
    groups["published"] = np.array([pair.source in ("sugarcrepe", "valse") for pair in pairs])
    groups = {name: rows for name, rows in groups.items() if rows.any()}
    header = [f"{name.capitalize()}, {rows.sum()}" for name, rows in groups.items()]

    def estimate(values: np.ndarray, rows: np.ndarray, decimals: int, sign: str = "") -> str:
        counts = np.isfinite(values).sum(0) * rows
        means = np.nansum(values, 0) / np.maximum(counts, 1)
        return photos.summary(photos.means(means, counts), counts).text(decimals, sign)

    for name, title, decimals in (("accuracy", "Pair accuracy", 1), ("sec", "SEC", 3)):
        lines = [
            [arm, *(f"{x[name][:, rows].mean():.{decimals}f}" for rows in groups.values())]
            for arm, x in (scores | {f"{arm}, blind": x for arm, x in blind.items()}).items()
        ]
        yield Table(title, ["Arm", *header], lines)
        gains = {arm: x[name] - scores[PLAIN][name] for arm, x in scores.items() if arm != PLAIN}
        lines = [
            [arm, *(estimate(gain, rows, decimals, "+") for rows in groups.values())]
            for arm, gain in gains.items()
        ]
        yield Table(f"{title} over the plain adapter", ["Arm", *header], lines)

    everything = groups["all"]
    lines = [
        [
            arm,
            str(np.isfinite(x["afc_ig"]).sum()),
            estimate(x["afc_ig"], everything, 2),
            estimate(x["afc_ig"] - scores[PLAIN]["afc_ig"], everything, 2, "+"),
            estimate(x["afc_gradcam"], everything, 2),
            ", ".join(f"{seed.mean():.1f}" for seed in x["accuracy"]),
        ]
        for arm, x in scores.items()
    ]
    header = ["Pairs", "AFC", "Over the plain adapter", "By Grad-CAM", "Each seed's pair accuracy"]
    yield Table("AFC, and the seeds", ["Arm", *header], lines)


def main() -> None:
    """Trains and measures what the output folder still lacks, and prints the tables."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--train", nargs="+", required=True, metavar="FILE", help="suites from the pairs command")
    add("--train_images", required=True, metavar="DIR", help="the folder of their photos")
    add("--test", required=True, metavar="FILE", help="a suite on other photos")
    add("--test_images", required=True, metavar="DIR", help="the folder of its photos")
    add("--output", type=pathlib.Path, required=True, metavar="DIR", help="keeps every run")
    add("--train_pairs", type=int, default=400, help="of each factor (default: %(default)s)")
    add("--test_pairs", type=int, default=150, help="of each factor (default: %(default)s)")
    add("--afc_pairs", type=int, default=6, help="for each seed (default: %(default)s)")
    add("--seeds", type=int, default=3, help="default: %(default)s")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes to every arm's config")
    args = parser.parse_args()
    memory.keep_freed_memory()
    devices.cache_compiles()

    given = [pair for file in args.train for pair in read_suite(file, args.train_images)]
    given = [dataclasses.replace(pair, id=str(index)) for index, pair in enumerate(given)]
    train = balanced_on_few_photos(given, args.train_pairs)
    test = balanced_order(read_suite(args.test, args.test_images), 0)
    test = test[: len(FACTORS) * args.test_pairs]
    seen, unseen = (
        {x.digest() for pair in some for side in pair.sides for x in edited.originals(side.photo)}
        for some in (train, test)
    )
    if shared := seen & unseen:
        parser.error(f"{len(shared)} test photos are also training photos.")
    output = args.output.absolute()
    output.mkdir(parents=True, exist_ok=True)
    flags = json.dumps({k: v for k, v in vars(args).items() if k not in ("output", "seeds")})
    if (file := output / "flags.json").exists() and file.read_text() != flags:
        parser.error(f"{output} holds a trial with other flags, {file.read_text()}.")
    file.write_text(flags)
    write_suite(suite := output / "train.jsonl", train)
    recipe = [*RECIPE, f"data.annotations={suite}", f"data.images={args.train_images}", *args.set]
    base = FlaxLvlm(adapter.load_base(load_config(PRESET, recipe)))

    def folder(arm: str, *rest: object) -> pathlib.Path:
        return output / "_".join([*arm.lower().replace("+", "").split(), *map(str, rest)])

    blind = Settings(hallucination_photos=0, blind=True)
    for seed in range(args.seeds):
        # The seed also draws the pairs that get AFC, so the arms of one seed share them.
        settings = Settings(None, args.afc_pairs, args.afc_pairs, hallucination_photos=0, seed=seed)
        for arm in (BASE, *ARMS):
            model, workdir = base, folder(arm, seed)
            if arm != BASE:
                if not (folder(arm, seed, "test") / "results.json").exists():
                    train_adapter([*recipe, *ARMS[arm], f"seed={seed}"], workdir)
                model = base.with_adapter(adapter.load_adapter(workdir)[1])
            measure(model, test, folder(arm, seed, "test"), settings)
            if seed == 0 and arm in (BASE, PLAIN):
                measure(model, test, folder(arm, "blind"), blind)
            memory.release_memory()

    scores = {
        arm: read_scores([folder(arm, seed, "test") for seed in range(args.seeds)], test)
        for arm in (BASE, *ARMS)
    }
    unsighted = {arm: read_scores([folder(arm, "blind")], test) for arm in (BASE, PLAIN)}
    for table in tables(scores, unsighted, test):
        print(f"{table.title}\n\n{table.markdown()}\n")


if __name__ == "__main__":
    main()
