"""Padding, masks and the memory that a call takes. The oracle is each text alone, or the float model."""

import tracemalloc

import numpy as np
import paddle
import pytest
import tiny

import paddle_quant_plugin as pq
from paddle_quant_plugin.nn.fused.decoder import KVCache

PROMPTS = [[9, 30, 41, 77, 130, 6], [55, 12], [200, 9, 9, 14]]


def generated(model, ids, **options):
    return model.generate(paddle.to_tensor(ids), max_new_tokens=10, **options)[0].tolist()


def padded(pad, side):
    gaps = [[pad] * (6 - len(prompt)) for prompt in PROMPTS]
    return [gap + prompt if side == "left" else prompt + gap for gap, prompt in zip(gaps, PROMPTS, strict=True)]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(
    "options", [{"repetition_penalty": 3.0}, {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2}]
)
def test_padding_is_not_penalized_as_text(side, is_fused, options):
    model = pq.quantize(tiny.build("qwen2"), "w8a16")
    model = model if is_fused else tiny.layer_by_layer(model)
    options = options | {"eos_token_id": -1}
    alone = [generated(model, [prompt], **options)[0] for prompt in PROMPTS]
    pad = alone[1][0]  # so that a penalty on it would show
    assert generated(model, padded(pad, side), attention_mask=paddle.to_tensor(padded(0, side)) > 0, **options) == alone


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_with_the_end_token_needs_no_mask(side):
    model = pq.quantize(tiny.build("gpt", pad_token_id=2), "w8a16")
    alone = [generated(model, [prompt], min_length=99)[0] for prompt in PROMPTS]
    assert generated(model, padded(2, side), min_length=99) == alone
    with pytest.raises(ValueError, match="give the tokenizer's attention_mask"):
        generated(model, [[2, 2, *row] for row in padded(2, "left")])


@pytest.mark.parametrize("family", ["bert", "ernie"])
@pytest.mark.parametrize("shape", [(2, 20), (2, 1, 1, 20)])
def test_an_additive_mask_of_integers_means_what_it_means_in_float(family, shape):
    exact = tiny.build(family)
    mask = paddle.to_tensor(np.tile(np.repeat([0, -10000], 10), (2, 1)).reshape(shape))
    mask = mask if len(shape) == 2 else mask.astype("int32")
    actual, expected = (tiny.output(each, attention_mask=mask)[:, :10] for each in (pq.quantize(exact, "w8a16"), exact))
    assert tiny.error(actual, expected) < 0.05


def test_a_batch_takes_room_for_the_tokens_that_it_may_write(monkeypatch):
    caches = []
    construct = KVCache.__init__
    monkeypatch.setattr(
        KVCache, "__init__", lambda cache, *args, **options: caches.append(cache) or construct(cache, *args, **options)
    )
    model = pq.quantize(tiny.build("llama"), "w8a16")
    caches.clear()
    generated(model, tiny.ids(8, 4), eos_token_id=-1)
    assert len(caches) >= 8 and max(cache.store.capacity for cache in caches) <= 64


def test_an_overlong_text_is_refused_before_it_is_embedded():
    model = pq.quantize(tiny.build("bert"), "w8a16")
    ids = tiny.ids(1, 200_000)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="200000 tokens is past the model's limit"):
            tiny.output(model, ids)
        assert tracemalloc.get_traced_memory()[1] < ids.size * 64  # a quarter of the embeddings' bytes
    finally:
        tracemalloc.stop()
