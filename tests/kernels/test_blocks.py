from dataclasses import replace

import numpy as np
import pytest

from paddle_quant_plugin.kernels.cache import CacheFormat
from paddle_quant_plugin.kernels.interface import DecodeStep, PackedBatch, Pass, Tap
from paddle_quant_plugin.kernels.operands import ACTIVATIONS, Block, HeadNorms, Norm
from paddle_quant_plugin.kernels.portable import PortableStack
from paddle_quant_plugin.kernels.threads import using_threads


def pick(random, choices):
    return choices[random.integers(len(choices))]


def random_norm(random, width):
    centered = pick(random, [False, True])
    weight = random.random(width, np.float32)
    bias = random.random(width, np.float32) if centered else None
    return Norm(weight, bias, centered, epsilon=1e-5, weight_offset=0.5)


def with_other_attention(random, block):
    head_norms = HeadNorms(random_norm(random, block.head_dim), random_norm(random, block.head_dim))
    return replace(
        block,
        causal=True,
        head_norms=pick(random, [None, head_norms]),
        window=pick(random, [None, 1, 7, 40, 100]),
        interleaved_rope=random.random() < 0.5,
    )


def random_block(random, random_matrix, head_dim=None, precisions=("int16",)):
    width, inner = random.integers(8, 90, 2).tolist()
    kv_heads = int(random.integers(1, 4))
    group_size = pick(random, [1, 2, 3, 7])
    head_dim = head_dim or 2 * int(random.integers(1, 42))
    keys = kv_heads * head_dim
    queries = keys * group_size

    def matrix(inputs, outputs):
        # With 8-bit activations, a last-bit difference flips a rounding and hides real faults behind a loose tolerance.
        return random_matrix(random, inputs, outputs, list(precisions))

    qkv_outputs = pick(random, [[queries, keys, keys], [queries + 2 * keys]])
    up_outputs = pick(random, [[inner], [inner, inner], [2 * inner]])
    return Block(
        qkv=tuple(matrix(width, outputs) for outputs in qkv_outputs),
        up=tuple(matrix(width, outputs) for outputs in up_outputs),
        heads=kv_heads * group_size,
        kv_heads=kv_heads,
        activation=pick(random, ACTIVATIONS),
        pre_norm=random.random() < 0.6,
        causal=random.random() < 0.7,
        attention_norm=random_norm(random, width),
        mlp_norm=random_norm(random, width),
        output=matrix(queries, width),
        down=matrix(inner, width),
        packed_by_head=random.random() < 0.5,
    )


def hidden_and_taps(stack, cache, hidden, past, rotary, mask):
    batch, tokens, _ = hidden.shape
    taps = {tap: np.empty((batch * tokens, stack.tap_width(tap)), np.float32) for tap in Tap}
    result = stack.run(Pass(hidden.copy(), cache, past, rotary, mask[:, : past + tokens].copy(), taps))
    return [result, *taps.values()]


HEAD_DIMS = [None] * 30 + [72] * 4 + [128] * 3  # by seed: any, and then those of PaddleOCR-VL


