"""Puts the fused path behind one model's ordinary methods. The host's classes stay as they are."""

from ...nn.fused.fusion import Fusion
from ...nn.state import state_of
from ...nn.surgery import override
from ..calls import is_users_method
from ..decoder_forward import decoder_forward, install_decoder
from . import classifier_forward, encoder_forward, generation


def install(fusion: Fusion) -> None:
    transformer = fusion.transformer
    state_of(transformer.model).attach(transformer.stack_owner)
    if transformer.table.causal:
        _install_decoder(fusion)
        return
    override(transformer.stack_owner, "forward", encoder_forward.encoder_forward)
    if classifier_forward.computes_the_same(transformer) and not is_users_method(transformer, "forward"):
        override(transformer.model, "forward", classifier_forward.classifier_forward)


def _install_decoder(fusion: Fusion) -> None:
    transformer = fusion.transformer
    install_decoder(fusion, decoder_forward)
    if "lm_head" in transformer.model._sub_layers:
        for method in generation.METHODS:
            if not is_users_method(transformer, method.__name__):
                override(transformer.model, method.__name__, method)
