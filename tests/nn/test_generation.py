"""The generation loop's sampling, drafts and prefix cache. The oracle is the host's own loop, over the same model."""

import numpy as np
import paddle
import pytest
import tiny

import paddle_quant_plugin as pq
from paddle_quant_plugin.nn.fused import decoder


def quantized(scheme="w8a16", family="llama", **changes):
    return pq.quantize(tiny.build(family, **changes), scheme)


def on_the_hosts_loop(model):
    del model.greedy_search, model.sample
    return model


def written(model, ids, **options):
    ids = paddle.to_tensor(ids)
    return model.generate(ids, attention_mask=paddle.ones_like(ids), eos_token_id=-1, **options)[0].numpy()


@pytest.fixture
def passes(monkeypatch):
    """The tokens of each pass that is no plain step of one token."""
    lengths = []
    run = decoder.run_fused

    def counted(transformer, stack, tokens, *args, **kwargs):
        lengths.append(tokens.values.shape[1])
        return run(transformer, stack, tokens, *args, **kwargs)

    monkeypatch.setattr(decoder, "run_fused", counted)
    return lengths


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.3, "top_k": 0, "top_p": 0.6, "repetition_penalty": 1.5},
        {"temperature": 0.5, "top_k": 6},
        {"temperature": 0.4, "top_k": 9, "top_p": 0.3},
    ],
)
def test_sampling_draws_from_the_hosts_distribution(options):
    count = 3000
    prompts = np.tile(tiny.ids(1, 3).numpy(), (count, 1))
    shares = []
    for model in (quantized(), on_the_hosts_loop(quantized())):
        paddle.seed(0)
        tokens = written(model, prompts, decode_strategy="sampling", max_new_tokens=1, **options)
        shares.append(np.bincount(tokens.ravel(), minlength=tiny.VOCABULARY) / count)
    ours, hosts = shares
    assert 1 < np.count_nonzero(hosts) < 100
    np.testing.assert_array_equal(ours > 0, hosts > 0)
    assert np.all(np.abs(ours - hosts) <= 4.5 * np.sqrt((ours + hosts) / count))


def test_paddles_seed_decides_what_is_sampled():
    model = quantized()

    def sampled(seed):
        paddle.seed(seed)
        return [written(model, tiny.ids(), decode_strategy="sampling", max_new_tokens=12).tolist() for _ in range(2)]

    first, second = sampled(3)
    assert first != second
    assert sampled(3) == [first, second]
    assert sampled(4)[0] != first


def test_sampling_of_the_likeliest_token_has_the_hosts_scores():
    options = {"decode_strategy": "sampling", "top_k": 1, "temperature": 0.7, "max_new_tokens": 9, "eos_token_id": -1}
    ours, hosts = (model.generate(tiny.ids(), **options) for model in (quantized(), on_the_hosts_loop(quantized())))
    assert ours[0].tolist() == hosts[0].tolist()
    np.testing.assert_allclose(ours[1].numpy(), hosts[1].numpy(), rtol=1e-4)


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8+kvint8"])
@pytest.mark.parametrize("family", ["llama", "gpt"])
def test_drafts_save_passes_and_change_no_token(passes, family, scheme):
    prompt = tiny.ids(1, 12).numpy()
    expected = written(on_the_hosts_loop(quantized(scheme, family)), prompt, max_new_tokens=150)
    passes.clear()
    np.testing.assert_array_equal(written(quantized(scheme, family), prompt, max_new_tokens=150), expected)
    assert max(passes[2:]) > 1  # a tiny model soon repeats itself


def test_a_draft_ends_at_the_models_limit():
    model = quantized(max_position_embeddings=96)
    prompt = tiny.ids(1, 12).numpy()
    expected = written(on_the_hosts_loop(quantized(max_position_embeddings=96)), prompt, max_new_tokens=85)
    np.testing.assert_array_equal(written(model, prompt, max_new_tokens=85), expected)


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8+kvint8"])
def test_a_chats_next_turn_reads_only_what_is_new(passes, scheme):
    model = quantized(scheme)
    first = tiny.ids(1, 60).numpy()
    second = np.hstack([first, written(model, first, max_new_tokens=5), tiny.ids(1, 7, seed=2).numpy()])
    expected = written(on_the_hosts_loop(quantized(scheme)), second, max_new_tokens=5)
    passes.clear()
    np.testing.assert_array_equal(written(model, second, max_new_tokens=5), expected)
    assert passes[0] == 9  # the new tokens, the last of the answer, and the one that checks the cache


def test_a_kept_cache_does_not_outlive_the_weights():
    prompt = tiny.ids(1, 60).numpy()
    model = quantized()
    hosts = on_the_hosts_loop(quantized())
    before = written(model, prompt, max_new_tokens=8)
    for each in (model, hosts):
        each.llama.layers[0].input_layernorm.weight.scale_(-2.0)
    after = written(model, prompt, max_new_tokens=8)
    np.testing.assert_array_equal(after, written(hosts, prompt, max_new_tokens=8))
    assert after.tolist() != before.tolist()
