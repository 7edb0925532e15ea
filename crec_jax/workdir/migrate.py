"""Opens the configs and the optimizer states that earlier releases stored.

Format 1 is that of version 0.1. Format 2 stores the optimizer's own state, and hashes of the
vocabulary and of all training photos together. Format 3 lists each training photo by its content,
and records the code that trained the model, and whether it was trained on false queries.

A run that resumes gets its earlier rows from `crec_jax.data.read_dataset`. The `photos` head of
version 0.1 is another network, and is in `crec_jax.photos.version_0_1`.
"""

import copy
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from crec_jax.config import flat_config, load_packaged, with_defaults

logger = logging.getLogger(__name__)

# A run that began before a key existed reads it as switched off: as 0, False or empty. If the code
# did something else before the key came, that value belongs in this table.
_ADDED_KEYS = {
    "data.columns": "",
    "data.test_share": 0.0,
    "model.backbone": "cspdarknet",
    "model.attention_dropout": 0.0,
    "model.cache_features": False,
    "model.detector_evidence": False,
    "model.feature_dropout": 0.0,
    "model.word_evidence": False,
    "model.word_head": False,
    "scenes.anchor_share": 0.0,
    "optimizer.rate_multipliers": (),
    "photos.num_heads": 1,
    "photos.num_proposals": 0,
    "photos.training_words": 1000,
    "train.batch_norm": "global",
    "train.min_steps": 0,
}
# An earlier run takes today's value of these keys, since they don't affect its weights.
_ADDED_MODELS = ("photos.verifier", "photos.reader")
_SIGLIP_0_1 = "google/siglip-base-patch16-224@7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
# Where the `photos` preset of version 0.1 differs from today's.
_PHOTOS_PRESET_0_1 = {
    "data.holdout": 0.06,
    "data.max_words": 15,
    "optimizer.name": "adam",
    "optimizer.learning_rate": 2.5e-3,
    "photos.image_side": 512,
    "photos.num_candidates": 32,
    "photos.num_proposals": 0,
    "photos.siglip": _SIGLIP_0_1,
    "photos.training_words": 1000,
    "train.epochs": (18.0, 1.8),
    "train.min_steps": 0,
}
# Version 0.1's Muon had no bias correction, and optax's correction vanishes at such a step count.
_COUNT_WITHOUT_BIAS_CORRECTION = 2**30


def upgrade_run(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Brings the content of a `config.json` to today's format.

    Args:
        stored: The parsed file, of any format up to today's.

    Returns:
        The fields of `Run` that the file holds or implies. The config has every key of today's,
        with values that keep the run's behaviour.
    """
    fields = {name: value for name, value in stored.items() if name != "format_version"}
    config = ConfigDict(_with_tuples(stored["config"]))
    written = flat_config(config)
    fields["config"] = config = with_defaults(config).lock()
    added = {key: x for key, x in flat_config(config).items() if key not in written}
    config.update_from_flattened_dict(
        {
            key: _ADDED_KEYS.get(key, type(x)())
            for key, x in added.items()
            if key not in _ADDED_MODELS
        }
    )
    predates = [*stored.get("predates", ()), *added]
    if stored["format_version"] < 3:
        predates += _keys_that_a_config_file_lacked(config)
        fields.setdefault("has_false_queries", config.train.counterfactuals)
        fields.setdefault("parent_can_reject", _parent_could_reject(stored))
    return fields | {"predates": tuple(sorted(set(predates)))}


def keep_photos_preset(config: ConfigDict, earlier: ConfigDict) -> ConfigDict:
    """Lets today's `photos` preset resume, or start from, a model of an earlier preset.

    A head without proposals is another network than today's, and a head can read only the SigLIP
    that it was trained on. Values that the user has changed are left alone.

    Args:
        config: The config of the run that is about to start.
        earlier: The stored config of the run that resumes, or of `config.init_from`.

    Returns:
        The config, with the values of the preset that `earlier` was made with.
    """
    if config.family != "photos" or earlier.family != "photos":
        return config
    config = copy.deepcopy(config)
    now, before, preset = map(flat_config, (config, earlier, load_packaged("photos")))
    if config.photos.num_proposals and not earlier.photos.num_proposals:
        config.update_from_flattened_dict(
            {k: x for k, x in _PHOTOS_PRESET_0_1.items() if now[k] == preset[k] != before[k]}
        )
    if {now["photos.siglip"], before["photos.siglip"]} == {_SIGLIP_0_1, preset["photos.siglip"]}:
        config.photos.siglip = earlier.photos.siglip
    return config


def keep_predated_keys(config: ConfigDict, stored: ConfigDict, keys: list[str]) -> ConfigDict:
    """Lets a run resume although today's defaults set keys that it began without.

    Args:
        config: The config that the user gave.
        stored: The config of the run that resumes.
        keys: The dotted keys that the run began without.

    Returns:
        A copy of `config` with the stored values for those keys.
    """
    config, now, before = copy.deepcopy(config), flat_config(config), flat_config(stored)
    for key in keys:
        if now.get(key, before[key]) != before[key]:
            logger.warning("This run began before config.%s, and keeps %r.", key, before[key])
            config.update_from_flattened_dict({key: before[key]})
    return config


def optimizer_state_of_format_1(
    arrays: Mapping[str, Any], initial: Any, pack: Callable[[Any], Mapping[str, Any]]
) -> Any:
    """Converts format 1's two Adam moments for each weight into optax's state.

    Args:
        arrays: The checkpoint's arrays. Muon's momentum is stored as the first moment.
        initial: The optimizer's initial state, which gives the structure.
        pack: Packs a value for each weight into the arrays that the optimizer works on.

    Returns:
        The state from which the optimizer takes the steps that version 0.1 would have taken.
    """
    import optax  # Opening a workdir to predict shouldn't wait for this import.

    def moment(name: str, like: Any) -> Any:
        packed = pack(arrays[name])
        return jax.tree.map_with_path(lambda path, _: packed[path[0].key], like)

    def fill(part: Any) -> Any:
        if isinstance(part, optax.ScaleByAdamState):
            part = part._replace(count=arrays["step"], nu=moment("second_moment", part.nu))
        else:
            part = part._replace(count=np.int32(_COUNT_WITHOUT_BIAS_CORRECTION))
        return part._replace(mu=moment("first_moment", part.mu))

    kinds = optax.ScaleByAdamState | optax.contrib.MuonState
    return jax.tree.map(fill, initial, is_leaf=lambda part: isinstance(part, kinds))


def _keys_that_a_config_file_lacked(config: ConfigDict) -> list[str]:
    """Finds the keys that a format 2 run may owe to a user's config file from version 0.1.

    Such a file was filled in with `_ADDED_KEYS` then, and is filled in with today's defaults now.
    """
    stored = flat_config(config)
    today = flat_config(with_defaults(ConfigDict({k: config[k] for k in ("preset", "family")})))
    return [key for key, x in _ADDED_KEYS.items() if stored.get(key) == x != today.get(key, x)]


def _parent_could_reject(stored: Mapping[str, Any]) -> bool:
    """Infers it from the inherited calibration, which is fitted only on held-out false queries.

    A parent that had false queries but no holdout leaves no trace, and counts as unable.
    """
    calibration = stored.get("calibration", {})
    is_fitted = (calibration.get("scale", 1), calibration.get("shift", 0)) != (1, 0)
    return is_fitted or stored["config"]["init_from"] == "shipped"


def _with_tuples(value: Any) -> Any:
    """Restores the tuples that JSON stored as lists."""
    if isinstance(value, Mapping):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(value) if isinstance(value, list) else value
