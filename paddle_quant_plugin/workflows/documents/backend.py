"""The backend of document models: vision-language models such as PaddleOCR-VL, whose host library is PaddleX.

It calibrates on crops (bands of a page, each with a text query), and evaluates the text that the model generates for
them. The crops pass through the stored model one transformer block at a time: first through its vision encoder, and
then its decoder. A stream holds their activations between two blocks. A fused stream runs the blocks on our kernels.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from paddle.nn import Layer

from ... import plugins
from ...architectures.paddlex import HEAD
from ...calibration.block_layout import find_listed_blocks
from ...calibration.fused_stream import FusedStream, InputBatch, chain_streams
from ...calibration.host_stream import Replay
from ...calibration.stream import Spill, Stream
from ...checkpoints.float_model import FloatModel
from ...errors import QuantizationError
from ...evaluation.fidelity import Comparison, Reference
from ...evaluation.metrics import GeneratedText
from ...evaluation.report import Example, Speed
from ...evaluation.speed import time_generation
from ...evaluation.tasks import DOCUMENT_READING, Answer
from ...kernels.cache import CacheFormat
from ...kernels.memory import release_unused
from ...kernels.operands import Block, Matrix
from ...kernels.threads import thread_count
from ...manifest import CalibrationFacts
from ...nn.fused.check import build_stack
from ...nn.fused.generation import Decoder, DecodeRequest, run_continuous_batching
from ...nn.fused.multimodal import InputsCaptured, VisionEncoder
from ...nn.fused.transformer import NotFusable, Transformer, TransformerInputs
from ...nn.surgery import join_path, replacing_forward
from ...nn.vocabulary_head import is_transposed_head
from ...numerics.weight import WeightFormat, round_to_nearest
from ...recipe import Recipe
from ...runtime.progress import showing_progress, track
from ...runtime.threads import paddle_threads
from ..backend import NotComparable, Timing, Workspace, describe_calibration
from ..data import Purpose, choose_data
from ..dynamic.backend import DynamicBackend
from ..dynamic.result import DynamicResult, compare_speeds, loading_float_for_timing
from ..dynamic.source import Checkpoint
from ..dynamic.streams import StreamFactory, run_blocks
from ..static.images import spread_indices
from ..static.samples import GraphSample
from .crops import CropReader, CropRunner, Processor, ReferenceCrop, count_pixels, take_within_pixel_limit

_DECODE_BATCH_SIZE = 24
_MIN_TEXT_SHARE = 1 / 4  # of a sample's length may be generated text, however many tokens its image takes
_TIMED_TOKENS = 16


def _to_matrix(weight: np.ndarray, bias: np.ndarray | None, in_int8: bool) -> Matrix:
    if in_int8:
        return Matrix.packed(round_to_nearest(weight, WeightFormat(8)), bias, "int16")
    return Matrix(np.ascontiguousarray(weight), bias)


def _load_head(float_model: FloatModel, in_int8: bool) -> Matrix:
    weight = float_model.read(f"{HEAD}.weight")
    return _to_matrix(weight.T if is_transposed_head(float_model.model.lm_head) else weight, None, in_int8)


def _load_block(float_model: FloatModel, transformer: Transformer, index: int, in_int8: bool) -> Block:
    path = transformer.block_names[index]

    def read_array(name: str) -> np.ndarray | None:
        return float_model.read(join_path(path, name)) if join_path(path, name) in float_model.tensors else None

    def read_matrix(layer: str) -> Matrix:
        return _to_matrix(float_model.read(join_path(path, layer, "weight")), read_array(f"{layer}.bias"), in_int8)

    return transformer.block(index, read_matrix, read_array)


@contextlib.contextmanager
def _loading_decoder(float_model: FloatModel, transformer: Transformer, in_int8: bool) -> Iterator[Decoder]:
    """Loads the whole decoder onto our kernels, since generating needs every block for each token."""
    head = _load_head(float_model, in_int8)  # first, since reading it takes twice its memory
    blocks = [_load_block(float_model, transformer, index, in_int8) for index in range(len(transformer.block_names))]
    (embedding,) = transformer.embedding_paths()
    table = float_model.tensors[f"{embedding}.weight"].read()  # in its stored dtype, which may halve its memory
    final_norm = join_path(transformer.base_path, transformer.table.final_norm or "")
    with float_model.loaded(float_model.names_within(final_norm)):
        yield Decoder(
            transformer=transformer,
            stack=build_stack(*blocks),
            cache_formats=[CacheFormat()] * len(blocks),
            embed=lambda ids: table[ids].astype(np.float32),
            head=partial(plugins.kernels().matmul, head),
        )


class DocumentStreams(StreamFactory):
    """The streams that take crops through a float document model.

    A vision encoder that has no architecture table, or on which our kernels differ from the host's layers, runs on the
    host's layers and is not calibrated.
    """

    runner: CropRunner

    def __init__(self, float_model: FloatModel, recipe: Recipe, processor: Processor) -> None:
        self._processor = processor
        self._calibration_length = recipe.calib_seqlen
        super().__init__(float_model, recipe.memory_budget)

    def make_runner(self, model: Layer) -> CropRunner:
        return CropRunner(model, self._processor)

    @functools.cached_property
    def _vision_encoder(self) -> VisionEncoder | None:
        """Returns the vision encoder's description, or None unless our kernels compute what the host's layers do."""
        with contextlib.suppress(NotFusable):  # the quantized model warns of that as it loads
            vision_encoder = self.adapter.vision_encoder()
            if isinstance(vision_encoder, VisionEncoder):
                self._check_against_host(vision_encoder)
                return vision_encoder
        return None

    def can_calibrate_fused(self) -> bool:
        return self.transformer is not None

    def open_fused_stream(self, samples: Sequence[GraphSample], scratch: Path | None) -> Stream:
        """Opens a stream through the vision encoder's blocks, if it can be fused, and then through the decoder's."""
        assert self.transformer
        decoder = FusedStream(self.float_model, self.transformer, self._memory_budget, scratch)
        if self._vision_encoder is None:
            decoder.enter(self._append_texts(self._build_prompts_on_host(samples)))
            return decoder
        vision = self._start_vision_stream(self._vision_encoder, samples, scratch)
        return chain_streams(vision, decoder, lambda: self._append_texts(self._build_prompts(vision, samples)))

    def build_float_prompts(self, crops: Sequence[GraphSample], scratch: Path | None) -> list[TransformerInputs]:
        """Returns the decoder's inputs for each crop, as the float vision encoder makes them."""
        if self._vision_encoder is None:
            return self._build_prompts_on_host(crops)
        with contextlib.closing(self._start_vision_stream(self._vision_encoder, crops, scratch)) as vision:
            run_blocks(vision, vision.blocks)
            return self._build_prompts(vision, crops)

    def generate(self, decoder: Decoder, prompts: Sequence[TransformerInputs], length: int) -> list[DecodeRequest]:
        """Generates a text for each prompt, and returns the finished requests.

        Prompt and text together have up to `length` tokens, but a long prompt still leaves the text `_MIN_TEXT_SHARE`
        of that length.
        """
        limit = decoder.transformer.dimensions.context_limit
        requests = []
        for prompt in prompts:
            if prompt.length >= limit:
                raise QuantizationError(
                    f"A crop takes {prompt.length} tokens, and the model has room for only {limit}. Give smaller ones."
                )
            count = max(length - prompt.length, int(_MIN_TEXT_SHARE * length), 1)
            requests.append(DecodeRequest(prompt, min(count, limit - prompt.length), self.runner.get_eos_ids()))
        list(run_continuous_batching(decoder, requests, _DECODE_BATCH_SIZE))
        return requests

    def _append_texts(self, prompts: Sequence[TransformerInputs]) -> list[InputBatch]:
        """Returns the decoder's calibration inputs: each prompt, followed by the text that the model generates for it.

        Weights that are rounded to int8 are near enough to generate those texts, in a quarter of the memory.
        """
        assert self.transformer
        with (
            showing_progress("Drafting texts"),
            _loading_decoder(self.float_model, self.transformer, in_int8=True) as decoder,
        ):
            requests = self.generate(decoder, prompts, self._calibration_length)
            batches = [InputBatch([index], decoder.full_sequence(each)) for index, each in enumerate(requests)]
        del decoder
        release_unused()
        return batches

    def _list_blocks(self) -> list[str]:
        return find_listed_blocks(self.float_model.model, self.adapter.tables())

    def _loading_prompt_layers(self) -> contextlib.AbstractContextManager[None]:
        """Loads the weights that a prompt needs besides the vision encoder's blocks."""
        return self.float_model.loaded(self.float_model.names_outside(*self._list_blocks(), HEAD))

    def _start_vision_stream(
        self, vision_encoder: VisionEncoder, crops: Sequence[GraphSample], scratch: Path | None
    ) -> FusedStream:
        """Returns a stream in which each crop has reached the vision encoder's first block."""

        def capture(*args: Any, **kwargs: Any) -> NoReturn:
            raise InputsCaptured(vision_encoder.read_call(args, kwargs))

        stream = FusedStream(self.float_model, vision_encoder, self._memory_budget, scratch)
        with self._loading_prompt_layers(), replacing_forward({vision_encoder.blocks_parent: capture}):
            stream.enter(InputBatch([index], self.runner.capture_prompt(crop)) for index, crop in enumerate(crops))
        return stream

    def _build_prompts(self, vision: FusedStream, crops: Sequence[GraphSample]) -> list[TransformerInputs]:
        """Returns the decoder's inputs, once the crops have passed all blocks of the vision encoder's stream."""
        assert self._vision_encoder
        prompts = []
        with self._loading_prompt_layers(), paddle_threads():
            for index, crop in enumerate(crops):
                output = self._vision_encoder.wrap_output(vision.hidden_states(index))
                with replacing_forward({self._vision_encoder.blocks_parent: partial(_return_output, output)}):
                    prompts.append(self.runner.capture_prompt(crop))
        return prompts

    def _build_prompts_on_host(self, crops: Sequence[GraphSample]) -> list[TransformerInputs]:
        """Returns the decoder's inputs, through the host's own vision encoder, whose blocks load one at a time."""
        replay = Replay(self.float_model, self._list_blocks(), Spill(0, None))
        with self._loading_prompt_layers(), paddle_threads():
            tracked = track(crops, "Running the vision encoder")
            return [replay.run(0, partial(self.runner.capture_prompt, crop)) for crop in tracked]