@pytest.mark.parametrize("is_plain", [True, False])
@pytest.mark.parametrize("seed", range(len(HEAD_DIMS)))
def test_odd_blocks_match_the_portable_path(kernels, random_matrix, seed, is_plain):
    random = np.random.default_rng(seed)
    block = random_block(random, random_matrix, HEAD_DIMS[seed])
    block = block if is_plain else with_other_attention(random, block)
    static_steps = np.full((2, block.kv_heads), 0.03, np.float32)
    formats = [CacheFormat(), CacheFormat(int8=True), CacheFormat(int8=True, static_scales=static_steps)]
    format = formats[seed % len(formats)]
    tolerance = 2e-3 if format.int8 else 3e-4

    batch = int(random.integers(1, 4))
    prompt_tokens = pick(random, [1, 5, 64, 130, 300])
    passes = [prompt_tokens, 1, int(random.integers(2, 20))]
    visible_share = 0.8 if seed % 2 else 1
    mask = random.random((batch, sum(passes))) < visible_share

    native = kernels._stack([block])
    portable = PortableStack([block])
    native_cache = native.new_cache([format], batch, sum(passes))
    portable_cache = portable.new_cache([format], batch, sum(passes))
    past = 0
    for tokens in passes:
        hidden = random.standard_normal((batch, tokens, block.width), np.float32)
        angles = random.random((batch, tokens, block.head_dim // 2), np.float32) * 6
        rotary = np.concatenate([np.cos(angles), np.sin(angles)], -1) if seed % 4 else None
        with using_threads(1 + seed % 4):
            results = hidden_and_taps(native, native_cache, hidden, past, rotary, mask)
        oracle = hidden_and_taps(portable, portable_cache, hidden, past, rotary, mask)
        for actual, expected in zip(results, oracle, strict=True):
            assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)
        past += tokens


@pytest.mark.parametrize("seed", range(8))
def test_a_pass_that_waits_before_the_mlp_ends_as_a_whole_one(kernels, random_matrix, seed):
    random = np.random.default_rng(seed)
    block = replace(random_block(random, random_matrix), pre_norm=seed % 2 == 0)
    hidden = random.standard_normal((2, 9, block.width), np.float32)
    for stack in (kernels._stack([block]), PortableStack([block])):
        cache = stack.new_cache([CacheFormat()], 2, 9)
        whole = stack.run(Pass(hidden.copy(), cache))
        taps = {Tap.UP: np.empty((2 * 9, block.width), np.float32)}
        waiting = stack.run(Pass(hidden.copy(), cache, taps=taps, ends_at_taps=True))
        np.testing.assert_array_equal(stack.run(Pass(waiting, cache, starts_at_mlp=True)), whole)


@pytest.mark.parametrize("seed", range(16))
def test_packed_sequences_match_the_portable_path(kernels, random_matrix, seed):
    random = np.random.default_rng(seed)
    block = replace(random_block(random, random_matrix), causal=False)
    lengths = random.choice([1, 2, 7, 16, 25, 49, 130], random.integers(1, 5))
    hidden = random.standard_normal((lengths.sum(), block.width), np.float32)
    mask = random.random(len(hidden)) < 0.7 if seed % 2 else None
    shape = (len(lengths), block.heads, lengths.max(), lengths.max())
    bias = np.broadcast_to(random.standard_normal(shape[seed % 3 :], np.float32), shape) if seed % 4 else None
    only_first = seed % 5 == 0
    rotary = random.random((lengths.max(), block.head_dim), np.float32) if seed > 9 else None

    with using_threads(1 + seed % 4):
        actual = kernels._stack([block]).encode(PackedBatch(hidden.copy(), lengths, mask, bias, only_first, rotary))
    expected = PortableStack([block]).encode(PackedBatch(hidden, lengths, mask, bias, only_first, rotary))
    assert len(actual) == (len(lengths) if only_first else len(hidden))
    assert np.linalg.norm(actual - expected) <= 3e-4 * np.linalg.norm(expected)


def test_packed_sequences_that_do_not_fit_raise(kernels, random_matrix):
    block = replace(random_block(np.random.default_rng(0), random_matrix), causal=False)
    hidden = np.zeros((5, block.width), np.float32)
    lengths = np.array([2, 3])
    for job in (
        PackedBatch(hidden, np.array([2, 4])),
        PackedBatch(hidden, np.array([6, -1])),
        PackedBatch(hidden, np.array([5, 0])),
        PackedBatch(hidden[:0], lengths[:0]),
        PackedBatch(hidden, lengths, np.ones(4, bool)),
        PackedBatch(hidden, lengths, None, np.ones((2, block.heads, 3, 2), np.float32)),
        PackedBatch(hidden, lengths, None, np.ones((2, block.heads, 3, 3), np.float32).swapaxes(2, 3)),
    ):
        with pytest.raises((TypeError, ValueError)):
            kernels._stack([block]).encode(job)
    with pytest.raises(ValueError, match="encoder"):
        kernels._stack([replace(block, causal=True)]).encode(PackedBatch(hidden, lengths))


def test_one_token_finished_alone(kernels, random_matrix):
    random = np.random.default_rng(1)
    stack = kernels._stack([random_block(random, random_matrix)])
    hidden = random.standard_normal((3, 9, stack.width), np.float32)
    whole = stack.run(Pass(hidden.copy(), stack.new_cache([CacheFormat()], 3, 9)))
    alone = stack.run(Pass(hidden.copy(), stack.new_cache([CacheFormat()], 3, 9), only_token=4))
    np.testing.assert_allclose(alone, whole[:, 4:5], atol=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_a_step_of_several_sequences_gives_each_the_bits_that_it_gets_alone(kernels, random_matrix, seed):
    random = np.random.default_rng(seed)
    stack = kernels._stack([random_block(random, random_matrix, 128, ("int8", "int16"))])
    pasts = np.array([0, 1, 63, 64, 300, 7, 20][: 2 + seed])
    together = []
    for past in pasts:
        cache = stack.new_cache([CacheFormat(int8=bool(seed % 2))], 1, past + 1)
        if past:
            stack.run(Pass(random.standard_normal((1, past, stack.width), np.float32), cache))
        together.append(cache)
    alone = [cache.copy(past, past + 1) for cache, past in zip(together, pasts, strict=True)]
    hidden = random.standard_normal((len(pasts), 1, stack.width), np.float32)
    rotary = random.random((len(pasts), 1, stack.head_dim), np.float32) if seed % 3 else None

    expected = [stack.run(job) for job in DecodeStep(hidden.copy(), alone, pasts, rotary).passes()]
    np.testing.assert_array_equal(stack.step(DecodeStep(hidden, together, pasts, rotary)), np.concatenate(expected))
    for one, other, past in zip(together, alone, pasts, strict=True):
        np.testing.assert_array_equal(one.layers[0].read(past + 1), other.layers[0].read(past + 1))


def test_a_step_that_does_not_fit_raises(kernels, random_matrix):
    stack = kernels._stack([random_block(np.random.default_rng(0), random_matrix)])
    one, other, of_two = (stack.new_cache([CacheFormat()], batch, 64) for batch in (1, 1, 2))
    hidden = np.zeros((2, 1, stack.width), np.float32)
    pasts = np.array([3, 5])
    for step in (
        DecodeStep(hidden, [one, other], np.array([3, 64])),
        DecodeStep(hidden, [one, other], np.array([-1, 5])),
        DecodeStep(hidden, [one, other], pasts.astype(np.int32)),
        DecodeStep(hidden, [one, one], pasts),
        DecodeStep(hidden, [one, of_two], pasts),
        DecodeStep(hidden, [one], pasts[:1]),
        DecodeStep(hidden[:0], [], pasts[:0]),
        DecodeStep(hidden, [one, other], pasts, np.ones((1, 1, stack.head_dim), np.float32)),
    ):
        with pytest.raises((TypeError, ValueError)):
            stack.step(step)


def test_a_pass_that_does_not_fit_raises(kernels, random_matrix):
    block = random_block(np.random.default_rng(0), random_matrix)
    stack = kernels._stack([block])
    cache = stack.new_cache([CacheFormat()], 2, 64)
    hidden = np.zeros((2, 3, block.width), np.float32)
    for job in (
        Pass(hidden, cache, past=62),
        Pass(hidden, cache, past=-1),
        Pass(hidden[:1], cache),
        Pass(hidden.astype(np.float64), cache),
        Pass(hidden[:, :, 1:].copy(), cache),
        Pass(hidden, cache, mask=np.ones((2, 2), bool)),
        Pass(hidden, cache, rotary=np.ones((2, 3, 1), np.float32)),
    ):
        with pytest.raises((TypeError, ValueError)):
            stack.run(job)
