"""Loads a config file, applies overrides from the command line, and checks the result."""

import contextlib
import copy
import difflib
import math
import pathlib
import re
import runpy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from input_pipeline.errors import InputError

DEFAULT = "configs/crec.py"

# Fine-tuning a `photos` model nearly freezes what every query shares, and trains the vectors of
# the user's own nouns quickly.
_FINE_TUNING_MULTIPLIERS = ("*=0.03", "tuning=4")
# How similar, by difflib's ratio, an unknown name must be to a key to count as a typo of it.
_TYPO_SIMILARITY = 0.85
# Compiled programs take the values of these keys as arguments, so a new value compiles nothing.
_TUNABLE = (
    "seed",
    "optimizer.learning_rate",
    "loss.temperature",
    "loss.counterfactual_weight",
    "loss.contrastive_weight",
    "loss.word_weight",
    "model.alpha_box",
    "model.alpha_counterfactual",
    "binding.invariance_weight",
    "binding.change_weight",
    "binding.margin",
)
_CHOICES = {
    "family": ("grid", "photos", "lvlm"),
    "binding.kind": ("none", "full", "grouped", "chained", "slots_only", "factors_only", "plain"),
    "dtype": ("auto", "float32", "bfloat16"),
    "model.attention": ("paper", "release"),
    "optimizer.schedule": ("steps", "cosine"),
    "train.batch_norm": ("global", "device"),
}
_POSITIVE = [
    "data.image_size",
    "data.max_words",
    "data.min_scale",
    "data.negatives",
    "scenes.pairs",
    "model.backbone_widths",
    "model.scales",
    "model.word_width",
    "model.text_width",
    "model.text_heads",
    "model.width",
    "model.counterfactual_hidden",
    "photos.image_side",
    "photos.num_candidates",
    "photos.num_heads",
    "photos.training_words",
    "photos.width",
    "photos.pair_width",
    "binding.slots",
    "binding.iterations",
    "binding.hidden",
    "binding.width",
    "loss.temperature",
    "optimizer.clip_norm",
    "optimizer.epsilon",
    "train.batch_size",
    "train.queries_per_photo",
    "train.log_every",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "eval.photos_per_device",
    "eval.queries_per_device",
]
_AT_MOST_ONE = [
    "data.min_scale",
    "scenes.anchor_share",
    "model.alpha_box",
    "model.alpha_counterfactual",
    "photos.alpha",
    "optimizer.warmup",
]
_BELOW_ONE = [
    "data.holdout",
    "data.test_share",
    "model.dropout",
    "model.feature_dropout",
    "model.attention_dropout",
    "photos.dropout",
    "photos.word_dropout",
    "optimizer.beta1",
    "optimizer.beta2",
    "optimizer.ema_decay",
]


def load_config(spec: str = DEFAULT, overrides: Iterable[str] = ()) -> ConfigDict:
    """Loads `FILE[:PRESET]` and applies overrides such as "train.num_steps=100".

    Args:
        spec: A Python file that defines `get_config`, and optionally the preset to pass to it.
            Outside a checkout, `configs/crec.py` is the file that ships with the package.
        overrides: New values, each written as "dotted.key=value".

    Returns:
        The complete config. Keys that the file doesn't set have their defaults.

    Raises:
        InputError: The file, the preset or a key is unknown, or a value is out of range.
    """
    config = with_defaults(_run(*_file_and_preset(spec)))
    apply_overrides(config, overrides)
    return config


def apply_overrides(config: ConfigDict, overrides: Iterable[str]) -> None:
    """Changes a config in place, and checks the result.

    Args:
        config: A complete config.
        overrides: New values, each written as "dotted.key=value".

    Raises:
        InputError: A key is unknown, or a value has the wrong type or is out of range.
    """
    for override in overrides:
        key, _, text = override.partition("=")
        _set(config, key, text)
    check_config(config)


def load_sweep(spec: str, sweep: str) -> list[list[str]]:
    """Lists the runs of a sweep.

    Args:
        spec: The config, as for `load_config`.
        sweep: The name of a sweep in that file's `get_sweep`, or one key with its values, as in
            "loss.temperature=0.1,0.2".

    Returns:
        The overrides of each run, in the form that `load_config` takes.

    Raises:
        InputError: The file has no such sweep.
    """
    key, is_inline, values = sweep.removeprefix("config.").partition("=")
    if is_inline:
        return [[f"{key}={value.strip()}"] for value in values.split(",")]
    path, _ = _file_and_preset(spec)
    own, packaged = (runpy.run_path(str(x)).get("get_sweep") for x in (path, _packaged_file()))
    try:
        runs = (own or packaged)(sweep)  # type: ignore[misc]
    except (ValueError, KeyError) as error:
        raise InputError(f"{path}: {error}") from error
    return [[f"{key}={value}" for key, value in run.items()] for run in runs]


