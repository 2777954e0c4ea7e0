"""PDFs and TIFFs as data, stages that are held by the page, the cache's limit, and the pages of the report."""

import base64
import html.parser
import io
import json
import os
import struct

import numpy as np
import paddle
import paddlex
import pictures
import pypdfium2
import pytest
import tiny_ocr
import yaml
from paddle import nn
from paddlex.inference.common.batch_sampler import ImageBatchSampler
from PIL import Image

from paddle_quant_plugin import QuantizationError, Recipe
from paddle_quant_plugin.architectures.ocr import Role
from paddle_quant_plugin.evaluation.pages import Finding, PageView, Thumbnail, page_example
from paddle_quant_plugin.evaluation.report import Fidelity, Report, Size
from paddle_quant_plugin.evaluation.report_files import write_report
from paddle_quant_plugin.workflows.data import Purpose
from paddle_quant_plugin.workflows.static.images import ImageReader


def document(path, count, first=0):
    pages = [Image.new("RGB", (60, 40), (10 + 4 * (first + number), 200, 30)) for number in range(count)]
    pages[0].save(path, save_all=True, append_images=pages[1:])
    return path


def samples(data, count=64, role=Role.OTHER):
    reader = ImageReader(Recipe(calib=data), {}, role)
    return list(reader.read(Purpose.CALIBRATION, count)), reader.private_notes


@pytest.fixture
def rendered(monkeypatch):
    sizes = []
    render = pypdfium2.PdfPage.render
    monkeypatch.setattr(
        pypdfium2.PdfPage, "render", lambda page, **k: sizes.append(page.get_size()) or render(page, **k)
    )
    return sizes


@pytest.mark.parametrize("name", ["扫描 件.PDF", "fax.tiff"])
def test_pages_are_what_paddlex_gives_a_pipeline(tmp_path, name):
    path = document(tmp_path / name, 5)
    expected = [batch.instances[0] for batch in ImageBatchSampler()(str(path))]
    (tmp_path / "list.txt").write_text(name, "utf-8")
    for data in (path, tmp_path, tmp_path / "list.txt", [path]):
        pages, _ = samples(data)
        assert np.array_equal([page.load() for page in pages], expected)
        assert len({page.key for page in pages}) == 5 and pages[1].where == f"{path}, page 2"


def test_only_the_pages_needed_are_rendered_and_no_document_crowds_the_others_out(tmp_path, rendered):
    document(tmp_path / "long.pdf", 50)
    document(tmp_path / "short.pdf", 2, first=50)
    pages, _ = samples(tmp_path, count=6)
    assert [page.where.rpartition("/")[2] for page in pages] == [
        *(f"long.pdf, page {number}" for number in (1, 17, 34, 50)),
        *(f"short.pdf, page {number}" for number in (1, 2)),
    ]
    assert not rendered
    pages[3].load()
    assert len(rendered) == 1


def encrypted(path):
    """No password opens it, so the empty one does not."""
    lock = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>>>/ID[<{'01' * 16}><{'01' * 16}>]"
    content = document(path, 1).read_bytes()
    path.write_bytes(content.replace(b"/Root", lock.encode() + b"/Root"))


def test_bad_documents_are_named_and_skipped(tmp_path, rendered):
    document(tmp_path / "good.pdf", 8)
    encrypted(tmp_path / "locked.pdf")
    (tmp_path / "cut.pdf").write_bytes((tmp_path / "good.pdf").read_bytes()[:300])
    (tmp_path / "empty.pdf").touch()
    (tmp_path / "cut.tif").write_bytes(b"II*\0" + struct.pack("<I", 999))
    pypdfium2.PdfDocument.new().save(tmp_path / "no pages.pdf")
    poster = pypdfium2.PdfDocument.new()
    poster.new_page(100, 100)
    poster.new_page(14_000, 14_000)
    poster.save(tmp_path / "poster.pdf")
    pages, notes = samples(tmp_path)
    assert len(pages) == 9 and not rendered
    assert [note.replace(f"Skipped {tmp_path}/", "") for note in notes] == [
        "cut.pdf: it is damaged, or no PDF.",
        "cut.tif: it is no readable image.",
        "empty.pdf: it is damaged, or no PDF.",
        "locked.pdf: it is encrypted.",
        "no pages.pdf: it is damaged, or no PDF.",
        "poster.pdf, page 2: it would have over 100,000,000 pixels.",
    ]
    with pytest.raises(QuantizationError, match=r"locked\.pdf: it is encrypted"):
        samples(tmp_path / "locked.pdf")


