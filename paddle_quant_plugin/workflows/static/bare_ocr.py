"""Recognizes a PP-OCR model that came without its inference.yml, by its input shape and its outputs on test images."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...datasets import built_in
from ...errors import QuantizationError
from ...graphs.files import DeclaredInputs
from ...graphs.sessions import LoadedGraph

InferenceConfig = dict[str, Any]
DICTIONARY_KEY = "character"  # in an ONNX file's metadata, where RapidOCR looks for it

_DECODE = {"DecodeImage": {"channel_first": False, "img_mode": "BGR"}}
_PAGE = (64, 96)  # the height and width of the test images
_LINE = (48, 320)
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "scale": 1 / 255}
_HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3, "scale": 1 / 255}
_LINE_CLASSIFIERS = {(48, 192): _HALVES, (80, 160): _IMAGENET}  # by their input's size
_LINE_STRIDE = 4
_MIN_ACCURACY = 0.75
_FIRST_STAND_IN = 0x20000  # placeholder characters start here, in a Unicode range longer than any dictionary
_CLASSES_BESIDE_DICTIONARY = 2  # the blank and the space


def _config(name: str, steps: Sequence[object], postprocess: Mapping[str, Any]) -> InferenceConfig:
    return {"Global": {"model_name": name}, "PreProcess": {"transform_ops": list(steps)}, "PostProcess": postprocess}


def _probabilities_for_blank(runtime: LoadedGraph, size: Sequence[int]) -> np.ndarray:
    """Returns the output for a blank image, or an empty array unless the model gives one array of probabilities."""
    with contextlib.suppress(QuantizationError):
        outputs = runtime([np.zeros((1, 3, *size), np.float32)])
        if len(outputs) == 1 and np.all((outputs[0] >= 0) & (outputs[0] <= 1)):
            return outputs[0]
    return np.empty(0)


def infer_ocr_config(
    inputs: DeclaredInputs, runtime: LoadedGraph, metadata: Mapping[str, str]
) -> InferenceConfig | None:
    """Returns the inference.yml of a text detector, recognizer or line classifier, or None for any other model.

    The model name in it is that of an official model of the same kind.
    """
    shapes = [shape for shape, _ in inputs.values()]
    if len(shapes) != 1 or len(shapes[0]) != 4:
        return None
    height, width = shapes[0][2:]
    if max(height, width) < 0 and _probabilities_for_blank(runtime, _PAGE).shape == (1, 1, *_PAGE):
        resize = {"DetResizeForTest": None}
        steps = [_DECODE, resize, {"NormalizeImage": _IMAGENET | {"order": "hwc"}}, {"ToCHWImage": None}]
        return _config("PP-OCRv5_mobile_det", steps, {"name": "DBPostProcess"})

    size = [height if height > 0 else _LINE[0], width if width > 0 else _LINE[1]]
    output = _probabilities_for_blank(runtime, size)
    if output.ndim == 3 and width < 0 and np.allclose(output.sum(-1), 1, atol=1e-2):
        count = output.shape[-1] - _CLASSES_BESIDE_DICTIONARY
        characters = metadata.get(DICTIONARY_KEY, "").split("\n")[:count]
        if len(characters) != count:
            characters = [chr(_FIRST_STAND_IN + index) for index in range(count)]
        steps = [_DECODE, {"RecResizeImg": {"image_shape": [3, *size]}}]
        return _config("PP-OCRv5_mobile_rec", steps, {"name": "CTCLabelDecode", "character_dict": characters})
    for (rows, columns), normalize in _LINE_CLASSIFIERS.items():
        fits = max(height, width) < 0 or (height, width) == (rows, columns)
        if fits and _detects_upside_down_lines(runtime, rows, columns):
            steps = [{"ResizeImage": {"size": [columns, rows]}}, {"NormalizeImage": normalize}, {"ToCHWImage": None}]
            return _config("PP-LCNet_x0_25_textline_ori", steps, {"Topk": {"topk": 1, "label_list": ["0", "180"]}})
    return None


def _detects_upside_down_lines(runtime: LoadedGraph, rows: int, columns: int) -> bool:
    """Returns whether a model tells upright lines from upside-down ones. Many other models have two classes too."""
    import cv2

    if _probabilities_for_blank(runtime, (rows, columns)).shape != (1, 2):
        return False
    normalize = _LINE_CLASSIFIERS[rows, columns]
    right = []
    for line in built_in.read_lines("calibration")[::_LINE_STRIDE]:
        image = (cv2.resize(line.pixels[..., ::-1], (columns, rows)) / 255 - normalize["mean"]) / normalize["std"]
        upright = image.transpose(2, 0, 1)[None].astype(np.float32)
        for turn, batch in enumerate((upright, upright[..., ::-1, ::-1].copy())):
            right.append(runtime([batch])[0].argmax() == turn)
    return bool(np.mean(right) >= _MIN_ACCURACY)
