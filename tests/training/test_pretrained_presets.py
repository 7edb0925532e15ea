"""The paper's network on OWL-ViT, with a tiny random tower."""

import jax
import numpy as np
import pytest
from PIL import Image

from crec_jax.config import load_config
from crec_jax.diagnostics.suite import Side
from crec_jax.diagnostics.wrappers.grounding import GroundingModel
from crec_jax.models.build import CRecFamily
from crec_jax.predict import Predictor
from crec_jax.predict.loading import TrainedModel
from crec_jax.training.loop import train_and_evaluate
from crec_jax.weights import flatten
from input_pipeline.errors import InputError
from input_pipeline.sources.photos import FilePhoto
from input_pipeline.sources.scenes import make_scene
from input_pipeline.vocabulary import Vocabulary
from tests import tiny
from tests.pretrained.test_owlvit import random_model, reference
from tests.weights import random_variables

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
TOKENS = np.array([[[1, 2, 0]]])
QUERY = {"tokens": TOKENS, "word_mask": TOKENS > 0}


@pytest.fixture(scope="module")
def tower(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("owlvit"), random_model(16)
    model.save_pretrained(folder)
    return folder, model


@pytest.fixture
def configure(tower, tmp_path, monkeypatch):
    monkeypatch.setenv("CREC_CACHE", str(tmp_path / "cache"))
    own = [f"model.backbone_weights={tower[0]}", "model.word_vectors=learned", "model.scales=2"]
    own += ["data.workers=0", "data.max_words=8", "data.holdout=0", "train.num_steps=2"]
    own += ["model.word_width=8"]  # As the tower's.
    return lambda preset, *more: load_config(
        f"configs/crec.py:{preset}", [*tiny.OVERRIDES, *own, *more]
    )


def saved(path, pixels):
    Image.fromarray(pixels).save(path)
    return FilePhoto(str(path), None, str(path))


def family_of(config):
    return CRecFamily(config, Vocabulary("ab"), 8)


def test_cached_or_not_each_cell_starts_from_the_detectors_own_box(tower, configure, tmp_path):
    cached, live = family_of(configure("pretrained")), family_of(configure("pretrained_tuned"))
    photo = saved(tmp_path / "a.png", PIXELS)
    cached.prepare([photo], [])
    features = {name: x[None] for name, x in cached.featurizer.view(photo, None).arrays.items()}
    variables = random_variables(cached.model, features, QUERY)
    assert "backbone" not in variables["params"]
    out = variables["params"]["box_head"]["out"]
    out["kernel"][:, :4], out["bias"][:4] = 0, (0.5, 0.5, 0, 0)
    ours = jax.jit(cached.model.apply)(variables, features, QUERY)
    variables["params"]["backbone"] = live.model.backbone.pretrained()["params"]
    in_step = jax.jit(live.model.apply)(variables, {"image": PIXELS[None]}, QUERY)
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(in_step), strict=True):
        np.testing.assert_allclose(x, y, atol=5e-3)

    boxes = reference(tower[1], PIXELS[None], np.array([[48, 49]]))[0].reshape(4, 4, 4).clip(0, 1)
    area = (boxes[..., 2:] - boxes[..., :2]).prod(-1)
    score = features["objectness"][0, ..., 0] + np.log(area)
    blocks = [np.s_[y : y + 2, x : x + 2] for y in (0, 2) for x in (0, 2)]
    expected = [boxes[block].reshape(4, 4)[score[block].argmax()] for block in blocks]
    np.testing.assert_allclose(ours.boxes[0, 0], 16 * np.array(expected), atol=1e-3)


def test_the_cache_goes_by_content_and_mirrors_without_moving_a_box(configure, tmp_path):
    family = family_of(configure("pretrained"))
    photo = saved(tmp_path / "wide.png", PIXELS[:10])
    family.prepare([photo], [], store=False)
    plain = family.featurizer.view(photo, None)
    assert not (tmp_path / "cache").exists()
    family.prepare([saved(tmp_path / "other.png", PIXELS)], [], store=False)
    with pytest.raises(KeyError):
        family.featurizer.view(photo, None)

    family.prepare([photo], [])
    later, copy = family_of(configure("pretrained")), saved(tmp_path / "copy.png", PIXELS[:10])
    later.detections._encode = None  # It must not be needed.
    later.prepare([copy], [])
    views = [later.featurizer.view(copy, np.random.default_rng(seed)) for seed in range(4)]
    assert {view.frame.mirrored for view in views} == {False, True}
    for arrays, frame in views:
        columns = np.s_[:, :: -1 if frame.mirrored else 1]
        np.testing.assert_array_equal(arrays["embeddings"][columns], plain.arrays["embeddings"])
        expected = plain.arrays["boxes"].clip(0, 1) * (16, 10, 16, 10)
        np.testing.assert_allclose(
            frame.to_photo(16 * arrays["boxes"][columns]), expected, atol=1e-4
        )


def test_a_cached_run_answers_a_new_photo_without_holding_the_tower(configure, tmp_path):
    results = train_and_evaluate(configure("pretrained"), tmp_path / "run")
    assert results["val"]["count"] == 20
    assert not any("backbone" in path for path in TrainedModel.load(tmp_path / "run").weights)
    stored = set((tmp_path / "cache").rglob("*.safetensors"))
    assert len(stored) == 24 + 5
    scene = make_scene("new").load().crop((0, 0, 128, 80))
    [result] = Predictor.load(tmp_path / "run").predict(scene, "red circle")
    assert 0 < result.probability < 1
    assert (np.array(result.best_box) <= (128, 80, 128, 80)).all()
    assert set((tmp_path / "cache").rglob("*.safetensors")) == stored

    trained = TrainedModel.load(tmp_path / "run")
    subject = GroundingModel(trained, trained.family.model)
    side = Side(make_scene("new"), "Is there a red circle?", "no", phrase="red circle")
    subject.prepare([side])
    probe = subject.probe(side, list(subject.answer([side])[0]), "verdict")
    assert [len(layer.regions) for layer in probe.layers] == [16, 4]


@pytest.mark.slow
def test_fine_tuning_moves_the_published_tower_at_its_own_rate(configure, tmp_path):
    config = configure("pretrained_tuned", "scenes.val=0")
    train_and_evaluate(config, tmp_path / "run")
    model = TrainedModel.load(tmp_path / "run")
    published = flatten(
        {"params": {"backbone": model.family.model.backbone.pretrained()["params"]}}
    )
    moved = [abs(model.weights[path] - x).max() for path, x in published.items()]
    # Adam moves a weight by about the rate in each of the two steps.
    rate = 0.005 * config.optimizer.learning_rate
    assert rate / 2 < np.median(moved) <= max(moved) < 3 * rate
    frozen = family_of(configure("pretrained_tuned", "model.freeze_backbone=True")).frozen
    assert frozen == ("backbone/tower",)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.freeze_backbone=False", "need config.model.freeze_backbone=True"),
        ("model.backbone=cspdarknet", "need config.model.backbone=owlvit"),
        ("binding.kind=full", "need config.binding.kind=none"),
        ("model.scales=3", "of 1 or 2"),
        ("model.backbone_weights=", "hub name or folder"),
        ("model.word_width=4", "word vectors as wide as its own"),
        ("data.image_size=12", "a multiple of 8"),
        ("data.image_size=24", "takes 16 at most"),
    ],
)
def test_what_the_backbone_cannot_do_is_refused(configure, override, message):
    with pytest.raises(InputError, match=message):
        _ = CRecFamily.create(configure("pretrained", override), [], None).model