def test_a_recognizer_takes_no_whole_pages(tmp_path):
    with pytest.raises(QuantizationError, match="reads single lines"):
        samples(document(tmp_path / "pages.pdf", 5), role=Role.TEXT_RECOGNITION)


@pytest.fixture
def ocr(tmp_path):
    return tiny_ocr.write(tmp_path)


def quantize_pipeline(cli, config, tmp_path, *flags):
    (tmp_path / "ocr.yaml").write_text(yaml.safe_dump(config))
    pages = [Image.open(path) for path in sorted((tmp_path / "pages").iterdir())]
    pages[0].save(tmp_path / "pages.pdf", save_all=True, append_images=pages[1:], resolution=144, quality=100)
    command = "quantize", tmp_path / "ocr.yaml", "--calib", tmp_path / "pages.pdf", "--work-dir", tmp_path / "out"
    return cli(*command, "--json", *flags).json


class Jittery(tiny_ocr.Detector):
    """It blurs a bar's edges, and a far larger signal makes them coarse in int8. At 1,000 the bars drown."""

    def __init__(self):
        super().__init__()
        self.fragile = nn.Conv2D(32, 32, 1, bias_attr=False)
        self.fragile.weight.set_value(np.tile(np.repeat([1 / 16, -1 / 16], 16), (32, 1)).astype("f")[..., None, None])

    def forward(self, x):
        darkness = self.darkness(nn.functional.avg_pool2d(x, 9, 1, 4))[:, :16]
        ramp = 1000 * paddle.cumsum(paddle.ones_like(darkness), 2) / 160
        return nn.functional.sigmoid(20 * (self.fragile(paddle.concat([darkness + ramp, ramp], 1)) - 0.6).mean(1, True))


def test_a_layer_that_would_move_the_boxes_stays_in_float(cli, ocr, tmp_path):
    pictures.save(Jittery(), tmp_path / "det", (None, 3, None, None))
    report = quantize_pipeline(cli, ocr, tmp_path, "--include", "*", "--algorithm", "rtn")
    bits = [layer["bits"] for layer in report["stages"]["TextDetection"]["per_layer"].values()]
    assert bits == [8, 16] and report["fidelity"]["agreement"] == 1

    ocr["engine_config"] = {"run_mode": "paddle"}
    pipelines = paddlex.create_pipeline(config=ocr), paddlex.create_pipeline(str(tmp_path / "out/pipeline.yaml"))
    exact, quantized = (next(each.predict(str(tmp_path / "pages/0.png"))) for each in pipelines)
    assert exact["rec_texts"] == quantized["rec_texts"] == ["r", "g", "b"]
    assert np.array_equal(exact["rec_boxes"], quantized["rec_boxes"])


class Unconvertible(tiny_ocr.Reader):
    def forward(self, x):
        return super().forward(x + 0 * paddle.lgamma(x.abs() + 1))


def test_a_stage_without_an_onnx_form_is_stored_in_w8a16_and_named(cli, ocr, tmp_path):
    pictures.save(Unconvertible(), tmp_path / "rec", (None, 3, 48, None))
    report = quantize_pipeline(cli, ocr, tmp_path)
    assert [stage["recipe"]["scheme"] for stage in report["stages"].values()] == ["w8a8", "w8a16"]
    assert any(note.startswith("TextRecognition is stored in w8a16") and "lgamma" in note for note in report["notes"])
    assert report["fidelity"]["agreement"] == 1


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]


