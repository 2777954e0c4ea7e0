"""What a host knows about one dynamic model. The class itself serves any `paddle.nn.Layer`."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from paddle.nn import Layer
from paddle.static import InputSpec

from ... import plugins
from ...architectures.tables import BoundTable
from ...nn.fused.fusion import Fusion
from ...nn.fused.transformer import NotFusable, Transformer
from .runner import BatchRunner, Runner


class Adapter:
    """What the workflows need to know about a model. A host overrides what it knows better.

    Attributes:
        host_name: Whose float model a speed is measured against.
        family: The name under which the model's table is looked up.
        base_path: The path of the model without its task's head.
        task_layers: The small layers that give a task's answer.
        keeps_convolutions: Its convolutions stay in float, because its folders cannot store quantized ones.
        needs_plain_weights_name: Its host takes a folder for a model only if that has a model.safetensors.
        takes_inputs_by_name: A graph's inputs are passed to it by keyword, and not in order.
    """

    host_name = "Paddle"
    base_path = ""
    task_layers: Collection[str] = ()
    keeps_convolutions = False
    needs_plain_weights_name = False
    takes_inputs_by_name = False

    def __init__(self, model: Layer) -> None:
        self.model = model
        self.family = type(model).__name__

    def expose_heads(self) -> None:
        """Gives a layer to each vocabulary head that the model computes without one."""

    def layers_read_directly(self) -> Collection[Layer]:
        """Returns the layers that stay in float because another part of the model computes with their weight."""
        return ()

    def amplifies_errors(self, name: str) -> bool:
        """Returns whether this linear layer's 8-bit weights need finer scales than one for each output."""
        return False

    def has_outliers_in_vocabulary(self) -> bool:
        """Returns whether the embedding and the head need finer scales, and the head's input more than 8 bits."""
        return False

    def runner(self, companions: Mapping[str, Path] | None = None) -> Runner:
        """Returns the model's runner. Its companion files may say more about its task."""
        return BatchRunner(self.model)

    def tables(self) -> list[BoundTable]:
        """Returns the architecture tables of the model or of any layers in it, found by their class names."""
        known = plugins.registry("architectures")
        return [
            BoundTable(known[type(layer).__name__], path, _attention_heads(layer))
            for path, layer in self.model.named_sublayers(include_self=True)
            if type(layer).__name__ in known
        ]

    def why_no_table(self) -> str:
        return f"there is no architecture table for {self.family}"

    def transformer(self) -> Transformer:
        """Returns the model as the fused block sees it, not yet checked. Raises NotFusable."""
        raise NotFusable(f"{self.family} has no fused path" if self.tables() else self.why_no_table())

    def vision_encoder(self) -> Transformer | None:
        """Returns the model's vision encoder as the fused block sees it, or None if no table describes one."""
        return None

    def install(self, fusion: Fusion) -> None:
        """Puts a fused path behind the model's own methods."""

    def call_on_trial(self, transformer: Transformer) -> None:
        """Makes an ordinary call that goes through these blocks."""
        transformer.run_trial()

    def describe_fused_path(self) -> str:
        return f"every {self.family} block runs in one native call"

    def adopt(self) -> None:
        """Gives a finished model whatever else its host's users expect of it."""

    def settings(self) -> str:
        """Returns all that decides what the model computes, besides its tensors, as text."""
        return ""

    def write_config(self, folder: Path) -> dict[str, Any]:
        """Writes what its host needs to build the model again. Returns the settings that must never change."""
        return {}

    def portable_config(self) -> dict[str, Any]:
        """Returns the model's config, in Hugging Face's terms."""
        return {}

    def input_specs(self) -> list[InputSpec] | None:
        """Returns the inputs of the model's exported graph, if they are known."""
        return None

    def output_names(self) -> Sequence[str]:
        """Returns names for the first outputs of the model's exported graph."""
        return ()

    def exported_files(self, companions: Mapping[str, Path]) -> dict[str, Path]:
        """Returns the companion files that go into an export."""
        return {name: path for name, path in companions.items() if path.exists()}

    def for_export(self) -> Layer:
        """Returns the model, or a copy of it that gives only the outputs that its graph should."""
        return self.model


def _attention_heads(layer: Layer) -> int | None:
    """Returns the count of attention heads by Hugging Face's convention, which most transformers follow."""
    return getattr(getattr(layer, "config", None), "num_attention_heads", None)


def get_adapter(model: Layer) -> Adapter:
    """Returns the adapter of the first host that claims the model, or else the generic one."""
    adapters = (host._adapt(model) for host in plugins.registry("hosts").values())
    return next(filter(None, adapters), None) or Adapter(model)
