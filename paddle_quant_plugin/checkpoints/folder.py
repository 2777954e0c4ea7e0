"""Writes a quantized model folder, and loads one."""

import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.generation import GenerationConfig
from paddlenlp.utils import env
from safetensors.numpy import save_file

from ..errors import QuantizationError
from ..marks import MANIFEST_NAME, is_foreign
from ..nn.install import override
from .assemble import assemble, disassemble
from .documents import read_json, write_json
from .encoding import Tensors
from .foreign.reading import translated
from .locate import ModelFiles
from .manifest import Manifest, read_manifest
from .names import bare_names
from .skeleton import build_skeleton, model_class, stored_config
from .staging import Staging
from .stored import Stored
from .weights import open_weights

SHARD_BYTES = 500_000_000
# PaddleNLP and transformers refuse a safetensors file whose format they do not know.
_OURS = "paddle-quant"


def write_weights(
    folder: Path, groups: Iterable[Tensors], shard_bytes: int = SHARD_BYTES, framework: str = _OURS
) -> None:
    shards: list[list[str]] = []
    pending: Tensors = {}
    total = size = 0

    def flush() -> None:
        save_file(pending, folder / f"{len(shards)}.part", {"format": framework})
        shards.append(list(pending))
        pending.clear()

    for group in groups:
        added = sum(tensor.nbytes for tensor in group.values())
        if pending and size + added > shard_bytes:
            flush()
            size = 0
        pending |= group
        size, total = size + added, total + added
    flush()
    files = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    for index, name in enumerate(files if len(shards) > 1 else [env.SAFE_WEIGHTS_NAME]):
        (folder / f"{index}.part").rename(folder / name)
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # safetensors writes for its owner alone
    if len(shards) > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(folder / env.SAFE_WEIGHTS_INDEX_NAME, {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_description(
    folder: Path, model: paddle.nn.Layer, manifest: Manifest, companions: Mapping[str, Path], coming: Iterable[str] = ()
) -> None:
    """Everything but the weights. `coming` names files that are written later."""
    for name, path in companions.items():
        shutil.copyfile(path, folder / name)
    write_json(folder / env.CONFIG_NAME, stored_config(model))
    files = sorted({MANIFEST_NAME, *coming, *os.listdir(folder)})
    manifest.model_copy(update={"files": files}).write(folder)


@dataclass
class Origin:
    """What a quantized model remembers, for saving."""

    manifest: Manifest
    companions: Mapping[str, Path]


def adopt(model: paddle.nn.Layer, manifest: Manifest, companions: Mapping[str, Path]) -> None:
    """Finishes an assembled PaddleNLP model."""
    model._origin = Origin(manifest, companions)
    override(model, "save_pretrained", _save_pretrained)
    if model.can_generate() and (path := companions.get(env.GENERATION_CONFIG_NAME)):
        model.generation_config = GenerationConfig.from_dict(read_json(path))


def _save_pretrained(
    model: paddle.nn.Layer,
    save_dir: str | os.PathLike,
    is_main_process: bool = True,
    *args: Any,
    max_shard_size: int | str = SHARD_BYTES,
    **kwargs: Any,
) -> None:
    from paddlenlp.transformers.utils import convert_file_size_to_int

    if not is_main_process:
        return
    origin, staging = model._origin, Staging(Path(save_dir), overwrite=True)
    staging.check(())
    # A tokenizer that the user saved there first stays theirs.
    companions = {
        name: path for name, path in origin.companions.items() if path.exists() and name not in staging.foreign()
    }
    with staging.opened():
        write_weights(staging.output, disassemble(model, origin.manifest), convert_file_size_to_int(max_shard_size))
        if model.can_generate():
            model.generation_config.save_pretrained(staging.output)
            companions.pop(env.GENERATION_CONFIG_NAME, None)
        write_description(staging.output, model, origin.manifest, companions)
        staging.publish()


def manifest_of(files: ModelFiles) -> Manifest:
    if not files.manifest:
        raise QuantizationError(
            f"{files.name} has no {MANIFEST_NAME}, so it is no complete quantized model. "
            "Give the work-dir of `quantize`."
        )
    return read_manifest(files.manifest, Manifest)


def load_quantized(files: ModelFiles, owner: Any = None, *args: Any, **overrides: Any) -> paddle.nn.Layer:
    is_ours = files.manifest or not is_foreign(files.config.get("quantization_config"))
    manifest = manifest_of(files) if is_ours else None
    weights = open_weights(files.weights)
    model = build_skeleton(owner or model_class(files.config), files.config, weights.tensors, *args, **overrides)
    manifest, tensors = _for_class(model, manifest, weights.tensors) if manifest else translated(model, files, weights)
    adopt(assemble(model, manifest, tensors), manifest, files.companions)
    return model


def _for_class(
    model: paddle.nn.Layer, manifest: Manifest, tensors: dict[str, Stored]
) -> tuple[Manifest, dict[str, Stored]]:
    """Renames for a class with or without the head of the one that was saved."""
    bare = bare_names(model)
    layers = {bare(name): name for name, _ in model.named_sublayers()}
    in_base = {name for name, _ in model.base_model.named_children()}
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."

    def renamed(name: str) -> str:
        return prefix + bare(name) if bare(name).split(".")[0] in in_base else name

    changes = {
        "layers": {
            renamed(name): replace(spec, tied_to=spec.tied_to and renamed(spec.tied_to))
            for name, spec in manifest.layers.items()
            if bare(name) in layers or bare(name).split(".")[0] in in_base
        },
        "kv_cache": {renamed(name): kind for name, kind in manifest.kv_cache.items()},
    }
    return manifest.model_copy(update=changes), {renamed(name): stored for name, stored in tensors.items()}
