"""A recipe: every choice that shapes a quantized model."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field

from . import plugins
from .algorithms.interface import Algorithm
from .errors import QuantizationError
from .numerics.schemes import Scheme
from .numerics.weight import WeightFormat

KV_INT8 = "kvint8"


def _as_tuple(value: Any) -> Any:
    return (value,) if isinstance(value, str) else () if value is None else value


def _as_bytes(value: Any) -> Any:
    """A bare number counts megabytes, unless it is too large to mean that."""
    if isinstance(value, int | float) or (isinstance(value, str) and re.fullmatch(r"[\d.]+", value.strip())):
        number = float(value)
        return f"{number:f}MB" if number < 1e6 else f"{number:f}B"
    return value


def _without_percent(value: Any) -> Any:
    return value.strip().removesuffix("%") if isinstance(value, str) else value


def _size_text(size: int) -> str:
    return f"{size}B"


_Patterns = Annotated[tuple[str, ...], BeforeValidator(_as_tuple)]
_Size = Annotated[pydantic.ByteSize, BeforeValidator(_as_bytes), pydantic.PlainSerializer(_size_text)]
_Count = Annotated[int, Field(gt=0, le=1 << 20)]


class Recipe(pydantic.BaseModel):
    """The fields are the options of `quantize`, with underscores; docs/reference.md describes them."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    scheme: str = "w8a8"
    algorithm: str = "auto"
    group_size: int | None = None
    symmetric: bool = False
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
    static_activations: bool = False
    static_kv: bool = False
    observer: str = "mse"
    max_drop: Annotated[
        Annotated[float, Field(ge=0, allow_inf_nan=False)] | None, BeforeValidator(_without_percent)
    ] = None
    max_size: _Size | None = None
    memory_budget: _Size = pydantic.ByteSize(512_000_000)
    seed: Annotated[int, Field(ge=0)] = 0

    def __init__(self, scheme: str = "w8a8", **options: Any) -> None:
        try:
            super().__init__(scheme=scheme, **options)
        except pydantic.ValidationError as error:
            raise QuantizationError(describe_invalid(error, "recipe")) from None
        _check(self)


def describe_invalid(error: pydantic.ValidationError, what: str) -> str:
    first = error.errors()[0]
    where = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        return f"The {what} has no option {where!r}. Check its spelling against docs/reference.md."
    return f"The {what} has a bad value for {where!r}: {first['msg']}."


def _check(recipe: Recipe) -> None:
    scheme = weight_scheme(recipe)
    algorithms(recipe)
    plugins.lookup("observers", recipe.observer)
    try:
        WeightFormat(8, -1 if recipe.group_size is None else recipe.group_size)
    except ValueError as error:
        raise QuantizationError(f"Bad group size: {error}.") from None
    if recipe.static_kv and not has_int8_cache(recipe):
        raise QuantizationError(f"Static KV scales need an int8 cache. Use the scheme {recipe.scheme}+{KV_INT8}.")
    if recipe.static_activations and not (scheme and scheme.activations == "int8"):
        raise QuantizationError(
            f"Static activation scales need 8-bit activations, which {recipe.scheme} lacks. Use w8a8."
        )
    if scheme is None and (recipe.algorithm not in ("auto", "rtn") or recipe.bits):
        raise QuantizationError(f"{KV_INT8} alone quantizes no weights. Add a weight scheme, as in w4a16+{KV_INT8}.")


def _chain(text: str) -> list[str]:
    return [part.strip() for part in text.lower().split("+")]


def has_int8_cache(recipe: Recipe) -> bool:
    return KV_INT8 in _chain(recipe.scheme)


def weight_scheme(recipe: Recipe) -> Scheme | None:
    schemes = [plugins.lookup("schemes", name) for name in _chain(recipe.scheme) if name != KV_INT8]
    if len(schemes) > 1:
        raise QuantizationError(
            f"The scheme {recipe.scheme!r} names two weight schemes. Choose one, and add +{KV_INT8} if you like."
        )
    return schemes[0] if schemes else None


def algorithms(recipe: Recipe) -> list[Algorithm]:
    scheme, names = weight_scheme(recipe), _chain(recipe.algorithm)
    if names == ["auto"]:
        names = _chain(scheme.algorithm if scheme else "rtn")
    return [plugins.lookup("algorithms", name) for name in names]


def needs_calibration(recipe: Recipe) -> bool:
    solves = any(algorithm.rescale or algorithm.clip or algorithm.round for algorithm in algorithms(recipe))
    return solves or recipe.static_activations or recipe.static_kv or has_budget(recipe)


def has_budget(recipe: Recipe) -> bool:
    return recipe.max_drop is not None or recipe.max_size is not None


def as_recipe(value: "str | Mapping[str, Any] | Recipe", **changes: Any) -> Recipe:
    if isinstance(value, str):
        value = {"scheme": value}
    if not isinstance(value, Mapping | Recipe):
        raise QuantizationError(f"Expected a scheme such as 'w8a8', a dict or a Recipe, not {value!r}.")
    return Recipe(**{**{str(key).replace("-", "_"): item for key, item in dict(value).items()}, **changes})


def recipe_of_call(scheme: "str | Mapping[str, Any] | Recipe", calib: Any, options: Mapping[str, Any]) -> Recipe:
    """Without a `calib` argument, the recipe keeps its own."""
    return as_recipe(scheme, **options, **({} if calib is None else {"calib": calib}))


def for_the_record(recipe: Recipe) -> dict[str, Any]:
    """The recipe as JSON values, with `auto` spelled out."""
    record = recipe.model_dump(mode="json", exclude={"calib", "eval"})
    for name in ("calib", "eval"):
        data = getattr(recipe, name)
        record[name] = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    scheme = weight_scheme(recipe)
    parts = ([scheme.name] if scheme else []) + ([KV_INT8] if has_int8_cache(recipe) else [])
    return record | {"scheme": "+".join(parts), "algorithm": "+".join(each.name for each in algorithms(recipe))}
