"""What is known about one of PaddleX's document models, or about its decoder or its vision encoder alone."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle.nn import Layer
from paddle.static import InputSpec

from ....architectures.paddlex import DECODERS, HEAD, VISION_ENCODERS
from ....architectures.tables import Architecture, BoundTable
from ....errors import QuantizationError
from ....nn.fused.decoder_forward import install_decoder
from ....nn.fused.fusion import Fusion
from ....nn.fused.multimodal import document_decoder_forward
from ....nn.fused.transformer import NotFusable, Transformer, bind
from ....nn.surgery import is_within, sublayer
from ....workflows.documents.runner import PromptRunner
from ....workflows.dynamic.adapter import Adapter
from ....workflows.dynamic.runner import Runner
from ...generate import greedy_search, sample
from .checkpoint import mark_config
from .models import host_classes
from .transformers import DecoderTransformer, SiglipEncoder, vision_encoder_forward


def _find(model: Layer, tables: Mapping[str, Architecture]) -> BoundTable | None:
    for path, layer in model.named_sublayers(include_self=True):
        for class_name in tables.keys() & host_classes(type(layer)):
            table = tables[class_name]
            heads = layer.config.num_attention_heads
            if class_name == "Ernie4_5Model" and layer.config.num_key_value_heads in (None, heads):
                table = replace(table, packed_by_head=True)  # its attention has another branch for this case
            return BoundTable(table, path, heads)
    return None


class DocumentAdapter(Adapter):
    """Its base is the decoder, so that all other layers keep 8 bits under a 4-bit scheme."""

    host_name = "PaddleX"
    keeps_convolutions = True
    needs_plain_weights_name = True

    def __init__(self, model: Layer) -> None:
        super().__init__(model)
        self._decoder = _find(model, DECODERS)
        self._vision_encoder = _find(model, VISION_ENCODERS)
        if self._decoder:
            self.base_path = self._decoder.base_path

    @property
    def is_known(self) -> bool:
        return bool(self._decoder or self._vision_encoder)

    @property
    def _has_head(self) -> bool:
        """A whole model has, unlike its decoder or its vision encoder alone."""
        return HEAD in self.model._sub_layers

    def layers_read_directly(self) -> Collection[Layer]:
        """The vision encoder interpolates its table of positions."""
        if self._vision_encoder is None:
            return ()
        return [sublayer(self.model, self._vision_encoder.base_path).embeddings.position_embedding]

    def amplifies_errors(self, name: str) -> bool:
        """A vision encoder has outliers in every block. Groups leave SigLIP under a third of its weights' error."""
        is_in_decoder = self._decoder is not None and is_within(name, self._decoder.base_path)
        return not is_in_decoder and name != HEAD

    def runner(self, companions: Mapping[str, Path] | None = None) -> Runner:
        return PromptRunner(self.model) if self._has_head else super().runner()

    def tables(self) -> list[BoundTable]:
        return [*filter(None, (self._vision_encoder, self._decoder)), *super().tables()]

    def transformer(self) -> Transformer:
        if self._decoder is None:
            raise NotFusable(f"a {self.family} has no decoder")
        return bind(DecoderTransformer, self.model, self._decoder)

    def vision_encoder(self) -> Transformer | None:
        return bind(SiglipEncoder, self.model, self._vision_encoder) if self._vision_encoder else None

    def install(self, fusion: Fusion) -> None:
        if fusion.transformer.table.causal:
            install_decoder(fusion, document_decoder_forward, [greedy_search, sample])
        else:
            fusion.override(fusion.transformer.stack_owner, "forward", vision_encoder_forward)

    def describe_fused_path(self) -> str:
        if self._vision_encoder:
            return "the vision encoder's blocks run in one native call, and so do the decoder's"
        return "the decoder's blocks run in one native call, and the vision encoder's layer by layer"

    def settings(self) -> str:
        return repr(self.model.config.to_dict())

    def input_specs(self) -> list[InputSpec] | None:
        if self._has_head:
            raise QuantizationError("A document model does not export as a graph. Give its folder to PaddleX.")
        return None

    def write_config(self, folder: Path) -> dict[str, Any]:
        return mark_config(folder)
