"""Verifies the files of a quantized PaddleNLP model before it is built."""

from pathlib import Path

from paddlenlp.utils import env

from ...checkpoints.integrity import require_same_settings, verify
from ...checkpoints.manifest import Manifest
from ...errors import QuantizationError
from ...runtime.documents import read_json
from .folders import float_weights_in
from .locate import ModelFiles
from .marks import is_marked


def verify_result(files: ModelFiles, folder: Path, manifest: Manifest) -> None:
    config_path = folder / env.CONFIG_NAME
    others = list(files.companions.values())
    if config_path.is_file():  # a caller may have given a config instead
        config = read_json(config_path)
        if not is_marked(config.get("quantization_config")):
            _refuse_second_model(folder)
        require_same_settings(config_path, config, manifest)
        others.append(config_path)
    verify(folder, manifest, files.weights, others)


def _refuse_second_model(folder: Path) -> None:
    """A float model's `save_pretrained` replaces the config, and leaves our weights, which would be found first."""
    float_weights = float_weights_in(folder)
    if float_weights:
        raise QuantizationError(
            f"{folder} holds two models: a float one ({float_weights[0].name}) was saved over a quantized one. "
            "Save it to a folder of its own, or delete quantization.json and the quantized model*.safetensors."
        )