def test_the_report_draws_both_models_boxes_on_the_page(cli, ocr, tmp_path):
    report = quantize_pipeline(cli, ocr, tmp_path)
    page = Page(tmp_path / "out-samples.html")
    assert len(page.all("image")) == 2 and len(page.all("polygon")) == 2 * 2 * 3
    shown = Image.open(io.BytesIO(base64.b64decode(page.all("image")[0]["href"].partition(",")[2])))
    for polygon, colour in zip(page.all("polygon")[:6], [*pictures.COLOURS[:3]] * 2, strict=True):
        centre = np.mean([point.split(",") for point in polygon["points"].split()], 0, dtype=float)
        assert np.abs(shown.getpixel(tuple(centre.astype(int))) - colour).max() < 25
    assert "base64" not in json.dumps(report) and "pages.pdf, page 4" in page.text
    assert report["verdict"]["doubts"] == ["little data"] and report["speed"]["baseline"] == "the float pipeline"
    assert report["verdict"]["next_command"].startswith(f"paddle-quant eval {tmp_path}")


def test_the_report_names_the_lines_that_differ_as_text(tmp_path):
    def view(*lines):
        return PageView(tuple(Finding(((0, 0), (9, 0), (9, 9)), line) for line in lines), lambda: Thumbnail(b"", 9, 9))

    hostile = "</title></svg><script>alert(1)</script>"
    example = page_example(
        "<i>page</i>", view("same line", "twice", "twice", "未来"), view("sameline", "twice", hostile)
    )
    assert example.float.splitlines() == ["4 found, and only here:", "twice", "未来"]
    fidelity = Fidelity(task="page reading", samples=1, drop=0, drop_unit="", examples=[example])
    empty = {"recipe": {}, "layers": {}, "per_layer": {}, "float_layers": {}, "notes": []}
    empty["verdict"] = {"loss": "unknown"}
    write_report(tmp_path, Report(source="OCR", calibration=None, size=Size(bytes=1), fidelity=fidelity, **empty), "")
    page = Page(tmp_path / "report.html")
    assert not page.all("script") and not page.all("i") and page.text.count(hostile) == 2
    assert [each.get("class") == "differs" for each in page.all("polygon")] == [0, 0, 1, 1, 0, 0, 1]


def test_the_cache_drops_what_was_least_recently_used_and_doctor_shows_it(cli, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    monkeypatch.setenv("PADDLE_QUANT_CACHE", str(cache))
    classifier = pictures.colour_classifier(tmp_path / "classifier")

    def folder(seed):
        recipe = {"scheme": "w8a16", "seed": seed}
        return paddlex.create_model(pictures.CLASSIFIER, str(classifier), quantize=recipe).model_dir

    oldest, unused, recent = folder(0), folder(1), folder(2)
    (cache / "notes").mkdir()
    for time, each in enumerate((cache / "notes", oldest, unused, recent)):
        os.utime(each, (time, time))
    size = sum(path.stat().st_size for path in oldest.iterdir())
    monkeypatch.setenv("PADDLE_QUANT_CACHE_SIZE", f"{3.5 * size / 1000}kB")
    assert folder(0) == oldest
    newest = folder(3)
    assert {each for each in cache.glob("[!.]*") if each.is_dir()} == {cache / "notes", oldest, recent, newest}
    assert f"of {3.5 * size / 1000:,.1f} kB, 3 result(s) in {cache}" in cli("doctor").out

    monkeypatch.setenv("PADDLE_QUANT_CACHE_SIZE", "0")
    assert folder(4).exists() and newest.exists() and not recent.exists()  # another process may be loading `newest`
    monkeypatch.setenv("PADDLE_QUANT_CACHE_SIZE", "plenty")
    with pytest.raises(QuantizationError, match="PADDLE_QUANT_CACHE_SIZE"):
        folder(0)
