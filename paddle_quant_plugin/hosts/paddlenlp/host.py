"""PaddleNLP as a host. Nothing here imports it until one of its own models is met."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from ...errors import QuantizationError
from ...runtime.extras import require_extra, why_absent
from ...workflows.hosts import Host, LayerTraits, Location
from ..plain_paddle import is_graph
from .heads import head_is_transposed, is_output_head
from .marks import MERGE_FIRST

if TYPE_CHECKING:
    from paddle.nn import Layer

    from ...workflows.backend import StoredModel
    from ...workflows.dynamic.adapter import Adapter

_LORA_TENSOR = re.compile(r"(^|\.)lora_[AB]")


def _is_own(model: Layer) -> bool:
    """By the module, since PaddleX has look-alikes of these classes under the same names."""
    return any(kind.__module__ == "paddlenlp.transformers.model_utils" for kind in type(model).__mro__)


class PaddleNLPHost(Host):
    name = "paddlenlp"
    priority = 20
    merges_adapters = True

    def claims(self, location: Location) -> bool:
        """Any name may be one of a hub's, so it takes all but a static model."""
        return not is_graph(location)

    def find(self, location: Location) -> StoredModel:
        absent = why_absent("paddlenlp", "paddlenlp")
        if absent:
            raise QuantizationError(
                f"{location.model} is no static model, and none of PaddleX's. A text model needs {absent}."
            )
        require_extra("paddlenlp")
        from .checkpoint import PaddleNLPCheckpoint
        from .locate import locate
        from .lora import LoRA

        lora = LoRA.at(location.adapter) if location.adapter else None
        files = locate(location.model, location.subfolder, location.hub, has_adapter=bool(lora))
        return PaddleNLPCheckpoint(files, location, lora=lora)

    def default_device(self) -> str:
        if why_absent("paddlenlp", "paddlenlp"):
            return "cpu"  # `find` refuses the model
        from paddlenlp.utils.tools import get_env_device

        return get_env_device()

    def adapt(self, model: Layer) -> Adapter | None:
        if not _is_own(model):
            return None
        from .adapter import PaddleNLPAdapter

        return PaddleNLPAdapter(model)

    def layer_traits(self, name: str, layer: Layer) -> LayerTraits | None:
        if is_output_head(layer):
            return LayerTraits(is_head=True, transposed=head_is_transposed(layer))
        if name.endswith("pooler.dense"):  # BERT and ERNIE take their dtype from it
            return LayerTraits(float_reason="the model reads this weight directly")
        if name.endswith("relative_attention_bias"):
            return LayerTraits(float_reason="it is tiny, and every block's attention adds it")
        return None

    def check_tensors(self, names: Collection[str]) -> None:
        for name in names:
            if _LORA_TENSOR.search(name):
                raise QuantizationError(f"The model holds the LoRA tensor {name}. {MERGE_FIRST}")
