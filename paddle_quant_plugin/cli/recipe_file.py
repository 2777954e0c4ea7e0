"""Merges the flags of `quantize` or `qat` with the YAML file that `--recipe` names."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import pydantic
import yaml

from ..datasets.files import read_text
from ..errors import QuantizationError
from ..plugin_api import Location
from ..recipe import Recipe, describe_invalid, make_recipe, option_name, weight_scheme
from ..runtime.yaml_keys import describe_repeated_option
from .options import RunOptions, TrainingOptions

if TYPE_CHECKING:
    from ..workflows.backend import Job

Options = TypeVar("Options")

_MAX_BYTES = 1 << 20
_ALIASES = {
    "calib_dataset": "calib",
    "w_group_size": "group_size",
    "seqlen": "calib_seqlen",
    "data": "train",
    "max_steps": "steps",
    "lr": "learning_rate",
}
_SCHEME_BY_BITS = {4: "w4a16", 8: "w8a16"}
_PATH_OPTIONS = ("model", "adapter", "calib", "eval", "train")


class Choices(NamedTuple):
    """The merged options of a command. `given` names the recipe's options that were set, and not left at defaults."""

    recipe: Recipe
    run: RunOptions
    given: Collection[str]

    def location(self) -> Location:
        """Returns where to find the model."""
        return Location(str(self.run.model), self.run.subfolder, self.run.source, self.run.adapter)

    def job(self, work_dir: Path, log: Callable[[], str]) -> "Job":
        """Returns the settings of the quantization job: its folder, its device and whether to evaluate."""
        from ..workflows.backend import Job

        run = self.run
        return Job(work_dir, run.overwrite, verify=not run.no_verify, device=run.device, log=log, given=self.given)


def merge_options(path: Path | None, flags: Mapping[str, Any]) -> Choices:
    """Merges the flags of `quantize` with the recipe file, if there is one. A flag that was given wins."""
    return _parse_choices(_read_options(path) | _given_flags(flags))


def merge_training_options(path: Path | None, flags: Mapping[str, Any]) -> tuple[Choices, dict[str, Any]]:
    """Merges the flags of `qat` with the recipe file. It also returns the values of the `TrainingOptions`."""
    options = _read_options(path)
    if flags["epochs"] is not None:
        options.pop("steps", None)  # otherwise the file's `steps` would override --epochs
    options |= _given_flags(flags)
    training = _pop_options(TrainingOptions, options)
    return _parse_choices(options), asdict(training)


def _pop_options(group: type[Options], options: dict[str, object]) -> Options:
    """Removes a dataclass's fields from `options`, and returns them validated."""
    values = {name: options.pop(name) for name in group.__annotations__ if name in options}
    try:
        return pydantic.TypeAdapter(group).validate_python(values)
    except pydantic.ValidationError as error:
        raise QuantizationError(describe_invalid(error, "recipe")) from None


def _parse_choices(options: dict[str, object]) -> Choices:
    """Splits the merged options into the recipe and the options of the run, and validates both."""
    run = _pop_options(RunOptions, options)
    if run.w_bits is None:
        return Choices(make_recipe(options), run, tuple(options))

    # --w-bits chooses the scheme, or must agree with the scheme that is named.
    if run.w_bits not in _SCHEME_BY_BITS:
        raise QuantizationError(f"--w-bits takes 4 or 8, not {run.w_bits}.")
    options.setdefault("scheme", _SCHEME_BY_BITS[run.w_bits])
    recipe = make_recipe(options)
    scheme = weight_scheme(recipe)
    if scheme is None or scheme.weights is None or scheme.weights.bits != run.w_bits:
        raise QuantizationError(f"--w-bits {run.w_bits} contradicts the scheme {recipe.scheme}. Give one of them.")
    return Choices(recipe, run, tuple(options))


def _given_flags(flags: Mapping[str, Any]) -> dict[str, object]:
    """Returns the flags that the user gave, without `--recipe`, and with lists of patterns split."""
    patterns = {name: _split_patterns(flags[name] or ()) for name in ("include", "exclude")}
    values = {**flags, **patterns}
    return {name: value for name, value in values.items() if name != "recipe" and value not in (None, [], ())}


def _split_patterns(texts: Iterable[str]) -> list[str]:
    """Splits lists of globs at their commas. A regular expression is never split."""
    patterns = []
    for text in texts:
        patterns += [text] if text.startswith("re:") else text.split(",")
    return [pattern.strip() for pattern in patterns]


def _read_options(path: Path | None) -> dict[str, object]:
    """Returns a recipe file's options under their canonical names. Paths in it may be relative to the file."""
    if path is None:
        return {}
    options = {_canonical_name(key): value for key, value in _load_mapping(path).items() if value is not None}
    for name in _PATH_OPTIONS:
        value = options.get(name)
        if isinstance(value, str) and not os.path.exists(value) and os.path.exists(path.parent / value):
            options[name] = str(path.parent / value)
    return options


def _canonical_name(key: object) -> str:
    name = option_name(key).strip().lower()
    return _ALIASES.get(name, name)


class _LoaderWithoutAliases(yaml.SafeLoader):
    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        if self.check_event(yaml.AliasEvent):  # a few nested aliases expand to gigabytes
            raise yaml.YAMLError("aliases are not allowed")
        return super().compose_node(parent, index)


def _load_mapping(path: Path) -> dict[object, object]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is larger than 1 MB")
        text = read_text(path)
        document = yaml.load(text, _LoaderWithoutAliases) or {}
        if not isinstance(document, dict):
            raise ValueError("it is no mapping of options to values")
        repeated = describe_repeated_option(yaml.compose(text, _LoaderWithoutAliases), _canonical_name)
        if repeated:
            raise ValueError(repeated)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise QuantizationError(f"Cannot read the recipe {path}: {cause}. Fix the file.") from None
    return document
