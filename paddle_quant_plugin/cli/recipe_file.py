"""`--recipe`: the options of `quantize` or `qat` as YAML."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

import pydantic
import yaml

from ..datasets.text_files import read_text
from ..errors import QuantizationError
from ..host import Location
from ..recipe import Recipe, as_recipe, describe_invalid, option_name, weight_scheme
from ..runtime.yaml_keys import repeated_option

if TYPE_CHECKING:
    from ..workflows.backend import Job

_MOST_BYTES = 1 << 20
_OTHER_SPELLINGS = {
    "calib_dataset": "calib",
    "w_group_size": "group_size",
    "seqlen": "calib_seqlen",
    "data": "train",
    "max_steps": "steps",
    "lr": "learning_rate",
}
_SCHEME_OF_BITS = {4: "w4a16", 8: "w8a16"}
_PATH_OPTIONS = ("model", "adapter", "calib", "eval", "train")


class RunOptions(pydantic.BaseModel):
    """The options that shape a run, and not the model."""

    model: str | None = None
    work_dir: Path | None = None
    overwrite: bool = False
    no_verify: bool = False
    subfolder: str = ""
    adapter: str | None = None
    source: str = "auto"
    device: str = "auto"
    threads: Annotated[int, pydantic.Field(gt=0, le=1024)] | None = None
    w_bits: int | None = None
    as_json: bool = pydantic.Field(False, alias="json")

    def location(self, model: str) -> Location:
        return Location(model, self.subfolder, self.source, self.adapter)


class TrainingOptions(pydantic.BaseModel):
    """Those that `qat` takes besides."""

    train: str | None = None
    train_samples: Annotated[int, pydantic.Field(ge=1, le=1 << 20)] | None = None
    epochs: Annotated[int, pydantic.Field(ge=1, le=10_000)] = 1
    steps: Annotated[int, pydantic.Field(ge=1, le=10**7)] | None = None
    batch_size: pydantic.PositiveInt = 16
    learning_rate: pydantic.NonNegativeFloat = 2e-5
    distill: bool = True
    save_steps: pydantic.PositiveInt = 50


_RUN_NAMES = (*RunOptions.model_fields, "json")
_TRAINING_SEQLEN = 128
Options = TypeVar("Options", bound=pydantic.BaseModel)


class Choices(NamedTuple):
    """`given` names the recipe's options that were chosen, and are not merely defaults."""

    recipe: Recipe
    run: RunOptions
    given: Collection[str]

    def job(self, work_dir: Path, log: Callable[[], str]) -> "Job":
        from ..workflows.backend import Job

        run = self.run
        return Job(work_dir, run.overwrite, verify=not run.no_verify, device=run.device, log=log, given=self.given)


def combine(path: Path | None, flags: Mapping[str, Any]) -> Choices:
    """Flags that were given win over the file.

    Args:
        path: The recipe file, if there is one.
        flags: A verb's parameters. Those that belong to neither result are the verb's own, and are passed over.
    """
    return _choices(_read(path) | _given_flags(flags))


def combine_for_training(path: Path | None, flags: Mapping[str, Any]) -> tuple[Choices, TrainingOptions]:
    options = {"calib_seqlen": _TRAINING_SEQLEN} | _read(path) | _given_flags(flags)
    training = {name: options.pop(name) for name in TrainingOptions.model_fields if name in options}
    if flags["epochs"] is not None:
        training.pop("steps", None)  # the file's, which would be used instead
    training |= {name: flags[name] for name in TrainingOptions.model_fields if flags[name] is not None}
    return _choices(options), _validated(TrainingOptions, training)


def _validated(kind: type[Options], options: Mapping[str, object]) -> Options:
    try:
        return kind.model_validate(options)
    except pydantic.ValidationError as error:
        raise QuantizationError(describe_invalid(error, "recipe")) from None


def _choices(options: Mapping[str, object]) -> Choices:
    run = _validated(RunOptions, {name: value for name, value in options.items() if name in _RUN_NAMES})
    recipe_options = {name: value for name, value in options.items() if name not in _RUN_NAMES}
    if run.w_bits is None:
        return Choices(as_recipe(recipe_options), run, tuple(recipe_options))
    return Choices(_recipe_with_bits(recipe_options, run.w_bits), run, ("scheme", *recipe_options))


def _recipe_with_bits(options: Mapping[str, object], bits: int) -> Recipe:
    """`--w-bits` chooses the scheme, or must agree with the one that is named."""
    if bits not in _SCHEME_OF_BITS:
        raise QuantizationError(f"--w-bits takes 4 or 8, not {bits}.")
    recipe = as_recipe({"scheme": _SCHEME_OF_BITS[bits], **options})
    scheme = weight_scheme(recipe)
    if scheme is None or scheme.weights is None or scheme.weights.bits != bits:
        raise QuantizationError(f"--w-bits {bits} contradicts the scheme {recipe.scheme}. Give one of them.")
    return recipe


def _given_flags(flags: Mapping[str, Any]) -> dict[str, object]:
    known = {name: value for name, value in flags.items() if name in Recipe.model_fields or name in _RUN_NAMES}
    known["include"] = _split_patterns(known["include"] or ())
    known["exclude"] = _split_patterns(known["exclude"] or ())
    return {name: value for name, value in known.items() if _was_given(value)}


def _was_given(value: object) -> bool:
    """An absent flag is None, False or empty. Zero is a value."""
    return value is not False and value not in (None, [], ())


def _split_patterns(texts: Iterable[str]) -> list[str]:
    """Commas separate globs, but belong to a regular expression."""
    patterns = []
    for text in texts:
        if text.startswith("re:"):
            patterns.append(text)
        else:
            patterns.extend(text.split(","))
    return [pattern.strip() for pattern in patterns]


def _read(path: Path | None) -> dict[str, object]:
    """The file's options under the flags' own names. A path that is not found from here may lie beside the file."""
    if path is None:
        return {}
    options = {_option_name(key): value for key, value in _load_mapping(path).items() if value is not None}
    for name in _PATH_OPTIONS:
        value = options.get(name)
        if isinstance(value, str) and not os.path.exists(value) and os.path.exists(path.parent / value):
            options[name] = str(path.parent / value)
    return options


def _option_name(key: object) -> str:
    name = option_name(key).strip().lower()
    return _OTHER_SPELLINGS.get(name, name)


class _LoaderWithoutAliases(yaml.SafeLoader):
    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        if self.check_event(yaml.AliasEvent):  # a few nested aliases expand to gigabytes
            raise yaml.YAMLError("aliases are not allowed")
        return super().compose_node(parent, index)


def _load_mapping(path: Path) -> dict[object, object]:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is larger than 1 MB")
        text = read_text(path)
        document = yaml.load(text, _LoaderWithoutAliases) or {}
        if not isinstance(document, dict):
            raise ValueError("it is no mapping of options to values")
        repeated = repeated_option(yaml.compose(text, _LoaderWithoutAliases), _option_name)
        if repeated:
            raise ValueError(repeated)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise QuantizationError(f"Cannot read the recipe {path}: {cause}. Fix the file.") from None
    return document
