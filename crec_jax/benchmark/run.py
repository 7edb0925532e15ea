"""Runs the workloads, and estimates their speed-up on the authors' release."""

import logging
import os
from collections.abc import Collection, Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from crec_jax.benchmark.pipeline import measure_pipeline
from crec_jax.benchmark.timing import PRODUCT_FLOPS, Stopwatch, peak_bytes
from crec_jax.benchmark.workloads import Work, Workloads
from crec_jax.config import flat_config, load_packaged
from crec_jax.devices import compute_dtype
from crec_jax.reporting.table import Table

logger = logging.getLogger(__name__)

Report = dict[str, Any]

# The release's time for one query, in matrix products; see docs/benchmark.md.
RELEASE_PRODUCTS = {"single_query": 6.3, "evaluate": 4.7, "train": 9.9}
QUERIES_PER_PHOTO = {"single_query": 1, "evaluate": 7, "train": 8}
FEWER_QUERIES = (2, 1)


def run_benchmark(
    config: ConfigDict,
    parts: Collection[str],
    repeats: int,
    queries_per_photo: Mapping[str, int] = QUERIES_PER_PHOTO,
) -> Report:
    """The headline workloads go first, lightest first, since a peak of memory can't be reset."""
    report: Report = {
        "device": jax.local_devices()[0].device_kind,
        "devices": jax.local_device_count(),
        "cores": os.cpu_count(),
        "jax": jax.__version__,
        "dtype": compute_dtype(config.dtype).name,
        "batch_size": config.train.batch_size,
        "baseline": RELEASE_PRODUCTS if _is_comparable(config) else None,
        "speedup_is_estimate": True,  # The release isn't run here.
    }
    cases = [(name, count) for name, count in queries_per_photo.items() if name in parts]
    if "fewer_queries" in parts:
        cases += [(name, count) for name in ("evaluate", "train") for count in FEWER_QUERIES]
    rows = report["workloads"] = _measure(config, cases, repeats, report["baseline"] or {})
    report["speedup"] = {
        row["work"]: row["speedup"]
        for row in rows
        if row["queries_per_photo"] == queries_per_photo[row["work"]]
    }
    if "pipeline" in parts:
        logger.info("Timing the input pipeline.")
        report["pipeline"] = measure_pipeline(config)
    if "photos" in parts:
        from crec_jax.benchmark.photos import measure_photos

        logger.info("Timing the photos preset beside transformers.")
        report["photos"] = measure_photos(repeats)
    return report


def _measure(
    config: ConfigDict, cases: list[tuple[str, int]], repeats: int, baseline: dict[str, float]
) -> list[dict[str, Any]]:
    if not cases:
        return []
    stopwatch, workloads, rows = Stopwatch(repeats), Workloads(config), []

    def figures(work: Work, release: float | None) -> dict[str, Any]:
        seconds, product, compiling = stopwatch.time(work.call)
        products = seconds.median / product.median
        return {
            "queries_per_second": {
                "median": work.queries / seconds.median,
                "low": work.queries / seconds.high,
                "high": work.queries / seconds.low,
            },
            "product_gflops_per_second": PRODUCT_FLOPS / product.median / 1e9,
            "products_per_query": products / work.queries,
            "speedup": release and release * work.queries / products,
            "gflop_per_query": work.flops / work.queries / 1e9,
            "share_of_product": work.flops / PRODUCT_FLOPS / products,
            "compile_seconds": compiling,
            "peak_bytes": peak_bytes(),
        }

    for name, count in cases:
        logger.info("Timing %s with %d a photo.", name, count)
        if name == "train":
            with workloads.training(count) as work:
                row = figures(work, baseline.get(name))
        else:
            work = workloads.evaluation(count) if name == "evaluate" else workloads.single_query()
            row = figures(work, baseline.get(name))
        rows.append({"work": name, "queries_per_photo": count, **row})
    return rows


def _is_comparable(config: ConfigDict) -> bool:
    """The release was timed on a CPU, in float32, at the paper's size."""
    ours, paper = flat_config(config), flat_config(load_packaged("refcoco"))
    free = ("model.backbone_weights", "model.word_vectors", "model.attention")
    sizes = [key for key in paper if key.startswith("model.") and key not in free]
    is_paper = all(ours[key] == paper[key] for key in (*sizes, "data.image_size", "data.max_words"))
    return is_paper and jax.default_backend() == "cpu" and compute_dtype(config.dtype) == "float32"


def tables(report: Report) -> list[Table]:
    """The report, for the terminal."""
    models = [
        [
            f"{row['work']}, {row['queries_per_photo']} a photo",
            _spread(row["queries_per_second"], 2),
            f"{row['speedup']:.2f}x" if row["speedup"] else "-",
            f"{row['gflop_per_query']:.1f}",
            f"{row['product_gflops_per_second']:.0f}",
            f"{row['share_of_product']:.0%}",
            f"{row['compile_seconds']:.1f}",
            f"{row['peak_bytes'] / 1e9:.1f}",
        ]
        for row in report["workloads"]
    ]
    pipeline = [
        [
            str(row["workers"]),
            _spread(row["photos_per_second"], 0),
            *(f"{size / 1e6:.0f}" for size in row["memory_bytes"].values()),
        ]
        for row in report.get("pipeline", ())
    ]
    photos = report.get("photos", {"seconds": {}})
    rivals = [
        [name, _spread(seconds, 2), f"{photos['ratios'].get(name, 1):.2f}"]
        for name, seconds in photos["seconds"].items()
    ]
    machine = "{devices} x {device}, {cores} cores, {dtype}".format(**report)
    header = ["Work", "Queries/s", "Est. speed-up", "GFLOP/query", "Product GFLOP/s", "Share of it"]
    found = [
        Table(machine, [*header, "Compile s", "Peak GB"], models),
        Table("Input pipeline", ["Workers", "Photos/s", "MB", "MB at 10x the steps"], pipeline),
        Table("The photos preset", ["Work", "Seconds", "Over transformers'"], rivals),
    ]
    return [table for table in found if table.rows]


def _spread(values: dict[str, float], decimals: int) -> str:
    return "{median:.{0}f} ({low:.{0}f} to {high:.{0}f})".format(decimals, **values)
