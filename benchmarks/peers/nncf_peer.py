"""NNCF's quantizer for OpenVINO, in its default settings and in the best ones that we found for OCR models."""

import argparse
import pickle
from pathlib import Path

import nncf
import openvino

FLOAT_OPERATIONS = ["GroupConvolution", "Add", "Multiply", "Divide", "ReduceMean", "Interpolate", "HSwish"]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("graph", type=Path)
    arguments.add_argument("inputs", type=Path, help="a pickled list of arrays")
    arguments.add_argument("unquantized", type=Path)
    arguments.add_argument("default", type=Path)
    arguments.add_argument("tuned", type=Path)
    options = arguments.parse_args()

    inputs = nncf.Dataset(pickle.loads(options.inputs.read_bytes()))
    model = openvino.convert_model(options.graph)
    only_dense_layers = nncf.IgnoredScope(types=FLOAT_OPERATIONS, validate=False)
    tuned = {"preset": nncf.QuantizationPreset.MIXED, "ignored_scope": only_dense_layers}
    openvino.save_model(model, options.unquantized, compress_to_fp16=False)
    for path, settings in ((options.default, {}), (options.tuned, tuned)):
        openvino.save_model(nncf.quantize(model.clone(), inputs, **settings), path, compress_to_fp16=False)
    print("\n{}")


if __name__ == "__main__":
    main()
