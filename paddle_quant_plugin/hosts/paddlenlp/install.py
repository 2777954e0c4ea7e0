"""Puts the fused path behind one model's ordinary methods. The host's classes stay as they are."""

from ...nn.fused.fusion import Fusion
from ...nn.fused.users_code import is_users
from ...nn.state import state_of
from ...nn.surgery import override, own_method
from ..calls import is_users_method
from ..decoder_forward import decoder_forward, install_decoder
from . import generation
from .array_trial import proven_forward
from .encoder_forward import encoder_forward
from .opt import opt_forward


def install(fusion: Fusion) -> None:
    transformer = fusion.transformer
    state_of(transformer.model).attach(transformer.stack_owner)
    if transformer.table.causal:
        _install_decoder(fusion)
    else:
        _install_encoder(fusion)


def _install_encoder(fusion: Fusion) -> None:
    transformer = fusion.transformer
    override(transformer.stack_owner, "forward", encoder_forward)
    for owner in dict.fromkeys([transformer.base, transformer.model]):  # a model without a head is its own base
        if own_method(owner, "forward") or is_users(type(owner).forward, transformer.host_packages):
            continue
        on_arrays = proven_forward(transformer, owner)
        if on_arrays:
            state_of(transformer.model).attach(owner)
            override(owner, "forward", on_arrays.forward)


def _install_decoder(fusion: Fusion) -> None:
    transformer = fusion.transformer
    is_opt = transformer.table.name == "opt"
    install_decoder(fusion, opt_forward if is_opt else decoder_forward)
    if "lm_head" not in transformer.model._sub_layers:
        return
    for method in generation.METHODS:
        keeps_its_own = is_opt and method is generation.prepare_inputs_for_generation
        if not (keeps_its_own or is_users_method(transformer, method.__name__)):
            override(transformer.model, method.__name__, method)
