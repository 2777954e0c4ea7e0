"""A recipe: every choice that shapes a quantized model, and the patterns by which it selects layers."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field

from . import plugins
from .algorithms.problem import Algorithm
from .errors import QuantizationError
from .numerics.schemes import AUTO, Scheme
from .numerics.weight import PER_CHANNEL, WeightFormat
from .result_files import DATA_FIELDS
from .runtime.checksums import digest_json
from .version import __version__

KV_INT8 = "kvint8"
_MIN_BARE_BYTES = 1e6

_REGEX_PREFIX = "re:"
_NAMES_IN_A_HINT = 3


def to_tuple(value: object) -> object:
    """Turns None or a lone string into a tuple, before pydantic validates a field of a tuple type."""
    if value is None:
        return ()
    if isinstance(value, str):
        return (value,)
    return value


def _add_size_unit(value: object) -> object:
    """Reads a bare number as megabytes, or as bytes if it is a million or more."""
    if isinstance(value, pydantic.ByteSize):  # from another recipe
        return value
    if isinstance(value, int | float) or (isinstance(value, str) and re.fullmatch(r"[\d.]+", value.strip())):
        number = float(value)
        return f"{number:f}MB" if number < _MIN_BARE_BYTES else f"{number:f}B"
    return value


def _strip_percent(value: object) -> object:
    return value.strip().removesuffix("%") if isinstance(value, str) else value


_Patterns = Annotated[tuple[str, ...], BeforeValidator(to_tuple)]
_Size = Annotated[pydantic.ByteSize, BeforeValidator(_add_size_unit), pydantic.PlainSerializer(lambda size: f"{size}B")]
_Count = Annotated[int, Field(gt=0, le=1 << 20)]
_Drop = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Recipe(pydantic.BaseModel):
    """Every choice that shapes a quantized model. It is checked when it is made, and never changes.

    The fields are the options of the command `quantize`, with underscores. A pattern is a glob, a dotted part of a
    layer's name, or a regular expression after `re:`. A size is a string such as "105MB", or a number of megabytes.

    Attributes:
        scheme: The bits of weights and activations: "w8a8", "w8a16", "w4a16" or, for a static-graph model, "w16".
            "auto" gives the smallest result within `max_drop`, or else the most faithful within `max_size`, or else
            the smallest with a negligible loss. "kvint8", alone or after a plus, keeps a decoder's KV cache in int8.
        algorithm: How weights are rounded: "rtn", "awq", "gptq", "smoothquant", or several in order, as "awq+gptq".
            "auto" is the scheme's default.
        group_size: How many inputs share a scale: a multiple of 16, or -1 for all. None is the scheme's default.
        symmetric: Quantizes 4-bit weights without zero points, as CUDA's kernels require.
        rotate: Rotates each linear layer's input and weight, which spreads their outliers.
            A rotated model cannot be exported.
        include: If there are any such patterns, only the layers that match one are quantized.
        exclude: The layers that match one of these patterns stay in float.
        bits: 4 or 8 for the layers that match each pattern. The last match wins.
        calib: The data to calibrate on: a path, a dataset's name, or texts, images or batches in memory.
        calib_samples: How many samples of it to take. None is 16,384 tokens' worth, 64 images or 128 batches.
        calib_seqlen: The most tokens in a calibration sample.
        eval: The held-out data to evaluate the quantized model on, in the same forms as `calib`.
        eval_samples: How many samples of it to take. None is 8,192 tokens' worth for a language model, and else 2,000.
        eval_seqlen: The most tokens in an evaluation sample.
        text_column: The data's column of text, or its two columns for pairs. By default it is detected.
        label_column: The data's column of labels. By default it is detected.
        encoding: The encoding of the data's text files, such as "gbk". By default it is detected.
        static_activations: Gives each linear layer's input one calibrated, static scale in place of dynamic scales.
        static_kv: Gives the int8 KV cache calibrated scales.
        observer: Chooses static scales: "mse", "abs_max", "moving_average", "percentile" or "kl".
        max_drop: The largest loss to accept: percent of perplexity or of output error, or points of the task's own
            measure, such as accuracy, F1 or cosine. Layers get more bits, or stay in float, until the limit is met.
        max_size: The largest size of the weights to accept. Any spare size is spent on giving layers more bits.
        export_to: A format of `export`. Options that are not given, and the scheme "auto", then suit that format.
        memory_budget: How many bytes of calibration activations stay in memory. The rest go to disk.
        seed: Seeds the order of training batches, a convolution's sampled patches, and the random inputs that
            check a model without data.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    scheme: str = "w8a8"
    algorithm: str = "auto"
    group_size: int | None = None
    symmetric: bool = False
    rotate: bool = False
    include: _Patterns = ()
    exclude: _Patterns = ()
    bits: dict[str, Literal[4, 8]] = {}
    calib: Any = None
    calib_samples: _Count | None = None
    calib_seqlen: _Count = 512
    eval: Any = None
    eval_samples: _Count | None = None
    eval_seqlen: _Count = 512
    text_column: _Patterns = ()
    label_column: str | None = None
    encoding: str | None = None
    static_activations: bool = False
    static_kv: bool = False
    observer: str = "mse"
    max_drop: Annotated[_Drop | None, BeforeValidator(_strip_percent)] = None
    max_size: _Size | None = None
    export_to: str | None = None
    memory_budget: _Size = pydantic.ByteSize(512_000_000)
    seed: Annotated[int, Field(ge=0)] = 0

    def __init__(self, scheme: str = "w8a8", **options: Any) -> None:
        try:
            super().__init__(scheme=scheme, **options)
        except pydantic.ValidationError as error:
            raise QuantizationError(describe_invalid(error, "recipe")) from None
        _check(self)


