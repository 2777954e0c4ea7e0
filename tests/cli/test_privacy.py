"""A result holds the model, and nothing of the user's."""

import json
import stat

import paddlex
import pictures
import pytest
import tiny
import tiny_ocr
import yaml

SECRET = "Wexford owes 4711"
QUICK = ("--algorithm", "rtn", "--calib-samples", 4)


def files_with(folder, *needles):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path.name for path in files if any(each.encode() in path.read_bytes() for each in needles)]


@pytest.fixture
def rows(tmp_path):
    path = tmp_path / "customers.csv"
    path.write_text("Wexford's ledger\ntext,label\n" + "".join(f"{SECRET} and {n},{n % 3}\n" for n in range(16)))
    return path


@pytest.mark.parametrize(("verb", "flag"), [("quantize", "--calib"), ("qat", "--train")])
def test_text_and_its_path_go_only_to_a_page_beside_the_folder(cli, rows, tmp_path, verb, flag):
    source = tiny.save(tiny.build("ernie"), tmp_path / "source")
    printed = cli(verb, source, flag, rows, f"--eval={rows}", "--work-dir", tmp_path / "out").out
    page = tmp_path / "out-samples.html"
    assert files_with(tmp_path / "out", "Wexford", "customers") == []
    assert SECRET in page.read_text() and str(page) in printed and stat.S_IMODE(page.stat().st_mode) == 0o600

    cli("export", tmp_path / "out", "--format", "onnx", "--eval", rows, "--work-dir", tmp_path / "onnx")
    assert files_with(tmp_path / "onnx", "Wexford", "customers") == []


def test_built_in_samples_stay_and_no_file_of_the_users_is_replaced(cli, llama, rows, tmp_path):
    command = "quantize", llama, *QUICK, "--work-dir", tmp_path / "out", "--overwrite", "--json"
    (tmp_path / "out-samples.html").write_text("the user's own")
    page = cli(*command, "--eval", rows).json["samples_page"]
    assert page == str(tmp_path / "out-samples-2.html")
    assert not cli(*command).json.get("samples_page")
    assert json.loads((tmp_path / "out/report.json").read_text())["fidelity"]["examples"]
    assert [path.read_text() for path in tmp_path.glob("out-*.html")] == ["the user's own"]


def test_a_pipeline_holds_no_page_path_or_key_and_the_keyword_writes_no_page(cli, tmp_path, monkeypatch):
    config = tiny_ocr.write(tmp_path)
    pages = (tmp_path / "pages").rename(tmp_path / "receipts")
    (pages / "Wexford.png").write_text("damaged")
    config["Serving"] = {"extra": {"file_storage": {"sk": "sk-4711"}}}
    config["SubModules"]["TextDetection"]["quantize"] = {"scheme": "w8a16", "eval": str(pages)}
    (tmp_path / "ocr.yaml").write_text(yaml.safe_dump(config))
    printed = cli("quantize", tmp_path / "ocr.yaml", "--calib", pages, "--work-dir", tmp_path / "out").out
    monkeypatch.setenv("PADDLE_QUANT_CACHE", str(tmp_path / "cache"))
    paddlex.create_pipeline(config=config, quantize={"calib": pages})

    for folder in ("out", "cache"):
        assert files_with(tmp_path / folder, ";base64,", "receipts", "Wexford", "sk-4711") == []
    assert "Wexford.png" in printed and ";base64," in (tmp_path / "out-samples.html").read_text()
    assert not list((tmp_path / "cache").glob("*.html"))
    ready = paddlex.create_pipeline(str(tmp_path / "out/pipeline.yaml"))
    assert next(ready.predict(str(pages / "0.png")))["rec_texts"] == ["r", "g", "b"]
    assert ready.text_det_model.model_dir == tmp_path / "out/TextDetection"


@pytest.mark.parametrize("is_static", [False, True])
def test_only_what_a_loader_reads_is_copied_and_the_rest_is_named(cli, llama, tmp_path, is_static):
    source = pictures.colour_classifier(tmp_path / "static") if is_static else llama
    private = ["LICENSE-keys.json", "README_private.md", "hf_token.txt", "train.csv", "train.yaml", "workerlog.0"]
    for name in private:
        (source / name).write_text(SECRET)
    (source / "LICENSE").write_text("a licence")
    printed = cli("quantize", source, "--scheme", "w8a16", *QUICK, "--no-verify", "--work-dir", tmp_path / "out").out
    assert files_with(tmp_path / "out", SECRET, *private) == [] and ", ".join(private) in printed
    assert (tmp_path / "out/LICENSE").read_text() == "a licence"