def load_packaged(preset: str) -> ConfigDict:
    """Loads a preset as it ships with the package, whatever the working directory holds."""
    return _run(_packaged_file(), preset)


def with_defaults(config: ConfigDict) -> ConfigDict:
    """Lays a config over the defaults, so that it needs only the keys that it changes.

    Args:
        config: Any subset of the keys, and any keys of the user's own.

    Returns:
        A complete copy. The defaults are those of the packaged preset that `config.preset` names,
        or else those of `config.family`.

    Raises:
        InputError: A section is no ConfigDict, or a key looks like a typo of one that is missing.
    """
    config = copy.deepcopy(config)
    _fill(config, _defaults_for(config), "config.")
    return config


def with_fine_tuning_defaults(config: ConfigDict, parent: ConfigDict) -> ConfigDict:
    """Adapts a config that fine-tunes a `photos` model with proposals. Any other is unchanged.

    Args:
        config: The run's config.
        parent: The config of `init_from`, or the stored one of a run that resumes.

    Returns:
        The config with the parent's ensemble size and with low learning rates for the shared
        weights, unless it sets `photos.num_heads` or `optimizer.rate_multipliers` itself.
    """
    is_photos = config.family == parent.family == "photos"
    if not (is_photos and config.init_from and parent.photos.num_proposals):
        return config
    config = copy.deepcopy(config)
    if config.photos.num_heads == 1:
        config.photos.num_heads = parent.photos.num_heads
    if not config.optimizer.rate_multipliers:
        config.optimizer.rate_multipliers = _FINE_TUNING_MULTIPLIERS
    return config


