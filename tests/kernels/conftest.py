"""These tests never import Paddle, so that test_builds.py can run them again on special builds of the library."""

import os
from pathlib import Path

import numpy as np
import pytest

from paddle_quant_plugin.kernels import native
from paddle_quant_plugin.kernels.operands import Matrix
from paddle_quant_plugin.numerics.weight import WeightFormat, round_to_nearest

LIBRARY = os.environ.get("KERNEL_LIBRARY_UNDER_TEST")
KERNELS = native.load(Path(LIBRARY)) if LIBRARY else native.load_installed()
if "KERNELS_UNDER_TEST" in os.environ:
    KERNELS = [kernels for kernels in KERNELS if kernels.name in os.environ["KERNELS_UNDER_TEST"].split()]
assert KERNELS, "the native library is not built"


def pytest_collection_modifyitems(items):
    """Special builds are slow, so they get two in five of the random cases."""

    def seed_of(item):
        return item.callspec.params.get("seed", 0) if hasattr(item, "callspec") else 0

    if LIBRARY:
        items[:] = [item for item in items if seed_of(item) % 5 < 2]


@pytest.fixture(params=KERNELS, ids=lambda kernels: kernels.name)
def kernels(request):
    return request.param


@pytest.fixture
def random_matrix():
    def make(random, inputs, outputs, precisions=("int8", "int8", "int16", "static")):
        weight = random.standard_normal((inputs, outputs), np.float32) / np.float32(inputs**0.5)
        bias = random.standard_normal(outputs, np.float32) if random.random() < 0.5 else None
        if random.random() < 0.25:
            return Matrix(weight, bias)
        bits = int(random.choice([4, 4, 5, 6, 8, 8]))
        group_sizes = [-1, 32, 64, 96, 128] if bits in (5, 6) else [-1, 16, 32, 48, 64, 128]
        format = WeightFormat(bits, int(random.choice(group_sizes)), symmetric=random.random() < 0.5)
        precision = str(random.choice(precisions))
        return Matrix.packed(
            round_to_nearest(weight, format), bias, precision, step=0.02, rotated=inputs % 3 == 0 and inputs >= 64
        )

    return make
