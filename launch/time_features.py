"""Times each feature through the command line, Python and the HTTP API, and prints a table.

From a checkout, with the extra "demo":

    python -m launch.time_features --annotations refcoco.json --instances instances.json \\
        --images train2014 --crowd crowd.jpg --tuning labels.csv --output runs/times

Each command runs in a new process, and so includes its imports and the loading of its models. The
times for Python and HTTP are those of a model that is already loaded, on a photo that is new to it.
"""

import argparse
import io
import os
import pathlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

MIXED = (
    *("the person on the left", "a red car", "a man without a hat", "two people"),
    *("the second person from the right", "a dog or a cat", "all the shoes", "a wooden table"),
)
LARGE_SIZE = (8660, 5774)  # 50 megapixels.
ROUNDS = 3


class Cost(NamedTuple):
    """What one command took."""

    seconds: float
    peak_gb: float

    def cells(self) -> list[str]:
        """Formats both figures for the table."""
        return [f"{self.seconds:.1f}", f"{self.peak_gb:.1f}"]


def command(*words: object, **environment: str) -> Cost:
    """Runs one command of the project, whose own output goes to stderr."""
    start, argv = time.perf_counter(), [sys.executable, "-m", "crec_jax.main", *map(str, words)]
    process = subprocess.Popen(argv, stdout=sys.stderr, env=os.environ | environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: {' '.join(argv)} failed.")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1e6)  # Linux counts kilobytes.


class Case(NamedTuple):
    """A photo and its queries."""

    name: str
    photo: pathlib.Path
    queries: Sequence[str]
    all_instances: bool = False


def answering(cases: Sequence[Case]) -> Iterator[list[str]]:
    """Times each case through the three interfaces."""
    costs = []
    for case in cases:
        flags = [f"--image={case.photo}", *(f"--query={query}" for query in case.queries)]
        # The first run fills the compile cache.
        costs.append([command("predict", *flags, *["--all"] * case.all_instances) for _ in "12"][1])

    import httpx
    from PIL import Image

    from crec_jax import devices
    from crec_jax.demo.server import serve
    from crec_jax.predict import Predictor

    devices.cache_compiles()
    predictor = Predictor.load()
    page, qualities = serve(predictor), iter(range(95, 0, -1))

    def in_python(case: Case, photo: bytes) -> None:
        predictor.predict(photo, case.queries, all_instances=case.all_instances)

    def over_http(case: Case, photo: bytes) -> None:
        form = {"query": list(case.queries), "all_instances": case.all_instances}
        url = f"{page.local_url}predict"
        httpx.post(url, data=form, files={"image": photo}, timeout=None).raise_for_status()

    def seconds(ask: Callable[[Case, bytes], None], case: Case) -> float:
        # Another JPEG quality gives other pixels, so that no cache knows the photo.
        Image.open(case.photo).save(file := io.BytesIO(), "JPEG", quality=next(qualities))
        start = time.perf_counter()
        ask(case, file.getvalue())
        return time.perf_counter() - start

    for case, cost in zip(cases, costs, strict=True):
        seconds(in_python, case)
        rounds = [[seconds(ask, case) for ask in (in_python, over_http)] for _ in range(ROUNDS)]
        medians = (f"{statistics.median(each):.2f}" for each in zip(*rounds, strict=True))
        yield [case.name, *cost.cells(), *medians]
    page.close()


def commands(args: argparse.Namespace, photos: Sequence[pathlib.Path]) -> Iterator[list[str]]:
    """Times the features that work on many photos or rows. Each starts with an empty cache."""
    out = args.output
    rows = [f"--annotations={args.annotations}", f"--images={args.images}"]
    objects = f"--instances={args.instances}"
    for count in (10, args.photos):
        (folder := out / f"{count}_photos").mkdir()
        for photo in photos[:count]:
            (folder / photo.name).symlink_to(photo.absolute())
        flags = [f"--images={folder}", "--query=the person on the left", f"--output={folder}.jsonl"]
        yield [f"`predict --images`, {count:,} photos", *command("predict", *flags).cells()]
    for name in ("first", "second"):
        flags = [
            "--config=configs/crec.py",
            "--config.train.num_steps=2",
            f"--workdir={out / name}",
        ]
        cost = command(*flags, JAX_COMPILATION_CACHE_DIR=str(out / "xla"))
        yield [f"The default command with 2 steps, the {name} time", *cost.cells()]
    for name, *words in (
        ["evaluate", f"--workdir={out}/first", f"--output={out}/report"],
        ["compare", out / "first", out / "second"],
        ["generate", *rows, objects, "--split=train", f"--output={out}/pairs.json"],
        ["pack", *rows, f"--output={out}/pack"],
        ["convert", *rows, "--to=table", f"--output={out}/table"],
        ["pairs", *rows, objects, "--split=val", f"--output={out}/suite.jsonl"],
        [
            *("diagnose", f"--pairs={out}/suite.jsonl", rows[1], f"--output={out}/diagnosis"),
            *("--model=shipped", "--max_pairs=20", "--ig_pairs=4"),
        ],
    ):
        yield [f"`{name}`", *command(name, *words, CREC_CACHE=str(out / "cache")).cells()]
    flags = ["--config=configs/crec.py:photos", "--config.init_from=shipped"]
    flags += [f"--annotations={args.tuning}", f"--workdir={out}/tuned"]
    yield ["Fine-tuning", *command(*flags, CREC_CACHE=str(out / "cache")).cells()]


def main() -> None:
    """Prints each row as soon as it is measured."""
    from PIL import Image

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, path = parser.add_argument, pathlib.Path
    add("--annotations", required=True, metavar="FILE", help="with the splits train and val")
    add("--instances", required=True, metavar="FILE", help="COCO's objects on the same photos")
    add("--images", type=path, required=True, metavar="DIR", help="the folder of those photos")
    add("--crowd", type=path, required=True, metavar="FILE", help="a photo of many people")
    add("--tuning", required=True, metavar="FILE", help="a table of boxes to fine-tune on")
    add("--photos", type=int, default=1000, help="in the large folder (default: %(default)s)")
    add("--output", type=path, required=True, metavar="DIR", help="a new folder for the outputs")
    add("--only", choices=("answering", "commands"), help="default: both tables")
    args = parser.parse_args()
    args.output.mkdir(parents=True)
    large = args.output / "large.jpg"
    Image.open(args.crowd).convert("RGB").resize(LARGE_SIZE).save(large, quality=90)
    cases = [
        Case("One query", args.crowd, MIXED[:1]),
        Case("Eight mixed queries", args.crowd, MIXED),
        Case("One query, 50 megapixels", large, MIXED[:1]),
        Case("`--all` on a crowd", args.crowd, ["a person"], True),
    ]
    tables = {
        "commands": ("Seconds | Peak GB", commands(args, sorted(args.images.glob("*.jpg")))),
        "answering": ("Command, s | Its peak GB | Python, s | HTTP, s", answering(cases)),
    }
    for name, (header, lines) in tables.items():
        if args.only in (None, name):
            print(f"\n| Work | {header} |\n|{'---|' * (header.count('|') + 2)}", flush=True)
            for line in lines:
                print(f"| {' | '.join(line)} |", flush=True)


if __name__ == "__main__":
    main()