def _return_output(output: object, *args: object, **kwargs: object) -> object:
    return output


class _DocumentReference(Reference):
    """The float model's texts and logits for some crops.

    The texts are generated once. The logits are too large to keep, so each iteration runs the head again.
    """

    def __init__(
        self, streams: DocumentStreams, crops: Sequence[GraphSample], length: int, scratch: Path | None
    ) -> None:
        super().__init__(crops, streams.runner.answer)
        self._streams = streams
        self._final_states: list[tuple[ReferenceCrop, np.ndarray]] = []
        prompts = streams.build_float_prompts(crops, scratch)
        assert streams.transformer
        float_decoder = _loading_decoder(streams.float_model, streams.transformer, in_int8=False)
        with showing_progress("Reading in float"), float_decoder as decoder:
            for crop, request in zip(crops, streams.generate(decoder, prompts, length), strict=True):
                hidden, _ = decoder.prefill(decoder.full_sequence(request))
                before_each_token = hidden[request.prompt.length - 1 : -1].copy()
                self._final_states.append((ReferenceCrop(crop, request.tokens, request.max_tokens), before_each_token))
        del decoder
        release_unused()

    def __iter__(self) -> Iterator[tuple[ReferenceCrop, Answer]]:
        head = _load_head(self._streams.float_model, in_int8=False)
        for sample, hidden in self._final_states:
            text = self._streams.runner.processor.decode(sample.float_tokens)
            yield (
                sample,
                Answer(DOCUMENT_READING, GeneratedText(text, plugins.kernels().matmul(head, hidden)), brief=text),
            )


