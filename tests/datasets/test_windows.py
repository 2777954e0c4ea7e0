import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from paddle_quant_plugin.datasets.sampler import split_windows
from paddle_quant_plugin.workflows.dynamic.text_runner import BUILT_IN_CALIBRATION

CORPUS = BUILT_IN_CALIBRATION.read_text("utf-8")
RANDOM = np.random.default_rng(0)
TEXTS = {
    "prose": CORPUS * (200_000 // len(CORPUS)),
    "no spaces": "".join(RANDOM.choice([each for each in CORPUS if each > "\u4e00"], 70_000)),
    "digits": "".join(RANDOM.choice(list("0123456789"), 50_000)),
    "one letter": "x" + "e" * 50_000,
    "blank stretches": ("\n" * 20_000 + CORPUS) * 2 + " \n" * 20_000,
}


def trained(kind):
    """Tokenizers whose tokens depend on what lies before and after them."""
    backend = tokenizers.Tokenizer(models.WordPiece() if kind == "wordpiece" else models.BPE())
    if kind == "bytes":
        threes = pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([threes, pre_tokenizers.ByteLevel()])
    elif kind == "unsplit":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordPieceTrainer if kind == "wordpiece" else trainers.BpeTrainer
    lines = [*CORPUS.splitlines(keepends=True), TEXTS["digits"][:3000], *["eeee"] * 50]
    backend.train_from_iterator(lines, trainer(vocab_size=3000, special_tokens=["[UNK]"], show_progress=False))
    return lambda text: backend.encode(text).ids


@pytest.fixture(scope="module", params=["bytes", "unsplit", "wordpiece"])
def encode(request):
    return trained(request.param)


@pytest.mark.parametrize("name", TEXTS)
def test_windows_hold_the_tokens_of_the_whole_text(encode, name):
    whole = encode(TEXTS[name].rstrip())
    expected = [whole[at : at + 500] for at in range(0, len(whole), 500)]
    assert list(split_windows(TEXTS[name].splitlines(keepends=True), encode, 500)) == expected


def test_the_tokenizer_never_sees_much_at_once(encode):
    lengths = []
    list(split_windows([TEXTS["prose"]], lambda text: lengths.append(len(text)) or encode(text), 500))
    assert max(lengths) < 40_000 and sum(lengths) < 1.3 * len(TEXTS["prose"])
