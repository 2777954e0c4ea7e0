"""Gives one task of PaddleNLP's Taskflow a quantized model, by replacing the methods that build the task's model."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from paddle.nn import Layer
from paddle.static import InputSpec
from paddlenlp.taskflow.task import Task
from paddlenlp.taskflow.text_similarity import MATCH_TYPE
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils import env

from ...context import set_context
from ...errors import QuantizationError
from ...importers.companions import VOCABULARIES, find_companions
from ...importers.tokenizer import safe_tokenizer_copy
from ...kernels.threads import using_threads
from ...nn.state import find_state
from ...nn.tensors import flatten_outputs
from ...recipe import Recipe
from ...result_files import MANIFEST_NAME
from ...runtime.model_folders import needed_files
from ...workflows.dynamic.in_memory import quantize_layer
from .adapter import switch_off


@dataclass(frozen=True)
class _TaskTraits:
    """How a task gets its model. By default it calls `from_pretrained` once, which quantizes the model as it loads.

    Attributes:
        builds_in_float: The task wraps or changes what it loaded, so `quantize=` waits for the whole float model.
        takes_folder: A quantized folder can hold its model.
        loads_by_name: It loads the model that `task.model` names, whatever `task_path` says.
        has_named_tokenizer: It loads the tokenizer that `task.model` names.
    """

    builds_in_float: bool = False
    takes_folder: bool = True
    loads_by_name: bool = False
    has_named_tokenizer: bool = False


_LOADS_ITS_FOLDER = _TaskTraits()
_LOADS_BY_NAME = _TaskTraits(loads_by_name=True, has_named_tokenizer=True)
_LOADS_A_STATE_DICT = _TaskTraits(builds_in_float=True, takes_folder=False)

# The tasks that can run quantized, by the name of their class or of one of its bases.
_TRAITS = {
    "UIETask": _LOADS_ITS_FOLDER,
    "UIESentaTask": _LOADS_ITS_FOLDER,
    "TextClassificationTask": _LOADS_ITS_FOLDER,
    "ZeroShotTextClassificationTask": _LOADS_ITS_FOLDER,
    "SkepTask": _LOADS_ITS_FOLDER,
    "FillMaskTask": _LOADS_ITS_FOLDER,
    "TextSummarizationTask": _LOADS_ITS_FOLDER,
    "QuestionGenerationTask": _LOADS_ITS_FOLDER,
    "DialogueTask": _LOADS_ITS_FOLDER,
    "WordTagTask": _LOADS_ITS_FOLDER,
    "NPTagTask": _LOADS_ITS_FOLDER,
    "UIELLMTask": _LOADS_BY_NAME,
    "ChatGLMTask": _LOADS_BY_NAME,
    "CodeGenerationTask": _LOADS_BY_NAME,
    "SentenceFeatureExtractionTask": _LOADS_BY_NAME,
    "TextFeatureExtractionTask": _TaskTraits(builds_in_float=True, loads_by_name=True, has_named_tokenizer=True),
    "TextSimilarityTask": _TaskTraits(builds_in_float=True, has_named_tokenizer=True),
    "MultimodalFeatureExtractionTask": _TaskTraits(builds_in_float=True),
    "GPTask": _LOADS_A_STATE_DICT,
    "CSCTask": _LOADS_A_STATE_DICT,
    "SentaTask": _LOADS_A_STATE_DICT,
    "LacTask": _LOADS_A_STATE_DICT,
}


class TaskBuilder:
    """The builder of one task's model, tokenizer and predictor. It never writes into the user's `task_path`.

    Args:
        recipe: What `quantize=` asks for, if anything.
        pending_recipe: Where `from_pretrained` looks for a recipe when the task calls it.
    """

    def __init__(self, task: Task, recipe: Recipe | None, pending_recipe: ContextVar[Recipe | None]) -> None:
        self._task = task
        self._recipe = recipe
        self._pending_recipe = pending_recipe
        self._title = f"Taskflow's {task.task} with {task.model}"
        self._class_names = {base.__name__ for base in type(task).__mro__}
        traits = [_TRAITS[name] for name in _TRAITS if name in self._class_names]
        if not traits and task.model != "prompt":
            raise QuantizationError(f"{self._title} cannot run quantized. Give it a float model, without quantize=.")
        self._traits = _LOADS_A_STATE_DICT if task.model == "prompt" else traits[0]

    def install(self, has_quantized_folder: bool) -> None:
        """Replaces the task's methods. Raises if the task cannot run as it was asked to."""
        task = self._task
        if task._custom_model and not task.from_hf_hub:
            self._folder = Path(task._task_path)
            self._check_files()
            task._task_path = os.fspath(self._folder)
            task._check_task_files = self._check_files
            task._construct_tokenizer = self._construct_tokenizer
        if has_quantized_folder and self._recipe:
            raise QuantizationError(
                f"{task._task_path} is already quantized. Leave quantize= out, or give the float model."
            )
        if has_quantized_folder and not self._traits.takes_folder:
            raise QuantizationError(
                f"{self._title} builds its model itself, and takes no quantized folder. Give it the float model, with "
                "quantize=."
            )
        if task.is_static_model:
            raise QuantizationError("is_static_model=True runs a static graph as it is. Leave it out, or quantize=.")
        task._construct_model = self._construct_model
        task._get_inference_model = self._construct_predictor

    def _check_files(self) -> None:
        """Checks the folder's files. Taskflow's own method would download a default for any missing file."""
        if not self._folder.is_dir():
            raise QuantizationError(f"The task_path {self._folder} is no folder. Check the path.")
        needed_files(self._folder, getattr(self._task, "resource_files_names", {}).values())

    def _construct_tokenizer(self, *model: str) -> None:
        """Has the task load its tokenizer from a temporary copy, since PaddleNLP writes into a tokenizer's folder."""
        task = self._task
        folder = self._folder
        files = find_companions(folder)
        if not self._traits.takes_folder or files.keys().isdisjoint(VOCABULARIES):
            if self._traits.takes_folder and not self._traits.has_named_tokenizer:
                raise QuantizationError(f"{folder} has no tokenizer. Save the model's tokenizer into that folder.")
            type(task)._construct_tokenizer(task, *model)
            return

        configs = needed_files(folder, (env.CONFIG_NAME, env.LEGACY_CONFIG_NAME, MANIFEST_NAME))
        with safe_tokenizer_copy(files | configs, folder) as scratch:
            copy = os.fspath(scratch)
            with _temporary_attributes(
                task, _task_path=copy, model=copy if self._traits.has_named_tokenizer else task.model
            ):
                type(task)._construct_tokenizer(task, *[copy for _ in model])

    def _construct_model(self, model: str) -> None:
        """Runs the task's own method, and quantizes the model either while it loads or once it is built."""
        task = self._task
        name = task._task_path if self._traits.loads_by_name and task._custom_model else None
        recipe = None if self._traits.builds_in_float else self._recipe
        with set_context(self._pending_recipe, recipe), _temporary_attributes(task, model=name or task.model):
            type(task)._construct_model(task, name or model)

        for part in _find_pretrained_models(task._model):
            if isinstance(part, PretrainedModel) and not part.can_generate():
                switch_off(part, "use_cache")  # the task would mistake the KV cache for one of the model's outputs
            state = find_state(part)
            if self._traits.builds_in_float and self._recipe:
                quantize_layer(part, self._recipe, self._load_tokenizer(part), inplace=True, is_keyword=True)
            elif self._traits.builds_in_float and state and state.fusion:
                # The task may have set every norm's epsilon. Our kernels honour that, so it must not cause a fallback.
                state.fusion.record_baseline()
        for parameter in task._model.parameters():
            parameter.stop_gradient = True  # several tasks call their model outside no_grad

    def _load_tokenizer(self, part: Layer) -> object:
        """Returns the tokenizer to calibrate this model with. Some tasks would load it only after the model."""
        task = self._task
        if not isinstance(part, PretrainedModel) or "MultimodalFeatureExtractionTask" in self._class_names:
            return None
        if not hasattr(task, "_tokenizer"):
            task._construct_tokenizer(task.model)
        return task._tokenizer

    def _construct_predictor(self) -> None:
        """Builds the task's model, and gives the task a `_Predictor` that runs it eagerly.

        Taskflow's own method would trace the model into a static graph in `task_path`, and rewrite UIE's weights.
        """
        task = self._task
        paddle.disable_static()
        self._construct_model(task.model)
        if "MultimodalFeatureExtractionTask" in self._class_names:  # it has a predictor for each encoder, or else none
            task.is_static_model = False
            return
        task._construct_input_spec()
        traced_method = "__call__"
        if "TextFeatureExtractionTask" in self._class_names:
            traced_method = "get_pooled_embedding"
        elif "TextSimilarityTask" in self._class_names:
            traced_method = MATCH_TYPE.get(task.model, traced_method)
        function = getattr(task._model, traced_method)
        task.predictor = _Predictor(function, task._input_spec, task.kwargs.get("num_threads"))
        task.input_names = task.predictor.get_input_names()
        task.input_handles = task.predictor.inputs
        task.output_handle = task.predictor.outputs
        task._config = paddle.inference.Config()  # NPTag goes on to set an option there
        task._predictor_type = "paddle-inference"


