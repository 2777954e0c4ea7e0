"""ResNet18 as a PaddleX model."""

import subprocess
import sysconfig
from pathlib import Path

import paddle
from safetensors.numpy import load_file

RESNET_CONFIG = """
Global: {model_name: ResNet18}
PreProcess:
  transform_ops: [ResizeImage: {resize_short: 256}, CropImage: {size: 224}, NormalizeImage: null, ToCHWImage: null]
PostProcess: {Topk: {topk: 1}}
"""


def load_resnet18(source: Path) -> paddle.nn.Layer:
    weights = {}
    for name, values in load_file(source / "model.safetensors").items():
        paddle_name = name.replace("running_mean", "_mean").replace("running_var", "_variance")
        weights[paddle_name] = values.T if name == "fc.weight" else values
    model = paddle.vision.models.resnet18()
    model.set_state_dict({name: weights[name] for name in model.state_dict()})
    model.eval()
    return model


def write_resnet18(source: Path, folder: Path, graph: Path) -> None:
    """Writes timm's weights as a PaddleX `folder`, and as an ONNX `graph` for the peers."""
    model = load_resnet18(source)
    spec = paddle.static.InputSpec([None, 3, 224, 224], name="x")
    paddle.jit.save(paddle.nn.Sequential(model, paddle.nn.Softmax()), str(folder / "inference"), [spec])
    (folder / "inference.yml").write_text(RESNET_CONFIG)

    converter = Path(sysconfig.get_path("scripts")) / "paddle2onnx"
    files = ["--model_filename", "inference.json", "--params_filename", "inference.pdiparams"]
    no_optimizer = ["--optimize_tool", "None"]  # The default one installs packages as it runs.
    subprocess.run([converter, "--model_dir", folder, *files, *no_optimizer, "--save_file", graph], check=True)
