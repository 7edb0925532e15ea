import json

import pytest
from ml_collections import ConfigDict

from crec_jax.config import flat_config, load_config, with_defaults, with_fine_tuning_defaults
from crec_jax.workdir.migrate import upgrade_run
from input_pipeline.errors import InputError

PRESETS = ["", "scenes_long", "small", "refcoco", "refcoco+", "refcocog", "photos", "lvlm"]
PRESETS += ["pretrained", "pretrained_tuned"]


def stored_config(values):
    return upgrade_run({"format_version": 3, "config": values})["config"]


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_survives_json(preset):
    config = load_config(f"configs/crec.py:{preset}")
    assert flat_config(stored_config(json.loads(config.to_json()))) == flat_config(config)


def test_a_key_that_an_old_workdir_lacks_is_switched_off():
    values = load_config(overrides=["seed=3"]).to_dict()
    del values["loss"]["word_weight"]
    config = stored_config(values)
    assert (config.seed, config.loss.word_weight) == (3, 0.0)


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("train.epochs=(4, 2)", (4.0, 2.0)),
        ("train.epochs=4,0", (4.0, 0.0)),
        ("data.flip=false", False),
        ("optimizer.learning_rate=1", 1.0),
        ("model.word_vectors=a=b.txt", "a=b.txt"),
    ],
)
def test_overrides_take_the_keys_type(override, value):
    assert flat_config(load_config(overrides=[override]))[override.partition("=")[0]] == value


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("num_steps=3", "Did you mean config.train.num_steps"),
        ("train.num_step=3", "Did you mean config.train.num_steps"),
        ("train.num_steps=many", "can't be 'many'"),
        ("train.num_steps=-1", "at least 0"),
        ("train.batch_size=0", "above 0"),
        ("optimizer.learning_rate=nan", "finite"),
        ("model.attention=serial", "choose from"),
        ("family=photos", "configs/crec.py:photos"),
        ("train.epochs=3", "one for each stage"),
    ],
)
def test_a_wrong_override_is_explained(override, message):
    with pytest.raises(InputError, match=message):
        load_config(overrides=[override])


@pytest.mark.parametrize(
    ("spec", "message"), [("nowhere.py", "No config file"), ("configs/crec.py:big", "No preset")]
)
def test_a_wrong_file_or_preset_is_explained(spec, message):
    with pytest.raises(InputError, match=message):
        load_config(spec)


@pytest.mark.parametrize("override", ["width=0", "width=7", "num_candidates=0", "dropout=1"])
def test_the_photos_keys_have_ranges(override):
    with pytest.raises(InputError, match="it must be"):
        load_config("configs/crec.py:photos", [f"photos.{override}"])


def load_file(tmp_path, body, *overrides):
    file = tmp_path / "mine.py"
    file.write_text(f"from ml_collections import ConfigDict\ndef get_config():\n    {body}\n")
    return load_config(str(file), overrides)


@pytest.mark.parametrize(
    ("given", "preset"),
    [
        ({}, ""),
        ({"preset": "small"}, "small"),
        ({"family": "photos"}, "photos"),
        ({"preset": "mine", "family": "lvlm"}, "lvlm"),
    ],
)
def test_a_users_file_is_laid_over_the_defaults(tmp_path, given, preset):
    given = given | {"train": {"num_steps": 7}, "model": {"my_depth": 2}}
    config = load_file(tmp_path, f"return ConfigDict({given})", "seed=5")
    expected = flat_config(load_config(f"configs/crec.py:{preset}", ["seed=5"]))
    assert flat_config(config) == expected | flat_config(given)


def test_a_field_reference_in_a_users_file_follows_an_override(tmp_path):
    body = (
        "c = ConfigDict({'seed': 1}); c.scenes = ConfigDict({'seed': c.get_ref('seed')}); return c"
    )
    assert load_file(tmp_path, body, "seed=5").scenes.seed == 5


def test_filling_in_defaults_leaves_the_callers_config_alone():
    given = ConfigDict({"train": {"num_steps": 7}}).lock()
    assert with_defaults(given).train.batch_size == 128
    assert given.to_dict() == {"train": {"num_steps": 7}}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return {'seed': 1}", "must give a ConfigDict"),
        ("return ConfigDict({'train': 5})", "config.train is 5; expected a ConfigDict"),
        ("return ConfigDict({'train': {'numsteps': 5}})", "Did you mean config.train.num_steps"),
    ],
)
def test_a_faulty_file_is_explained(tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        load_file(tmp_path, body)


def test_fine_tuning_takes_the_parents_ensemble_and_low_learning_rates():
    config = load_config("configs/crec.py:photos")
    parent = load_config("configs/crec.py:photos", ["photos.num_heads=3"])
    assert with_fine_tuning_defaults(config, parent) == config
    config.init_from = "shipped"
    tuned = with_fine_tuning_defaults(config, parent)
    assert (tuned.photos.num_heads, tuned.optimizer.rate_multipliers[0]) == (3, "*=0.03")
    config.optimizer.rate_multipliers = ("*=1",)
    assert with_fine_tuning_defaults(config, parent).optimizer.rate_multipliers == ("*=1",)
