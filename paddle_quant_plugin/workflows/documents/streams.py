"""Takes crops through a stored document model: its vision encoder block by block, and then its decoder."""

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
from ...nn.fused.batching import Decoder, DecodeRequest, run_continuous_batching
from ...nn.fused.multimodal import InputsCaptured, VisionEncoder
from ...nn.fused.transformer import NotFusable, TransformerInputs
from ...nn.surgery import replacing_forward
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
    """A vision encoder without a table, or that fails its check, runs on the host's layers and is not calibrated."""

    runner: CropRunner

    def __init__(self, float_model: FloatModel, recipe: Recipe, processor: Processor) -> None:
        self._processor = processor
        self._calibrated_length = recipe.calib_seqlen
        super().__init__(float_model, recipe.memory_budget)

    def runner_of(self, model: Layer) -> CropRunner:
        return CropRunner(model, self._processor)

    @functools.cached_property
    def _vision_encoder(self) -> VisionEncoder | None:
        with contextlib.suppress(NotFusable):  # the result warns of that as it loads
            vision_encoder = self.adapter.vision_encoder()
            if isinstance(vision_encoder, VisionEncoder):
                self._checked(vision_encoder)
                return vision_encoder
        return None

    def can_calibrate_fused(self) -> bool:
        return self.transformer is not None

    def fused_for_calibration(self, samples: Sequence[GraphSample], scratch: Path | None) -> Stream:
        assert self.transformer
        decoder = FusedStream(self.float_model, self.transformer, self._memory_budget, scratch)
        if self._vision_encoder is None:
            decoder.enter(self._with_drafts(self._prompts_by_host(samples)))
            return decoder
        vision_encoder = self._start_vision_stream(self._vision_encoder, samples, scratch)
        return ChainedStream(
            vision_encoder, decoder, lambda: self._with_drafts(self._prompts_after(vision_encoder, samples))
        )

    def float_prompts(self, crops: Sequence[GraphSample], scratch: Path | None) -> list[TransformerInputs]:
        if self._vision_encoder is None:
            return self._prompts_by_host(crops)
        with contextlib.closing(self._start_vision_stream(self._vision_encoder, crops, scratch)) as vision_encoder:
            run_blocks(vision_encoder, vision_encoder.blocks)
            return self._prompts_after(vision_encoder, crops)

    def continuations(self, decoder: Decoder, prompts: Sequence[TransformerInputs], length: int) -> list[DecodeRequest]:
        """Finished ones, which fill each sample up to `length` tokens."""
        limit = decoder.transformer.dimensions.context_limit
        continuations = []
        for prompt in prompts:
            if prompt.length >= limit:
                raise QuantizationError(
                    f"A crop takes {prompt.length} tokens, and the model has room for only {limit}. Give smaller ones."
                )
            count = max(length - prompt.length, int(_LEAST_TEXT * length), 1)
            continuations.append(DecodeRequest(prompt, min(count, limit - prompt.length), self.runner.end_ids()))
        list(run_continuous_batching(decoder, continuations, _TOGETHER))
        return continuations

    def _with_drafts(self, prompts: Sequence[TransformerInputs]) -> list[EnteringBatch]:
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
        """Loads what makes a prompt, besides the vision encoder's blocks."""
        return self.float_model.loaded(self.float_model.names_outside(*self._blocks_loaded_apart(), HEAD))

    def _start_vision_stream(
        self, vision_encoder: VisionEncoder, crops: Sequence[GraphSample], scratch: Path | None
    ) -> FusedStream:
        def stop(*args: Any, **kwargs: Any) -> NoReturn:
            raise InputsCaptured(vision_encoder.read_call(args, kwargs))

        stream = FusedStream(self.float_model, vision_encoder, self._memory_budget, scratch)
        with self._between_blocks(), replacing_forward({vision_encoder.stack_owner: stop}):
            stream.enter(EnteringBatch([place], self.runner.prompt(crop)) for place, crop in enumerate(crops))
        return stream

    def _prompts_after(self, stream: FusedStream, crops: Sequence[GraphSample]) -> list[TransformerInputs]:
        """The crops have passed all of the vision encoder's blocks."""
        assert self._vision_encoder
        prompts = []
        with self._between_blocks(), paddle_threads():
            for number, crop in enumerate(crops):
                output = self._vision_encoder.wrap_output(stream.hidden_states(number))
                with replacing_forward({self._vision_encoder.stack_owner: partial(_answer, output)}):
                    prompts.append(self.runner.prompt(crop))
        return prompts

    def _prompts_by_host(self, crops: Sequence[GraphSample]) -> list[TransformerInputs]:
        replay = Replay(self.float_model, self._blocks_loaded_apart(), Spill(0, None))
        with self._between_blocks(), paddle_threads():
            return [
                replay.run(0, partial(self.runner.prompt, crop)) for crop in track(crops, "Running the vision encoder")
            ]


def _answer(output: object, *args: object, **kwargs: object) -> object:
    return output
