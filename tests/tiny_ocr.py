"""An OCR pipeline that reads coloured bars."""

import numpy as np
import pictures
from paddle import nn
from PIL import Image


class Detector(nn.Layer):
    """Whatever is not white is text."""

    def __init__(self):
        super().__init__()
        self.darkness = nn.Conv2D(3, 32, 3, padding=1, padding_mode="replicate")
        self.darkness.weight.set_value(np.full((32, 3, 3, 3), -1 / 27, "f"))
        self.darkness.bias.set_value(np.full(32, 2.1, "f"))

    def forward(self, x):
        x = nn.functional.interpolate(x[:, :, ::2, ::2], scale_factor=2)  # which PaddleX's default mode fails on
        return nn.functional.sigmoid(20 * self.darkness(x).mean(1, keepdim=True))


class Reader(nn.Layer):
    """A line reads as the first letter of its strongest colour."""

    def __init__(self):
        super().__init__()
        self.letters = nn.Linear(3, 5)
        self.letters.weight.set_value(10 * np.eye(3, 5, 1, dtype="f"))

    def forward(self, x):
        return nn.functional.softmax(self.letters(x[:, :, 20:28, 40:80].mean(2).transpose([0, 2, 1])))


_saved = {}


def _save(model, folder, *shape, **options):
    """Paddle names the weights anew each time. Here a folder's name always gets the same bytes, which convert once."""
    pictures.save(model, folder, *shape, **options)
    for path in folder.iterdir():
        path.write_bytes(_saved.setdefault((folder.name, path.name), path.read_bytes()))
    return folder


def write_pages(folder):
    folder.mkdir()
    for index in range(8):
        page = Image.new("RGB", (160, 160), "white")
        for row, colour in enumerate(pictures.COLOURS[:3]):
            page.paste(tuple(colour), (20 + index, 20 + 48 * row, 130, 36 + 48 * row))
        page.save(folder / f"{index}.png")
    return folder


def write(folder):
    """Writes det/, rec/ and pages/, and returns the pipeline's config."""
    decode = {"DecodeImage": {"channel_first": False, "img_mode": "BGR"}}
    before = [decode, {"DetResizeForTest": None}, {"NormalizeImage": None}, {"ToCHWImage": None}]
    detector = _save(Detector(), folder / "det", (None, 3, None, None))
    pictures.write_config(detector, "PP-OCRv4_mobile_det", before, {"name": "DBPostProcess"})
    reader = _save(Reader(), folder / "rec", (None, 3, 48, None))
    before = [decode, {"RecResizeImg": {"image_shape": [3, 48, 320]}}]
    pictures.write_config(
        reader, "PP-OCRv4_mobile_rec", before, {"name": "CTCLabelDecode", "character_dict": list("bgr")}
    )
    write_pages(folder / "pages")
    modules = {
        "TextDetection": {"model_name": "PP-OCRv4_mobile_det", "model_dir": str(detector), "unclip_ratio": 0.5},
        "TextLineOrientation": {"model_name": "PP-LCNet_x1_0_textline_ori", "model_dir": "unused"},
        "TextRecognition": {"model_name": "PP-OCRv4_mobile_rec", "model_dir": str(reader)},
    }
    return {
        "pipeline_name": "OCR",
        "text_type": "general",
        "use_doc_preprocessor": False,
        "use_textline_orientation": False,
        "SubModules": modules,
    }


class Upright(nn.Layer):
    def __init__(self, classes):
        super().__init__()
        self.linear = nn.Linear(3, classes)
        self.linear.weight.set_value(0.01 * pictures.noise(3, classes))
        self.linear.bias.set_value(9 * np.eye(classes, dtype="f")[0])

    def forward(self, x):
        return nn.functional.softmax(self.linear(x.mean([2, 3])))


class Flat(nn.Layer):
    def __init__(self):
        super().__init__()
        self.offset = nn.Conv2D(3, 3, 1)

    def forward(self, x):
        return x + 0 * nn.functional.interpolate(self.offset(x[:, :, ::2, ::2]), scale_factor=2)
