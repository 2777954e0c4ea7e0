"""What PaddleX's name for a model says about it. It is imported with PaddleX, so it must stay light."""

from ...architectures.ocr import Role

_STATIC = "paddle_static"
_ONNX_RUNTIME = "onnxruntime"
_ROLE_BY_ENDING = {
    "_doc_ori": Role.PAGE_ORIENTATION,
    "_textline_ori": Role.LINE_ORIENTATION,
    "_seal_det": Role.SEAL_DETECTION,
}
_ROLE_BY_TASK = {
    "image_unwarping": Role.UNWARPING,
    "text_detection": Role.TEXT_DETECTION,
    "text_recognition": Role.TEXT_RECOGNITION,
}
_LAYOUT_TASKS = {"object_detection", "layout_analysis"}
_INPUT_BY_TASK = {
    "m_3d_bev_detection": "point clouds",
    "open_vocabulary_detection": "a prompt with each image",
    "open_vocabulary_segmentation": "a prompt with each image",
    "text_to_speech_acoustic": "phonemes",
    "text_to_speech_vocoder": "spectrograms",
    "ts_anomaly_detection": "time series",
    "ts_classification": "time series",
    "ts_forecasting": "time series",
    "video_classification": "videos",
    "video_detection": "videos",
}


def _task_of(name: str) -> str | None:
    """The package of its predictor. None unless PaddleX knows it as a static model."""
    from paddlex.inference.models.bindings import try_get_binding

    binding = try_get_binding(name, _STATIC)
    return binding.predictor.__module__.split(".")[-2] if binding else None


def is_static(name: str) -> bool:
    return _task_of(name) is not None


def role_of(name: str) -> Role:
    by_ending = (role for ending, role in _ROLE_BY_ENDING.items() if name.endswith(ending))
    return next(by_ending, _ROLE_BY_TASK.get(_task_of(name) or "", Role.OTHER))


def can_stand_for(name: str, other: str) -> bool:
    """Whether the two models do the same job."""
    tasks = {_task_of(name), _task_of(other)}
    return role_of(name) is role_of(other) and (len(tasks) == 1 or tasks == _LAYOUT_TASKS)


def input_besides_images(name: str) -> str | None:
    """In words, what the model reads if plain images will not do."""
    return _INPUT_BY_TASK.get(_task_of(name) or "")


def needs_paddle_engine(name: str) -> bool:
    """A model with a runner of its own, as BEVFusion has, loads CUDA operators into Paddle."""
    from paddlex.inference.models.bindings import try_get_binding

    binding = try_get_binding(name, _STATIC)
    return binding is not None and binding.runner_binding is not None


def bind_onnx_runtime(name: str) -> None:
    """PaddleX offers that engine only for models that it ships in ONNX. Every static predictor can run on it."""
    from paddlex.inference.models.bindings import register_predictor_binding_map, try_get_binding

    if is_static(name) and not needs_paddle_engine(name) and try_get_binding(name, _ONNX_RUNTIME) is None:
        register_predictor_binding_map(try_get_binding(name, _STATIC).predictor, {_ONNX_RUNTIME: [name]})


def allows_onednn(name: str) -> bool:
    """Whether PaddleX runs it with oneDNN by default. It bars the models that oneDNN is known to get wrong."""
    from paddlex.inference.models.runners.paddle_static.config.pp_option import get_default_run_mode

    return get_default_run_mode(name, "cpu") != "paddle"
