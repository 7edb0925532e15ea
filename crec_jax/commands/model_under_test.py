"""Loads the model under test that `diagnose --model` names."""

import contextlib
import importlib.util
import json
import pathlib
from collections.abc import Collection

import huggingface_hub
from etils import epath

from crec_jax.diagnostics.lvlm.adapter import load_adapter, load_host
from crec_jax.diagnostics.wrappers.flax_lvlm import FlaxLvlm
from crec_jax.diagnostics.wrappers.under_test import ModelUnderTest, TextModelUnderTest
from crec_jax.pretrained import smolvlm
from crec_jax.pretrained.hub import HubModel
from input_pipeline.errors import InputError
from input_pipeline.files import is_remote

_CONFIG = "config.json"


def load_model_under_test(
    name: str, backend: str, dtype: str, max_tokens: int, image_side: int = 0
) -> tuple[ModelUnderTest, Collection[str]]:
    """Loads a model and wraps it for diagnosis.

    Args:
        name: A hub name, a model's folder, a workdir or "shipped".
        backend: "flax", "torch", or "auto" for Flax wherever the model is ported to it.
        dtype: The dtype of matrix products, or "auto".
        max_tokens: The most tokens in an answer.
        image_side: The side of BLIP's images in pixels, or 0 for the model's own.

    Returns:
        The model under test, and the keys of the photos that it is known to be trained on.

    Raises:
        InputError: The model can't be loaded, or can't run on this backend.
    """
    config = {} if name == "shipped" else _read_config(name)
    is_workdir = name == "shipped" or "format_version" in config
    if not is_workdir and (backend == "flax" or (backend == "auto" and _is_ported(name, config))):
        model = load_host(HubModel(_expanded(name)), dtype, image_side)
        return TextModelUnderTest(FlaxLvlm(model), max_tokens), ()
    if image_side:
        raise InputError("--image_side applies to BLIP-VQA in Flax. A workdir keeps its own side.")
    if is_workdir:
        if backend == "torch":
            raise InputError(f"{name} is a workdir, which runs in Flax; leave out --backend.")
        return _load_workdir(name, dtype, max_tokens)
    if importlib.util.find_spec("torch") is None:
        raise InputError(
            f'{name} runs through PyTorch, which is not installed: pip install ".[torch]".'
        )
    from crec_jax.diagnostics.wrappers.torch_lvlm import TorchLvlm

    return TextModelUnderTest(TorchLvlm(_expanded(name), dtype), max_tokens), ()


def _is_ported(name: str, config: dict) -> bool:
    """Whether Flax can run a model. Some of BLIP's checkpoints are in PyTorch's format only."""
    if config.get("architectures") == ["BlipForQuestionAnswering"]:
        with contextlib.suppress(InputError):
            return HubModel(_expanded(name)).file("tokenizer.json").exists()
    return config.get("model_type") == smolvlm.MODEL_TYPE


def _load_workdir(name: str, dtype: str, max_tokens: int) -> tuple[ModelUnderTest, Collection[str]]:
    # These are imported here because a hub model needs none of the training libraries.
    from crec_jax.diagnostics.wrappers.grounding import GroundingModel
    from crec_jax.predict.loading import TrainedModel, read_family
    from crec_jax.workdir.run import Workdir

    workdir = Workdir.named(name)
    trained_on = workdir.read_training_photos() or ()
    if (config := workdir.read_run().config).family != "lvlm":
        config.dtype = "float32"
        trained = TrainedModel.load(name, {"dtype": dtype})
        return GroundingModel(trained, read_family(workdir, config).model), trained_on
    base, adapter = load_adapter(name)
    model = load_host(HubModel(base), dtype, config.lvlm.image_side)
    return TextModelUnderTest(FlaxLvlm(model, adapter), max_tokens), trained_on


def _expanded(name: str) -> str:
    return str(pathlib.Path(name).expanduser()) if name.startswith("~") else name


def _read_config(name: str) -> dict:
    """Reads config.json, whose content tells a workdir from a model of transformers."""
    folder = epath.Path(_expanded(name))
    try:
        if is_remote(name) or folder.exists() or name.startswith(("/", ".", "~")):
            config = json.loads((folder / _CONFIG).read_bytes())
        else:
            config = json.loads(
                pathlib.Path(huggingface_hub.hf_hub_download(name, _CONFIG)).read_bytes()
            )
        return dict(config)
    except (OSError, ValueError, TypeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"Can't load the model {name!r}: {reason}. Expected a workdir, a folder with a "
            f'transformers {_CONFIG}, a name on the Hugging Face hub, or "shipped".'
        ) from error
