"""Pretrained models as float and as int8 programs, and stock Paddle Inference."""

import textwrap
from pathlib import Path

import numpy as np
import paddle
from paddle import inference
from paddle.static import InputSpec
from safetensors.numpy import load_file

from ..processes import THREADS
from .engines import Batch, Engine
from .resnet import load_resnet18

IMAGES = [InputSpec([None, 3, 224, 224], name="x")]


def load_mobilenet_v2(source: Path) -> paddle.nn.Layer:
    """Loads timm's weights, which Paddle's model has in the same order under other names."""
    weights = load_file(source / "model.safetensors")
    first, *blocks = sorted({".".join(name.split(".")[:3]) for name in weights if name.startswith("blocks")})
    pairs = [("conv_stem", "bn1"), (f"{first}.conv_dw", f"{first}.bn1"), (f"{first}.conv_pw", f"{first}.bn2")]
    for block in blocks:
        pairs += [(f"{block}.conv_{kind}", f"{block}.bn{index}") for index, kind in enumerate(("pw", "dw", "pwl"), 1)]
    names = []
    for convolution, norm in [*pairs, ("conv_head", "bn2")]:
        names += [f"{convolution}.weight", *(f"{norm}.{x}" for x in ("weight", "bias", "running_mean", "running_var"))]
    values = [*map(weights.get, names), weights["classifier.weight"].T, weights["classifier.bias"]]
    model = paddle.vision.models.mobilenet_v2()
    model.set_state_dict(dict(zip(model.state_dict(), values, strict=True)))
    model.eval()
    return model


def export_cnn(source: Path, calibration: list[Batch], folder: Path) -> dict:
    """Writes the folders `float` and `int8`, and returns the export's report."""
    import paddle_quant_plugin as pq

    model = load_resnet18(source) if "resnet" in str(source) else load_mobilenet_v2(source)
    images = [batch["x"] for batch in calibration]
    quantized = pq.quantize(model, calib=images, export_to="paddle-int8")
    paddle.jit.save(model, str(folder / "float/inference"), IMAGES)
    return pq.export(quantized, folder / "int8", "paddle-int8", IMAGES, examples=images[:8])


class PaddleInference(Engine):
    """`lines` of Python set up its `config`, whose defaults use oneDNN."""

    def __init__(self, folder: Path, lines: str = "") -> None:
        (program,) = {*folder.glob("inference.json"), *folder.glob("inference.pdmodel")}
        config = inference.Config(str(program), str(folder / "inference.pdiparams"))
        config.set_cpu_math_library_num_threads(THREADS)
        exec(textwrap.dedent(lines), {"config": config})
        self._predictor = inference.create_predictor(config)

    def run(self, batch: Batch) -> np.ndarray:
        for name, values in batch.items():
            self._predictor.get_input_handle(name).copy_from_cpu(values)
        self._predictor.run()
        return self._predictor.get_output_handle(self._predictor.get_output_names()[0]).copy_to_cpu()
