"""Rebuilds the shipped head: adds the supplementary pairs, trains, and keeps what loading needs."""

import argparse
import pathlib
import shutil
import sys
from collections.abc import Sequence

from crec_jax import devices
from crec_jax.config import load_config
from crec_jax.errors import InputError
from crec_jax.generation.pipeline import write_pairs
from crec_jax.inference.workdir import PathLike, Workdir
from crec_jax.photos.supplement import supplement
from crec_jax.training.loop import train_and_evaluate
from input_pipeline.sources import read_annotations
from input_pipeline.sources.instances import read_instances


def export(workdir: PathLike, output: PathLike) -> None:
    """Copies a run's best weights to a new folder, without this machine's paths."""
    source, target = Workdir(workdir), Workdir(output)
    run = source.read_run()
    run.config.data.update(annotations=(), images="")
    shutil.copytree(source.best, target.best)
    # Orbax notes each folder's path in its marker, and only ever asks whether the marker exists.
    for marker in pathlib.Path(target.best).rglob("commit_success.txt"):
        marker.write_text("")
    source.read_family(run.config).save(target.path)
    target.write_training_photos(source.read_training_photos() or set())
    target.write_run(run)


def main(argv: Sequence[str] | None = None) -> None:
    """Leaves the run in `--workdir`, and the folder to ship in its `shipped/`."""
    parser = argparse.ArgumentParser("python -m crec_jax.photos.rebuild", description=__doc__)
    add = parser.add_argument
    add("--annotations", action="append", required=True, help="expressions and pairs; repeatable")
    add("--instances", required=True, help="COCO's instances.json")
    add("--images", required=True, help="the folder of photos")
    add("--workdir", required=True, help="a local folder")
    add("--config", default="configs/crec.py:photos", help="default: %(default)s")
    args = parser.parse_args(argv)

    config, workdir = load_config(args.config), Workdir(args.workdir).path
    records = read_annotations(args.annotations, args.images)
    rows = [row for row in records if row.split == config.data.train_split]
    expressions = [row for row in rows if row.box and not row.counterparts]
    pairs = [row for row in rows if row.box and row.counterparts]
    extra = workdir / "supplement.json"
    write_pairs(extra, supplement(expressions, pairs, read_instances(args.instances), config.seed))
    config.data.update(annotations=(*args.annotations, str(extra)), images=args.images)
    devices.cache_compiles()
    train_and_evaluate(config, workdir)
    if (output := pathlib.Path(workdir / "shipped")).exists():
        shutil.rmtree(output)
    export(workdir, output)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
