import jax
import pytest

from crec_jax.inference import runner as inference
from crec_jax.training import loop, step

_PROGRAMS = {}


@pytest.fixture
def reused_programs(monkeypatch):
    """Runs of the tiny config share one traced step and one runner, which saves seconds in each."""

    def once(make):
        return lambda *args: _PROGRAMS.get(make) or _PROGRAMS.setdefault(make, make(*args))

    monkeypatch.setattr(loop, "make_train_step", once(step.make_train_step))
    monkeypatch.setattr(loop, "Runner", once(inference.Runner))


@pytest.fixture
def compiles():
    """Grows with each program that JAX compiles or loads from its cache."""
    seen = []

    def note(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    jax.jit(lambda x: x)(0)
    assert seen.pop()
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)
