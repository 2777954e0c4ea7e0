"""Gives one task a quantized model, by replacing the methods with which it builds its own."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import paddle
from paddle.nn import Layer
from paddlenlp.taskflow.task import Task
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils import env

from ....context import set_context
from ....errors import QuantizationError
from ....importers import companions
from ....importers.paddlenlp_tokenizer import copy_for_host
from ....nn.state import find_state
from ....recipe import Recipe, as_recipe
from ....result_files import MANIFEST_NAME
from ....runtime.model_folders import needed_files
from ....workflows.dynamic.in_memory import quantize
from ..loading import recipe_of_task
from ..skeleton import switch_off
from .predictor import Predictor
from .tasks import is_a, kind_of, name_of, traced_method


def take_over(task: Task, wanted: object, has_quantized_folder: bool) -> None:
    """`wanted` is the value of `quantize=`."""
    recipe = None if wanted in (None, False) else as_recipe(wanted)  # type: ignore[arg-type]
    builder = _Builder(task, recipe)
    if has_quantized_folder and recipe:
        raise QuantizationError(
            f"{task._task_path} is already quantized. Leave quantize= out, or give the float model."
        )
    if has_quantized_folder and not builder.kind.takes_folder:
        raise QuantizationError(
            f"{name_of(task)} builds its model itself, and takes no quantized folder. Give it the float model, with "
            "quantize=."
        )
    if task.is_static_model:
        raise QuantizationError("is_static_model=True runs a static graph as it is. Leave it out, or quantize=.")

    task._construct_model = builder.construct_model
    task._get_inference_model = builder.construct_predictor
    if builder.folder:
        task._check_task_files = builder.check_files
        task._construct_tokenizer = builder.construct_tokenizer


class _Builder:
    """`folder` is the user's own `task_path`. Nothing is ever written into it."""

    def __init__(self, task: Task, recipe: Recipe | None) -> None:
        self.kind = kind_of(task)
        self.folder = Path(task._task_path) if task._custom_model and not task.from_hf_hub else None
        self._task = task
        self._recipe = recipe
        if self.folder:
            self.check_files()
            task._task_path = os.fspath(self.folder)

    def check_files(self) -> None:
        """The host would download its default for each file that the folder lacks, the weights too."""
        assert self.folder
        if not self.folder.is_dir():
            raise QuantizationError(f"The task_path {self.folder} is no folder. Check the path.")
        needed_files(self.folder, getattr(self._task, "resource_files_names", {}).values())

    def construct_tokenizer(self, *model: str) -> None:
        """From a copy of the folder's small files, since the host writes into the folder that it loads from."""
        task = self._task
        assert self.folder
        files = companions.in_folder(self.folder)
        if not self.kind.takes_folder or files.keys().isdisjoint(companions.VOCABULARIES):
            if self.kind.takes_folder and not self.kind.has_named_tokenizer:
                raise QuantizationError(f"{self.folder} has no tokenizer. Save the model's tokenizer into that folder.")
            type(task)._construct_tokenizer(task, *model)
            return

        configs = needed_files(self.folder, (env.CONFIG_NAME, env.LEGACY_CONFIG_NAME, MANIFEST_NAME))
        with copy_for_host(files | configs, self.folder) as scratch:
            copy = os.fspath(scratch)
            with _setting(task, _task_path=copy, model=copy if self.kind.has_named_tokenizer else task.model):
                type(task)._construct_tokenizer(task, *[copy for _ in model])

    def construct_model(self, model: str) -> None:
        task = self._task
        name = task._task_path if self.kind.goes_by_name and task._custom_model else None
        recipe = None if self.kind.builds_in_float else self._recipe
        with set_context(recipe_of_task, recipe), _setting(task, model=name or task.model):
            type(task)._construct_model(task, name or model)

        for part in _parts(task._model):
            if isinstance(part, PretrainedModel) and not part.can_generate():
                switch_off(part, "use_cache")  # a task takes the whole output for its own
            if self.kind.builds_in_float:
                self._finish(part)
        for parameter in task._model.parameters():
            parameter.stop_gradient = True  # several tasks call their model outside no_grad

    def _finish(self, part: Layer) -> None:
        if self._recipe:
            quantize(part, self._recipe, tokenizer=self._tokenizer_for(part), inplace=True)
            return
        state = find_state(part)
        if state and state.fusion:
            state.fusion.take_as_original()  # the task may have set every norm's epsilon, which the kernels take

    def _tokenizer_for(self, part: Layer) -> object:
        """Some tasks load theirs only after the model."""
        task = self._task
        if not isinstance(part, PretrainedModel) or is_a(task, "MultimodalFeatureExtractionTask"):
            return None
        if not hasattr(task, "_tokenizer"):
            task._construct_tokenizer(task.model)
        return task._tokenizer

    def construct_predictor(self) -> None:
        """The host would trace the model into `task_path`, and for UIE rewrite its weights."""
        task = self._task
        paddle.disable_static()
        self.construct_model(task.model)
        if is_a(task, "MultimodalFeatureExtractionTask"):  # it has a predictor for each tower, or else none
            task.is_static_model = False
            return
        task._construct_input_spec()
        function = getattr(task._model, traced_method(task))
        task.predictor = Predictor(function, task._input_spec, task.kwargs.get("num_threads"))
        task.input_names = task.predictor.get_input_names()
        task.input_handles = task.predictor.inputs
        task.output_handle = task.predictor.outputs
        task._config = paddle.inference.Config()  # NPTag goes on to set an option there
        task._predictor_type = "paddle-inference"


def _parts(model: Layer) -> list[Layer]:
    """The host's own models in a task's wrapper, which have tables and so a fused path. Else the whole of it."""
    parts: list[Layer] = []
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, PretrainedModel) and not any(layer in part.sublayers() for part in parts):
            parts.append(layer)
    return parts or [model]


@contextlib.contextmanager
def _setting(task: Task, **attributes: object) -> Iterator[None]:
    before = {name: getattr(task, name) for name in attributes}
    vars(task).update(attributes)
    try:
        yield
    finally:
        vars(task).update(before)