class _DocumentResult(DynamicResult):
    """A quantized document model, reloaded from its folder to be evaluated and timed."""

    _runner: CropRunner
    _streams: DocumentStreams

    def make_examples(self, comparisons: Sequence[Comparison]) -> list[Example]:
        return [
            Example(input=each.sample.where, float=each.reference, quantized=each.quantized) for each in comparisons
        ]

    def time(self, samples: Sequence[GraphSample]) -> Timing:
        speed = time_reading(self._runner, samples)
        self._free_model()
        with loading_float_for_timing(self._streams):
            float_speed = time_reading(self._streams.runner, samples)
        return compare_speeds(speed, float_speed, self._streams.adapter.host_name)


def time_reading(runner: CropRunner, crops: Sequence[GraphSample]) -> Speed:
    """Times a model on the smallest crop. Prefill includes the vision encoder."""
    crop = min(crops, key=count_pixels)
    prompt_tokens = runner.processor.preprocess(crop)["input_ids"].shape[1]
    return time_generation(partial(runner.generate, crop, _TIMED_TOKENS), prompt_tokens, thread_count())


def time_documents_alone(checkpoint: Checkpoint, recipe: Recipe) -> Speed:
    runner = CropRunner(checkpoint.load(), checkpoint.tokenizer())
    return time_reading(runner, choose_data(runner.reader(recipe), verify=True, calibrate=False).evaluation)


