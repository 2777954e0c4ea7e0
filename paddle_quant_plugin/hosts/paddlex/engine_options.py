"""Sets up the engine that PaddleX runs a quantized folder on. It is imported with PaddleX, so it must stay light."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .catalog import bind_onnx_runtime

PredictorOptions = dict[str, Any]  # the keyword arguments of `create_predictor`

STATIC_PADDLE_ENGINES = (None, "paddle", "paddle_static")  # None is PaddleX's default
_MODE_SETTINGS = ("run_mode", "enable_new_ir")


def for_quantized_folder(name: str, options: PredictorOptions, folder: Path) -> PredictorOptions:
    """The caller's `options`, with the changes without which PaddleX would fail on this folder."""
    if (folder / "inference.onnx").is_file():
        bind_onnx_runtime(name)
        return _for_onnx(options)
    return around_onednn(options, folder)


def _for_onnx(options: PredictorOptions) -> PredictorOptions:
    """A folder that holds only inference.onnx fails unless its engine is named, and that rejects Paddle's settings."""
    from paddlex.inference.models.runners.onnxruntime_runner import ONNXRuntimeRunnerConfig

    from ...kernels.threads import thread_count

    engine = options.get("engine")
    if engine is None and options.get("use_hpip"):  # high-performance inference chooses an engine itself
        return options
    if engine not in (*STATIC_PADDLE_ENGINES, "onnxruntime"):
        return options

    # The settings are either those of one engine, or lie under each engine's name.
    engine_config = dict(options.get("engine_config") or {})
    given = engine_config.get("onnxruntime") or engine_config.get("paddle_static") or engine_config
    accepted = {key: value for key, value in given.items() if key in ONNXRuntimeRunnerConfig.model_fields}
    threads = given.get("cpu_threads")
    if threads:  # paddleocr asks for ten on any machine
        accepted.setdefault("intra_op_num_threads", min(threads, thread_count()))
    return options | {"engine": "onnxruntime", "engine_config": accepted}


def around_onednn(options: PredictorOptions, folder: Path) -> PredictorOptions:
    """PaddleX's default CPU mode, oneDNN in the new IR, fails on any interpolation in Paddle 3.3."""
    program = _program_in(folder)
    if program is None or not _is_default_cpu_mode(options):
        return options
    if b"_interp" not in program.read_bytes():  # as in the operators `nearest_interp` and `bilinear_interp`
        return options
    # A .json program exists in the new IR alone, so it must do without oneDNN.
    mode = {"run_mode": "paddle"} if program.suffix == ".json" else {"enable_new_ir": False}
    return options | {"engine_config": _paddle_settings(options) | mode}


def _paddle_settings(options: PredictorOptions) -> dict[str, Any]:
    """They are either the whole `engine_config`, or lie under the engine's name there."""
    from paddlex.inference.models.engines import InferenceEngine

    engine_config = dict(options.get("engine_config") or {})
    is_by_engine = not engine_config.keys().isdisjoint(InferenceEngine.all())
    return dict(engine_config.get("paddle_static", {})) if is_by_engine else engine_config


def _program_in(folder: Path) -> Path | None:
    for name in ("inference.json", "inference.pdmodel"):
        if (folder / name).is_file():
            return folder / name
    return None


def _is_default_cpu_mode(options: PredictorOptions) -> bool:
    from paddlex.utils.device import get_default_device

    if options.get("engine") not in STATIC_PADDLE_ENGINES:
        return False
    if options.get("pp_option") or options.get("use_hpip"):
        return False
    if any(key in _paddle_settings(options) for key in _MODE_SETTINGS):  # paddleocr always passes the other settings
        return False
    device = options.get("device") or get_default_device()
    return device.startswith("cpu")
