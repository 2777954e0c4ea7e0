"""Paddle Inference, which runs Paddle programs in float32, whatever their weights are stored in."""

import contextlib
import os

import numpy as np

from ..errors import QuantizationError
from ..evaluation.metrics import squared_error
from ..graphs.files import GraphFiles, UnfitGraph
from ..graphs.sessions import Feed, LoadedGraph, explaining_bad_input, explaining_failure, inputs_by_name
from ..kernels.threads import thread_count
from ..manifest import EngineName

_PADDLEX_OPTIMIZATION_LEVEL = 3
_ONEDNN_TOLERANCE = 0.01
_WRONG = "computes wrongly"
_ASCII_ONLY = "On Windows it opens only paths in ASCII. Use folders, and a TEMP, whose paths have no other characters."


def load_program(files: GraphFiles, onednn: bool = False, default_config: bool = False) -> LoadedGraph:
    """Loads a program in Paddle Inference as PaddleX sets it up, with oneDNN's kernels or with Paddle's own.

    With `default_config`, it runs as under a new `Config` instead, which is with oneDNN where Paddle has it.
    """
    from paddle import inference

    remedy = "Export the model again."
    if os.name == "nt" and not str(files.program).isascii():
        remedy = _ASCII_ONLY
    with explaining_failure(f"Paddle Inference cannot load {files.program}", remedy):
        config = inference.Config(str(files.program), str(files.parameters))
        config.disable_gpu()
        config.disable_glog_info()
        config.set_cpu_math_library_num_threads(thread_count())
        if not default_config:
            if onednn:
                config.enable_onednn()
            else:
                config.disable_onednn()
            # In the new IR, oneDNN fails on an interpolation's scale, so a legacy program stays in the old one for it.
            config.enable_new_ir(files.format == "pir" or not onednn)
            config.enable_new_executor()
            config.set_optimization_level(_PADDLEX_OPTIMIZATION_LEVEL)
        predictor = inference.create_predictor(config)

    def run(feed: Feed) -> list[np.ndarray]:
        with explaining_bad_input():
            for name, value in inputs_by_name(predictor.get_input_names(), feed).items():
                predictor.get_input_handle(name).copy_from_cpu(value)
            predictor.run()
            return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]

    return run


def _fault_with_default_config(files: GraphFiles, feed: Feed) -> str | None:
    """Says whether a program fails or computes wrongly under Paddle Inference's default settings, if it does."""
    try:
        outputs = load_program(files, default_config=True)(feed)
    except QuantizationError:
        return "fails"
    error = squared_error(load_program(files)(feed), outputs).value ** 0.5
    return _WRONG if error > _ONEDNN_TOLERANCE else None


class PaddleInference:
    """Paddle Inference, which runs Paddle programs in float32, whatever their weights are stored in."""

    name: EngineName = "paddle_static"
    title = "Paddle Inference"

    def load(self, files: GraphFiles) -> LoadedGraph:
        return load_program(files)

    def load_fastest(self, files: GraphFiles, feed: Feed, allows_onednn: bool) -> tuple[str, LoadedGraph]:
        if allows_onednn:
            with contextlib.suppress(QuantizationError):  # oneDNN fails on some programs
                graph = load_program(files, onednn=True)
                graph(feed)
                return f"{self.title} float32, oneDNN", graph
        return f"{self.title} float32", self.load(files)

    def check_default_settings(self, result: GraphFiles, source: GraphFiles, feed: Feed) -> list[str]:
        fault = _fault_with_default_config(result, feed)
        if fault is None:
            return []
        if _fault_with_default_config(source, feed) not in (fault, _WRONG):
            raise UnfitGraph(f"Paddle Inference {fault} on the result, in its default settings", "Use --scheme w8a8.")
        remedy = "Where you make its Config yourself, call config.disable_onednn()."
        return [f"Paddle Inference {fault} on this model with oneDNN, which is its default. {remedy}"]
