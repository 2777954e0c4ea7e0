"""Takes crops through a stored document model: its tower block by block, and then its decoder."""

import contextlib
import functools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from paddle.nn import Layer

from ...architectures.paddlex import HEAD
from ...calibration.block_lists import listed_blocks
from ...calibration.chained_stream import ChainedStream
from ...calibration.fused_stream import EnteringBatch, FusedStream
from ...calibration.replay import Replay
from ...calibration.spill import Spill
from ...calibration.stream import Stream
from ...checkpoints.float_model import FloatModel
from ...errors import QuantizationError
from ...kernels.memory import release_unused
from ...nn.fused.batching import Continuation, Decoder, finish_together
from ...nn.fused.prompts import Reached, VisionEncoder
from ...nn.fused.transformer import Entrance, NotFusable
from ...nn.surgery import standing_in
from ...recipe import Recipe
from ...runtime.progress import track, working
from ...runtime.threads import paddle_threads
from ..dynamic.reference import run_blocks
from ..dynamic.streams import Streams
from ..static.samples import GraphSample
from .resident_decoder import resident_decoder
from .runner import CropRunner, Processor

_TOGETHER = 24  # crops that are decoded at a time
_LEAST_TEXT = 1 / 4  # of a sample's length, however many tokens its picture takes


class DocumentStreams(Streams):
    """A tower that has no table, or does not pass its check, runs on the host's layers and is not calibrated."""

    runner: CropRunner

    def __init__(self, float_model: FloatModel, recipe: Recipe, processor: Processor) -> None:
        self._processor = processor
        self._calibrated_length = recipe.calib_seqlen
        super().__init__(float_model, recipe.memory_budget)

    def runner_of(self, model: Layer) -> CropRunner:
        return CropRunner(model, self._processor)

    @functools.cached_property
    def _tower(self) -> VisionEncoder | None:
        with contextlib.suppress(NotFusable):  # the result warns of that as it loads
            tower = self.adapter.tower()
            if isinstance(tower, VisionEncoder):
                self._checked(tower)
                return tower
        return None

    def can_calibrate_fused(self) -> bool:
        return self.transformer is not None

    def fused_for_calibration(self, samples: Sequence[GraphSample], scratch: Path | None) -> Stream:
        assert self.transformer
        decoder = FusedStream(self.float_model, self.transformer, self._memory_budget, scratch)
        if self._tower is None:
            decoder.enter(self._with_drafts(self._prompts_by_host(samples)))
            return decoder
        tower = self._entered_tower(self._tower, samples, scratch)
        return ChainedStream(tower, decoder, lambda: self._with_drafts(self._prompts_after(tower, samples)))

    def float_prompts(self, crops: Sequence[GraphSample], scratch: Path | None) -> list[Entrance]:
        if self._tower is None:
            return self._prompts_by_host(crops)
        with contextlib.closing(self._entered_tower(self._tower, crops, scratch)) as tower:
            run_blocks(tower, tower.blocks)
            return self._prompts_after(tower, crops)

    def continuations(self, decoder: Decoder, prompts: Sequence[Entrance], length: int) -> list[Continuation]:
        """Finished ones, which fill each sample up to `length` tokens."""
        limit = decoder.transformer.dimensions.context_limit
        continuations = []
        for prompt in prompts:
            if prompt.length >= limit:
                raise QuantizationError(
                    f"A crop takes {prompt.length} tokens, and the model has room for only {limit}. Give smaller ones."
                )
            count = max(length - prompt.length, int(_LEAST_TEXT * length), 1)
            continuations.append(Continuation(prompt, min(count, limit - prompt.length), self.runner.end_ids()))
        list(finish_together(decoder, continuations, _TOGETHER))
        return continuations

    def _with_drafts(self, prompts: Sequence[Entrance]) -> list[EnteringBatch]:
        """The decoder must also see text such as it writes. Its weights rounded to 8 bits are near enough for that."""
        assert self.transformer
        with working("Drafting texts"), resident_decoder(self.float_model, self.transformer, rounded=True) as decoder:
            drafts = self.continuations(decoder, prompts, self._calibrated_length)
            batches = [EnteringBatch([place], decoder.with_its_tokens(draft)) for place, draft in enumerate(drafts)]
        del decoder
        release_unused()
        return batches

    def _blocks_loaded_apart(self) -> list[str]:
        return listed_blocks(self.float_model.model, self.adapter.tables())

    def _between_blocks(self) -> contextlib.AbstractContextManager[None]:
        """Loads what makes a prompt, besides the tower's blocks."""
        return self.float_model.loaded(self.float_model.names_outside(*self._blocks_loaded_apart(), HEAD))

    def _entered_tower(self, tower: VisionEncoder, crops: Sequence[GraphSample], scratch: Path | None) -> FusedStream:
        def stop(*args: Any, **kwargs: Any) -> NoReturn:
            raise Reached(tower.read_call(args, kwargs))

        stream = FusedStream(self.float_model, tower, self._memory_budget, scratch)
        with self._between_blocks(), standing_in({tower.stack_owner: stop}):
            stream.enter(EnteringBatch([place], self.runner.prompt(crop)) for place, crop in enumerate(crops))
        return stream

    def _prompts_after(self, stream: FusedStream, crops: Sequence[GraphSample]) -> list[Entrance]:
        """The crops have passed all of the tower's blocks."""
        assert self._tower
        prompts = []
        with self._between_blocks(), paddle_threads():
            for number, crop in enumerate(crops):
                output = self._tower.wrap_output(stream.hidden_states(number))
                with standing_in({self._tower.stack_owner: partial(_answer, output)}):
                    prompts.append(self.runner.prompt(crop))
        return prompts

    def _prompts_by_host(self, crops: Sequence[GraphSample]) -> list[Entrance]:
        replay = Replay(self.float_model, self._blocks_loaded_apart(), Spill(0, None))
        with self._between_blocks(), paddle_threads():
            return [replay.run(0, partial(self.runner.prompt, crop)) for crop in track(crops, "Running the tower")]


def _answer(output: object, *args: object, **kwargs: object) -> object:
    return output
