"""The tasks whose models we can hold, and how each comes by its model."""

from dataclasses import dataclass

from paddlenlp.taskflow.task import Task
from paddlenlp.taskflow.text_similarity import MATCH_TYPE

from ....errors import QuantizationError


@dataclass(frozen=True)
class TaskTraits:
    """By default a task's model is what one call of `from_pretrained` returns, which quantizes it as it loads.

    Attributes:
        builds_in_float: It wraps or changes what it loaded, so `quantize=` waits for the whole float model.
        takes_folder: A quantized folder can hold its model.
        goes_by_name: It loads the model of its name, whatever `task_path` says.
        has_named_tokenizer: It loads the tokenizer of its name.
    """

    builds_in_float: bool = False
    takes_folder: bool = True
    goes_by_name: bool = False
    has_named_tokenizer: bool = False


_LOADS_ITS_FOLDER = TaskTraits()
_LOADS_BY_NAME = TaskTraits(goes_by_name=True, has_named_tokenizer=True)
_LOADS_A_STATE_DICT = TaskTraits(builds_in_float=True, takes_folder=False)

# By the task's class, or one that it derives from.
_KINDS = {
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
    "TextFeatureExtractionTask": TaskTraits(builds_in_float=True, goes_by_name=True, has_named_tokenizer=True),
    "TextSimilarityTask": TaskTraits(builds_in_float=True, has_named_tokenizer=True),
    "MultimodalFeatureExtractionTask": TaskTraits(builds_in_float=True),
    "GPTask": _LOADS_A_STATE_DICT,
    "CSCTask": _LOADS_A_STATE_DICT,
    "SentaTask": _LOADS_A_STATE_DICT,
    "LacTask": _LOADS_A_STATE_DICT,
}


def is_a(task: Task, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(task).__mro__)


def name_of(task: Task) -> str:
    return f"Taskflow's {task.task} with {task.model}"


def kind_of(task: Task) -> TaskTraits:
    if task.model == "prompt":
        return _LOADS_A_STATE_DICT
    kind = next((kind for class_name, kind in _KINDS.items() if is_a(task, class_name)), None)
    if kind is None:
        raise QuantizationError(f"{name_of(task)} cannot run quantized. Give it a float model, without quantize=.")
    return kind


def traced_method(task: Task) -> str:
    """The method of its model that a task makes a static graph of."""
    if is_a(task, "TextFeatureExtractionTask"):
        return "get_pooled_embedding"
    return MATCH_TYPE.get(task.model, "__call__") if is_a(task, "TextSimilarityTask") else "__call__"
