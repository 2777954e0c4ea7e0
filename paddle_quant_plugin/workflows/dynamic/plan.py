"""Decides, before any work, the format of each layer of a dynamic-graph (eager) model, or why it stays in float."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import paddle
from paddle.nn import Layer

from ...errors import QuantizationError
from ...evaluation.summary import ROOT_LAYER_NAME
from ...manifest import CacheKind, Manifest, installed_versions
from ...nn.convolution import convolution_format, is_convolution, matrix_shape
from ...nn.fused.transformer import NotFusable
from ...nn.layers import is_plain
from ...nn.surgery import is_within, users_instance_method, walk_layers, weight_matrices
from ...nn.vocabulary_head import is_output_head, is_transposed_head
from ...numerics import rotation
from ...numerics.activations import Precision
from ...numerics.schemes import LayerKind, LayerSpec, Scheme
from ...numerics.weight import GraphFormat, WeightFormat
from ...recipe import (
    KV_INT8,
    Recipe,
    check_patterns,
    exclusion_reason,
    has_int8_cache,
    is_auto,
    matches_pattern,
    needs_calibration,
    recipe_record,
)
from .adapter import Adapter
from .auto import starting_scheme

_log = logging.getLogger(__name__)
_DEFAULT_GROUP_SIZE = 64
_MAX_NAMED_LAYERS = 8
_ALWAYS_IN_FLOAT = {
    "pooler.dense": "the model reads this weight directly",  # BERT and ERNIE take their dtype from it
    "relative_attention_bias": "it is tiny, and every block's attention adds it",
}
_SUPPORTED = (paddle.nn.Linear, paddle.nn.Embedding, paddle.nn.Conv2D, paddle.nn.Conv2DTranspose)


@dataclass(frozen=True)
class ConvolutionPolicy:
    """How convolutions are quantized. Their weights get a scale for each output channel.

    If `static` is set, their activations are quantized too, with static scales.
    """

    bits: int
    static: bool


def _why_unsupported(layer: Layer) -> str:
    kind = type(layer)
    base = next((each for each in _SUPPORTED if isinstance(layer, each)), None)
    if base and "weight" not in layer._parameters:
        return "its weight is computed at each call, as weight_norm and spectral_norm do"
    if base:
        return f"{kind.__name__} has a forward of its own, and not {base.__name__}'s"
    is_namesake = kind.__name__ in [each.__name__ for each in _SUPPORTED]
    return f"{f'{kind.__module__}.' * is_namesake}{kind.__name__} layers are not supported"


class _Planner:
    """Gives each layer that is added either a spec or a reason to stay in float."""

    def __init__(
        self,
        adapter: Adapter,
        recipe: Recipe,
        scheme: Scheme,
        convolutions: ConvolutionPolicy | None,
        is_language_model: bool,
    ) -> None:
        self._adapter = adapter
        self._recipe = recipe
        self._scheme = scheme
        self._is_language_model = is_language_model
        # Convolutions default to 8 bits: without training, 4 bits with one scale for each channel lose too much.
        # Their activations get static scales only with calibration, since only data gives the ranges.
        static = scheme.activations == "int8" and not scheme.weight_only and needs_calibration(recipe)
        self._convolutions = convolutions or ConvolutionPolicy(bits=8, static=static)
        self._read_directly = adapter.layers_read_directly()
        self.specs: dict[str, LayerSpec] = {}
        self.float_reasons: dict[str, str] = {}

    def add(self, name: str, layer: Layer) -> None:
        kind = self._kind(layer)
        if users_instance_method(layer, "forward"):
            self.float_reasons[name] = "its forward was replaced"
        elif layer in self._read_directly:
            self.float_reasons[name] = "the model reads this weight directly"
        elif kind is None and any(map(weight_matrices, layer.sublayers())):
            self.float_reasons[name] = "only its own parameters, and not the layers in it"
        elif kind is None and is_convolution(layer):
            self.float_reasons[name] = "convolutions stay in float in this host's models"
        elif kind is None:
            self.float_reasons[name] = _why_unsupported(layer)
        elif reason := self._float_reason(name):
            self.float_reasons[name] = reason
        elif kind == "convolution":
            self.specs[name] = self._convolution_spec(name, layer)
        else:
            self.specs[name] = self._matrix_spec(name, layer, kind, is_transposed_head(layer) or kind == "embedding")

    def _kind(self, layer: Layer) -> LayerKind | None:
        if is_plain(layer, paddle.nn.Embedding):
            return "embedding"
        if is_output_head(layer):
            return "head"
        if is_plain(layer, paddle.nn.Linear):
            return "linear"
        return "convolution" if is_convolution(layer) and not self._adapter.keeps_convolutions else None

    def _float_reason(self, name: str) -> str | None:
        """Returns why a supported layer stays in float, or None if it is to be quantized."""
        by_name = (reason for ending, reason in _ALWAYS_IN_FLOAT.items() if name.endswith(ending))
        reason = exclusion_reason([name], self._recipe) or next(by_name, None)
        if not reason and name in self._adapter.task_layers and not self._recipe.include:
            return "a task's output layer is tiny, and decides the answer"
        return reason

    def _bits(self, name: str, default: int) -> int:
        """Returns the bits of the last pattern in the recipe's `bits` that matches the layer, or else `default`."""
        asked = [bits for pattern, bits in self._recipe.bits.items() if matches_pattern(name, pattern)]
        return asked[-1] if asked else default

    def _convolution_spec(self, name: str, layer: Layer) -> LayerSpec:
        static = self._convolutions.static
        format = convolution_format(layer, self._bits(name, self._convolutions.bits), static)
        inputs, outputs = matrix_shape(layer)
        activations: Precision = "static" if static else "int16"
        return LayerSpec("convolution", inputs, outputs, format, activations, weight_only=not static)

    def _matrix_spec(self, name: str, layer: Layer, kind: LayerKind, transposed: bool) -> LayerSpec:
        """Returns the spec of a linear layer, an embedding or a vocabulary head."""
        in_base = is_within(name, self._adapter.base_path)
        static = self._recipe.static_activations and kind == "linear" and in_base
        inputs, outputs = layer.weight.shape[::-1] if transposed else layer.weight.shape
        is_precise = self._has_vocabulary_outliers(kind, in_base) or self._is_precise_head(kind)
        activations = "int16" if is_precise else self._scheme.activations
        return LayerSpec(
            kind=kind,
            inputs=inputs,
            outputs=outputs,
            format=self._format(name, kind, in_base),
            activations="static" if static else activations,
            transposed=transposed,
            weight_only=self._scheme.weight_only and not static,
            rotated=kind == "linear" and self._rotates(inputs, outputs),
        )

    def _is_precise_head(self, kind: LayerKind) -> bool:
        """Returns whether this is a language model's head that gets 16-bit activations.

        The final hidden states have outliers. The head reads few tokens' states, so more bits cost it little time.
        """
        return self._is_language_model and kind == "head" and (self._scheme.weight_only or is_auto(self._recipe))

    def _rotates(self, inputs: int, outputs: int) -> bool:
        # In an encoder, rotating an input that is wider than the output would make `auto` slower than w8a8.
        is_too_slow = is_auto(self._recipe) and not self._is_language_model and inputs > outputs
        return self._recipe.rotate and inputs >= rotation.WIDTH and not is_too_slow

    def _has_vocabulary_outliers(self, kind: LayerKind, in_base: bool) -> bool:
        """Returns whether this is an embedding or a layer of the head, in a model that has outliers in those layers.

        `in_base` says whether the layer belongs to the base model, as opposed to its task's head.
        """
        return (kind != "linear" or not in_base) and self._adapter.has_outliers_in_vocabulary()

    def _format(self, name: str, kind: LayerKind, in_base: bool) -> WeightFormat:
        """Returns a weight's format: the scheme's, as the recipe's options and the model's outliers change it."""
        recipe = self._recipe
        format = self._scheme.weights
        if recipe.group_size is not None:
            format = replace(format, group_size=recipe.group_size)
        if kind != "linear" or (not in_base and format.bits < 8):
            format = self._scheme.table_weights
        bits = self._bits(name, format.bits)
        if bits == 8 and format.bits != 8:
            format = WeightFormat(8)
        elif bits == 4 and format.bits != 4:
            format = WeightFormat(4, recipe.group_size or _DEFAULT_GROUP_SIZE, symmetric=False)
        amplifies_errors = kind == "linear" and self._adapter.amplifies_errors(name)
        if format == WeightFormat(8) and (amplifies_errors or self._has_vocabulary_outliers(kind, in_base)):
            # Other engines take 8 bits only without zero points.
            format = WeightFormat(8, recipe.group_size or _DEFAULT_GROUP_SIZE, symmetric=recipe.export_to is not None)
        return replace(format, symmetric=True) if recipe.symmetric else format

    def tie(self, sharers: list[str]) -> None:
        """Makes layers that share a weight use one stored copy of it, or else leaves them all in float."""
        planned = [name for name in sharers if name in self.specs]
        in_float = [name for name in sharers if name not in self.specs]
        if in_float or len({self.specs[name].transposed for name in planned}) > 1:
            for name in planned:
                other = next(each for each in in_float + planned if each != name)
                self.float_reasons[name] = f"it shares its weight with {other}, which stays in float"
                del self.specs[name]
            return
        if len(planned) > 1:
            self.specs |= {name: replace(self.specs[name], rotated=False) for name in planned}
        owner = min(planned, key=lambda name: self.specs[name].kind != "embedding")
        for name in planned:
            if name != owner:
                self.specs[name] = replace(self.specs[name], format=self.specs[owner].format, tied_to=owner)


