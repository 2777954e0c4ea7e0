"""`save_pretrained` for a quantized model."""

import os
from pathlib import Path
from typing import Any

from paddle.nn import Layer
from paddlenlp.transformers.utils import convert_file_size_to_int
from paddlenlp.utils import env

from ...checkpoints.assemble import disassemble
from ...checkpoints.weight_files import SHARD_BYTES
from ...errors import QuantizationError
from ...nn.state import find_state
from ...result_files import TRAINING_PLAN_NAME, YOUR_DATA
from ...runtime.disks import scratch_folder
from ...runtime.json_io import write_json
from ...runtime.staging import Staging
from ...workflows.dynamic.adapter import adapter_of
from ...workflows.dynamic.building import write_folder


def save_pretrained(
    model: Layer,
    save_dir: str | os.PathLike,
    is_main_process: bool = True,
    *args: Any,
    max_shard_size: int | str = SHARD_BYTES,
    **kwargs: Any,
) -> None:
    if not is_main_process:
        return
    state = find_state(model)
    if state is None:
        raise QuantizationError(
            f"This {type(model).__name__} was not quantized as a model of its own, so it has no folder to save. "
            "Save the model that quantize or from_pretrained returned."
        )
    staging = Staging(Path(save_dir), overwrite=True)
    staging.check()
    theirs = staging.foreign()  # such as a tokenizer that the user saved there first
    shard_bytes = convert_file_size_to_int(max_shard_size)
    replaceable = (env.CONFIG_NAME, env.GENERATION_CONFIG_NAME)
    with scratch_folder() as scratch, staging.publishing(replaceable) as folder:
        present = {name: path for name, path in state.companions.items() if path.exists()}
        present |= _files_of(state.tokenizer, scratch)
        companions = {name: path for name, path in present.items() if name.partition("/")[0] not in theirs}
        write_folder(folder, adapter_of(model), state.manifest, disassemble(model), companions, shard_bytes)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)


def _files_of(tokenizer: Any, scratch: Path) -> dict[str, Path]:
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(str(scratch))
    return {path.name: path for path in scratch.iterdir()}


def save_training_plan(model: Layer, save_dir: str | os.PathLike) -> None:
    """A checkpoint's tensors do not say what its scales are for, and `quantize` needs that to finish it."""
    state = find_state(model)
    if state and state.preparation and os.path.isdir(save_dir):
        plan = state.manifest.as_json()
        if state.preparation.recipe.calib is not None:  # the record has no trace of data that is in memory
            plan["recipe"]["calib"] = YOUR_DATA
        write_json(Path(save_dir, TRAINING_PLAN_NAME), plan)
