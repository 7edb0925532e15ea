"""Loading a config file, changing its keys from the command line, and checking the result."""

import copy
import difflib
import math
import pathlib
import re
import runpy
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from input_pipeline.errors import InputError

DEFAULT = "configs/crec.py"

# Keys that came after the first release, with the value that does what a config without them did.
_ADDED = {
    "data.columns": "",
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
_SECTIONS = ("family", "data", "binding", "optimizer", "train")
FIRST_SIGLIP = "google/siglip-base-patch16-224@7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
_FIRST_PHOTOS_PRESET = {
    "data.holdout": 0.06,
    "data.max_words": 15,
    "optimizer.name": "adam",
    "optimizer.learning_rate": 2.5e-3,
    "photos.image_side": 512,
    "photos.num_candidates": 32,
    "photos.num_proposals": 0,
    "photos.siglip": FIRST_SIGLIP,
    "photos.training_words": 1000,
    "train.epochs": (18.0, 1.8),
    "train.min_steps": 0,
}
# The user's own nouns learn at the full rate, and what every query shares hardly moves.
_FINE_TUNING = ("*=0.03", "tuning=4")
_CHOICES = {
    "family": ("grid", "photos", "lvlm"),
    "binding.kind": ("none", "full", "grouped", "chained", "slots_only", "factors_only", "plain"),
    "dtype": ("auto", "float32", "bfloat16"),
    "model.attention": ("paper", "release"),
    "model.fusion": ("parallel", "text_only", "text_first", "attribute_first"),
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

    Outside a checkout, `configs/crec.py` is the file that ships with the package.
    """
    name, _, preset = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
    path = pathlib.Path(name).expanduser()
    if not path.exists() and path == pathlib.Path(DEFAULT):
        path = _packaged_file()
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"No config file {name}; expected a Python file, as in {DEFAULT}:small.")
    config = with_added_keys(_run(path, preset))
    apply_overrides(config, overrides)
    return config


def apply_overrides(config: ConfigDict, overrides: Iterable[str]) -> None:
    """Sets each "key=value", and checks the result."""
    for override in overrides:
        key, _, text = override.partition("=")
        _set(config, key, text)
    check_config(config)


def load_packaged(preset: str) -> ConfigDict:
    """A preset as it ships, whatever the working directory holds."""
    return _run(_packaged_file(), preset)


def stored_config(values: Mapping[str, Any]) -> ConfigDict:
    """A workdir's config. Keys added since it was written keep its behaviour."""
    try:
        config = load_packaged(values["preset"])
    except InputError:  # The preset of a user's own file.
        config = load_packaged("" if values["family"] == "grid" else values["family"])
    with config.unlocked(), config.ignore_type():
        config.update(with_added_keys(ConfigDict(_with_tuples(values))))
    return config


def with_added_keys(config: ConfigDict) -> ConfigDict:
    """A copy with the keys that a config of an earlier release lacks."""
    config = copy.deepcopy(config)
    with config.unlocked():
        for key in lacking_keys(config):
            section, name = key.split(".")
            config[section][name] = _ADDED[key]
    return config


def lacking_keys(config: ConfigDict | Mapping[str, Any]) -> list[str]:
    """The keys that were added after this config was written."""
    flat = flat_config(config)
    return [key for key in _ADDED if key not in flat and key.partition(".")[0] in config]


def following(config: ConfigDict, earlier: ConfigDict | None) -> ConfigDict:
    """The config of a run that resumes `earlier`, or starts from its weights.

    A `photos` head without proposals keeps the preset that it was made with. Any other is
    fine-tuned gently, unless the config has multipliers of its own.
    """
    if not earlier or config.family != "photos" or earlier.family != "photos":
        return config
    config = copy.deepcopy(config)
    now, preset = flat_config(config), flat_config(load_packaged("photos"))
    if {config.photos.siglip, earlier.photos.siglip} == {FIRST_SIGLIP, preset["photos.siglip"]}:
        config.photos.siglip = earlier.photos.siglip  # A head can read no other.
    if config.photos.num_proposals and not earlier.photos.num_proposals:
        unchanged = {key: x for key, x in _FIRST_PHOTOS_PRESET.items() if now[key] == preset[key]}
        config.update_from_flattened_dict(unchanged)
    elif config.init_from and earlier.photos.num_proposals:
        # A config file from before proposals may well start from a head that has them.
        config.photos.num_proposals = config.photos.num_proposals or earlier.photos.num_proposals
        if config.photos.num_heads == 1:
            config.photos.num_heads = earlier.photos.num_heads
        config.optimizer.rate_multipliers = config.optimizer.rate_multipliers or _FINE_TUNING
    return config


def flat_config(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat |= flat_config(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = _with_tuples(value)
    return flat


def check_config(config: ConfigDict) -> None:
    """Refuses values that no run could use."""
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
    """`optimizer.rate_multipliers`, from each part's path to its factor."""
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
    if not isinstance(config, ConfigDict) or any(key not in config for key in _SECTIONS):
        raise InputError(
            f"{path}: get_config() must give a ConfigDict with every key of {DEFAULT}. "
            "Start from a copy of that file."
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


def _with_tuples(value: Any) -> Any:
    """JSON turns tuples into lists."""
    if isinstance(value, Mapping):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(value) if isinstance(value, list) else value
