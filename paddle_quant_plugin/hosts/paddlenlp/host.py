"""PaddleNLP as a host, which is a library whose models we quantize. It is imported only when a model needs it."""

from typing import Any

from ...errors import QuantizationError
from ...plugin_api import Host, Location
from ...runtime.extras import explain_missing_module, require_extra
from ..plain_paddle import find_graph_at


class PaddleNLPHost(Host):
    name = "paddlenlp"
    priority = 20

    def claims(self, location: Location) -> bool:
        """Claims everything but a static-graph model, since any name may be a model id on a hub."""
        return find_graph_at(location) is None

    def _find(self, location: Location) -> Any:
        """Returns the checkpoint at this location, which is downloaded if need be, with any LoRA adapter."""
        absent = explain_missing_module("paddlenlp", "paddlenlp")
        if absent:
            raise QuantizationError(
                f"{location.model} is no static model, and none of PaddleX's. A text model needs {absent}."
            )
        require_extra("paddlenlp")
        from ...importers.locate import locate
        from ...importers.lora import LoRA
        from .checkpoint import PaddleNLPCheckpoint

        lora = LoRA(location.adapter) if location.adapter else None
        files = locate(location.model, location.subfolder, location.hub, has_adapter=bool(lora))
        return PaddleNLPCheckpoint(files, location, lora)

    def _adapt(self, model: Any) -> Any:
        """Returns the `Adapter` through which our workflows use a loaded model, or None unless it is PaddleNLP's."""
        # The module decides, because PaddleX has copies of these classes under the same names.
        if not any(base.__module__ == "paddlenlp.transformers.model_utils" for base in type(model).__mro__):
            return None
        from .adapter import PaddleNLPAdapter

        return PaddleNLPAdapter(model)
