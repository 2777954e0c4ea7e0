import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from paddle_quant_plugin.kernels import threads


def test_concurrent_calls_and_forks_give_the_same_bits(kernels, random_matrix):
    random = np.random.default_rng(3)
    matrix, rows = random_matrix(random, 256, 512), random.standard_normal((20, 256), np.float32)

    def agrees(_=None):
        return np.array_equal(kernels.matmul(matrix, rows), expected)

    with threads.using_threads(3), ThreadPoolExecutor(4) as pool:
        expected = kernels.matmul(matrix, rows)
        calls = pool.map(agrees, range(100))
        child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not agrees()), daemon=True)
        child.start()  # while the other threads are inside the library
        child.join(60)
        assert all(calls)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("files", "membership", "expected"),
    [
        ({"cpu.max": "max 100000"}, "0::/", None),
        ({"a/cpu.max": "250000 100000", "a/b/cpu.max": "800000 100000"}, "0::/a/b", 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, "3:cpu,cpuacct:/docker/1", 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "3:cpu:/", None),
    ],
)
def test_cgroup_quota(tmp_path, files, membership, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads.cgroup_limit(tmp_path, tmp_path / "membership") == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_thread_count_follows_affinity(monkeypatch):
    monkeypatch.delenv("PADDLE_QUANT_THREADS", raising=False)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert threads.thread_count() == 1
        monkeypatch.setenv("PADDLE_QUANT_THREADS", "5")
        assert threads.thread_count() == 5
    finally:
        os.sched_setaffinity(0, allowed)
