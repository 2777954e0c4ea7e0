import os
from importlib.util import find_spec

import numpy as np
import paddle
import pytest

import paddle_quant_plugin as pq
from paddle_quant_plugin.hosts.paddleslim import find_opencv_clash


@pytest.mark.skipif(not (find_spec("paddleslim") or os.environ.get("CI")), reason="PaddleSlim is not installed")
@pytest.mark.parametrize(
    ("name", "kind"),
    [("abs_max", "Absmax"), ("avg", "AVG"), ("emd", "EMD"), ("hist", "Hist"), ("kl", "KL"), ("mse", "MSE")],
)
def test_its_observers_choose_what_they_would_on_the_tensor_itself(name, kind):
    from paddleslim.quant import observers

    batch = paddle.to_tensor(
        np.abs(np.random.default_rng(0).laplace(size=(1, 1000, 64))) * np.tile([1, -1], 32), "float32"
    )
    own = getattr(observers, f"{kind}Observer")()._instance(None)
    own(batch.abs() if kind in ("EMD", "MSE") else batch)
    own.cal_thresholds()
    small = pq.quantize(paddle.nn.Linear(64, 4), calib=[batch], static_activations=True, observer=f"slim_{name}")
    assert 127 * small.step == pytest.approx(float(own.scales()), rel=0.15)


def test_doctor_finds_two_opencvs(tmp_path, monkeypatch):
    assert find_opencv_clash() is None
    (record := tmp_path / "opencv_python-4.6.0.66.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: opencv-python\nVersion: 4.6.0.66\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "pip uninstall -y opencv-python &&" in find_opencv_clash()