def describe_invalid(error: pydantic.ValidationError, what: str) -> str:
    """Returns a message about the first validation error. `what` names what was checked, such as "recipe"."""
    first = error.errors()[0]
    where = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        return f"The {what} has no option {where!r}. Check its spelling against docs/reference.md."
    return f"The {what} has a bad value for {where!r}: {first['msg']}."


def _check(recipe: Recipe) -> None:
    """Refuses unknown names, and options that contradict each other."""
    scheme = weight_scheme(recipe)
    algorithms(recipe)
    plugins.lookup("observers", recipe.observer)
    try:
        WeightFormat(8, PER_CHANNEL if recipe.group_size is None else recipe.group_size)
    except ValueError as error:
        raise QuantizationError(f"Bad group size: {error}.") from None
    try:
        "".encode(recipe.encoding or "utf-8")  # codecs.lookup would also accept codecs that are not for text
    except LookupError:
        raise QuantizationError(f"Unknown encoding {recipe.encoding!r}. Give one such as utf-8, gbk or big5.") from None

    if recipe.static_kv and not has_int8_cache(recipe):
        raise QuantizationError(f"Static KV scales need an int8 cache. Use the scheme {recipe.scheme}+{KV_INT8}.")
    if recipe.static_activations and not (scheme and scheme.activations == "int8"):
        raise QuantizationError(
            f"Static activation scales need 8-bit activations, which {recipe.scheme} lacks. Use w8a8."
        )
    if recipe.export_to is not None:
        plugins.lookup("exporters", recipe.export_to)
        if recipe.rotate:
            raise QuantizationError(f"The format {recipe.export_to} cannot hold rotated weights. Leave --rotate out.")
    has_weight_options = recipe.algorithm not in ("auto", "rtn") or bool(recipe.bits) or recipe.rotate
    if scheme is None and has_weight_options:
        raise QuantizationError(f"{KV_INT8} alone quantizes no weights. Add a weight scheme, as in w4a16+{KV_INT8}.")


def _split_at_plus(text: str) -> list[str]:
    """Splits a value such as "awq+gptq" into its names."""
    return [part.strip() for part in text.lower().split("+")]


def has_int8_cache(recipe: Recipe) -> bool:
    return KV_INT8 in _split_at_plus(recipe.scheme)


def weight_scheme(recipe: Recipe) -> Scheme | None:
    """Returns the scheme of the weights, or None if only the KV cache is quantized."""
    schemes = [plugins.lookup("schemes", name) for name in _split_at_plus(recipe.scheme) if name != KV_INT8]
    if len(schemes) > 1:
        raise QuantizationError(
            f"The scheme {recipe.scheme!r} names two weight schemes. Choose one, and add +{KV_INT8} if you like."
        )
    return schemes[0] if schemes else None


def algorithms(recipe: Recipe) -> list[Algorithm]:
    """Returns the algorithms in the order in which they run, with `auto` resolved."""
    scheme = weight_scheme(recipe)
    names = _split_at_plus(recipe.algorithm)
    if names == ["auto"]:
        names = _split_at_plus(scheme.algorithm if scheme else "rtn")
    return [plugins.lookup("algorithms", name) for name in names]


def needs_calibration(recipe: Recipe) -> bool:
    """Returns whether the recipe needs data: for its algorithms, for static scales or for a limit on loss or size."""
    solves = any(algorithm.rescale or algorithm.clip or algorithm.round for algorithm in algorithms(recipe))
    return solves or recipe.static_activations or recipe.static_kv or has_budget(recipe)


def is_auto(recipe: Recipe) -> bool:
    return weight_scheme(recipe) is AUTO


def has_loss_limit(recipe: Recipe) -> bool:
    """Returns whether the loss is limited: by `max_drop`, or to negligible by the scheme `auto` without a budget."""
    return recipe.max_drop is not None or (is_auto(recipe) and recipe.max_size is None)


def has_budget(recipe: Recipe) -> bool:
    """Returns whether there is a limit on the loss or on the size."""
    return has_loss_limit(recipe) or recipe.max_size is not None


