"""The parts of the host's `generate` that a fused decoder replaces."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from paddle.nn import Layer

from ....context import holding
from ....evaluation.metrics import log_softmax
from ....nn.fused.batching import Continuation, Decoder, finish_together
from ....nn.fused.decoder import require_room
from ....nn.fused.transformer import Dimensions
from ....nn.layers import look_up
from ....nn.state import find_state, fusion_of
from ....nn.surgery import sublayer
from ....nn.tensors import to_array, to_tensor
from ...calls import Arguments, by_name, is_set
from ...decoder_forward import generating
from ...generate_calls import IdsAndScores, flat_ids
from .prompts import entrance_reached

_OF_THE_SEARCH = (
    "logits_processors",
    "max_length",
    "pad_token_id",
    "eos_token_id",
    "stopping_criteria",
    "streamer",
    "trunc_input",
)
_OF_SAMPLING = ("top_k", "top_p", "temperature", "min_tokens_to_keep")
_FOR_THE_HOSTS_LOOP = (
    "fast_ptq_sampling",
    "synced_gpus",
    "inputs_embeds",
    "past_key_values",
    "labels",
    "output_attentions",
    "output_hidden_states",
)
_is_postponing: ContextVar[bool] = ContextVar("is_postponing", default=False)


@dataclass
class Search:
    """A call of `generate` whose prompt is ready. `echoed` are the ids that its result begins with.

    The continuation stops where the context is full, so that those decoded with it go on. Only its own result raises.
    """

    continuation: Continuation
    echoed: list[int]
    max_length: int
    dimensions: Dimensions

    def result(self) -> IdsAndScores:
        """Once the continuation is finished."""
        continuation = self.continuation
        length = continuation.prompt.length + len(continuation.tokens)
        if length < self.max_length and continuation.tokens[-1] not in continuation.end_ids:
            require_room(self.dimensions, length)
        ids = np.array([self.echoed + continuation.tokens], np.int64)
        return to_tensor(ids), to_tensor(np.array([[np.mean(continuation.scores)]], np.float32))


def postponed(model: Layer, *args: Any, **kwargs: Any) -> Search | IdsAndScores:
    """The model's `generate`. If it can, it leaves the decoding to the caller."""
    with holding(_is_postponing, True):
        return model.generate(*args, **kwargs)


def fused_decoder(model: Layer) -> Decoder | None:
    """None unless the model can generate without calling its layers, as things stand."""
    state = find_state(model)
    fusion = state and state.fusion
    if not fusion:
        return None
    stack = fusion.route().stack
    if stack is None or not fusion.may_skip_surroundings():
        return None
    transformer = fusion.transformer
    embedding = sublayer(transformer.base, transformer.table.embedding)
    return Decoder(
        transformer, stack, fusion.cache_formats, partial(look_up, embedding), partial(_logits, model.lm_head)
    )


def _logits(head: Layer, rows: np.ndarray) -> np.ndarray:
    return head(to_tensor(rows)).numpy()


def greedy_search(model: Layer, *args: Any, **kwargs: Any) -> Search | IdsAndScores:
    call = by_name(model, args, kwargs, "greedy_search")
    return _search(model, call) or _in_hosts_loop(model, partial(type(model).greedy_search, model, *args, **kwargs))


def sample(model: Layer, *args: Any, **kwargs: Any) -> Search | IdsAndScores:
    """PP-DocBee samples from the likeliest token alone. That is a greedy search, scored by log-probabilities."""
    call = by_name(model, args, kwargs, "sample")
    is_greedy = call["top_k"] == call["min_tokens_to_keep"] == 1
    searched = _search(model, call, log_softmax) if is_greedy else None
    return searched or _in_hosts_loop(model, partial(type(model).sample, model, *args, **kwargs))


def _in_hosts_loop(model: Layer, loop: Callable[[], IdsAndScores]) -> IdsAndScores:
    if not fusion_of(model).may_skip_surroundings():
        return loop()
    with generating():
        return loop()


def _is_plain(call: Arguments) -> bool:
    """One sequence, without padding."""
    if call["input_ids"].shape[0] != 1 or call["stopping_criteria"]:
        return False
    if any(is_set(call.get(name)) for name in _FOR_THE_HOSTS_LOOP):
        return False
    mask = call.get("attention_mask")
    if mask is None:
        return True
    # The host's own mask for a prompt that came without one has four axes, and adds zero to what is visible.
    values = to_array(mask, "attention_mask")
    return bool(values.all()) if values.ndim == 2 else values.dtype.kind == "f" and not values.any()


def _search(
    model: Layer, call: Arguments, to_scores: Callable[[np.ndarray], np.ndarray] | None = None
) -> Search | IdsAndScores | None:
    """None if only the host's loop can do it."""
    decoder = fused_decoder(model)
    if decoder is None or not _is_plain(call):
        return None
    fusion_of(model).note_path(None)
    prompt_ids = to_array(call["input_ids"], "input_ids", integers=True)[0].tolist()
    dimensions = decoder.transformer.dimensions
    require_room(dimensions, len(prompt_ids))  # before the tower's long work
    longest = min(call["max_length"], dimensions.context_limit + 1)  # the last token is never read

    not_for_the_model = (*_OF_THE_SEARCH, *_OF_SAMPLING, *_FOR_THE_HOSTS_LOOP)
    inputs = {name: value for name, value in call.items() if name not in not_for_the_model}
    continuation = Continuation(
        prompt=entrance_reached(model, inputs),
        most_tokens=longest - len(prompt_ids),
        end_ids=flat_ids(call["eos_token_id"]),
        adjust=partial(_adjusted, call["logits_processors"], to_scores, prompt_ids),
    )
    echoed = [] if call["trunc_input"] else prompt_ids
    search = Search(continuation, echoed, call["max_length"], dimensions)
    streamer = call["streamer"]
    if streamer is None and _is_postponing.get():
        return search

    if streamer is not None:
        continuation.on_token = lambda token: streamer.put(to_tensor(np.array([[token]], np.int64)))
    next(finish_together(decoder, [continuation], most=1))
    if streamer is not None:
        streamer.end()
    return search.result()


def _adjusted(
    processors: Callable | None,
    to_scores: Callable[[np.ndarray], np.ndarray] | None,
    prompt_ids: list[int],
    tokens: Sequence[int],
    logits: np.ndarray,
) -> np.ndarray:
    if processors:
        ids = to_tensor(np.array([[*prompt_ids, *tokens]], np.int64))
        logits = processors(ids, to_tensor(logits[None])).numpy()[0]
    return to_scores(logits) if to_scores else logits


METHODS = (greedy_search, sample)
