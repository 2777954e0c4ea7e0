"""The verb `generate`."""

from collections.abc import Callable

import numpy as np
import paddle

from ...errors import QuantizationError
from ...evaluation.tasks import LANGUAGE_MODEL, TEXT_TO_TEXT
from ...workflows.dynamic.building import built_for_caller
from ...workflows.dynamic.checkpoint import Checkpoint, Generated, Request
from .adapter import PaddleNLPAdapter
from .inputs import generation_inputs
from .runner import task_of
from .tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"


class _Printer:
    """A streamer that holds a character back until all of its bytes have come."""

    def __init__(self, tokenizer: Tokenizer, write: Callable[[str], object]) -> None:
        self.generated = Generated("", [])
        self._tokenizer = tokenizer
        self._write = write

    def put(self, tokens: paddle.Tensor) -> None:
        self.generated.tokens += tokens.numpy().ravel().tolist()
        self._show(self._tokenizer.decode(self.generated.tokens).rstrip(_INCOMPLETE))

    def end(self) -> None:
        self._show(self._tokenizer.decode(self.generated.tokens))

    def _show(self, text: str) -> None:
        shown = self.generated.text
        if len(text) > len(shown):
            self._write(text[len(shown) :])
            self.generated.text = text


def _prompt_ids(tokenizer: Tokenizer, request: Request) -> np.ndarray:
    try:
        request.prompt.encode()
    except UnicodeEncodeError:  # Python keeps the bytes that it could not decode as surrogates
        raise QuantizationError(
            "The prompt is not valid UTF-8. Set your terminal to UTF-8, or convert the text."
        ) from None
    if request.chat and tokenizer.has_chat_template:
        text = tokenizer.render_chat([{"role": "user", "content": request.prompt}], add_generation_prompt=True)
        ids, _ = tokenizer.encode(text, special=False)
    else:
        ids, _ = tokenizer.encode(request.prompt)
    return np.array([ids], np.int64)


def generate_text(checkpoint: Checkpoint, request: Request, write: Callable[[str], object]) -> Generated:
    model = built_for_caller(checkpoint.load)
    if task_of(model) not in (LANGUAGE_MODEL, TEXT_TO_TEXT):
        raise QuantizationError(
            f"{checkpoint.name} is a {type(model).__name__}, which generates no text. Use `eval` to try it."
        )
    tokenizer = checkpoint.tokenizer()
    if tokenizer is None:
        raise QuantizationError(f"{checkpoint.name} has no tokenizer. Save the model's tokenizer into that folder.")

    ids = _prompt_ids(tokenizer, request)
    text_model = PaddleNLPAdapter(model).text_model()
    unknown = ids[ids >= text_model.vocabulary]
    if unknown.size:
        raise QuantizationError(
            f"The tokenizer turns part of the prompt into token {unknown[0]}, and the model has only "
            f"{text_model.vocabulary}. It was added to the tokenizer alone, so leave it out of the prompt."
        )
    limit = text_model.context_limit or ids.size + request.max_new_tokens
    if not 0 < ids.size <= limit:
        raise QuantizationError(f"The prompt has {ids.size} tokens, and the model takes 1 to {limit}. Give another.")

    strategy: dict[str, object] = {"decode_strategy": "greedy_search"}
    if request.temperature:
        strategy = {"decode_strategy": "sampling", "temperature": request.temperature}
    room = limit + 1 - ids.size
    if task_of(model) is TEXT_TO_TEXT:
        room = limit - 1 if text_model.context_limit else request.max_new_tokens
    printer = _Printer(tokenizer, write)
    paddle.seed(request.seed)
    prompt = paddle.to_tensor(ids)
    model.generate(
        prompt,
        **generation_inputs(model, prompt),
        max_new_tokens=min(request.max_new_tokens, room),
        max_length=0,
        num_beams=1,
        streamer=printer,
        **strategy,
    )
    return printer.generated
