import numpy as np
import pytest

from paddle_quant_plugin.kernels.cache import CacheFormat
from paddle_quant_plugin.kernels.interface import Pass
from paddle_quant_plugin.kernels.operands import ACTIVATIONS, Block, Norm
from paddle_quant_plugin.kernels.portable import PortableStack
from paddle_quant_plugin.kernels.threads import using_threads


def random_block(random, random_matrix):
    width, inner = map(int, random.integers(8, 90, 2))
    kv_heads, group, dim = int(random.integers(1, 4)), int(random.choice([1, 2, 3, 7])), 2 * int(random.integers(1, 42))

    def matrix(inputs, outputs):
        # With 8-bit activations, a last-bit difference flips a rounding and hides real faults behind a loose tolerance.
        return random_matrix(random, inputs, outputs, ["int16"])

    def norm():
        centered = bool(random.integers(2))
        return Norm(
            random.random(width, np.float32),
            random.random(width, np.float32) if centered else None,
            centered,
            1e-5,
            0.5,
        )

    keys = kv_heads * dim
    qkv = [[keys * group, keys, keys], [keys * (group + 2)]][random.integers(2)]
    up = [[inner], [inner, inner], [2 * inner]][random.integers(3)]
    qkv, up = (tuple(matrix(width, outputs) for outputs in each) for each in (qkv, up))
    shape = kv_heads * group, kv_heads, str(random.choice(ACTIVATIONS)), random.random() < 0.6, random.random() < 0.7
    return Block(norm(), norm(), qkv, matrix(keys * group, width), up, matrix(inner, width), *shape)


@pytest.mark.parametrize("seed", range(30))
def test_odd_blocks_match_the_portable_path(kernels, random_matrix, seed):
    random = np.random.default_rng(seed)
    block = random_block(random, random_matrix)
    format = [CacheFormat(), CacheFormat(True), CacheFormat(True, np.full((2, block.kv_heads), 0.03, np.float32))][
        seed % 3
    ]
    batch, chunks = (
        int(random.integers(1, 4)),
        [int(random.choice([1, 5, 64, 130, 300])), 1, int(random.integers(2, 20))],
    )
    mask = random.random((batch, sum(chunks))) < (0.8 if seed % 2 else 1)
    stacks = kernels._stack([block]), PortableStack([block])
    caches = [stack.new_cache([format], batch, sum(chunks)) for stack in stacks]
    past = 0
    for tokens in chunks:
        hidden = random.standard_normal((batch, tokens, block.width), np.float32)
        angles = random.random((batch, tokens, block.head_dim // 2), np.float32) * 6
        rotary = np.concatenate([np.cos(angles), np.sin(angles)], -1) if seed % 4 else None
        results = []
        for stack, cache in zip(stacks, caches, strict=True):
            taps = [np.empty((batch * tokens, width), np.float32) for width in stack.tap_widths()]
            job = Pass(hidden.copy(), cache, past, rotary, mask[:, : past + tokens].copy(), taps)
            with using_threads(1 + seed % 4):
                stack.run(job)
            results.append([job.hidden, *taps])
        for actual, expected in zip(*results, strict=True):
            assert np.linalg.norm(actual - expected) <= (2e-3 if format.int8 else 3e-4) * np.linalg.norm(expected)
        past += tokens


def test_one_token_finished_alone(kernels, random_matrix):
    random = np.random.default_rng(1)
    stack = kernels._stack([random_block(random, random_matrix)])
    hidden = random.standard_normal((3, 9, stack.width), np.float32)
    whole, alone = (
        stack.run(Pass(hidden.copy(), stack.new_cache([CacheFormat()], 3, 9), only_token=each)) for each in (None, 4)
    )
    np.testing.assert_allclose(alone, whole[:, 4:5], atol=1e-3)


def test_a_pass_that_does_not_fit_raises(kernels, random_matrix):
    block = random_block(np.random.default_rng(0), random_matrix)
    stack = kernels._stack([block])
    cache, hidden = stack.new_cache([CacheFormat()], 2, 64), np.zeros((2, 3, block.width), np.float32)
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
