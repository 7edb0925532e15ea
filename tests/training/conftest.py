import jax
import pytest

from crec_jax.config import flat_config
from crec_jax.training import tasks

# What a step or a runner is traced from, beside its other arguments.
_TRACED = ("seed", "dtype", "model.", "loss.", "binding.", "optimizer.", "train.batch_norm")
_TRACED += ("eval.",)
_PROGRAMS = {}


@pytest.fixture
def reused_programs(monkeypatch):
    """Runs with the same model and recipe share a traced step and a runner, which saves seconds."""

    def once(make):
        def cached(family, *rest):
            values = [x for x in flat_config(family.config).items() if x[0].startswith(_TRACED)]
            key = (make, *values, *family.vocabulary.words, family.config.data.image_size)
            if key not in _PROGRAMS:
                _PROGRAMS[key] = make(family, *rest)
            return _PROGRAMS[key]

        return cached

    monkeypatch.setattr(tasks, "make_train_step", once(tasks.make_train_step))
    monkeypatch.setattr(tasks.Runner, "for_evaluation", once(tasks.Runner.for_evaluation))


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
