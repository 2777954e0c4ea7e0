"""Tiny stand-ins for the official models of paddleocr's pipelines, in the layout of PaddleX's downloads."""

import json
import shutil

import numpy as np
import paddle
import tiny_documents
import tiny_ocr
import yaml
from paddle import nn
from tokenizers import Tokenizer, models

IMAGE = {"x": [None, 3, None, None]}
BOX_INPUTS = {"im_shape": [None, 2], "image": [None, 3, 32, 32], "scale_factor": [None, 2]}
_DECODE = {"DecodeImage": {"channel_first": False, "img_mode": "BGR"}}
_NORMALIZE = [{"NormalizeImage": None}, {"ToCHWImage": None}]


class Bands(nn.Layer):
    """Finds one box in each third of an image, with the third's number as its class."""

    def __init__(self):
        super().__init__()
        self.score = nn.Conv2D(3, 16, 3)

    def boxes(self, shape, image, factor, corners):
        size = (shape / factor).flip(1).tile([1, len(corners) // 2]).unsqueeze(1)
        thirds = np.array([[0.03, (row + 0.05) / 3, 0.97, (row + 0.95) / 3] for row in range(3)], "f")[:, corners]
        heads = paddle.to_tensor([[[row, 0.9] for row in range(3)]]) + 0 * self.score(image).mean([1, 2, 3], True)[:, 0]
        rows = paddle.concat([heads, size * paddle.to_tensor(thirds)], 2)
        return rows.reshape([-1, 2 + len(corners)]), paddle.full([paddle.shape(image)[0]], 3, "int32")

    def forward(self, shape, image, factor):
        return self.boxes(shape, image, factor, [0, 1, 2, 3])


class OrderedBands(Bands):
    """As PP-DocLayoutV2 and V3 do, it gives each box its place in the reading order."""

    def forward(self, shape, image, factor):
        boxes, counts = super().forward(shape, image, factor)
        return paddle.concat([boxes, boxes[:, :1], boxes[:, :1]], 1), counts


class Quads(Bands):
    """As PP-DocLayoutV4 does, it gives four corners, each box's query, and scores for the order of two queries."""

    def forward(self, shape, image, factor):
        boxes, counts = self.boxes(shape, image, factor, [0, 1, 2, 1, 2, 3, 0, 3])
        queries = boxes[:, 0].reshape([-1, 3])
        ahead = queries.unsqueeze(1) - queries.unsqueeze(2)
        return boxes, counts, queries.astype("int64"), 9 * ahead.sign(), 9 - 18 * (ahead - 1).abs()


class OneCell(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 128)

    def forward(self, x):
        nothing = 0 * self.linear(x.mean([2, 3])).mean(1).reshape([-1, 1, 1])
        corners = paddle.to_tensor([[[0.0, 0.0, 1.0, 0.0, 1.0, 1.0, 0.0, 1.0]] * 4])
        return corners + nothing, paddle.to_tensor(np.eye(5, dtype="f")[None, [1, 3, 2, 4]]) + nothing


class Formula(nn.Layer):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2D(1, 32, 3)

    def forward(self, x):
        nothing = 0 * self.convolution(x).mean([1, 2, 3]).unsqueeze(1)
        return (nothing + paddle.to_tensor([[4.0, 5.0, 2.0]])).astype("int64")


def _steps(before, after):
    return {"PreProcess": {"transform_ops": before}, "PostProcess": after}


def _layout(*labels, model=Bands):
    steps = [{"type": "Resize", "target_size": [32, 32]}, {"type": "NormalizeImage"}, {"type": "Permute"}]
    return model, BOX_INPUTS, {"Preprocess": steps, "label_list": list(labels)}


def _classifier(*labels):
    steps = [{"ResizeImage": {"size": [32, 32]}}, *_NORMALIZE]
    model = lambda: tiny_ocr.Upright(len(labels))  # noqa: E731
    return model, {"x": [None, 3, 32, 32]}, _steps(steps, {"Topk": {"topk": 1, "label_list": list(labels)}})


def _formula():
    words = ["<s>", "<pad>", "</s>", "<unk>", "x", "y"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    steps = [{"UniMERNetImgDecode": {"input_size": [32, 32]}}, {"UniMERNetTestTransform": None}]
    after = {"name": "UniMERNetDecode", "character_dict": {"fast_tokenizer_file": yaml.safe_load(tokenizer.to_str())}}
    return Formula, {"x": [None, 1, 32, 32]}, _steps([*steps, {"LatexImageFormat": None}], after)


def _table():
    steps = [_DECODE, {"TableLabelEncode": {"merge_no_span_structure": True}}, {"ResizeTableImage": {"max_len": 32}}]
    steps += [_NORMALIZE[0], {"PaddingTableImage": {"size": [32, 32]}}, _NORMALIZE[1]]
    return OneCell, IMAGE, _steps(steps, {"character_dict": ["<tr>", "</tr>", "<td>"]})


_DETECTOR = (
    tiny_ocr.Detector,
    IMAGE,
    _steps([_DECODE, {"DetResizeForTest": None}, *_NORMALIZE], {"name": "DBPostProcess"}),
)
_READER = (
    tiny_ocr.Reader,
    {"x": [None, 3, 48, None]},
    _steps(
        [_DECODE, {"RecResizeImg": {"image_shape": [3, 48, 320]}}],
        {"name": "CTCLabelDecode", "character_dict": list("bgr")},
    ),
)
STATIC = {
    **dict.fromkeys(
        ["PP-OCRv4_server_det", "PP-OCRv5_server_det", "PP-OCRv6_medium_det", "PP-OCRv4_server_seal_det"], _DETECTOR
    ),
    **dict.fromkeys(
        ["PP-OCRv4_server_rec", "PP-OCRv4_server_rec_doc", "PP-OCRv5_server_rec", "PP-OCRv6_medium_rec"], _READER
    ),
    **dict.fromkeys(["SLANeXt_wired", "SLANeXt_wireless", "SLANet_plus"], _table()),
    **dict.fromkeys(["PP-FormulaNet_plus-M", "PP-FormulaNet_plus-L"], _formula()),
    **dict.fromkeys(["RT-DETR-L_wired_table_cell_det", "RT-DETR-L_wireless_table_cell_det"], _layout(*["cell"] * 3)),
    **dict.fromkeys(["PP-DocLayoutV2", "PP-DocLayoutV3"], _layout(*["text"] * 3, model=OrderedBands)),
    "PP-DocLayoutV4": _layout(*["text"] * 3, model=Quads),
    "PP-DocLayout_plus-L": _layout("text", "table", "formula"),
    "PP-DocLayout-L": _layout("text", "table", "seal"),
    "RT-DETR-H_layout_3cls": _layout("image", "table", "seal"),
    "PP-DocBlockLayout": _layout(*["Region"] * 3),
    "PP-LCNet_x1_0_doc_ori": _classifier("0", "90", "180", "270"),
    "PP-LCNet_x1_0_textline_ori": _classifier("0_degree", "180_degree"),
    "PP-LCNet_x1_0_table_cls": _classifier("wired_table", "wireless_table"),
    "UVDoc": (tiny_ocr.Flat, IMAGE, {}),
}
# By their folders: the model's name, and the one whose files it has.
DOCUMENTS = {
    "PaddleOCR-VL": (tiny_documents.VL, tiny_documents.VL),
    "PaddleOCR-VL-1.6": ("PaddleOCR-VL-1.6-0.9B", tiny_documents.VL),
    "PaddleOCR-VL-1.8": ("PaddleOCR-VL-1.8-0.9B", tiny_documents.VL),
    **{name: (name, name) for name in (tiny_documents.DOCBEE2, tiny_documents.CHART)},
}


def write_all(downloads):
    """Models of one build share their bytes, and so are converted once."""
    saved = {}
    for name, (build, inputs, config) in STATIC.items():
        if build not in saved:
            specs = [paddle.static.InputSpec(shape, name=key) for key, shape in inputs.items()]
            saved[build] = downloads / name
            paddle.jit.save(
                paddle.jit.to_static(build(), input_spec=specs, full_graph=True), str(saved[build] / "inference")
            )
        else:
            shutil.copytree(saved[build], downloads / name)
        _describe(downloads / name, name, config)
        (downloads / name / "config.json").write_text(json.dumps({"Global": {"model_name": name}} | config))
    for folder, (name, kind) in DOCUMENTS.items():
        tiny_documents.write(downloads / folder, kind, {"max_position_embeddings": 8192})
        _describe(downloads / folder, name, {})
    return downloads


def _describe(folder, name, config):
    (folder / "inference.yml").write_text(yaml.safe_dump({"Global": {"model_name": name}} | config))
    (folder / "README.md").write_text(f"# {name}")
    (folder / ".gitattributes").write_text("*.pdiparams filter=lfs")
