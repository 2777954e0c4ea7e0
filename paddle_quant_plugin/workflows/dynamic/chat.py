"""The `generate` command, which replies to prompts with a quantized text model."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import paddle

from ...datasets.samples import Message
from ...errors import QuantizationError
from ...evaluation.tasks import LANGUAGE_MODEL, TEXT_TO_TEXT
from .adapter import get_adapter
from .building import build_on_current_device
from .source import Checkpoint
from .text_model import TextModel
from .text_runner import TextRunner

if TYPE_CHECKING:
    from ...importers.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_REPLACEMENT_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class ChatRequest:
    """The options of `generate`. A `temperature` of 0 is greedy, and `chat` uses the model's chat template.

    The `prompts` are the turns of one conversation. A prompt is read only once the previous one has its reply.
    """

    prompts: Iterable[str]
    system: str | None
    max_new_tokens: int
    temperature: float
    top_p: float | None
    chat: bool
    seed: int


@dataclass
class Generated:
    """One reply, as text and as token ids."""

    text: str
    tokens: list[int]


class _Printer:
    """A streamer that writes the text as it comes, and holds a character back until all of its bytes are there."""

    def __init__(self, tokenizer: Tokenizer, write: Callable[[str], object]) -> None:
        self.generated = Generated("", [])
        self._tokenizer = tokenizer
        self._write = write

    def put(self, tokens: paddle.Tensor) -> None:
        self.generated.tokens += tokens.numpy().ravel().tolist()
        self._show(self._tokenizer.decode(self.generated.tokens).rstrip(_REPLACEMENT_CHARACTER))

    def end(self) -> None:
        self._show(self._tokenizer.decode(self.generated.tokens))

    def _show(self, text: str) -> None:
        shown = self.generated.text
        if len(text) > len(shown):
            self._write(text[len(shown) :])
            self.generated.text = text


class _Conversation:
    """The turns of a chat so far. Without a chat template, each prompt stands alone."""

    def __init__(self, tokenizer: Tokenizer, request: ChatRequest) -> None:
        self._tokenizer = tokenizer
        self._is_chat = request.chat and tokenizer.has_chat_template
        if request.system is not None and not (request.chat and tokenizer.takes_system_message):
            cause = "this model has none" if request.chat else "--no-chat turns it off"
            raise QuantizationError(
                f"--system needs a chat template with a system message, and {cause}. Put that text into the prompt."
            )
        self._opening = [] if request.system is None else [_make_message("system", request.system)]
        self._turns: list[Message] = []

    def ask(self, prompt: str, max_tokens: int | None) -> np.ndarray:
        """Adds a prompt and returns the model's input ids. The oldest turns are dropped to fit into `max_tokens`."""
        question = _make_message("user", prompt)
        if not self._is_chat:
            return np.array(self._tokenizer.encode(prompt)[0], np.int64)
        self._turns.append(question)
        ids = self._encode_turns()
        dropped = 0
        while max_tokens is not None and len(ids) > max_tokens and len(self._turns) > 1:
            del self._turns[:2]
            dropped += 1
            ids = self._encode_turns()
        if dropped:
            _log.warning("The conversation is past the model's context, so its %d oldest turn(s) are dropped.", dropped)
        return np.array(ids, np.int64)

    def _encode_turns(self) -> list[int]:
        text = self._tokenizer.render_chat([*self._opening, *self._turns], add_generation_prompt=True)
        return self._tokenizer.encode(text, special=False)[0]

    def add_answer(self, text: str) -> None:
        if self._is_chat:
            self._turns.append(_make_message("assistant", text))


def _make_message(role: str, text: str) -> Message:
    try:
        text.encode()
    except UnicodeEncodeError:  # Python keeps the bytes that it could not decode as surrogates
        raise QuantizationError(
            "The prompt is not valid UTF-8. Set your terminal to UTF-8, or convert the text."
        ) from None
    return {"role": role, "content": text}


def chat(checkpoint: Checkpoint, request: ChatRequest, write: Callable[[str], object]) -> Iterator[Generated]:
    """Yields the reply to each prompt, on the current device. `write` gets a reply's text as it is generated."""
    checkpoint.require_text_model()
    model = build_on_current_device(checkpoint.load)
    runner = get_adapter(model).runner()
    if not isinstance(runner, TextRunner) or runner.task not in (LANGUAGE_MODEL, TEXT_TO_TEXT):
        raise QuantizationError(
            f"{checkpoint.name} has the class {type(model).__name__}, which generates no text. Use `eval` to try it."
        )
    tokenizer = checkpoint.tokenizer()
    if tokenizer is None:
        raise QuantizationError(f"{checkpoint.name} has no tokenizer. Save the model's tokenizer into that folder.")

    text_model = runner.text_model
    conversation = _Conversation(tokenizer, request)
    paddle.seed(request.seed)
    # A prompt leaves room for the tokens that were asked for, up to half of the context.
    limit = text_model.context_limit
    max_prompt = limit and limit - min(request.max_new_tokens, limit // 2)
    for prompt in request.prompts:
        ids = conversation.ask(prompt, max_prompt)
        _check_prompt(ids, text_model)
        printer = _Printer(tokenizer, write)
        count = _cap_new_tokens(text_model, ids.size, request.max_new_tokens)
        runner.call_generate(ids, max_new_tokens=count, streamer=printer, **_decoding_options(request))
        conversation.add_answer(printer.generated.text)
        yield printer.generated


def _check_prompt(ids: np.ndarray, text_model: TextModel) -> None:
    unknown = ids[ids >= text_model.vocabulary]
    if unknown.size:
        raise QuantizationError(
            f"The tokenizer turns part of the prompt into token {unknown[0]}, and the model has only "
            f"{text_model.vocabulary}. It was added to the tokenizer alone, so leave it out of the prompt."
        )
    limit = text_model.context_limit
    if not 0 < ids.size <= (limit or ids.size):
        taken = f"1 to {limit}" if limit else "at least 1"
        raise QuantizationError(f"The prompt has {ids.size} tokens, and the model takes {taken}. Give another.")


def _cap_new_tokens(text_model: TextModel, prompt_length: int, asked: int) -> int:
    """Returns how many tokens to generate: `asked`, or as many as fit into the context."""
    limit = text_model.context_limit
    if not limit:
        return asked
    # An encoder-decoder's reply has a context of its own. A language model never reads its last token.
    room = limit - 1 if text_model.task is TEXT_TO_TEXT else limit + 1 - prompt_length
    return min(asked, room or asked)


def _decoding_options(request: ChatRequest) -> dict[str, object]:
    if not request.temperature:
        return {"decode_strategy": "greedy_search"}
    nucleus = {} if request.top_p is None else {"top_p": request.top_p, "top_k": 0}
    return {"decode_strategy": "sampling", "temperature": request.temperature, **nucleus}
