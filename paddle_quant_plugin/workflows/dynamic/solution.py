"""A solved dynamic model: tried in memory, and then written to a folder or built."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ...calibration.parts import Parts
from ...checkpoints.lazy_tensors import QuantizedState
from ...evaluation.fidelity import Reference
from ...evaluation.tasks import Answer
from ...manifest import Manifest
from ...numerics.weight import MIDDLE_BITS
from ...recipe import Recipe, has_budget
from ..backend import Promotable
from .building import build_model, write_folder
from .promotions import Promotion, affordable, promoted_bits, promoted_contents, promoted_together, ranked_promotions
from .source import ModelSource
from .streams import Streams


class DynamicSolution(Promotable):
    """`contents` are the manifest and the tensors, with the promotions that it has at the moment."""

    def __init__(
        self,
        origin: ModelSource,
        streams: Streams,
        recipe: Recipe,
        manifest: Manifest,
        parts: Parts,
        open_reference: Callable[[Sequence], Reference],
        solve_again: Callable[[Manifest], QuantizedState] | None,
    ) -> None:
        self._origin = origin
        self._streams = streams
        self._manifest = manifest
        self._parts = parts
        self._open_reference = open_reference
        self._solve_again = solve_again
        self.contents = promoted_contents(manifest, parts.tensors, [])
        self._promotions = self._allowed_promotions(recipe.max_size) if has_budget(recipe) else []
        self.counts = range(len(self._promotions) + 1)

    def _allowed_promotions(self, max_size: int | None) -> list[Promotion]:
        """The result stays smaller than its source, and keeps at least one quantized layer."""
        limit = self._origin.weight_bytes if max_size is None else min(max_size, self._origin.weight_bytes)
        groups = promoted_together(self._manifest, self._streams.adapter.tables())
        # Decoding takes as long as reading the weights. In any other model, 5 and 6 bits would be slower than 8.
        widths = (*MIDDLE_BITS, 8) if self._streams.is_language_model else (8,)
        ranked = ranked_promotions(self._manifest, self._parts, groups, widths)
        return affordable(ranked[:-1], limit - self.contents.file_bytes())

    def promote(self, count: int) -> dict[str, str]:
        promotions = self._promotions[:count]
        self.contents = promoted_contents(self._manifest, self._parts.tensors, promotions)
        return {layer: f"{bits} bits" if bits else "float" for layer, bits in promoted_bits(promotions).items()}

    def settle(self) -> None:
        if self._solve_again:
            self.contents = self._solve_again(self.contents.manifest)

    def trial(self) -> Callable[[object], Answer]:
        model = build_model(self._origin.spare_model(), self.contents)
        return self._streams.runner_of(model).answer

    def reference(self, samples: Sequence) -> Reference:
        return self._open_reference(samples)

    def write(self, folder: Path) -> None:
        tensors = ({name: stored.read()} for name, stored in self.contents.tensors.items())
        write_folder(folder, self._streams.adapter, self.contents.manifest, tensors, self._origin.companions)
