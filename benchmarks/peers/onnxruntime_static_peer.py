"""ONNX Runtime's own static quantizer, in its default settings and in the best ones that we found for OCR models."""

import argparse
import pickle
from pathlib import Path

import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from onnxruntime.quantization.shape_inference import quant_pre_process

PER_CHANNEL_OPSET = 13


class Feeds(CalibrationDataReader):
    def __init__(self, inputs: list) -> None:
        self._inputs = iter(inputs)

    def get_next(self) -> dict | None:
        return next(({"x": each} for each in self._inputs), None)


def tuned(model: onnx.ModelProto) -> dict[str, object]:
    """Per channel, with uint8 activations, and only the dense layers."""
    weights = {each.name for each in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "MatMul") and node.input[1] in weights]
    dense = [node for node in layers if all(each.name != "group" or each.i == 1 for each in node.attribute)]
    return {
        "per_channel": True,
        "reduce_range": True,
        "activation_type": QuantType.QUInt8,
        "nodes_to_quantize": [node.name for node in dense],
    }


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("graph", type=Path)
    arguments.add_argument("inputs", type=Path, help="a pickled list of arrays")
    arguments.add_argument("default", type=Path)
    arguments.add_argument("tuned", type=Path)
    options = arguments.parse_args()

    inputs = pickle.loads(options.inputs.read_bytes())
    prepared = options.tuned.with_name("prepared.onnx")
    onnx.save(onnx.version_converter.convert_version(onnx.load(options.graph), PER_CHANNEL_OPSET), prepared)
    quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
    quantize_static(prepared, options.default, Feeds(inputs))
    quantize_static(prepared, options.tuned, Feeds(inputs), **tuned(onnx.load(prepared)))
    prepared.unlink()
    print("{}")


if __name__ == "__main__":
    main()