def _group_by_weight(layers: Mapping[str, Layer]) -> list[list[str]]:
    """Returns, for each weight, the names of the layers that have it."""
    by_weight = defaultdict(list)
    for name, layer in layers.items():
        for matrix in weight_matrices(layer):
            by_weight[id(matrix)].append(name)
    return list(by_weight.values())


def _cache_names(adapter: Adapter) -> dict[str, str]:
    """Maps each attention layer to the name by which `include` and `exclude` patterns match its KV cache."""
    try:
        transformer = adapter.transformer()
        if not transformer.table.causal:
            raise NotFusable("an encoder has no cache")
    except NotFusable as reason:
        raise int8_cache_error(str(reason)) from None
    return {attention: f"{attention}.kv_cache" for attention in transformer.attention_names()}


def int8_cache_error(reason: str) -> QuantizationError:
    return QuantizationError(f"{KV_INT8} needs a known decoder, and {reason}. Drop it from the scheme.")


def _plan_caches(caches: Mapping[str, str], recipe: Recipe) -> dict[str, CacheKind]:
    """Returns the KV caches to quantize. An `include` that names no cache is about the weights alone."""

    def named_by(patterns: Collection[str]) -> list[str]:
        return [name for name, cache in caches.items() if any(matches_pattern(cache, pattern) for pattern in patterns)]

    included = named_by(recipe.include) or list(caches)
    excluded = named_by(recipe.exclude)
    kind: CacheKind = "static" if recipe.static_kv else "int8"
    return {name: kind for name in included if name not in excluded}