def make_recipe(value: str | Mapping[str, Any] | Recipe, **changes: object) -> Recipe:
    """Makes a recipe from a scheme's name, a mapping of options or a recipe. `changes` override those options."""
    if isinstance(value, str):
        value = {"scheme": value}
    if not isinstance(value, Mapping | Recipe):
        raise QuantizationError(f"Expected a scheme such as 'w8a8', a dict or a Recipe, not {value!r}.")
    options = {}
    for key, option in dict(value).items():
        if option_name(key) in options:
            raise QuantizationError(f"The recipe gives {option_name(key)!r} twice, in two spellings. Keep one.")
        options[option_name(key)] = option
    options.update(changes)
    if isinstance(options.get("export_to"), str):
        options = {**plugins.lookup("exporters", options["export_to"]).options, **options}
    return Recipe(**options)


def override_recipe(own: Recipe | None, asked: Recipe, chosen: Iterable[str]) -> Recipe:
    """Returns the recipe that a model's files ask for (`own`), with the options named in `chosen` taken from `asked`.

    If the model has no recipe of its own, it returns `asked`.
    """
    return asked if own is None else make_recipe(own, **{name: getattr(asked, name) for name in chosen})


def option_name(key: object) -> str:
    """Returns the field's name for a key, which may have dashes as a flag does."""
    return str(key).replace("-", "_")


def make_recipe_from_arguments(
    scheme: str | Mapping[str, Any] | Recipe, calib: object, options: Mapping[str, object]
) -> Recipe:
    """Makes a recipe from the arguments of a public function.

    If `calib` is None, any calibration data that `scheme` names is kept.
    """
    return make_recipe(scheme, **options) if calib is None else make_recipe(scheme, **options, calib=calib)


def recipe_record(recipe: Recipe) -> dict[str, Any]:
    """Returns the recipe as JSON values, with `auto` and aliases resolved. Data that is in memory becomes None."""
    record = recipe.model_dump(mode="json", exclude=set(DATA_FIELDS))
    for name in DATA_FIELDS:
        data = getattr(recipe, name)
        record[name] = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    scheme = weight_scheme(recipe)
    parts = [scheme.name if scheme else None, KV_INT8 if has_int8_cache(recipe) else None]
    record["scheme"] = "+".join(filter(None, parts))
    record["algorithm"] = "+".join(algorithm.name for algorithm in algorithms(recipe))
    return record


def run_key(recipe: Recipe, facts: object, ignored: Collection[str] = ()) -> str:
    """Returns the key of a cached model or of resume files. Two runs share a key only if they would do the same work.

    Args:
        facts: JSON values that identify the model and the content of the data. The data's paths do not count.
        ignored: The recipe's options that do not bear on the work in question.
    """
    options = {name: value for name, value in recipe_record(recipe).items() if name not in (*DATA_FIELDS, *ignored)}
    return digest_json([__version__, options, facts])


def matches_pattern(name: str, pattern: str) -> bool:
    """Matches a regular expression after `re:`, or a glob for the whole name or for some of its dotted parts."""
    if pattern.startswith(_REGEX_PREFIX):
        try:
            return bool(re.search(pattern.removeprefix(_REGEX_PREFIX), name))
        except re.error as error:
            raise QuantizationError(f"The pattern {pattern!r} is no regular expression: {error}.") from None
    parts = pattern.strip(".")
    return fnmatchcase(name, pattern) or fnmatchcase(f".{name}.", f"*.{parts}.*")


def _matches_any(names: Collection[str], pattern: str) -> bool:
    return any(matches_pattern(name, pattern) for name in names)


def check_patterns(names: Collection[str], recipe: Recipe) -> None:
    """Refuses a pattern that matches none of the layers' `names`."""
    for pattern in (*recipe.include, *recipe.exclude, *recipe.bits):
        if not _matches_any(names, pattern):
            examples = ", ".join(list(names)[:_NAMES_IN_A_HINT])
            raise QuantizationError(f"The pattern {pattern!r} matches no layer. Layers have names such as {examples}.")


def exclusion_reason(names: Sequence[str], recipe: Recipe) -> str | None:
    """Returns why `include` or `exclude` leaves a layer in float, or None. `names` are all the names of that layer."""
    for pattern in recipe.exclude:
        if _matches_any(names, pattern):
            return f"excluded by {pattern!r}"
    if recipe.include and not any(_matches_any(names, pattern) for pattern in recipe.include):
        return "not among the included layers"
    return None


def find_excluded_layers(layers: Mapping[str, Sequence[str]], recipe: Recipe) -> dict[str, str]:
    """Returns the reason for each layer that the patterns leave in float. `layers` maps a layer to all its names."""
    check_patterns(dict.fromkeys(chain.from_iterable(layers.values())), recipe)
    reasons = {layer: exclusion_reason(names, recipe) for layer, names in layers.items()}
    return {layer: reason for layer, reason in reasons.items() if reason}
