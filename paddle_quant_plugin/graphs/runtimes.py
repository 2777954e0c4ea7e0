"""The engines that run static models. Each takes inputs in the order of their names, as PaddleX gives them."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import QuantizationError
from ..kernels.threads import thread_count
from .files import GraphFiles
from .forking import ForkSafeSession

if TYPE_CHECKING:  # they come with extras
    import onnx
    from paddle import inference

Inputs = dict[str, np.ndarray]  # by name, as an engine's own session takes them
Feed = Sequence[np.ndarray]  # in the order of their names, as a Runtime takes them
Runtime = Callable[[Feed], list[np.ndarray]]

_LONGEST_CAUSE = 400
_LOG_ONLY_FATAL_ERRORS = 4
_PADDLEX_OPTIMIZATION_LEVEL = 3


@contextlib.contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # both engines raise types of their own
        cause = " ".join(str(error).split())
        raise QuantizationError(f"{what}: {cause[:_LONGEST_CAUSE]} {remedy}") from None


def _explained_run() -> contextlib.AbstractContextManager[None]:
    return _explained("The model fails on its input", "Give data that it accepts.")


def _by_name(names: list[str], feed: Feed) -> Inputs:
    return {name: np.require(value, requirements="C") for name, value in zip(sorted(names), feed, strict=True)}


def onnx_session(
    model: "Path | onnx.ModelProto", fold_into: Path | None = None, without: Sequence[str] = ()
) -> ForkSafeSession:
    """`fold_into` receives the graph with its constants and batch norms folded. `without` names passes to skip."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    options.log_severity_level = _LOG_ONLY_FATAL_ERRORS
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it takes cores from the next engine
    if fold_into:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(fold_into)
    with _explained("ONNX Runtime cannot load the model", "Use --scheme w8a16 on the Paddle program."):
        content = str(model) if isinstance(model, Path) else model.SerializeToString()
        settings = {"providers": ["CPUExecutionProvider"], "disabled_optimizers": list(without)}
        return ForkSafeSession(partial(onnxruntime.InferenceSession, content, options, **settings))


def onnx_runtime(model: "Path | onnx.ModelProto") -> Runtime:
    """The model in ONNX Runtime, on the CPU."""
    session = onnx_session(model)
    input_names = [each.name for each in session.get_inputs()]
    output_names = [each.name for each in session.get_outputs()]

    def run(feed: Feed) -> list[np.ndarray]:
        with _explained_run():
            inputs = _by_name(input_names, feed)
            outputs = session.run(None, inputs)
            # Some versions hand an input back as a view of memory that they do not keep alive.
            return [inputs.get(name, values) for name, values in zip(output_names, outputs, strict=True)]

    return run


def paddle_runtime(files: GraphFiles, onednn: bool = False) -> Runtime:
    """The program in Paddle Inference as PaddleX sets it up, with oneDNN's kernels or with Paddle's own."""

    def set_up(config: "inference.Config") -> None:
        if onednn:
            config.enable_onednn()
        else:
            config.disable_onednn()
        # In the new IR, oneDNN fails on an interpolation's scale, so a legacy program stays in the old one for it.
        config.enable_new_ir(files.is_pir or not onednn)
        config.enable_new_executor()
        config.set_optimization_level(_PADDLEX_OPTIMIZATION_LEVEL)

    return _paddle_runtime(files, set_up)


def default_paddle_runtime(files: GraphFiles) -> Runtime:
    """The program as a new `Config` runs it, which is with oneDNN where Paddle has it."""
    return _paddle_runtime(files, lambda config: None)


def _remedy_for_loading(program: Path) -> str:
    if os.name == "nt" and not str(program).isascii():
        return "On Windows it opens only paths in ASCII. Use folders, and a TEMP, whose paths have no other characters."
    return "Export the model again."


def _paddle_runtime(files: GraphFiles, set_up: Callable[["inference.Config"], None]) -> Runtime:
    from paddle import inference

    with _explained(f"Paddle Inference cannot load {files.program}", _remedy_for_loading(files.program)):
        config = inference.Config(str(files.program), str(files.parameters))
        config.disable_gpu()
        config.disable_glog_info()
        config.set_cpu_math_library_num_threads(thread_count())
        set_up(config)
        predictor = inference.create_predictor(config)

    def run(feed: Feed) -> list[np.ndarray]:
        with _explained_run():
            for name, value in _by_name(predictor.get_input_names(), feed).items():
                predictor.get_input_handle(name).copy_from_cpu(value)
            predictor.run()
            return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]

    return run


def runtime_of(files: GraphFiles) -> Runtime:
    """The model in the engine that its format is for, with no setting that could fail on it."""
    return onnx_runtime(files.program) if files.is_onnx else paddle_runtime(files, onednn=False)
