"""The kinds of model that make PP-StructureV3 heavy: a vision transformer, and a table reader with a decoding loop."""

import os
import random
import shutil
from pathlib import Path

import onnx
import yaml
from common import finish, parser, peer, quantize, row, target
from PIL import Image, ImageDraw, ImageFont

DINO_CONFIG = {
    "Global": {"model_name": "PP-ShiTuV2_rec_CLIP_vit_base"},  # PaddleX's transformer for embeddings
    "PreProcess": {"transform_ops": [{"ResizeImage": {"size": 224}}, {"NormalizeImage": None}, {"ToCHWImage": None}]},
    "PostProcess": {"NormalizeFeatures": None},
}
TABLE_STEPS = [
    {"DecodeImage": {"img_mode": "BGR"}},
    {"TableLabelEncode": {"merge_no_span_structure": True}},
    {"ResizeTableImage": {"max_len": 488}},
    {"NormalizeImage": None},
    {"PaddingTableImage": {"size": [488, 488]}},
    {"ToCHWImage": None},
]


def dinov2(work: Path, peer_python: str) -> Path:
    folder = work / "dinov2"
    if not folder.exists():
        folder.mkdir(parents=True)
        peer(peer_python, "dinov2", folder / "inference.onnx")
        (folder / "inference.yml").write_text(yaml.safe_dump(DINO_CONFIG))
    return folder


def slanet(work: Path, graph: Path) -> Path:
    folder = work / "slanet"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(graph, folder / "inference.onnx")
    tokens = onnx.load(graph).metadata_props[0].value.splitlines()
    config = {
        "Global": {"model_name": "SLANet_plus"},
        "PreProcess": {"transform_ops": TABLE_STEPS},
        "PostProcess": {"character_dict": tokens},
    }
    (folder / "inference.yml").write_text(yaml.safe_dump(config))
    return folder


def table(draw: random.Random) -> Image.Image:
    """Of any size, ruled or not, and often under a heading that spans its columns."""
    rows, columns = draw.randint(3, 10), draw.randint(2, 6)
    width, height = draw.randint(80, 130), draw.randint(26, 40)
    image = Image.new("RGB", (columns * width + 20, rows * height + 20), "white")
    pen = ImageDraw.Draw(image)
    font = ImageFont.load_default(draw.randint(12, 17))
    is_ruled = draw.random() < 0.7
    for index in range(rows):
        span = columns if index == 0 and draw.random() < 0.5 else 1
        for column in range(0, columns, span):
            left, top = 10 + column * width, 10 + index * height
            if is_ruled:
                pen.rectangle((left, top, left + span * width, top + height), outline="black")
            text = f"{draw.uniform(0, 900):.1f}" if index and column else draw.choice(["Total", "Region", "Q3", "Mean"])
            pen.text((left + span * width / 2, top + height / 2), text, "black", font, anchor="mm")
    return image


def tables(folder: Path, count: int, seed: int) -> Path:
    folder.mkdir(exist_ok=True)
    draw = random.Random(seed)
    for number in range(count):
        table(draw).save(folder / f"{number}.png")
    return folder


def measure(name: str, model: Path, calib: Path, held_out: Path) -> dict:
    flags = "--scheme", "w8a8", "--calib", calib, "--eval", held_out
    report = quantize(model, model.with_name(f"{model.name}-w8a8"), *flags).report
    fidelity = report["fidelity"]
    row(name, report["size"]["ratio"], report["speed"]["speedup"], fidelity["task"], fidelity["agreement"])
    return report


def main() -> None:
    os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"
    arguments = parser(__doc__, data=True, peers=True)
    arguments.add_argument("--slanet", type=Path, help="SLANet-plus in ONNX, with its tokens as metadata")
    options = arguments.parse_args()
    work = options.work.absolute()
    photos = options.data / "imagenet"

    row("Model", "Size", "Speed over ONNX Runtime float32", "Measure", "Against float")
    if options.peer_python:
        report = measure("DINOv2-small", dinov2(work, options.peer_python), photos / "calib.txt", photos / "eval.txt")
        target("mean cosine", report["fidelity"]["agreement"], ">=", 0.995)
        target("speed", report["speed"]["speedup"], ">=", 1.4)
    if options.slanet:
        model = slanet(work, options.slanet)
        report = measure("SLANet-plus", model, tables(work / "tables", 64, 0), tables(work / "other-tables", 100, 1))
        target("size", report["size"]["ratio"], "<=", 0.4)
    finish()


if __name__ == "__main__":
    main()