def plan_layers(
    adapter: Adapter, recipe: Recipe, convolutions: ConvolutionPolicy | None = None, is_language_model: bool = False
) -> Manifest:
    """Returns a manifest that gives every layer with a weight matrix a format, or a reason to stay in float."""
    layers = {name: layer for name, layer in walk_layers(adapter.model) if weight_matrices(layer)}
    caches = _cache_names(adapter) if has_int8_cache(recipe) else {}
    check_patterns([*layers, *caches.values()], recipe)
    manifest = Manifest(
        recipe=recipe_record(recipe), layers={}, kv_cache=_plan_caches(caches, recipe), versions=installed_versions()
    )

    scheme = starting_scheme(recipe)
    if scheme is None:
        manifest.float_layers = dict.fromkeys(layers, f"{KV_INT8} alone quantizes no weights")
    elif isinstance(scheme.weights, GraphFormat):
        raise QuantizationError(f"The scheme {scheme.name} is for static models. Use w8a16, w8a8 or w4a16.")
    else:
        saves_size = is_auto(recipe) or (is_language_model and recipe.max_size is not None)
        if saves_size and recipe.export_to is None and scheme.weights.bits < scheme.table_weights.bits:
            # The embedding and the head start narrow too, and compete with the other layers for more bits. An export
            # would store them in float.
            scheme = replace(scheme, table_weights=replace(scheme.weights, group_size=_DEFAULT_GROUP_SIZE))
        planner = _Planner(adapter, recipe, scheme, convolutions, is_language_model)
        for name, layer in layers.items():
            planner.add(name, layer)
        for sharers in _group_by_weight(layers):
            planner.tie(sharers)
        manifest.layers = planner.specs
        manifest.float_layers = {name: planner.float_reasons[name] for name in layers if name in planner.float_reasons}

    if not (manifest.layers or manifest.kv_cache):
        reason = next(iter(manifest.float_layers.values()), "the model has no weight matrix")
        raise QuantizationError(f"There is nothing to quantize ({reason}). Linear, Embedding and Conv2D layers can be.")
    return manifest


def warn_of_float_layers(manifest: Manifest) -> None:
    reasons = [f"{name or ROOT_LAYER_NAME} ({reason})" for name, reason in manifest.float_layers.items()]
    if reasons:
        more = "; ..." if len(reasons) > _MAX_NAMED_LAYERS else ""
        _log.warning("%d layer(s) stay in float: %s%s", len(reasons), "; ".join(reasons[:_MAX_NAMED_LAYERS]), more)
