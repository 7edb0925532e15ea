import os
import pathlib

import hypothesis
import pytest

os.environ["NO_GCE_CHECK"] = "true"  # TFDS would otherwise look for Google Cloud.
# The tests' programs are small and run a few times, so compiling is most of their cost.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

ROOT = pathlib.Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared_data():
    """Samples of RefCOCO, which can't be shipped: the photos keep their owners' licences."""
    folder = pathlib.Path(os.environ.get("CREC_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        stop = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
        stop("needs the RefCOCO samples; set CREC_TEST_DATA to their folder")
    return folder


@pytest.fixture(scope="session", autouse=True)
def _cached_compiles():
    from crec_jax import devices

    devices.cache_compiles()


@pytest.fixture(scope="session")
def tiny_workdir(tmp_path_factory):
    """A finished run of `tests.tiny`. Copy it before changing it."""
    from crec_jax.training.loop import train_and_evaluate
    from tests import tiny

    workdir = tmp_path_factory.mktemp("tiny")
    train_and_evaluate(tiny.config(), workdir)
    return workdir
