"""Seeded random calls of `forward` and `generate`, on the fused path with float weights, against the host itself."""

import copy

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
from internals import fuse, path_of

import paddle_quant_plugin as pq
from paddle_quant_plugin.workflows.dynamic.building import accelerate

ROUNDS = 12
NEW_TOKENS = 4


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def padded(random, pad_id, side):
    """Rows of several lengths, and the batch and mask that hold them."""
    rows = [random.integers(8, tiny.VOCABULARY, random.integers(2, 12)) for _ in range(random.integers(1, 5))]
    width = max(map(len, rows)) + pick(random, 0, 0, 3)
    ids = np.full((len(rows), width), pad_id)
    mask = np.zeros_like(ids)
    for number, row in enumerate(rows):
        start = {"right": 0, "left": width - len(row), "both": (width - len(row)) // 2}[side]
        ids[number, start : start + len(row)] = row
        mask[number, start : start + len(row)] = 1
    return rows, ids, mask


def structure(output):
    if isinstance(output, paddle.Tensor):
        return output.shape
    if isinstance(output, dict):
        return {name: structure(value) for name, value in output.items()}
    return None if output is None else [structure(each) for each in output]


def first(output):
    return output if isinstance(output, paddle.Tensor) else first(output[0])


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "gemma", "gpt", *tiny.ENCODERS])
def test_forward(family, seed):
    random = np.random.default_rng([seed, len(family)])
    switches = {"use_cache": pick(random, False, True), "pad_token_id": pick(random, 0, 2, 5)}
    if family != "distilbert":
        switches |= {"return_dict": pick(random, False, True), "output_hidden_states": pick(random, False, False, True)}
    exact = tiny.build(family, **switches)
    model = fuse(copy.deepcopy(exact))
    _, ids, mask = padded(random, switches["pad_token_id"], pick(random, "left", "right", "both"))
    inputs = {"input_ids": paddle.to_tensor(ids, pick(random, "int64", "int32"))}
    mask_type = pick(random, None, "int64", "int32", "float32", "bool")
    if mask_type:
        inputs["attention_mask"] = paddle.to_tensor(mask).astype(mask_type)
    with paddle.no_grad():
        actual = model(**inputs)
        if mask_type:
            inputs["attention_mask"] = paddle.to_tensor(mask)  # the one type that every family takes in float
        expected = exact(**inputs)
    assert structure(actual) == structure(expected)
    actual, expected = first(actual).numpy(), first(expected).numpy()
    real = mask.astype(bool) if actual.shape[:2] == mask.shape and family not in ("ernie", "distilbert") else ...
    np.testing.assert_allclose(actual[real], expected[real], atol=2e-4)


def alone(exact, row):
    """The host's own forward pass over the whole row, for each token anew."""
    ids = list(row)
    for _ in range(NEW_TOKENS):
        tensor = paddle.to_tensor([ids])
        with paddle.no_grad():
            ids.append(int(first(exact(input_ids=tensor, attention_mask=paddle.ones_like(tensor)))[0, -1].argmax()))
    return ids[len(row) :]


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "gemma", "gpt"])
def test_each_row_of_a_batch_generates_what_it_does_alone(family, seed):
    random = np.random.default_rng([seed, len(family), 1])
    pad_id = pick(random, 0, 5)
    ends = tiny.VOCABULARY  # never generated
    exact = tiny.build(family, pad_token_id=pad_id, eos_token_id=ends, use_cache=pick(random, False, True))
    model = pick(random, lambda model: model, tiny.layer_by_layer)(fuse(copy.deepcopy(exact)))
    rows, ids, mask = padded(random, pad_id, pick(random, "left", "right", "right", "both"))
    options = pick(random, {}, {}, {"decode_strategy": "sampling", "top_k": 1}, {"use_cache": False})
    mask_type = pick(random, None, "int64", "float32", "bool")
    if mask_type:
        options["attention_mask"] = paddle.to_tensor(mask).astype(mask_type)
    keeps_prompt = pick(random, False, True)
    new, _ = model.generate(paddle.to_tensor(ids), max_new_tokens=NEW_TOKENS, trunc_input=not keeps_prompt, **options)
    assert new.numpy()[:, -NEW_TOKENS:].tolist() == [alone(exact, row) for row in rows]
    assert new.numpy()[:, :-NEW_TOKENS].tolist() == (ids if keeps_prompt else ids[:, :0]).tolist()


@pytest.mark.parametrize("strategy", [{}, {"decode_strategy": "beam_search", "num_beams": 3}])
@pytest.mark.parametrize("kind", [zoo.LlamaForCausalLM, zoo.OPTForCausalLM])
def test_right_padding_gives_what_left_padding_does_in_any_family(kind, strategy):
    model = pq.quantize(tiny.build("llama", kind, word_embed_proj_dim=64), "w8a16")
    results = []
    for side in ("left", "right"):
        _, ids, mask = padded(np.random.default_rng(4), 0, side)
        options = {"attention_mask": paddle.to_tensor(mask), "max_new_tokens": NEW_TOKENS, **strategy}
        results.append(model.generate(paddle.to_tensor(ids), **options)[0].tolist())
    assert results[0] == results[1] and not mask.all()


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "gemma", "gpt"])
def test_an_accelerators_path_generates_without_a_mask_and_continues_a_cache(family):
    model = pq.quantize(tiny.build(family), "w8a16")
    ids = tiny.ids()
    logits = tiny.output(model)
    tokens = model.generate(ids, max_new_tokens=NEW_TOKENS)[0].tolist()
    accelerate(model, "cpu")
    assert path_of(model) == ("layer-by-layer", "it is on an accelerator")
    assert model.generate(ids, max_new_tokens=NEW_TOKENS)[0].tolist() == tokens
    _, cache = model(input_ids=ids[:, :-1], use_cache=True)
    assert tiny.error(tiny.output(model, ids[:, -1:], past_key_values=cache, use_cache=True), logits[:, -1:]) < 1e-3


@pytest.mark.parametrize("kind", [zoo.BertModel, zoo.BertForSequenceClassification])
def test_an_encoder_with_use_cache_runs_fused_and_still_gives_its_cache(kind, monkeypatch):
    exact = tiny.build("bert", kind, use_cache=True)
    *_, expected = exact(tiny.ids())
    model = fuse(copy.deepcopy(exact))
    with monkeypatch.context() as patch:
        patch.setattr(paddle.nn.functional, "softmax", None)  # the host's attention needs it
        *_, cache = model(tiny.ids())
    assert path_of(model)[0] == "fused"
    np.testing.assert_allclose(np.array(list(cache)), np.array(expected), atol=1e-5)
