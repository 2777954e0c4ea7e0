"""`save_pretrained` for a quantized model."""

import os
from pathlib import Path
from typing import Any

from paddle.nn import Layer
from paddlenlp.transformers.utils import convert_file_size_to_int
from paddlenlp.utils import env

from ...checkpoints.assemble import disassemble
from ...checkpoints.shards import SHARD_BYTES
from ...errors import QuantizationError
from ...nn.state import find_state
from ...runtime.staging import Staging
from ...workflows.dynamic.folder import write_folder
from ...workflows.hosts import adapter_of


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
    if state is None or (state.fusion and state.fusion.transformer.model is not model):
        raise QuantizationError(
            f"This {type(model).__name__} was not quantized as a model of its own, so it has no folder to save. "
            "Save the model that quantize or from_pretrained returned."
        )
    staging = Staging(Path(save_dir), overwrite=True)
    staging.check()
    theirs = staging.foreign()  # such as a tokenizer that the user saved there first
    present = {name: path for name, path in state.companions.items() if path.exists()}
    companions = {name: path for name, path in present.items() if name.partition("/")[0] not in theirs}
    shard_bytes = convert_file_size_to_int(max_shard_size)
    with staging.publishing(may_replace=(env.CONFIG_NAME, env.GENERATION_CONFIG_NAME)) as folder:
        write_folder(folder, adapter_of(model), state.manifest, disassemble(model), companions, shard_bytes)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