def _find_pretrained_models(model: Layer) -> list[Layer]:
    """Returns the outermost PretrainedModels in a task's model, or the model itself if it has none.

    They are quantized one by one, since only a PretrainedModel can run its blocks on our fused kernels.
    """
    parts: list[Layer] = []
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, PretrainedModel) and not any(layer in part.sublayers() for part in parts):
            parts.append(layer)
    return parts or [model]


@contextlib.contextmanager
def _temporary_attributes(task: Task, **attributes: object) -> Iterator[None]:
    """Gives the task these attributes for the duration of a `with` statement."""
    before = {name: getattr(task, name) for name in attributes}
    vars(task).update(attributes)
    try:
        yield
    finally:
        vars(task).update(before)


class _Handle:
    """A stand-in for an input or output tensor of a Paddle Inference predictor."""

    def __init__(self, array: np.ndarray | None = None) -> None:
        self._array = array

    def copy_from_cpu(self, array: np.ndarray) -> None:
        self._array = array

    def copy_to_cpu(self) -> np.ndarray | None:
        return self._array


class _Predictor:
    """A stand-in for a Paddle Inference predictor. It calls `function` with an argument for each of the `specs`."""

    def __init__(self, function: Callable, specs: Sequence[InputSpec], threads: int | None) -> None:
        self.inputs = [_Handle() for _ in specs]
        self.outputs: list[_Handle] = []
        self._function = function
        self._names = [spec.name for spec in specs]
        self._threads = threads

    def get_input_names(self) -> list[str]:
        return self._names

    def run(self) -> None:
        with contextlib.ExitStack() as undo:
            if not paddle.in_dynamic_mode():  # many tasks turn static-graph mode on around their predictor
                paddle.disable_static(paddle.base.framework._current_expected_place_())
                undo.callback(paddle.enable_static)
            with paddle.no_grad(), using_threads(self._threads):
                output = self._function(*(paddle.to_tensor(handle.copy_to_cpu()) for handle in self.inputs))
                self.outputs[:] = map(_Handle, flatten_outputs(output))
