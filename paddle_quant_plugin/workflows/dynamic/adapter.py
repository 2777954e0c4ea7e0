"""The interface through which a host (PaddleNLP or PaddleX) describes one of its dynamic-graph (eager) models.

The fused path runs all of a model's transformer blocks in one native call. An architecture table names the layers of a
family's transformer block. Companions are the tokenizer and config files that go with a model.
"""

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
    """What the workflows need to know about a model. Each host subclasses it, and the defaults serve any `Layer`.

    Attributes:
        host_name: The library whose float model is the baseline for speed.
        family: The name under which the model's architecture table is looked up.
        base_path: The path of the model without its task's head.
        task_layers: The small output layers of a task's head, such as a classifier.
        keeps_convolutions: Its convolutions stay in float, because its folder cannot store quantized convolutions.
        needs_plain_weights_name: Its host recognizes a model's folder only by a file named model.safetensors.
        takes_inputs_by_name: In an export, the graph's inputs are passed to the model by keyword, not by position.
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
        """Adds a layer for each vocabulary head that the model computes by a bare matmul, so it can be quantized."""

    def layers_read_directly(self) -> Collection[Layer]:
        """Returns the layers that stay in float because another part of the model computes with their weight."""
        return ()

    def amplifies_errors(self, name: str) -> bool:
        """Returns whether this linear layer's 8-bit weights need finer scales than one for each output channel."""
        return False

    def has_outliers_in_vocabulary(self) -> bool:
        """Returns whether the embedding and the head need finer scales, and the head's input more than 8 bits."""
        return False

    def runner(self, companions: Mapping[str, Path] | None = None) -> Runner:
        """Returns the object that runs samples through the model. The `companions` may say more about its task."""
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
        """Returns the model's description for the fused path, not yet checked against the host. Raises NotFusable."""
        raise NotFusable(f"{self.family} has no fused path" if self.tables() else self.why_no_table())

    def vision_encoder(self) -> Transformer | None:
        """Returns the vision encoder's description for the fused path, or None if no architecture table has one."""
        return None

    def install(self, fusion: Fusion) -> None:
        """Overrides the model's methods so that ordinary calls take the fused path."""

    def call_with_test_input(self, transformer: Transformer) -> None:
        """Makes an ordinary call of these blocks on a test input, to show whether it takes the fused path."""
        transformer.run_trial()

    def describe_fused_path(self) -> str:
        return f"every {self.family} block runs in one native call"

    def prepare_for_users(self) -> None:
        """Gives a newly built quantized model what its host's users expect, such as a working `save_pretrained`."""

    def settings(self) -> str:
        """Returns everything besides its tensors that decides what the model computes, as a string for a resume key."""
        return ""

    def write_config(self, folder: Path) -> dict[str, Any]:
        """Writes the config that the host needs to build the model again.

        Returns the settings that decide what the model computes, so that loading can refuse a config with other values.
        """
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

    def sentence_head(self, companions: Mapping[str, Path]) -> Layer | None:
        """Returns what makes an embedder's vectors from its hidden states and its attention mask."""
        return None

    def for_export(self) -> Layer:
        """Returns the model, or a copy of it that gives only the outputs that its exported graph should have."""
        return self.model


def _attention_heads(layer: Layer) -> int | None:
    """Returns the count of attention heads by Hugging Face's convention, which most transformers follow."""
    return getattr(getattr(layer, "config", None), "num_attention_heads", None)


def get_adapter(model: Layer) -> Adapter:
    """Returns the adapter of the first host that claims the model, or else the generic `Adapter`."""
    adapters = (host._adapt(model) for host in plugins.registry("hosts").values())
    return next(filter(None, adapters), None) or Adapter(model)
