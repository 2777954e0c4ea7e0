"""Decides, before any work, what happens to each layer."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import paddle

from ..checkpoints.manifest import Manifest
from ..errors import QuantizationError
from ..nn.convolution import is_convolution
from ..nn.family import Family, family_of, is_paddlenlp, why_no_family
from ..nn.layers import head_is_transposed, is_output_head, is_plain
from ..numerics.schemes import Scheme
from ..numerics.spec import LayerSpec
from ..numerics.weight import GraphFormat, WeightFormat
from ..recipe import KV_INT8, Recipe, for_the_record, has_int8_cache, weight_scheme
from .patterns import check_patterns, matches, why_left_out

CONVOLUTION = "convolutions are quantized by ImperativePTQ and prepare_qat"
_TASK_OUTPUTS = ("classifier", "classifier.out_proj", "score", "qa_outputs", "linear")


def _walk(layer: paddle.nn.Layer, name: str, seen: set[int]) -> Iterator[tuple[str, paddle.nn.Layer]]:
    """Every place that holds a layer, also where one layer stands in two."""
    yield name, layer
    if id(layer) not in seen:
        seen.add(id(layer))
        for child_name, child in layer._sub_layers.items():
            if child is not None:
                yield from _walk(child, f"{name}.{child_name}".lstrip("."), seen)


def _matrices(layer: paddle.nn.Layer) -> list[paddle.Tensor]:
    return [each for each in layer._parameters.values() if each is not None and len(each.shape) > 1]


def _spec(
    name: str, layer: paddle.nn.Layer, scheme: Scheme, recipe: Recipe, is_host_model: bool, in_base: bool
) -> LayerSpec | str:
    """The layer's quantization, or the reason for none."""
    kind: Literal["linear", "embedding", "head"]
    if is_plain(layer, paddle.nn.Embedding):
        kind, transposed = "embedding", True
    elif is_output_head(layer):
        kind, transposed = "head", head_is_transposed(layer)
    elif is_plain(layer, paddle.nn.Linear):
        kind, transposed = "linear", False
    elif is_convolution(layer) and not is_host_model:
        return why_left_out([name], recipe) or CONVOLUTION
    else:
        return f"{type(layer).__name__} layers are not supported"
    if reason := why_left_out([name], recipe):
        return reason
    if name.endswith("pooler.dense"):
        return "the model reads this weight directly"
    if is_host_model and name in _TASK_OUTPUTS and not recipe.include:
        return "a task's output layer is tiny, and decides the answer"
    format = scheme.weights if recipe.group_size is None else replace(scheme.weights, group_size=recipe.group_size)
    if kind != "linear" or (is_host_model and not in_base and format.bits < 8):
        format = scheme.table_weights
    bits = next((bits for each, bits in reversed(recipe.bits.items()) if matches(name, each)), format.bits)
    if bits != format.bits:
        format = WeightFormat(8) if bits == 8 else WeightFormat(4, recipe.group_size or 64, symmetric=False)
    if recipe.symmetric:
        format = replace(format, symmetric=True)
    static = recipe.static_activations and kind == "linear" and (in_base or not is_host_model)
    inputs, outputs = layer.weight.shape[::-1] if transposed else layer.weight.shape
    activations: Any = "static" if static else scheme.activations
    return LayerSpec(kind, inputs, outputs, format, activations, transposed, None, scheme.weight_only and not static)


def _tie(choices: dict[str, LayerSpec | str], names: list[str]) -> None:
    """Layers that share a weight are quantized together or not at all."""
    specs = {name: spec for name in names if isinstance(spec := choices[name], LayerSpec)}
    if len(specs) < len(names) or len({spec.transposed for spec in specs.values()}) > 1:
        for name in specs:
            other = next((each for each in names if each not in specs), None) or next(
                each for each in names if each != name
            )
            choices[name] = f"it shares its weight with {other}, which stays in float"
        return
    owner = min(names, key=lambda name: specs[name].kind != "embedding")
    for name in specs.keys() - {owner}:
        choices[name] = replace(specs[name], format=specs[owner].format, tied_to=owner)


def _cache_plan(model: paddle.nn.Layer, family: Family | None, recipe: Recipe) -> dict[str, str]:
    if not has_int8_cache(recipe):
        return {}
    if not (family and family.architecture.causal):
        raise QuantizationError(
            f"{KV_INT8} needs a known decoder, and {why_no_family(model) or 'an encoder has no cache'}. "
            "Drop it from the scheme."
        )
    names = {name: f"{name}.kv_cache" for name in family.attention_names()}
    included = [name for name, cache in names.items() if any(matches(cache, each) for each in recipe.include)] or names
    kind = "static" if recipe.static_kv else "int8"
    return {name: kind for name in included if not any(matches(names[name], each) for each in recipe.exclude)}


def plan(model: paddle.nn.Layer, recipe: Recipe, convolutions: bool = False) -> Manifest:
    """With `convolutions`, the caller takes on the layers whose reason is CONVOLUTION."""
    scheme, family, is_host_model = weight_scheme(recipe), family_of(model), is_paddlenlp(model)
    in_base = set(map(id, model.base_model.sublayers())) if is_host_model else set()
    layers = {name: layer for name, layer in _walk(model, "", set()) if _matrices(layer)}
    caches = [f"{name}.kv_cache" for name in family.attention_names()] if family and has_int8_cache(recipe) else []
    check_patterns([*layers, *caches], recipe)
    if scheme and isinstance(scheme.weights, GraphFormat):
        raise QuantizationError(f"The scheme {scheme.name} is for static models. Use w8a16, w8a8 or w4a16.")
    choices: dict[str, LayerSpec | str] = {
        name: _spec(name, layer, scheme, recipe, is_host_model, id(layer) in in_base)
        if scheme
        else f"{KV_INT8} alone quantizes no weights"
        for name, layer in layers.items()
    }
    sharers: dict[int, list[str]] = {}
    for name, layer in layers.items():
        for matrix in _matrices(layer):
            sharers.setdefault(id(matrix), []).append(name)
    for names in sharers.values():
        _tie(choices, names)
    manifest = Manifest(
        recipe=for_the_record(recipe),
        layers={name: spec for name, spec in choices.items() if isinstance(spec, LayerSpec)},
        float_layers={name: reason for name, reason in choices.items() if isinstance(reason, str)},
        kv_cache=_cache_plan(model, family, recipe),  # type: ignore[arg-type]
    )
    if not (manifest.layers or manifest.kv_cache or (convolutions and CONVOLUTION in choices.values())):
        reason = next(iter(manifest.float_layers.values()), "the model has no weight matrix")
        raise QuantizationError(f"There is nothing to quantize ({reason}). Linear and Embedding layers can be.")
    return manifest


def warn_of_float_layers(manifest: Manifest) -> None:
    if left := manifest.float_layers:
        shown = "; ".join(f"{name} ({reason})" for name, reason in list(left.items())[:8])
        logging.getLogger(__name__).warning(
            "%d layer(s) stay in float: %s%s", len(left), shown, "; ..." if len(left) > 8 else ""
        )