class DocumentBackend(DynamicBackend):
    """The steps of the quantization sequence for a document model."""

    streams: DocumentStreams

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, scratch: Path) -> None:
        self._processor: Processor = checkpoint.tokenizer()
        super().__init__(checkpoint, recipe, scratch)

    def _open_streams(self) -> DocumentStreams:
        return DocumentStreams(self.float_model, self.recipe, self._processor)

    def plan(self) -> None:
        super().plan()
        self._processor.load()  # if this fails, the quantized model would not load either

    def reader(self, result_folder: Path | None = None) -> CropReader:
        return self.streams.runner.reader(self.recipe)

    def select_inputs(self, inputs: list[GraphSample], purpose: Purpose) -> list[GraphSample]:
        """Chooses a few of the crops that reached this model in a pipeline.

        It takes none from the built-in pages, which `CropReader` cuts better than the pipeline does.
        """
        if self.reader().is_built_in(purpose):
            return []
        asked = self.recipe.eval_samples if purpose is Purpose.EVALUATION else self.recipe.calib_samples
        count = asked or CropReader.default_counts[purpose]
        chosen = [inputs[index] for index in spread_indices(len(inputs), count)]
        return chosen if asked else take_within_pixel_limit(chosen, count)

    def _describe_calibration(self, samples: Sequence[GraphSample]) -> CalibrationFacts | None:
        return describe_calibration(samples, [dict(crop.options) for crop in samples])

    def reload(self, folder: Path) -> DynamicResult:
        return _DocumentResult(self._checkpoint_at(folder), self.streams, self.source.weight_bytes)

    def path_to_load(self, workspace: Workspace) -> Path:
        return workspace.target

    def reference(self, samples: Sequence[GraphSample], scratch: Path | None) -> Reference:
        if self.streams.transformer is None:
            raise NotComparable(f"The result loads, but it was not compared, because {self.streams.why_not_fused}.")
        return _DocumentReference(self.streams, samples, self.recipe.eval_seqlen, scratch)