def flat_config(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns every value under its dotted key, with lists as tuples."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat |= flat_config(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = tuple(value) if isinstance(value, list) else value
    return flat


def tunable_values(config: ConfigDict, prefix: str = "") -> dict[str, np.generic]:
    """Returns the values that compiled programs take as arguments, of the keys with a prefix."""
    values = {
        k: x for k, x in flat_config(config).items() if k in _TUNABLE and k.startswith(prefix)
    }
    return {key: np.int32(x) if key == "seed" else np.float32(x) for key, x in values.items()}


def with_values(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy of a config with other values for dotted keys. They may be JAX's tracers."""
    config = copy.deepcopy(config)
    with config.ignore_type():
        config.update_from_flattened_dict(dict(values))
    return config


def check_config(config: ConfigDict) -> None:
    """Raises an InputError that names the first value that no run could use."""
    for key, value in flat_config(config).items():
        if key in _CHOICES and value not in _CHOICES[key]:
            raise InputError(f"config.{key} is {value!r}; choose from {', '.join(_CHOICES[key])}.")
        for number in value if isinstance(value, tuple) else (value,):
            if isinstance(number, int | float) and (expected := _out_of_range(key, number)):
                raise InputError(f"config.{key} is {value}; it must be {expected}.")
    if len(config.train.epochs) != 2 or not any(config.train.epochs):
        raise InputError(
            f"config.train.epochs is {config.train.epochs}; give one for each stage: 40,20."
        )
    if (family := config.family) != "grid" and family not in config:
        raise InputError(
            f"config.family is {family!r}, which needs the keys of its preset: "
            f"use --config={DEFAULT}:{family}."
        )
    if "photos" in config and config.photos.width % 2:
        raise InputError(f"config.photos.width is {config.photos.width}; it must be even.")
    _check_binding(config.binding, family)
    rate_multipliers(config.optimizer)


def rate_multipliers(optimizer: ConfigDict) -> dict[str, float]:
    """Parses `optimizer.rate_multipliers`.

    Args:
        optimizer: The config's `optimizer` section.

    Returns:
        The factor on the learning rate for each part of the model, by that part's path.

    Raises:
        InputError: An item is not "part=factor", or names a part again.
    """
    factors = {}
    for item in optimizer.rate_multipliers:
        part, _, factor = item.partition("=")
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", factor) or part in factors:
            raise InputError(
                f"config.optimizer.rate_multipliers has {item!r}; expected each part once, with a "
                "factor of at least 0: backbone=0.1,text/words=2."
            )
        factors[part] = float(factor)
    return factors


def _defaults_for(config: ConfigDict) -> ConfigDict:
    family = config.get("family")
    with contextlib.suppress(InputError):  # A user's file may have presets of its own.
        if family in (None, (preset := load_packaged(config.get("preset", ""))).family):
            return preset
    return load_packaged(family if family in ("photos", "lvlm") else "")


def _fill(config: ConfigDict, defaults: ConfigDict, prefix: str) -> None:
    """Adds the keys that `config` lacks. Filling it in place keeps its field references."""
    missing = [key for key in defaults if key not in config]
    for key in (key for key in config if key not in defaults):
        if close := difflib.get_close_matches(key, missing, 1, _TYPO_SIMILARITY):
            raise InputError(
                f"Unknown config key {prefix}{key}. Did you mean {prefix}{close[0]}? "
                "If it is a key of your own, set that one too."
            )
    for key, default in defaults.items():
        if key in missing:
            with config.unlocked():
                config[key] = default
        elif isinstance(default, ConfigDict):
            if not isinstance(config[key], ConfigDict):
                raise InputError(f"{prefix}{key} is {config[key]!r}; expected a ConfigDict.")
            _fill(config[key], default, f"{prefix}{key}.")


def _check_binding(binding: ConfigDict, family: str) -> None:
    kind = f"config.binding.kind is {binding.kind!r}"
    if family == "photos" and binding.kind != "none":
        raise InputError(f"{kind}, but the `photos` head has no place for the module; use 'none'.")
    if family == "lvlm" and binding.kind == "none":
        raise InputError(f"{kind}, which leaves a frozen LVLM nothing to train; use 'full'.")
    has_streams = binding.kind in ("full", "grouped", "chained", "factors_only")
    if (binding.invariance_weight or binding.change_weight) and not has_streams:
        raise InputError(
            f"{kind}, but the regularisers need the three streams of 'full', 'grouped', "
            "'chained' or 'factors_only'."
        )


def _out_of_range(key: str, number: float) -> str | None:
    if not math.isfinite(number):
        return "finite"
    if key in _POSITIVE and number <= 0:
        return "above 0"
    if key in _AT_MOST_ONE and number > 1:
        return "at most 1"
    if key in _BELOW_ONE and number >= 1:
        return "below 1"
    if key == "seed" and number >= 2**31:
        return "below 2**31"
    return "at least 0" if number < 0 else None


def _file_and_preset(spec: str) -> tuple[pathlib.Path, str]:
    name, _, preset = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
    path = pathlib.Path(name).expanduser()
    if not path.exists() and path == pathlib.Path(DEFAULT):
        path = _packaged_file()
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"No config file {name}; expected a Python file, as in {DEFAULT}:small.")
    return path, preset


def _packaged_file() -> pathlib.Path:
    installed = pathlib.Path(__file__).parent / DEFAULT
    return installed if installed.exists() else pathlib.Path(__file__).parent.parent / DEFAULT


def _run(path: pathlib.Path, preset: str) -> ConfigDict:
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise InputError(f"{path} defines no get_config(); see {DEFAULT}.")
    try:
        config = get_config(preset) if preset else get_config()
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path}: {error}") from error
    if not isinstance(config, ConfigDict):
        raise InputError(
            f"{path}: get_config() must give a ConfigDict, and gave a {type(config).__name__}. "
            f"Start from a copy of {DEFAULT}."
        )
    return config


def _set(config: ConfigDict, key: str, text: str) -> None:
    flat = flat_config(config)
    if key not in flat:
        last = key.rpartition(".")[2]
        close = [
            known for known in flat if known.endswith(f".{last}")
        ] or difflib.get_close_matches(key, flat, 1)
        hint = f"Did you mean config.{close[0]}?" if close else f"The keys are listed in {DEFAULT}."
        raise InputError(f"Unknown config key config.{key}. {hint}")
    try:
        config.update_from_flattened_dict({key: _parse(text, flat[key])})
    except (ValueError, KeyError) as error:
        raise InputError(
            f"config.{key} can't be {text!r}; expected a value like {flat[key]!r}."
        ) from error


def _parse(text: str, like: Any) -> Any:
    if isinstance(like, tuple):
        items = [item.strip(" '\"") for item in text.strip("()[] ").split(",")]
        return tuple(_parse(item, like[0] if like else "") for item in items if item)
    if isinstance(like, bool):
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    return type(like)(text)
