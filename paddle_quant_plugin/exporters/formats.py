"""The built-in export formats. Their writers are imported only on use, since `doctor` must work without Paddle."""

from collections.abc import Collection
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..errors import QuantizationError
from ..plugin_api import Export, Exporter
from ..runtime.extras import require_extra

if TYPE_CHECKING:
    from paddle.nn import Layer

HUGGING_FACE_FAMILIES = ("llama", "qwen2", "qwen3", "ernie4_5", "mistral", "gemma")
# A block holds 32 weights and their scale, so larger groups would save nothing. llama.cpp reads prompts three times as
# fast in its symmetric 4-bit blocks.
_AS_Q4_0 = {"group_size": 32, "symmetric": True}
_STATIC_INT8 = {"scheme": "w8a8", "static_activations": True}


def _write(module: str, function: str, job: Export) -> dict[str, Any]:
    return getattr(import_module(f"{__package__}.{module}"), function)(job)


def _require_language_model(format: str, families: Collection[str], model: "Layer") -> None:
    from ..workflows.dynamic.adapter import get_adapter

    if get_adapter(model).family not in families or "lm_head" not in model._sub_layers:
        raise QuantizationError(
            f"{format} holds language models of the families {', '.join(families)}, and this is a "
            f"{type(model).__name__}. Another language model runs from its folder, and an encoder or a CNN exports as "
            "onnx or paddle."
        )


def _check_for_gguf(model: "Layer") -> None:
    _require_language_model("gguf", (*HUGGING_FACE_FAMILIES, "gpt"), model)
    require_extra("gguf")


def _check_for_graph(model: "Layer") -> None:
    from ..workflows.dynamic.adapter import get_adapter

    get_adapter(model).input_specs()


def _require_converter() -> None:
    from ..workflows.static.graph import require_converter

    require_converter("Export for Paddle instead.")


def _check_for_onnx(model: "Layer") -> None:
    _check_for_graph(model)
    _require_converter()


def _write_onnx(job: Export) -> dict[str, Any]:
    _require_converter()
    return _write("onnx_graph", "write_onnx", job)


EXPORTERS = (
    Exporter("paddle", partial(_write, "program", "write_program"), check=_check_for_graph),
    Exporter("paddle-int8", partial(_write, "int8_program", "write_int8_program"), _STATIC_INT8, _check_for_graph),
    Exporter("onnx", _write_onnx, {"scheme": "w8a8"}, _check_for_onnx),
    Exporter("gguf", partial(_write, "llama_cpp.model", "write_gguf"), _AS_Q4_0, _check_for_gguf, (4, 5, 8)),
    Exporter(
        "compressed-tensors",
        partial(_write, "hugging_face", "write_compressed_tensors"),
        check=partial(_require_language_model, "compressed-tensors", HUGGING_FACE_FAMILIES),
    ),
    Exporter(
        "awq",
        partial(_write, "hugging_face", "write_awq"),
        {"scheme": "w4a16"},
        check=partial(_require_language_model, "awq", HUGGING_FACE_FAMILIES),
        bits=(4,),
    ),
    Exporter(
        "paddlenlp",
        partial(_write, "paddlenlp_inference", "write_fused_inference"),
        _STATIC_INT8,
        check=partial(_require_language_model, "paddlenlp", ("llama", "qwen2")),
        bits=(8,),
    ),
)
