"""Sampling, prompt lookup and a chat's later turns, each against plain greedy decoding of the same model."""

import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial

import paddle
from common import finish, parser, quantize, row, smol, target
from paddlenlp.transformers import AutoModelForCausalLM, PretrainedModel
from tokenizers import Tokenizer

from paddle_quant_plugin.nn.fused.generation import plain_decoding

ROUNDS = 7
NEW_TOKENS = 96
PASSAGE_TOKENS = 300
TURN_TOKENS = 60
SAMPLING = {"decode_strategy": "sampling", "temperature": 0.7, "top_p": 0.9, "top_k": 0, "repetition_penalty": 1.1}
OPEN_ENDED = (
    "Write a story about a lighthouse keeper.",
    "Why is the sky blue?",
    "Give me advice on learning to cook.",
    "Describe a city in the far future.",
)
REWRITE = """Correct the spelling mistakes in this text, and write all of it again.

The village library opened in a former bakery, and on wet days the reading room still smels faintly of bread. \
At first it had two hundred books, most of them given by a retired teacher who was moving to the coast. \
Volunteers built the shelves from the boards of an old barn, and a local painter made the sign above the door. \
In the first winter only a few children came, mainly becuase the room was warm. By spring they were bringing their \
parents, and the opening hours had to be extended twice. The council then agreed to pay for a librarian on three \
afternoons a week. She began by asking every visitor what they would like to read, and wrote the ansers in a green \
notebook. Farmers wanted manuals for their machines, the baker's widow asked for detective stories, and one boy \
requested everything that had ever been written about volcanoes. Within five years the collection had grown to six \
thousand volumes, and a second room was added at the back. Today the library also lends garden tools, board games and \
a telescope. On Friday evenings the tables are pushed aside for talks, which are often so popluar that people stand \
in the street and listen through the open windows. The green notebook is kept in a glass case near the entrance, \
and the boy who loved volcanoes now studies them at a university in Iceland. He sends a postcard every summer, \
and the librarian pins each one to the wall behind her desk."""


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def speedup(baseline: Callable[[], object], work: Callable[[], object]) -> float:
    """The median of alternating rounds, after one to warm up."""
    ratios = [seconds(baseline) / seconds(work) for _ in range(1 + ROUNDS)]
    return statistics.median(ratios[1:])


class Chat:
    def __init__(self, model: PretrainedModel, tokenizer: Tokenizer) -> None:
        self.model = model
        self.tokenizer = tokenizer

    def turn(self, text: str) -> list[int]:
        return self.tokenizer.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n").ids

    def write(self, prompts: list[list[int]], count: int, is_plain: bool = True, **options: object) -> list[list[int]]:
        ids = paddle.to_tensor(prompts)
        with plain_decoding() if is_plain else contextlib.nullcontext():
            written = self.model.generate(ids, attention_mask=paddle.ones_like(ids), max_new_tokens=count, **options)
        return written[0].tolist()

    def forget(self) -> None:
        """Another text takes the place of the kept cache."""
        self.write([[1]], 1, is_plain=False)


def sampling(chat: Chat) -> None:
    for batch in (1, 8):
        write = partial(chat.write, [chat.turn(OPEN_ENDED[0])] * batch, NEW_TOKENS, eos_token_id=-1)
        target(f"sampling over greedy, batch {batch}", speedup(write, partial(write, **SAMPLING)), ">=", 0.9)


def lookup_speedup(chat: Chat, prompts: list[list[int]], count: int) -> float:
    """Reading the prompts is part of the time."""

    def write(is_plain: bool) -> list[list[list[int]]]:
        chat.forget()
        return [chat.write([prompt], count, is_plain) for prompt in prompts]

    answers = write(is_plain=True)
    target("answers that drafts change", answers != write(is_plain=False), "<=", 0)
    print(f"  It writes {[len(answer) for (answer,) in answers]} tokens.")
    return speedup(partial(write, is_plain=True), partial(write, is_plain=False))


def lookup(chat: Chat) -> None:
    rewriting = [chat.turn(REWRITE)]
    target("rewriting over plain decoding", lookup_speedup(chat, rewriting, PASSAGE_TOKENS), ">=", 1.5)
    open_ended = list(map(chat.turn, OPEN_ENDED))
    target("open-ended text over plain decoding", lookup_speedup(chat, open_ended, NEW_TOKENS), ">=", 0.97)


class FirstToken:
    """A streamer that notes when it is first given a token."""

    time: float | None = None

    def put(self, tokens: paddle.Tensor) -> None:
        self.time = self.time or time.perf_counter()

    def end(self) -> None:
        pass


def waits(chat: Chat, text: list[int], is_plain: bool) -> list[float]:
    """Seconds to the first token of each of five turns."""
    chat.forget()
    said: list[int] = []
    found = []
    for start in range(0, 5 * TURN_TOKENS, TURN_TOKENS):
        said += chat.turn(chat.tokenizer.decode(text[start : start + TURN_TOKENS]))
        streamer = FirstToken()
        asked = time.perf_counter()
        said += chat.write([said], NEW_TOKENS, is_plain, eos_token_id=-1, streamer=streamer)[0]
        found.append(streamer.time - asked)
    return found


def turns(chat: Chat, text: list[int]) -> None:
    rounds = [waits(chat, text, is_plain=False) for _ in range(3)]
    row("ms to the first token", "Turn 1", "2", "3", "4", "5")
    row("With the kept cache", *(1e3 * statistics.median(each) for each in zip(*rounds, strict=True)))
    row("Without", *(1e3 * each for each in waits(chat, text, is_plain=True)))
    target("the fifth turn's wait over the first's", statistics.median(each[4] / each[0] for each in rounds), "<=", 2)


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--size", default="135M")
    options = arguments.parse_args()
    folder = options.work / f"{options.size}-w4a16"  # fidelity.py leaves it
    if not folder.exists():
        quantize(smol(options.size), folder, "--scheme", "w4a16", "--no-verify")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    chat = Chat(AutoModelForCausalLM.from_pretrained(str(folder)), tokenizer)
    text = tokenizer.encode((options.data / "wikitext2-test.txt").read_text("utf-8")[:10_000]).ids
    sampling(chat)
    lookup(chat)
    turns(chat, text)
    finish()


if __name__ == "__main__":
    main()
