"""The built-in export formats. Their writers are imported only on use, since `doctor` must work without Paddle."""

from collections.abc import Collection, Mapping
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..errors import QuantizationError
from ..plugin_api import Export, Exporter, LayerView
from ..runtime.extras import require_extra

if TYPE_CHECKING:
    from paddle.nn import Layer

Layers = Mapping[str, LayerView]

GGUF_BLOCK_LENGTH = 32
HUGGING_FACE_FAMILIES = ("llama", "qwen2", "qwen3", "ernie4_5", "mistral", "gemma")
# A block holds 32 weights and their scale, so larger groups would save nothing. llama.cpp reads prompts three times as
# fast in its symmetric 4-bit blocks.
_AS_Q4_0 = {"group_size": GGUF_BLOCK_LENGTH, "symmetric": True}
_STATIC_INT8 = {"scheme": "w8a8", "static_activations": True}


def _write(module: str, function: str, job: Export) -> dict[str, Any]:
    return getattr(import_module(f"{__package__}.{module}"), function)(job)


def _require_language_model(format: str, families: Collection[str], model: "Layer", layers: Layers) -> None:
    from ..workflows.dynamic.adapter import get_adapter

    if get_adapter(model).family not in families or "lm_head" not in model._sub_layers:
        raise QuantizationError(
            f"{format} holds language models of the families {', '.join(families)}, and this is a "
            f"{type(model).__name__}. Another language model runs from its folder, and an encoder or a CNN exports as "
            "onnx, paddle-int8 or paddle."
        )


def _check_for_gguf(model: "Layer", layers: Layers) -> None:
    _require_language_model("gguf", (*HUGGING_FACE_FAMILIES, "gpt"), model, layers)
    require_extra("gguf")
    for name, layer in layers.items():
        if layer.kind == "linear" and (remedy := _fit_to_blocks(name, layer)):
            raise QuantizationError(f"GGUF holds blocks of {GGUF_BLOCK_LENGTH} weights, and {name} has {remedy}.")


def _fit_to_blocks(name: str, layer: LayerView) -> str | None:
    if layer.inputs % GGUF_BLOCK_LENGTH:
        return f"{layer.inputs} inputs. Quantize with --exclude {name.rpartition('.')[2]}"
    if layer.format.group_length(layer.inputs) % GGUF_BLOCK_LENGTH:
        return f"groups of {layer.format.group_size}. Quantize with --group-size {GGUF_BLOCK_LENGTH}"
    return None


def _check_for_graph(model: "Layer", layers: Layers) -> None:
    from ..workflows.dynamic.adapter import get_adapter

    get_adapter(model).input_specs()


def fits_int8_program(layer: LayerView) -> bool:
    """Returns whether a layer has static activations, and one symmetric scale for each channel."""
    is_per_channel = layer.format.group_length(layer.inputs) == layer.inputs
    return layer.activations == "static" and layer.format.symmetric and is_per_channel


def _check_for_int8_program(model: "Layer", layers: Layers) -> None:
    _check_for_graph(model, layers)
    if not any(map(fits_int8_program, layers.values())):
        raise QuantizationError(
            "paddle-int8 needs static activations, and weights with one symmetric scale for each channel. "
            "Quantize with --scheme w8a8 --static-activations, and without --group-size."
        )


def _check_for_onnx(model: "Layer", layers: Layers) -> None:
    from ..workflows.static.graph import require_converter

    _check_for_graph(model, layers)
    require_converter("Export for Paddle instead.")


EXPORTERS = (
    Exporter("paddle", partial(_write, "program", "write_program"), check=_check_for_graph),
    Exporter(
        "paddle-int8", partial(_write, "int8_program", "write_int8_program"), _STATIC_INT8, _check_for_int8_program
    ),
    Exporter("onnx", partial(_write, "onnx_graph", "write_onnx"), {"scheme": "w8a8"}, _check_for_onnx),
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
